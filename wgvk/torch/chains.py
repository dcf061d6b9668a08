"""Holds a product back, so that the elementwise operators after it can run in its stores.

A convolution, its batch norm, a residual and an activation then take one kernel. That is possible
wherever the results in between have been dropped by the time that something else is queued.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from weakref import ref

from wgvk.shaders.operands import Operand, Stored
from wgvk.torch.plans import Plan
from wgvk.torch.pool import Memory, Pool
from wgvk.torch.work import Work

_MOST_LINKS = 6

# A plan, and which of its inputs is the result before it; -1 for none.
Link = tuple[Plan, int]
Launch = Callable[[tuple[Link, ...], list[Memory]], None]


class _Step(NamedTuple):
    link: Link
    other_inputs: list[Memory]
    result: ref[Memory]


class Chain:
    """Calling it queues the operators. It keeps their inputs, but none of their results, alive.

    Args:
        memories: The plan's inputs, then its result.
        reserved: Scratch memory that is set aside for the plan until it is queued.
    """

    def __init__(
        self, launch: Launch, plan: Plan, memories: list[Memory], reserved: list[Memory]
    ) -> None:
        self._launch, self._reserved = launch, reserved
        self._steps = [_Step((plan, -1), memories[:-1], ref(memories[-1]))]

    def extend(self, plan: Plan, memories: list[Memory]) -> bool:
        """Takes an operator that reads the last result, unless it would repeat its elements."""
        tail, (*inputs, result) = self._steps[-1].result(), memories
        if tail is None or tail not in inputs or len(self._steps) == _MOST_LINKS:
            return False
        if tail.layout.meta.numel != result.layout.meta.numel:
            return False
        del inputs[at := inputs.index(tail)]
        self._steps.append(_Step((plan, at), inputs, ref(result)))
        return True

    def __call__(self) -> None:
        self._reserved.clear()
        links: list[Link] = []
        memories: list[Memory] = []
        stored: Memory | None = None
        for step in self._steps:
            (plan, at), inputs, result = step
            if stored:
                inputs, at = [*inputs[:at], stored, *inputs[at:]], -1
            links.append((plan, at))
            memories += inputs
            if (stored := result()) or step is self._steps[-1]:
                self._launch(tuple(links), [*memories, stored or Memory(plan.layouts[0])])
                links, memories = [], []


def fuse(links: Sequence[Link], pool: Pool) -> Work:
    """Its inputs are those of each plan in turn, without the results in between."""
    slot, values = 0, list[Operand]()
    for plan, carried in links:
        inputs: list[Operand] = []
        for at, own in enumerate(plan.inputs):
            inputs.append(values[-1] if at == carried else Stored(slot, own.meta, own.is_constant))
            slot += at != carried
        values.append(plan.contents(inputs))
    pairs, first = [(Stored(slot, plan.layouts[0].meta), values[-1])], links[0][0]
    return Work(pool, slot + 1, first.work.weight, lambda b: b.assign_all(pairs, set(), first.name))


def unfused(links: Sequence[Link], memories: list[Memory]) -> Iterator[tuple[Work, list[Memory]]]:
    """Each plan's own work and memories, given those of the fused work."""
    remaining, results = iter(memories), list[Memory]()
    for at, (plan, carried) in enumerate(links, 1):
        inputs = [
            results.pop() if k == carried else next(remaining) for k in range(len(plan.inputs))
        ]
        results.append(next(remaining) if at == len(links) else Memory(plan.layouts[0]))
        yield plan.work, inputs + results
