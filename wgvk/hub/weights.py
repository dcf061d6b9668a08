"""Maps a folder's safetensors files, and gives the weights a Decoder's names."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from wgvk.decoder.description import Weight
from wgvk.errors import FileError, UnsupportedError
from wgvk.files import cache_folder, map_file
from wgvk.hub.folder import read_json
from wgvk.layout.dtypes import Array
from wgvk.model.archive import map_tensors
from wgvk.ops.quantized.blocks import FLOATS

_PARTS = {
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "down",
    "w1": "gate",
    "w3": "up",
    "w2": "down",
}
_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "qkv")},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{theirs}": f"ffn_{ours}" for theirs, ours in _PARTS.items()},
    **{f"mlp.shared_expert.{theirs}": f"ffn_{ours}_shexp" for theirs, ours in _PARTS.items()},
    "mlp.gate_up_proj": "ffn_up",
    "mlp.gate": "ffn_gate_inp",
    "block_sparse_moe.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
_GEMMA_NAMES = _NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_NAME = re.compile(r"(?:model\.|language_model\.)*(?:layers\.(\d+)\.)?(.*)\.(weight|bias)")
_EXPERT = re.compile(rf"(?:mlp|block_sparse_moe)\.experts\.(\d+)\.({'|'.join(_PARTS)})")
_NOT_FOR_TEXT = re.compile(
    r"(model\.)?(vision_tower|multi_modal_projector)\.|.*rotary_emb\.inv_freq"
)


def read_weights(folder: Path, is_gemma: bool) -> dict[str, Weight]:
    """One whose name is unknown keeps it, so that it is refused under that."""
    names, weights = _GEMMA_NAMES if is_gemma else _NAMES, dict[str, Weight]()
    experts = defaultdict[str, dict[int, Weight]](dict)
    for theirs, (array, dtype) in _tensors(folder):
        if dtype not in FLOATS:
            raise UnsupportedError(
                f"the tensor {theirs!r} is {dtype}; use a GGUF file for quantized weights"
            )
        weight, match = Weight(array, dtype), _NAME.fullmatch(theirs)
        layer, stem, kind = match.groups() if match else ("", "", "")
        prefix = f"blk.{layer}." if layer else ""
        if expert := _EXPERT.fullmatch(stem):
            experts[f"{prefix}ffn_{_PARTS[expert[2]]}_exps.{kind}"][int(expert[1])] = weight
        elif stem not in names:
            weights[theirs] = weight
        elif is_gemma and "norm" in stem:  # its gains are stored less 1
            weights[f"{prefix}{names[stem]}.{kind}"] = Weight(weight.as_floats() + 1)
        else:
            weights[f"{prefix}{names[stem]}.{kind}"] = weight
    stacks = {name: _stacked([x[n] for n in range(len(x))]) for name, x in experts.items()}
    return weights | stacks


def _tensors(folder: Path) -> Iterator[tuple[str, tuple[Array, str]]]:
    index = read_json(folder / "model.safetensors.index.json").get("weight_map")
    if not index and not (folder / "model.safetensors").exists():
        raise FileError("it has no model.safetensors; save the model again with transformers")
    for file in sorted(set(index.values()) if index else ["model.safetensors"]):
        path = folder / Path(file).name
        tensors = map_tensors(path, map_file(path))[1]
        yield from (item for item in tensors.items() if not _NOT_FOR_TEXT.match(item[0]))


def _stacked(experts: Sequence[Weight]) -> Weight:
    """Joins them in a nameless file, since all experts together may outgrow the host's memory."""
    first = experts[0].data
    if any((x.format, x.data.shape) != (experts[0].format, first.shape) for x in experts):
        raise FileError("the experts of a layer differ in their sizes or dtypes")
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache_folder()) as file:
        for expert in experts:
            file.write(expert.data.data)
        file.flush()
        stack = np.memmap(file, first.dtype, "r").reshape(-1, first.shape[-1])
    return experts[0]._replace(data=np.asarray(stack))
