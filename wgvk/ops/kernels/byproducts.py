"""Small results that a kernel stores beside its main one, such as the mean of each row."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from wgvk.codegen.builder import Builder, KernelArgument
from wgvk.codegen.module import Dispatch
from wgvk.codegen.operands import KernelResult, Operand, Stored
from wgvk.codegen.traversal import traverse
from wgvk.layout.symbolic import ceil_div

# Each byproduct that is wanted: its number, and where it goes.
type Wanted = Sequence[tuple[int, Operand]]
type Launch = Callable[[Wanted], None]

_WORKGROUP = 64


class _Launched(NamedTuple):
    dispatch: Dispatch
    launch: Launch
    wanted: Wanted


class Byproducts:
    """The byproducts of one call of an operator.

    A kernel does not know who will read them, so it is dispatched without. When one is asked for
    straight afterwards, that dispatch gives way to one that stores it too.

    Args:
        apart: Each of them as computed without that kernel, for where it is too late. They have
            equally many elements, and share an elementwise kernel then.
    """

    def __init__(self, *apart: Operand) -> None:
        self._apart = apart
        self._latest: _Launched | None = None
        self.results = [
            KernelResult(x.sizes, x.dtype, partial(self._emit, number))
            for number, x in enumerate(apart)
        ]

    def dispatch(self, builder: Builder, name: str, launch: Launch, wanted: Wanted = ()) -> None:
        """Calls `launch`, which dispatches the kernel of this name."""
        dispatches, count = builder.schedule.dispatches, len(builder.schedule.dispatches)
        launch(wanted)
        is_last = len(dispatches) > count and dispatches[-1].name == name
        self._latest = _Launched(dispatches[-1], launch, wanted) if is_last else None

    def _emit(self, number: int, builder: Builder, target: Operand) -> None:
        latest, dispatches, apart = self._latest, builder.schedule.dispatches, self._apart[number]
        is_next = latest and dispatches and dispatches[-1] is latest.dispatch
        if latest and is_next and _can_store_too(builder, latest.dispatch, target, apart):
            wanted = [*latest.wanted, (number, target)]
            self.dispatch(builder, dispatches.pop().name, latest.launch, wanted)
        elif len(self._apart) == 1:
            builder.assign(target, apart)
        else:
            self.dispatch(builder, "totals", partial(self._map, builder), [(number, target)])

    def _map(self, builder: Builder, wanted: Wanted) -> None:
        pairs = [(y.reshape(y.numel), self._apart[at].reshape(y.numel)) for at, y in wanted]
        plan = traverse(*pairs[0])
        builder.dispatch(
            "elementwise/map.wgsl",
            "totals",
            reads={f"x{n}": KernelArgument(x, 0) for n, (_, x) in enumerate(pairs)},
            writes={f"y{n}": KernelArgument(y, 0) for n, (y, _) in enumerate(pairs)},
            groups=ceil_div(plan.items, _WORKGROUP),
            workgroup=_WORKGROUP,
            plan=plan,
            results=range(len(pairs)),
            stops_at_fault=builder.maps_stop_at_fault,
        )


def _can_store_too(builder: Builder, dispatch: Dispatch, target: Operand, apart: Operand) -> bool:
    """A target may read other tensors, which must not be the kernel's own results."""
    tensors = _tensors(target)
    slots = {x.slot for x in tensors if isinstance(x, Stored)}
    bindings = len(dispatch.windows) + len(slots) + len(_tensors(apart))
    return (
        builder.can_store(target, None)
        and sum(isinstance(x, KernelResult) for x in tensors) <= 1
        and slots.isdisjoint(slot for _, slot, _ in dispatch.windows)
        and bindings < builder.traits.buffer_bindings
    )


def _tensors(operand: Operand) -> set[Operand]:
    stack, seen = [operand], set[Operand]()
    while stack:
        if (operand := stack.pop()) not in seen:
            seen.add(operand)
            stack += operand.inputs
    return {x for x in seen if isinstance(x, Stored | KernelResult)}
