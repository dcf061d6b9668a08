"""The filters that resizing and grid sampling weigh their neighbours with."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from wgvk.codegen.operands import Operand
from wgvk.ops.pointwise import add, mul
from wgvk.ops.promotion import pointwise


class Filter(NamedTuple):
    """A function of the distance, as in Pointwise, that is 0 from `taps / 2` on."""

    taps: int
    code: str

    def __call__(self, distance: Operand) -> Operand:
        return pointwise(self.code, distance)

    def neighbours(self, coordinate: Operand) -> list[tuple[Operand, Operand]]:
        """The whole numbers around a coordinate, still as floats, each with its weight."""
        below = pointwise("floor({0})", coordinate)
        offset = pointwise("{0} - {1}", below, coordinate)
        steps = range(1 - self.taps // 2, 1 + self.taps // 2)
        return [(add(below, step), self(add(offset, step))) for step in steps]


LINEAR = Filter(2, "{fn.resampling.triangle}({0})")
CUBIC = Filter(4, "{fn.resampling.cubic}({0}, -0.75)")
CATMULL_ROM = Filter(4, "{fn.resampling.cubic}({0}, -0.5)")


def blend(
    neighbours: Sequence[Sequence[tuple[Operand, Operand]]],
    fetch: Callable[[Sequence[Operand]], Operand],
    chosen: Sequence[Operand] = (),
) -> Operand:
    """The weighted sum of `fetch(places)` over each choice of one (place, weight) per dim."""
    if len(chosen) == len(neighbours):
        return fetch(chosen)
    choices = neighbours[len(chosen)]
    return reduce(add, (mul(blend(neighbours, fetch, [*chosen, at]), w) for at, w in choices))
