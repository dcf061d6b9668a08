"""Operators that rearrange elements. None has a kernel: each is folded into its reader's loads."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate

from wgvk.errors import ArgumentError, OutOfRangeError
from wgvk.graph.registry import operator
from wgvk.layout.guards import require_at_most, require_equal, wrap_dim
from wgvk.layout.symbolic import Size, ceil_div, is_less, maximum, minimum, product
from wgvk.ops.promotion import Scalar, as_operand, promote_types
from wgvk.shaders.operands import Operand, Overlay, replaced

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


@operator("aten.view", "aten.view_copy", "aten._unsafe_view", "aten.reshape")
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


@operator("aten.permute", "aten.permute_copy")
def permute(x: Operand, dims: Sequence[int]) -> Operand:
    order = [wrap_dim(dim, x.rank) for dim in dims]
    if sorted(order) != list(range(x.rank)):
        raise ArgumentError(f"{list(dims)} is not a permutation of {x.rank} dims")
    return x.permute(*order)


@operator("aten.transpose.int", "aten.transpose_copy.int")
def transpose(x: Operand, dim0: int, dim1: int) -> Operand:
    a, b = wrap_dim(dim0, x.rank), wrap_dim(dim1, x.rank)
    return x.permute(*({a: b, b: a}.get(dim, dim) for dim in range(x.rank)))


@operator("aten.t", "aten.t_copy")
def t(x: Operand) -> Operand:
    if x.rank > 2:
        raise ArgumentError(f"needs a tensor of rank 2 at most, not {x}")
    return transpose(x, 0, -1)


@operator("aten.unsqueeze", "aten.unsqueeze_copy")
def unsqueeze(x: Operand, dim: int) -> Operand:
    return x.unsqueeze(wrap_dim(dim, x.rank + 1))


@operator(
    "aten.squeeze",
    "aten.squeeze.dim",
    "aten.squeeze.dims",
    "aten.squeeze_copy.dim",
    "aten.squeeze_copy.dims",
)
def squeeze(x: Operand, dim: int | Sequence[int] | None = None) -> Operand:
    dims = range(x.rank) if dim is None else [dim] if isinstance(dim, int) else dim
    wanted = {wrap_dim(d, x.rank) for d in dims}
    return x.reshape(*(size for d, size in enumerate(x.sizes) if size != 1 or d not in wanted))


@operator("aten.expand", "aten.expand_copy")
def expand(x: Operand, size: Sequence[Size], implicit: bool = False) -> Operand:
    own = (-1,) * (len(size) - x.rank) + x.sizes
    sizes = [mine if s == -1 else s for s, mine in zip(size, own, strict=False)]
    for s in sizes:
        require_at_most(0, s, f"cannot expand sizes {list(x.sizes)} to {list(size)}")
    return x.expand(*sizes)


@operator("aten.slice.Tensor", "aten.slice_copy.Tensor")
def slice_(
    x: Operand, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Operand:
    dim = _existing_dim(x, dim)
    return x.narrow(dim, *slice_range(x.sizes[dim], start, end, step), step)


@operator("aten.select.int", "aten.select_copy.int")
def select(x: Operand, dim: int, index: Size) -> Operand:
    dim = _existing_dim(x, dim)
    size, message = x.sizes[dim], f"index {index} is out of range for dim {dim} of {x}"
    require_at_most(-size, index, message, OutOfRangeError)
    require_at_most(index, size - 1, message, OutOfRangeError)
    return x.select(dim, wrap_position(index, size))


@operator("aten.split_with_sizes", "aten.split_with_sizes_copy")
def split_with_sizes(x: Operand, split_sizes: Sequence[Size], dim: int = 0) -> list[Operand]:
    dim = _existing_dim(x, dim)
    message = f"cannot split dim {dim} of {x} into {list(split_sizes)}"
    starts = list(accumulate(split_sizes, initial=0))
    require_equal(starts[-1], x.sizes[dim], message)
    for size in split_sizes:
        require_at_most(0, size, message)
    return [x.narrow(dim, start, size) for start, size in zip(starts, split_sizes, strict=False)]


@operator("aten.cat")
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


@operator("aten.constant_pad_nd")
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


def _existing_dim(x: Operand, dim: int) -> int:
    if x.rank == 0:
        raise OutOfRangeError("a tensor of rank 0 has no dims")
    return wrap_dim(dim, x.rank)
