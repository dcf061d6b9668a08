"""The memory plan: which of a schedule's scratch tensors take turns in one buffer or texture."""

from bisect import bisect, insort
from collections.abc import Mapping
from typing import NamedTuple

from wgvk.codegen.schedule import Schedule
from wgvk.gpu.allocator import Room, best_fit
from wgvk.layout.meta import TensorMeta
from wgvk.layout.symbolic import Symbols


class Lifetime(NamedTuple):
    """The first and the last dispatch that bind a slot."""

    first: int
    last: int


def lifetimes(schedule: Schedule) -> dict[int, Lifetime]:
    found: dict[int, Lifetime] = {}
    for at, dispatch in enumerate(schedule.dispatches):
        for _, slot, _ in dispatch.windows:
            found[slot] = Lifetime(found[slot].first if slot in found else at, at)
    return found


def plan_memory(
    scratch: Mapping[int, TensorMeta], lives: Mapping[int, Lifetime], examples: Symbols
) -> list[list[int]]:
    """The slots of each block. Each tensor, the largest first, takes the best fit that is free."""
    needs = {x: Room.of(meta, examples) for x, meta in scratch.items() if x in lives}
    rooms, busy, slots = list[Room](), list[list[Lifetime]](), list[list[int]]()
    for slot in sorted(needs, key=lambda slot: -needs[slot].nbytes):
        life, need = lives[slot], needs[slot]
        index = best_fit(((k, x) for k, x in enumerate(rooms) if _is_free(busy[k], life)), need)
        if index is None:
            index, rooms, busy, slots = len(rooms), [*rooms, need], [*busy, []], [*slots, []]
        rooms[index] = rooms[index].grown_for(need)
        insort(busy[index], life)
        slots[index].append(slot)
    return slots


def _is_free(taken: list[Lifetime], lifetime: Lifetime) -> bool:
    at = bisect(taken, lifetime.last, key=lambda other: other.first)
    return not at or taken[at - 1].last < lifetime.first
