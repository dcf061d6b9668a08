"""The gradients of pooling: each input adds up its shares of the windows that cover it."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from wgvk.codegen.operands import IndexValue, Operand, replaced
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.symbolic import Size, Sizes, ceil_div, flatten, is_less, maximum, minimum
from wgvk.ops.images.pooling import adaptive_windows, divisors, slide
from wgvk.ops.images.spatial import first_spatial_dim
from wgvk.ops.images.windows import Ints, Window
from wgvk.ops.kernels.reduce import reduce
from wgvk.ops.pointwise import div, eq, where
from wgvk.ops.promotion import require_floats, widened
from wgvk.ops.registry import operator
from wgvk.ops.views import require_sizes

# Rearranges a value per window into the input's sizes, followed by dims that list the windows
# that cover each input. Zeros fill up the short lists.
Spread = Callable[[Operand], Operand]


def max_pool_backward(
    rank: int,
    grad: Operand,
    x: Operand,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
    indices: Operand,
) -> Operand:
    first, windows, counts = slide(x, rank, kernel_size, stride, padding, dilation, ceil_mode)
    require_sizes(grad, (*x.sizes[:first], *counts))
    return _to_largest(grad, x, indices, rank, partial(_spread_sliding, windows, x.sizes))


def adaptive_max_pool_backward(rank: int, grad: Operand, x: Operand, indices: Operand) -> Operand:
    _require_same_planes(grad, x, rank)
    return _to_largest(grad, x, indices, rank, partial(_spread_adaptive, x.sizes[-rank:]))


def avg_pool_backward(
    rank: int,
    grad: Operand,
    x: Operand,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Operand:
    first, windows, counts = slide(x, rank, kernel_size, stride, padding, 1, ceil_mode)
    require_sizes(grad, (*x.sizes[:first], *counts))
    shares = div(
        _widen(grad), divisors(x, windows, grad.sizes, count_include_pad, divisor_override)
    )
    return _total(_spread_sliding(windows, x.sizes, shares), x)


def adaptive_avg_pool_backward(rank: int, grad: Operand, x: Operand) -> Operand:
    _require_same_planes(grad, x, rank)
    _, _, count = adaptive_windows(x, grad.sizes[-rank:])
    return _total(_spread_adaptive(x.sizes[-rank:], div(_widen(grad), count)), x)


def _require_same_planes(grad: Operand, x: Operand, rank: int) -> None:
    require_sizes(grad, (*x.sizes[: first_spatial_dim(x, rank)], *grad.sizes[-rank:]))


def _widen(grad: Operand) -> Operand:
    require_floats(grad)
    return grad.to(widened(grad.dtype))


def _total(shares: Operand, x: Operand) -> Operand:
    return reduce(shares, range(x.rank, shares.rank), "sum").to(x.dtype)


def _to_largest(grad: Operand, x: Operand, indices: Operand, rank: int, spread: Spread) -> Operand:
    """Each index must lie in its own window, as the forward operator's do."""
    require_sizes(indices, grad.sizes)
    shares, spatial = spread(_widen(grad)), slice(x.rank - rank, x.rank)
    places = IndexValue(shares.sizes, lambda index: flatten(index[spatial], x.sizes[spatial]))
    return _total(where(eq(spread(indices.to(ScalarType.Int)), places), shares, 0), x)


def _spread_adaptive(lengths: Sizes, y: Operand) -> Operand:
    """The windows that cover an input are that input's window when pooling the other way."""
    values, places, _ = adaptive_windows(y, lengths)
    return where(eq(places, -1), 0, values)


def _spread_sliding(windows: Sequence[Window], sizes: Sizes, y: Operand) -> Operand:
    for dim, window in enumerate(windows, len(sizes) - len(windows)):
        y = _spread_along(y, dim, window, sizes[dim])
    return y


def _spread_along(y: Operand, dim: int, window: Window, length: Size) -> Operand:
    """If stride and dilation share a factor, inputs that no window reaches get some too."""
    spacing, count = math.gcd(window.stride, window.dilation), y.sizes[dim]
    period, step = window.stride // spacing, window.dilation // spacing
    most = minimum(ceil_div(window.size, period), ceil_div(count, step))

    def locate(index: Sizes) -> Sizes:
        at = index[dim] + window.padding
        start = maximum(at + window.stride - window.reach, 0) // window.stride
        end = minimum(at // window.stride + 1, count)
        # Of the windows in that range, every `step`-th has an element here rather than a hole.
        hit = at // spacing % step * pow(period, -1, step)
        position = start + (hit + step - start % step) % step + index[-1] * step
        return replaced(index[:-1], dim, (position + 1) * is_less(position, end))

    return y.pad(dim, 1, 0).view((*replaced(y.sizes, dim, length), most), locate)


for _rank in (2, 3):
    operator(f"aten.max_pool{_rank}d_with_indices_backward")(partial(max_pool_backward, _rank))
    operator(f"aten.adaptive_max_pool{_rank}d_backward")(partial(adaptive_max_pool_backward, _rank))
    operator(f"aten.avg_pool{_rank}d_backward")(partial(avg_pool_backward, _rank))
    operator(f"aten._adaptive_avg_pool{_rank}d_backward")(
        partial(adaptive_avg_pool_backward, _rank)
    )
