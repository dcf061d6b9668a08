"""Decoder: what a language model's file says, whatever its family and format."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from wgvk.decoder.rope import Rope
from wgvk.errors import FileError, UnsupportedError
from wgvk.layout.dtypes import Array, ScalarType
from wgvk.ops.quantized.blocks import FLOATS
from wgvk.runtime.host import to_numpy


class Weight(NamedTuple):
    """A vector, or rows, as `wgvk.dequantize_blocks` takes them. `data` may be part of a file."""

    data: Array
    format: str = "F32"

    @property
    def dtype(self) -> ScalarType:
        return FLOATS.get(self.format, ScalarType.Byte)

    def as_floats(self) -> Array:
        if self.format not in FLOATS:
            raise UnsupportedError(f"a vector is quantized, as {self.format}")
        return np.array(to_numpy(self.data, self.dtype), np.float32)

    def split(self, *rows: int) -> list["Weight"]:
        """Parts that begin at these rows, after the first."""
        return [self._replace(data=part) for part in np.split(self.data, rows)]


class Layer(NamedTuple):
    """What differs from layer to layer. A query sees `window` keys, its own included, or all."""

    rope: Rope | None
    window: int | None = None


@dataclass(frozen=True)
class Decoder:
    """A transformer with RMS norms, rope, grouped queries and gated feed-forward layers.

    The weights have GGUF's names. Biases, norms of queries and keys or after a block, experts, a
    shared expert and a last layer of its own are there if their weights are. The experts of a
    layer are one matrix.
    """

    weights: Mapping[str, Weight]
    layers: Sequence[Layer]
    heads: int
    kv_heads: int
    head_size: int
    trained_length: int
    eps: float
    attention_scale: float
    pairs_neighbours: bool = False  # else rope pairs a feature with one half a head further on
    uses_gelu: bool = False  # else SiLU
    embedding_scale: float = 1.0
    logit_cap: float | None = None
    chosen_experts: int = 0
    normalises_experts: bool = True

    @property
    def vocabulary(self) -> int:
        return len(self.weight("token_embd.weight").data)

    def weight(self, name: str) -> Weight:
        if name not in self.weights:
            raise FileError(f"the tensor {name!r} is missing")
        return self.weights[name]


class Settings:
    """A file's settings. It remembers which were read, so that none is ignored."""

    def __init__(self, values: Mapping[str, Any], defaults: Mapping[str, Any] = {}) -> None:
        self._values, self._defaults, self._read = values, defaults, set[str]()

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        value = self._values.get(name, self._defaults.get(name))
        return default if value is None else value

    def count(self, name: str, default: int | None = None) -> int:
        """A setting that must be a positive integer."""
        value = self.get(name, default)
        if type(value) is not int or value < 1:
            raise FileError(f"the setting {name!r} must be a positive integer, not {value!r:.60}")
        return value

    def choice(self, name: str, known: Collection[Any], default: Any = None) -> Any:
        """A setting that must be one of these."""
        if (value := self.get(name, default)) not in known:
            raise UnsupportedError(f"{name} is {value!r:.60}, and wgvk knows {list(known)}")
        return value

    def refuse_unread(self) -> None:
        """An unread setting passes only if it is off."""
        unread = (x for x in self._values.items() if x[0] not in self._read)
        refuse_unknown("setting", (name for name, x in unread if x is not None and x is not False))


def refuse_unknown(kind: str, names: Iterable[str]) -> None:
    if unknown := sorted(names):
        listed = ", ".join(f"{name!r:.80}" for name in unknown[:4]) + ", ..." * (len(unknown) > 4)
        raise UnsupportedError(f"wgvk does not understand the {kind} {listed}")


def split_fused_projections(
    weights: Mapping[str, Weight], query_rows: int, key_rows: int
) -> dict[str, Weight]:
    """Phi-3 stores queries, keys and values as one tensor, and likewise `ffn_gate` and `ffn_up`."""
    result = dict(weights)
    for name, weight in weights.items():
        if ".attn_qkv." in name:
            names = [name.replace("qkv", part) for part in "qkv"]
            parts = result.pop(name).split(query_rows, query_rows + key_rows)
        elif ".ffn_up." in name:
            names, parts = [name.replace("up", "gate"), name], weight.split(len(weight.data) // 2)
        else:
            continue
        result.update(zip(names, parts, strict=True))
    return result
