"""What the methods of one model share on the GPU: its weights and its state."""

from collections.abc import Iterable, Sequence

import numpy as np

from wgvk.codegen.placement import place
from wgvk.compiler.program import Program
from wgvk.files import require_unchanged
from wgvk.gpu.context import Context
from wgvk.gpu.memory import Allocation
from wgvk.graph.constants import Constants
from wgvk.layout.dtypes import Array, ScalarType
from wgvk.tensor.copy import download, upload
from wgvk.tensor.host import HostTensor
from wgvk.tensor.vtensor import vTensor


class Residents:
    """A state is known by the array that holds its first contents."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.constants = Constants(context)
        self._states: dict[int, tuple[HostTensor, vTensor]] = {}

    def state(self, first: Array, dtype: ScalarType) -> vTensor:
        """The tensor that holds a state."""
        if id(first) not in self._states:
            meta = place(
                first.shape, dtype, first.ndim - 1 if first.ndim else None, self.context.traits
            )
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
