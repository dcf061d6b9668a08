"""The Executable of one eager call, or of a few that are fused."""

from collections.abc import Callable, Sequence

from wgvk.codegen.builder import Builder
from wgvk.errors import UnsupportedError
from wgvk.layout.symbolic import Symbols
from wgvk.runtime.allocation import Allocation
from wgvk.runtime.executable import Executable
from wgvk.runtime.prepack import Prepack
from wgvk.torch.memory import Layouts, Memory


class EagerExecutable(Executable):
    """Has kernels that many shapes share, and keeps a weight's packed copies with its Memory.

    Args:
        first_slot: The slots below this one are the inputs' and the results'.
        weight: The slot of the input that is worth keeping packed.
    """

    def __init__(
        self, layouts: Layouts, first_slot: int, weight: int, build: Callable[[Builder], None]
    ) -> None:
        context = layouts.context
        try:
            build(builder := Builder(context.traits, Symbols(), first_slot, generic=True))
        except UnsupportedError:  # it may have more sizes than uniforms can hold
            build(builder := Builder(context.traits, Symbols(), first_slot))
        schedule, self.weight, self._allocate = builder.schedule, weight, layouts.allocate
        super().__init__(context, schedule, [*schedule.packed, *range(first_slot)])
        self._prepack = Prepack(context, schedule) if schedule.packed else None

    def memory(self, memories: Sequence[Memory]) -> list[Allocation]:
        """That of a run on these inputs and results. It packs the weight if it has to."""
        allocations = [memory.allocation for memory in memories]
        if not self._prepack:
            return allocations
        weight = memories[self.weight]
        weight.packed = weight.packed or {}
        packed = self._prepack({self.weight: weight.allocation}, weight.packed, self._allocate)
        return [*packed.values(), *allocations]
