"""Sliding windows as views, for convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from wgvk.codegen.operands import Number, Operand
from wgvk.errors import ArgumentError
from wgvk.layout.guards import require_at_most
from wgvk.layout.symbolic import Size, Sizes, ceil_div, maximum, minimum
from wgvk.ops.images.spatial import per_dim

Ints = Sequence[int] | int


@dataclass(frozen=True)
class Window:
    """How a window slides along one dim."""

    size: int
    stride: int
    padding: int
    dilation: int

    @property
    def reach(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def count(self, length: Size, ceil_mode: bool = False) -> Size:
        """How many positions it takes along a dim of this length."""
        room = length + 2 * self.padding - self.reach + (self.stride - 1) * ceil_mode
        message = (
            f"a window of {self.reach} does not fit a size of {length} padded by {self.padding}"
        )
        require_at_most(0, room, message)
        count = room // self.stride + 1
        if ceil_mode:  # the last window must start before the padding does
            return minimum(count, ceil_div(length + self.padding, self.stride))
        return count

    def span(self, count: Size, extra: int) -> Size:
        """The length along which it takes `count` positions and has `extra` elements to spare."""
        if not 0 <= extra < max(self.stride, self.dilation):
            raise ArgumentError(f"an output padding of {extra} is not below the stride or dilation")
        length = (count - 1) * self.stride + self.reach - 2 * self.padding + extra
        message = f"a size of {count} leaves no output after a padding of {self.padding}"
        require_at_most(1, minimum(count, length), message)
        return length

    def padded(self, x: Operand, dim: int, count: Size, fill: Number) -> Operand:
        """`x` with `dim` padded for `count` positions."""
        missing = (count - 1) * self.stride + self.reach - self.padding - x.sizes[dim]
        return x.pad(dim, self.padding, maximum(missing, 0), fill)


def make_windows(
    rank: int, size: Sequence[Size] | int, stride: Ints, padding: Ints, dilation: Ints
) -> list[Window]:
    """One window per spatial dim. A single number stands for all of them."""
    columns = []
    arguments = {"kernel size": size, "stride": stride, "padding": padding, "dilation": dilation}
    for name, given in arguments.items():
        values = [int(value) for value in per_dim(rank, given, name)]
        if min(values) < (name != "padding"):
            raise ArgumentError(f"{given} is too small a {name}")
        columns.append(values)
    return [Window(*row) for row in zip(*columns, strict=True)]


def unfold(
    x: Operand, first_dim: int, windows: Sequence[Window], counts: Sizes, fill: Number = 0
) -> Operand:
    """Replaces the dims from `first_dim` on by all windows' positions, then all their elements."""
    rank, end = len(windows), first_dim + len(windows)
    for dim, (window, count) in enumerate(zip(windows, counts, strict=True), first_dim):
        x = window.padded(x, dim, count, fill)

    def locate(index: Sizes) -> Sizes:
        steps = zip(windows, index[first_dim:end], index[end : end + rank], strict=True)
        spatial = (at * w.stride + tap * w.dilation for w, at, tap in steps)
        return (*index[:first_dim], *spatial, *index[end + rank :])

    sizes = (*x.sizes[:first_dim], *counts, *(w.size for w in windows), *x.sizes[end:])
    return x.view(sizes, locate)
