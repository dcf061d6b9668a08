"""Holds a matmul or a convolution back, so that elementwise operators can join its stores.

A convolution, its batch norm, a residual and an activation then take one kernel. That is possible
wherever the results in between have been dropped by the time that something else is queued.
"""

from collections.abc import Callable, Iterator, Sequence
from weakref import ref

from wgvk.codegen.operands import Operand, Stored
from wgvk.torch.eager_executable import EagerExecutable
from wgvk.torch.memory import Layouts, Memory
from wgvk.torch.plans import Plan

_MOST_LINKS = 6

# A plan, and which of its inputs is the result before it; -1 for none.
Link = tuple[Plan, int]
LaunchChain = Callable[[tuple[Link, ...], list[Memory]], None]


class Chain:
    """Calling it queues the operators. It keeps their inputs, but none of their results, alive.

    Args:
        memories: The plan's inputs, then its result.
    """

    __slots__ = ("_inputs", "_launch", "_links", "_results")

    def __init__(self, launch: LaunchChain, plan: Plan, memories: list[Memory]) -> None:
        self._launch = launch
        self._links: tuple[Link, ...] = ((plan, -1),)
        self._results = [ref(memories[-1])]
        self._inputs = memories[:-1]  # of each link in turn, without the results in between

    def extend(self, plan: Plan, memories: list[Memory]) -> bool:
        """Takes an operator that reads the last result, unless it would repeat its elements."""
        tail, links = self._results[-1](), self._links
        if tail not in memories or plan.numel != links[0][0].numel or len(links) == _MOST_LINKS:
            return False
        at = memories.index(tail)
        self._links += ((plan, at),)
        self._results.append(ref(memories[-1]))
        self._inputs += memories[:at] + memories[at + 1 : -1]
        return True

    def __call__(self) -> None:
        *between, last = [result() for result in self._results]
        last = last or Memory(self._links[-1][0].layouts[0])  # a dropped result is still computed
        if any(between):
            for links, memories in _cut(self._links, self._inputs, [*between, last]):
                self._launch(links, memories)
        else:
            self._launch(self._links, [*self._inputs, last])


def fuse(links: Sequence[Link], layouts: Layouts) -> EagerExecutable:
    """Its inputs are those of each plan in turn, without the results in between."""
    slot, values = 0, list[Operand]()
    for plan, carried in links:
        inputs: list[Operand] = []
        for at, own in enumerate(plan.inputs):
            inputs.append(values[-1] if at == carried else Stored(slot, own.meta, own.is_constant))
            slot += at != carried
        values.append(plan.contents(inputs))
    pairs, first = [(Stored(slot, plan.layouts[0].meta), values[-1])], links[0][0]
    return EagerExecutable(
        layouts, slot + 1, first.executable.weight, lambda b: b.assign_all(pairs, set(), first.name)
    )


def unfused(
    links: Sequence[Link], memories: list[Memory]
) -> Iterator[tuple[EagerExecutable, list[Memory]]]:
    """Each plan's own work and memories, given those of the fused work."""
    between = (Memory(plan.layouts[0]) for plan, _ in links[:-1])
    for ((plan, _),), own in _cut(links, memories[:-1], [*between, memories[-1]]):
        yield plan.executable, own


def _cut(
    links: Sequence[Link], inputs: Sequence[Memory], results: Sequence[Memory | None]
) -> Iterator[tuple[tuple[Link, ...], list[Memory]]]:
    """Shorter chains with their memories, each of which ends in a result that is to be stored."""
    part, memories, remaining = list[Link](), list[Memory](), iter(inputs)
    for (plan, at), before, result in zip(links, [None, *results], results, strict=False):
        own = [next(remaining) for k in range(len(plan.inputs)) if k != at]
        if before:
            own.insert(at, before)
        part.append((plan, -1 if before else at))
        memories += own
        if result:
            yield tuple(part), [*memories, result]
            part, memories = [], []
