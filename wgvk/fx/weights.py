"""The weights that `torch.compile` passes in: shared between graphs, and watched for changes."""

import ctypes
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128_digest

from wgvk.gpu.context import Context
from wgvk.gpu.workers import workers
from wgvk.layout.dtypes import Array
from wgvk.runtime.prepack import Prepacked
from wgvk.tensor.torch_device import device_tensors, is_on_device

_BYTES_PER_JOB = 1 << 19
_arrays = weakref.WeakValueDictionary[Hashable, Array]()
_prepacked = weakref.WeakKeyDictionary[Context, Prepacked]()


def interned(array: Array) -> Array:
    """The one copy of these elements, so that the graphs for all shapes prepack them once."""
    elements = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    key = xxh3_128_digest(elements.data), array.shape, array.dtype
    found = _arrays.get(key)
    return _arrays.setdefault(key, np.array(array, order="C")) if found is None else found


def shared_prepacked(context: Context) -> Prepacked:
    """What all graphs have prepacked. An entry lasts as long as a graph uses it."""
    return _prepacked.setdefault(context, weakref.WeakValueDictionary())


def can_watch(tensor: Any) -> bool:
    """Whether a graph's input can be kept on the GPU as a constant."""
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        return False
    return tensor.is_cpu or (is_on_device(tensor) and device_tensors().watch(tensor) is not None)


class Watch:
    """Tells which of some tensors have changed since it was made.

    The device reports its writes. Anything can write to the CPU's memory, so that is hashed.

    Args:
        on_loss: Called when a tensor is freed, or is written on the device.
        is_frozen: The user's promise that no tensor on the CPU changes.
    """

    def __init__(
        self, tensors: Sequence[torch.Tensor], on_loss: Callable[[Any], object], is_frozen: bool
    ) -> None:
        anchors = (x.untyped_storage() if x.is_cpu else device_tensors().watch(x) for x in tensors)
        self._anchors = [weakref.ref(anchor, on_loss) for anchor in anchors]
        self._hashed = [at for at, x in enumerate(tensors) if x.is_cpu and not is_frozen]
        self._hashes = _hashes([tensors[at] for at in self._hashed])

    def lost(self) -> set[int]:
        return {at for at, anchor in enumerate(self._anchors) if anchor() is None}

    def rewritten(self, tensors: Sequence[torch.Tensor]) -> set[int]:
        """Of those on the CPU."""
        now = _hashes([tensors[at] for at in self._hashed])
        return {at for at, a, b in zip(self._hashed, self._hashes, now, strict=True) if a != b}


def _hashes(tensors: Sequence[torch.Tensor]) -> list[bytes]:
    """Of each one's storage. Large ones are left to other threads."""
    spans = [(x.data_ptr(), x.nbytes()) for x in map(torch.Tensor.untyped_storage, tensors)]
    views = {span: (ctypes.c_byte * span[1]).from_address(span[0]) for span in spans}
    jobs = {
        span: workers("copy").submit(xxh3_128_digest, view)
        for span, view in views.items()
        if len(view) >= _BYTES_PER_JOB
    }
    own = {span: xxh3_128_digest(view) for span, view in views.items() if span not in jobs}
    return [jobs[span].result() if span in jobs else own[span] for span in spans]
