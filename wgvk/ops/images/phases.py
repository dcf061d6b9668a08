"""Turns the scatter of a transposed window into a gather, with no zeros between the inputs.

Input `i` adds to output `i * stride + k * dilation - padding` through the window's element `k`.
With stride and dilation coprime, elements that are `stride` apart reach the same outputs, and no
others do. They are the taps of one phase, whose outputs are an ordinary sliding window's.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from wgvk.codegen.operands import Operand
from wgvk.layout.symbolic import Size
from wgvk.ops.images.windows import Window


class PhaseRun(NamedTuple):
    """Consecutive phases that have equally many taps."""

    first: int
    phases: int
    taps: int


class Phases:
    """The phases of `window` along an output dim of this length."""

    def __init__(self, window: Window, length: Size) -> None:
        self.window, self.length = window, length
        # Of every `_spacing` outputs, only the first gets anything.
        self._spacing = math.gcd(window.stride, window.dilation)
        self.count = window.stride // self._spacing
        self._dilation = window.dilation // self._spacing
        # The outputs are made in whole periods of `stride`. Later phases trail the first.
        self._skipped, self._start = divmod(window.padding, window.stride)
        self._periods = (self._start + length - 1) // window.stride + 1
        self._lag = (self.count - 1) * self._dilation // self.count
        self.positions = self._periods + self._lag

    @property
    def runs(self) -> list[PhaseRun]:
        taps, longer = divmod(self.window.size, self.count)
        runs = PhaseRun(0, longer, taps + 1), PhaseRun(longer, self.count - longer, taps)
        return [run for run in runs if run.phases]

    def sliding(self, run: PhaseRun) -> Window:
        """The window over the input that gives a run's outputs. Its padding may be negative."""
        padding = (run.taps - 1) * self._dilation + self._lag - self._skipped
        return Window(run.taps, 1, padding, self._dilation)

    def element(self, run: PhaseRun, phase: Size, tap: Size) -> Size:
        """Which element of the transposed window a tap of `sliding(run)` is."""
        return run.first + phase + (run.taps - 1 - tap) * self.count

    def merge(self, x: Operand, dim: int) -> Operand:
        """Replaces `dim`, the positions, and the next, the phases, by the outputs."""
        before, after = x.sizes[:dim], x.sizes[dim + 2 :]

        def locate(period: Size, offset: Size) -> tuple[Size, Size]:
            phase = offset * pow(self._dilation, -1, self.count) % self.count
            return period + self._lag - phase * self._dilation // self.count, phase

        if self._lag:
            x = x.view(
                (*before, self._periods, self.count, *after),
                lambda i: (*i[:dim], *locate(i[dim], i[dim + 1]), *i[dim + 2 :]),
            )
        x = x.unsqueeze(dim + 2).pad(dim + 2, 0, self._spacing - 1)
        x = x.reshape(*before, self._periods * self.window.stride, *after)
        return x.narrow(dim, self._start, self.length)


def interleave(x: Operand, axes: Sequence[Phases]) -> Operand:
    """Replaces the last dims, all phases and then all positions, by the outputs."""
    first = x.rank - 2 * len(axes)
    for done, axis in enumerate(axes):
        x = axis.merge(x.move(first + len(axes), first + done), first + done)
    return x
