"""Notices when the weights that `torch.compile` passes in are no longer those on the GPU."""

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from xxhash import xxh3_64_intdigest

from wgvk.gpu.workers import workers

_C: Any = torch._C
_BYTES_PER_JOB = 1 << 19


class Weights:
    """`steady` are the graph's inputs that can be kept on the GPU as constants."""

    def __init__(self, candidates: Iterable[Node]) -> None:
        self.steady = [node for node in candidates if _is_plain(node.meta.get("val"))]
        self._seen: dict[Node, object] = {}
        self._just_changed: set[Node] = set()

    def have_changed(self, values: Mapping[Node, Any]) -> bool:
        """Whether any has since the last call. One that changes twice running is an input."""
        now = _fingerprints([values[node] for node in self.steady])
        before, self._seen = self._seen, dict(zip(self.steady, now, strict=True))
        changed = {node for node, seen in self._seen.items() if seen != before.get(node, seen)}
        if restless := changed & self._just_changed:
            self.steady = [node for node in self.steady if node not in restless]
        self._just_changed = changed
        return bool(changed)


def _is_plain(example: Any) -> bool:
    is_dense = isinstance(example, torch.Tensor) and example.layout == torch.strided
    return is_dense and example.device.type == "cpu" and all(type(n) is int for n in example.shape)


def _fingerprints(tensors: Sequence[torch.Tensor]) -> list[object]:
    """Each changes when the elements do, even through `.data`, which `_version` does not count.

    A storage is marked copy-on-write after it is hashed, and any write by PyTorch clears the mark.
    """
    storages: list[Any] = [tensor.untyped_storage() for tensor in tensors]
    stale: dict[Any, set[torch.Tensor]] = {}
    for storage, tensor in zip(storages, tensors, strict=True):
        if not (_C._is_cow_tensor(tensor) and hasattr(storage, "wgvk_hash")):
            stale.setdefault(storage, set()).add(tensor)
    for (storage, users), hashed in zip(stale.items(), _hashes(list(stale)), strict=True):
        storage.wgvk_hash = hashed
        _mark(storage, users)
    return [(s.wgvk_hash, x.storage_offset()) for s, x in zip(storages, tensors, strict=True)]


def _mark(storage: Any, users: set[Any]) -> None:
    """Unless another library could write unseen, or a file or an array owns the memory."""
    # An array from `numpy()` or DLPack holds one more tensor on the storage, or else one of these,
    # if that needs no gradient.
    is_private = _C._storage_Use_Count(storage._cdata) <= 1 + len(users)
    is_private &= all(x.requires_grad or x._use_count() == 1 for x in users)
    if is_private and not hasattr(storage, "wgvk_is_borrowed"):
        try:
            torch._lazy_clone(users.pop().detach())
        except RuntimeError:
            storage.wgvk_is_borrowed = True


def _hashes(storages: Sequence[Any]) -> list[int]:
    """Large storages are left to other threads."""
    views = [(ctypes.c_byte * s.nbytes()).from_address(s.data_ptr()) for s in storages]
    jobs = {
        at: workers("copy").submit(xxh3_64_intdigest, view)
        for at, view in enumerate(views)
        if len(view) >= _BYTES_PER_JOB
    }
    own = [0 if at in jobs else xxh3_64_intdigest(view) for at, view in enumerate(views)]
    return [jobs[at].result() if at in jobs else hashed for at, hashed in enumerate(own)]
