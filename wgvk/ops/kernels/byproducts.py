"""Small results that a kernel stores beside its main one, such as the mean of each row."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from wgvk.codegen.builder import Builder
from wgvk.codegen.module import Dispatch
from wgvk.codegen.operands import KernelResult, Operand, Stored

# Each byproduct that is wanted: its number, and where it goes.
type Wanted = Sequence[tuple[int, Operand]]
type Launch = Callable[[Wanted], None]


class _Launched(NamedTuple):
    dispatch: Dispatch
    launch: Launch
    wanted: Wanted


class Byproducts:
    """The byproducts of one call of an operator.

    A kernel does not know who will read them, so it is dispatched without. When one is asked for
    straight afterwards, that dispatch gives way to one that stores it too.
    """

    def __init__(self) -> None:
        self._latest: _Launched | None = None

    def dispatch(self, builder: Builder, name: str, launch: Launch, wanted: Wanted = ()) -> None:
        """Calls `launch`, which dispatches the kernel of this name."""
        dispatches, count = builder.schedule.dispatches, len(builder.schedule.dispatches)
        launch(wanted)
        is_last = len(dispatches) > count and dispatches[-1].name == name
        self._latest = _Launched(dispatches[-1], launch, wanted) if is_last else None

    def result(self, number: int, apart: Operand) -> Operand:
        """A byproduct. `apart` is the same by kernels of its own, for where it comes too late."""

        def emit(builder: Builder, target: Operand) -> None:
            latest, dispatches = self._latest, builder.schedule.dispatches
            is_next = latest and dispatches and dispatches[-1] is latest.dispatch
            if latest and is_next and _can_store_too(builder, latest.dispatch, target):
                wanted = [*latest.wanted, (number, target)]
                self.dispatch(builder, dispatches.pop().name, latest.launch, wanted)
            else:
                builder.assign(target, apart)

        return KernelResult(apart.sizes, apart.dtype, emit)


def _can_store_too(builder: Builder, dispatch: Dispatch, target: Operand) -> bool:
    """A target may read other tensors, which must not be the kernel's own results."""
    stack, seen = [target], set[Operand]()
    while stack:
        if (operand := stack.pop()) not in seen:
            seen.add(operand)
            stack += operand.inputs
    slots = {x.slot for x in seen if isinstance(x, Stored)}
    return (
        builder.can_store(target, None)
        and sum(isinstance(x, KernelResult) for x in seen) <= 1
        and slots.isdisjoint(slot for _, slot, _ in dispatch.windows)
        and len(dispatch.windows) + len(slots) < builder.traits.buffer_bindings
    )
