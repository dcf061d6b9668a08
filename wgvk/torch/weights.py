"""Notices when the weights that `torch.compile` passes in are no longer those on the GPU."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.fx import Node

from wgvk.layout.dtypes import Array

_SAMPLES = 61


class Weights:
    """`steady` are the graph's inputs that can be kept on the GPU as constants."""

    def __init__(self, candidates: Iterable[Node]) -> None:
        self.steady = [node for node in candidates if _is_plain(node.meta.get("val"))]
        self._seen: dict[Node, tuple[Array, tuple[int, int, bytes]]] = {}
        self._just_changed: set[Node] = set()

    def have_changed(self, values: Mapping[Node, Any]) -> bool:
        """Whether any has since the last call. One that changes twice running is an input."""
        changed, is_first = set[Node](), not self._seen
        for node in self.steady:
            tensor, (sample, fingerprint) = values[node], self._seen.get(node, (None, None))
            if sample is None or fingerprint != _fingerprint(tensor, sample):
                sample = _sample(tensor)
                self._seen[node] = sample, _fingerprint(tensor, sample)
                changed.add(node)
        if restless := changed & self._just_changed:
            self.steady = [node for node in self.steady if node not in restless]
        self._just_changed = set() if is_first else changed
        return bool(changed)


def _is_plain(example: Any) -> bool:
    is_dense = isinstance(example, torch.Tensor) and example.layout == torch.strided
    return is_dense and example.device.type == "cpu" and all(type(n) is int for n in example.shape)


def _sample(tensor: torch.Tensor) -> Array:
    """A view of a few of its bytes. A change through `.data` does not count in `_version`."""
    raw: Array = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
    return raw[:: raw.size // (4 * _SAMPLES) * 4 + 1]


def _fingerprint(tensor: torch.Tensor, sample: Array) -> tuple[int, int, bytes]:
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version, sample.tobytes()
