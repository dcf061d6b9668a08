"""Notices when the weights that `torch.compile` passes in are no longer those on the GPU."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.fx import Node

_WORDS_PER_SUM = 256


class Weights:
    """`steady` are the graph's inputs that can be kept on the GPU as constants."""

    def __init__(self, candidates: Iterable[Node]) -> None:
        self.steady = [node for node in candidates if _is_plain(node.meta.get("val"))]
        self._seen: dict[Node, object] = {}
        self._just_changed: set[Node] = set()

    def have_changed(self, values: Mapping[Node, Any]) -> bool:
        """Whether any has since the last call. One that changes twice running is an input."""
        before, self._seen = self._seen, {node: _fingerprint(values[node]) for node in self.steady}
        changed = {node for node, seen in self._seen.items() if seen != before.get(node, seen)}
        if restless := changed & self._just_changed:
            self.steady = [node for node in self.steady if node not in restless]
        self._just_changed = changed
        return bool(changed)


def _is_plain(example: Any) -> bool:
    is_dense = isinstance(example, torch.Tensor) and example.layout == torch.strided
    return is_dense and example.device.type == "cpu" and all(type(n) is int for n in example.shape)


def _fingerprint(tensor: torch.Tensor) -> object:
    """Changes when the elements do, even through `.data`, which `_version` does not count.

    A storage is marked copy-on-write after its checksum is taken, and any write clears the mark.
    One that a file or NumPy shares cannot be marked, and is read again on every call.
    """
    storage: Any = tensor.untyped_storage()
    if not storage.resizable():
        return _checksum(tensor)
    is_marked = torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]
    if not (is_marked and hasattr(storage, "wgvk_checksum")):
        storage.wgvk_checksum = _checksum(torch.empty(0, dtype=torch.uint8).set_(storage))
        torch._lazy_clone(tensor.detach())
    return storage.wgvk_checksum, tensor.storage_offset()


def _checksum(tensor: torch.Tensor) -> int:
    raw = tensor.detach().reshape(-1).view(torch.uint8)
    start = -raw.storage_offset() % 4
    end = start + max(len(raw) - start, 0) // (4 * _WORDS_PER_SUM) * 4 * _WORDS_PER_SUM
    parts = [raw[:start], raw[end:]]
    if end > start:
        words = raw[start:end].view(torch.int32).view(-1, _WORDS_PER_SUM)
        parts.append(words.sum(1, dtype=torch.int32).view(torch.uint8))
    return hash(torch.cat(parts).numpy().tobytes())
