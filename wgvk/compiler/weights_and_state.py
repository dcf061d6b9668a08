"""What the methods of one model share on the GPU: its weights and its state."""

from collections.abc import Iterable, Sequence
from weakref import WeakValueDictionary

import numpy as np

from wgvk.compiler.lowering import state_meta
from wgvk.compiler.program import Program, Value
from wgvk.files import require_unchanged
from wgvk.gpu.allocator import Allocator
from wgvk.gpu.context import Context
from wgvk.gpu.staging import Staging
from wgvk.layout.dtypes import Array, ScalarType
from wgvk.locks import Lock
from wgvk.runtime.allocation import Allocation
from wgvk.runtime.host import HostTensor
from wgvk.runtime.prepack import Prepacked
from wgvk.tensor.copy import download, upload
from wgvk.tensor.vtensor import vTensor


class WeightsAndState:
    """The GPU memory of one model. Hold `lock` while starting a run or changing a state.

    A state is known by the array that holds its first contents.

    Args:
        weights: Prepacked constants to share with other models.
        keeps_schedules: Whether schedules go through the cache on disk.
    """

    def __init__(
        self, context: Context, weights: Prepacked | None = None, keeps_schedules: bool = False
    ) -> None:
        self.context, self.keeps_schedules, self.lock = context, keeps_schedules, Lock()
        self.weights: Prepacked = WeakValueDictionary() if weights is None else weights
        self.allocator = Allocator(context.queue, context.traits)
        self.staging = Staging(context.queue.fence)
        self._states: dict[int, tuple[HostTensor, vTensor]] = {}

    def state(self, first: Array, dtype: ScalarType) -> vTensor:
        """The tensor that holds a state."""
        if id(first) not in self._states:
            meta = state_meta(Value(first.shape, dtype), self.context.traits)
            tensor = vTensor.over(Allocation(self.context, meta), meta)
            require_unchanged(first)
            upload(HostTensor(first, dtype), tensor)
            self._states[id(first)] = HostTensor(first, dtype), tensor
        return self._states[id(first)][1]

    def reset(self) -> None:
        """Puts every state back to its first contents."""
        for first, _ in self._states.values():
            require_unchanged(first.array)
        for first, tensor in self._states.values():
            upload(first, tensor)

    def snapshot(self, programs: Iterable[Program]) -> list[Array]:
        """The current contents of the programs' states."""
        tensors = self._states_of(programs)
        arrays = [np.empty(tensor.sizes, tensor.dtype.numpy) for tensor in tensors]
        for tensor, array in zip(tensors, arrays, strict=True):
            download(tensor, HostTensor(array, tensor.dtype))
        return arrays

    def restore(self, programs: Iterable[Program], snapshot: Sequence[Array]) -> None:
        """The inverse of `snapshot`."""
        for tensor, array in zip(self._states_of(programs), snapshot, strict=True):
            upload(HostTensor(array, tensor.dtype), tensor)

    def _states_of(self, programs: Iterable[Program]) -> list[vTensor]:
        states = (state for program in programs for state in program.states.items())
        return list(dict.fromkeys(self.state(first, x.dtype) for x, first in states))
