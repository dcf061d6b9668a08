"""Operators that rearrange elements. None has a kernel: each is folded into its reader's loads."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate

from wgvk.codegen.operands import IndexValue, Operand, Overlay, replaced
from wgvk.errors import ArgumentError, OutOfRangeError
from wgvk.layout.guards import require_at_most, require_equal, wrap_dim
from wgvk.layout.meta import as_sizes
from wgvk.layout.symbolic import Size, Sizes, ceil_div, is_less, maximum, minimum, product
from wgvk.ops.kernels.put import patch
from wgvk.ops.pointwise import eq, where
from wgvk.ops.promotion import Scalar, as_operand, promote_types
from wgvk.ops.registry import operator

_END = 1 << 62  # PyTorch writes an open end as the largest int64


def wrap_position(position: Size, size: Size) -> Size:
    """A position that may count from the end, counted from the front."""
    return position + size * is_less(position, 0)


def slice_range(size: Size, start: Size | None, end: Size | None, step: Size) -> tuple[Size, Size]:
    """Where Python's `[start:end:step]` starts, and how many elements it takes."""
    require_at_most(1, step, f"a slice's step must be positive, not {step}")

    def clamped(position: Size | None, default: Size) -> Size:
        if position is None:
            return default
        if isinstance(position, int) and position >= _END:
            return size
        return minimum(maximum(wrap_position(position, size), 0), size)

    first = clamped(start, 0)
    return first, ceil_div(maximum(clamped(end, size) - first, 0), step)


def require_sizes(x: Operand, sizes: Sequence[Size]) -> None:
    """Refuses a tensor of other sizes, even one that would broadcast."""
    message = f"needs a tensor of sizes {list(sizes)}, not {x}"
    require_equal(x.rank, len(sizes), message)
    for size, wanted in zip(x.sizes, sizes, strict=True):
        require_equal(size, wanted, message)


@operator("aten.view", "aten.view_copy", "aten._unsafe_view", "aten.reshape", only_moves=True)
def view(x: Operand, size: Sequence[Size]) -> Operand:
    message = f"cannot view sizes {list(x.sizes)} as {list(size)}"
    known = [s for s in size if s != -1]
    if len(size) - len(known) > 1 or (len(known) < len(size) and product(known) == 0):
        raise ArgumentError(message)
    sizes = [x.numel // product(known) if s == -1 else s for s in size]
    for s in sizes:
        require_at_most(0, s, message)
    require_equal(product(sizes), x.numel, message)
    return x.reshape(*sizes)


@operator("aten.permute", "aten.permute_copy", only_moves=True)
def permute(x: Operand, dims: Sequence[int]) -> Operand:
    order = [wrap_dim(dim, x.rank) for dim in dims]
    if sorted(order) != list(range(x.rank)):
        raise ArgumentError(f"{list(dims)} is not a permutation of {x.rank} dims")
    return x.permute(*order)


@operator("aten.transpose.int", "aten.transpose_copy.int", only_moves=True)
def transpose(x: Operand, dim0: int, dim1: int) -> Operand:
    a, b = wrap_dim(dim0, x.rank), wrap_dim(dim1, x.rank)
    return x.permute(*({a: b, b: a}.get(dim, dim) for dim in range(x.rank)))


@operator("aten.t", "aten.t_copy", only_moves=True)
def t(x: Operand) -> Operand:
    if x.rank > 2:
        raise ArgumentError(f"needs a tensor of rank 2 at most, not {x}")
    return transpose(x, 0, -1)


@operator("aten.unsqueeze", "aten.unsqueeze_copy", only_moves=True)
def unsqueeze(x: Operand, dim: int) -> Operand:
    return x.unsqueeze(wrap_dim(dim, x.rank + 1))


@operator(
    "aten.squeeze",
    "aten.squeeze.dim",
    "aten.squeeze.dims",
    "aten.squeeze_copy",
    "aten.squeeze_copy.dim",
    "aten.squeeze_copy.dims",
    only_moves=True,
)
def squeeze(x: Operand, dim: int | Sequence[int] | None = None) -> Operand:
    dims = range(x.rank) if dim is None else [dim] if isinstance(dim, int) else dim
    wanted = {wrap_dim(d, x.rank) for d in dims}
    for size in (x.sizes[d] for d in wanted if x.rank and x.sizes[d] != 1):
        message = f"the dynamic size {size} cannot be 1, since that would change the rank"
        require_at_most(1, maximum(size - 1, 1 - size), message)
    return x.reshape(*(size for d, size in enumerate(x.sizes) if size != 1 or d not in wanted))


@operator("aten.expand", "aten.expand_copy", only_moves=True)
def expand(x: Operand, size: Sequence[Size], implicit: bool = False) -> Operand:
    own = (-1,) * (len(size) - x.rank) + x.sizes
    sizes = [mine if s == -1 else s for s, mine in zip(size, own, strict=False)]
    for s in sizes:
        require_at_most(0, s, f"cannot expand sizes {list(x.sizes)} to {list(size)}")
    return x.expand(*sizes)


@operator("aten.slice.Tensor", "aten.slice_copy.Tensor", only_moves=True)
def slice_(
    x: Operand, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Operand:
    dim = _existing_dim(x, dim)
    return x.narrow(dim, *slice_range(x.sizes[dim], start, end, step), step)


@operator("aten.select.int", "aten.select_copy.int", only_moves=True)
def select(x: Operand, dim: int, index: Size) -> Operand:
    dim = _existing_dim(x, dim)
    size, message = x.sizes[dim], f"index {index} is out of range for dim {dim} of {x}"
    require_at_most(-size, index, message, OutOfRangeError)
    require_at_most(index, size - 1, message, OutOfRangeError)
    return x.select(dim, wrap_position(index, size))


@operator("aten.split_with_sizes", "aten.split_with_sizes_copy", only_moves=True)
def split_with_sizes(x: Operand, split_sizes: Sequence[Size], dim: int = 0) -> list[Operand]:
    dim = _existing_dim(x, dim)
    message = f"cannot split dim {dim} of {x} into {list(split_sizes)}"
    starts = list(accumulate(split_sizes, initial=0))
    require_equal(starts[-1], x.sizes[dim], message)
    for size in split_sizes:
        require_at_most(0, size, message)
    return [x.narrow(dim, start, size) for start, size in zip(starts, split_sizes, strict=False)]


@operator("aten.cat", placed=(0,))
def cat(tensors: Sequence[Operand], dim: int = 0) -> Operand:
    if not tensors:
        raise ArgumentError("needs at least one tensor")
    dtype = reduce(promote_types, (x.dtype for x in tensors))
    # For old programs' sake, PyTorch skips an empty vector whatever the others' rank.
    parts = [x.to(dtype) for x in tensors if x.sizes != (0,)] or [tensors[0].to(dtype)]
    dim = _existing_dim(parts[0], dim)
    message = f"cannot join {', '.join(map(str, parts))} along dim {dim}"
    for x in parts[1:]:
        require_equal(x.rank, parts[0].rank, message)
        for size, first in zip(
            replaced(x.sizes, dim, 0), replaced(parts[0].sizes, dim, 0), strict=True
        ):
            require_equal(size, first, message)
    return _join(parts, dim)


def _join(parts: Sequence[Operand], dim: int) -> Operand:
    """Halves the list, so that finding an element's part takes few comparisons."""
    if len(parts) == 1:
        return parts[0]
    left, right = _join(parts[: len(parts) // 2], dim), _join(parts[len(parts) // 2 :], dim)
    boundary = left.sizes[dim]
    if boundary == 0 or right.sizes[dim] == 0:
        return right if boundary == 0 else left
    return Overlay(right.narrow(dim, -boundary, boundary + right.sizes[dim]), left, dim, 0)


@operator("aten.constant_pad_nd", placed=(0,))
def constant_pad_nd(x: Operand, pad: Sequence[Size], value: Scalar = 0) -> Operand:
    if len(pad) % 2 or len(pad) > 2 * x.rank:
        raise ArgumentError(f"the padding {list(pad)} is not a pair for each last dim of {x}")
    for dim, before, after in zip(reversed(range(x.rank)), pad[::2], pad[1::2], strict=False):
        start, length = maximum(-before, 0), x.sizes[dim] + minimum(before, 0) + minimum(after, 0)
        require_at_most(0, length, f"the padding {list(pad)} removes more than there is of {x}")
        x = x.narrow(dim, start, length)
        if before != minimum(before, 0) or after != minimum(after, 0):
            sizes = replaced(x.sizes, dim, length + maximum(before, 0) + maximum(after, 0))
            x = Overlay(as_operand(value, x.dtype, sizes), x, dim, maximum(before, 0))
    return x


@operator("aten.slice_scatter")
def slice_scatter(
    x: Operand,
    src: Operand,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: Size = 1,
) -> Operand:
    dim = _existing_dim(x, dim)
    first, count = slice_range(x.sizes[dim], start, end, step)
    src = over = _replacing(x.narrow(dim, first, count, step), src)
    if step != 1:
        span = x.narrow(dim, first, maximum((count - 1) * step + 1, 0))
        spread = src.view(span.sizes, lambda index: replaced(index, dim, index[dim] // step))
        over = where(eq(IndexValue(span.sizes, lambda index: index[dim] % step), 0), spread, span)
    places = IndexValue([count], lambda index: first + index[0] * step)
    return patch(Overlay(x, over, dim, first), x, dim, places, src)


@operator("aten.select_scatter")
def select_scatter(x: Operand, src: Operand, dim: int, index: Size) -> Operand:
    src, dim = _replacing(select(x, dim, index), src), _existing_dim(x, dim)
    src, place = src.unsqueeze(dim), wrap_position(index, x.sizes[dim])
    return patch(Overlay(x, src, dim, place), x, dim, IndexValue([1], lambda _: place), src)


def _replacing(part: Operand, src: Operand) -> Operand:
    require_sizes(src, part.sizes)
    return src.to(part.dtype).expand(*part.sizes)


@operator("aten.repeat")
def repeat(x: Operand, repeats: Sequence[Size]) -> Operand:
    if len(repeats) < x.rank:
        raise ArgumentError(f"{list(repeats)} lacks a count for some dims of {x}")
    x = x.reshape(*[1] * (len(repeats) - x.rank), *x.sizes)
    return x.view(
        [size * count for size, count in zip(x.sizes, as_sizes(repeats), strict=True)],
        lambda index: [i % size for i, size in zip(index, x.sizes, strict=True)],
    )


@operator("aten.flip")
def flip(x: Operand, dims: Sequence[int]) -> Operand:
    flipped = {wrap_dim(dim, x.rank) for dim in dims}
    if len(flipped) < len(dims):
        raise ArgumentError(f"the dims {list(dims)} name one twice")
    return x.view(
        x.sizes,
        lambda index: [x.sizes[d] - 1 - i if d in flipped else i for d, i in enumerate(index)],
    )


@operator("aten.roll")
def roll(x: Operand, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Operand:
    if len(shifts) != max(len(dims), 1):
        raise ArgumentError(f"the shifts {list(shifts)} do not match the dims {list(dims)}")
    if not dims:
        return roll(x.reshape(x.numel), shifts, [0]).reshape(*x.sizes)
    back: list[Size] = [0] * x.rank
    for shift, dim in zip(shifts, dims, strict=True):
        back[_existing_dim(x, dim)] -= shift
    return x.view(
        x.sizes,
        lambda index: [(i + b % n) % n for i, b, n in zip(index, back, x.sizes, strict=True)],
    )


@operator("aten.diagonal", "aten.diagonal_copy")
def diagonal(x: Operand, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Operand:
    dims = _existing_dim(x, dim1), _existing_dim(x, dim2)
    if dims[0] == dims[1]:
        raise ArgumentError(f"a diagonal needs two dims, and {dim1} and {dim2} are the same")
    x = x.permute(*(dim for dim in range(x.rank) if dim not in dims), *dims)
    row, column = max(-offset, 0), max(offset, 0)
    length = maximum(minimum(x.sizes[-2] - row, x.sizes[-1] - column), 0)
    return x.view((*x.sizes[:-2], length), lambda i: (*i[:-1], row + i[-1], column + i[-1]))


@operator("aten.diagonal_scatter")
def diagonal_scatter(
    x: Operand, src: Operand, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Operand:
    src = _replacing(diagonal(x, offset, dim1, dim2), src)
    rows, columns = _existing_dim(x, dim1), _existing_dim(x, dim2)
    if src.numel == 0:
        return x

    def locate(index: Sizes) -> Sizes:
        others = (i for dim, i in enumerate(index) if dim not in (rows, columns))
        return *others, minimum(index[columns if offset < 0 else rows], src.sizes[-1] - 1)

    heights = IndexValue(x.sizes, lambda index: index[columns] - index[rows])
    return where(eq(heights, offset), src.view(x.sizes, locate), x)


@operator("aten.unfold", "aten.unfold_copy")
def unfold(x: Operand, dimension: int, size: Size, step: Size) -> Operand:
    dim = wrap_dim(dimension, x.rank)
    if x.rank == 0:
        return unfold(x.reshape(1), 0, size, step).select(0, 0)
    message = f"dim {dim} of {x} has no windows of size {size} and step {step}"
    for smaller, larger in ((0, size), (size, x.sizes[dim]), (1, step)):
        require_at_most(smaller, larger, message)
    return x.view(
        (*replaced(x.sizes, dim, (x.sizes[dim] - size) // step + 1), size),
        lambda index: replaced(index[:-1], dim, index[dim] * step + index[-1]),
    )


@operator("aten.as_strided", "aten.as_strided_copy")
def as_strided(
    x: Operand, size: Sequence[Size], stride: Sequence[Size], storage_offset: Size | None = None
) -> Operand:
    """The storage is `x`'s elements in row-major order, whatever its layout."""
    sizes, start = as_sizes(size), 0 if storage_offset is None else storage_offset
    message = f"sizes {list(size)} with strides {list(stride)} from {start} do not lie in {x}"
    require_equal(len(size), len(stride), message)
    for distance in (start, *stride):
        require_at_most(0, distance, message)

    def address(index: Sizes) -> Size:
        return sum((i * distance for i, distance in zip(index, stride, strict=True)), start)

    end = address(tuple(n - 1 for n in sizes)) + 1
    require_at_most(end * minimum(product(sizes), 1), x.numel, message)
    return x.reshape(x.numel).view(sizes, lambda index: [address(index)])


@operator("aten.resize", "aten.resize_")
def resize(x: Operand, size: Sequence[Size], memory_format: object = None) -> Operand:
    """`x`'s first elements in row-major order. PyTorch leaves any others open; they are zeros."""
    sizes = as_sizes(size)
    return constant_pad_nd(x.reshape(x.numel), [0, product(sizes) - x.numel]).reshape(*sizes)


def _existing_dim(x: Operand, dim: int) -> int:
    if x.rank == 0:
        raise OutOfRangeError("a tensor of rank 0 has no dims")
    return wrap_dim(dim, x.rank)
