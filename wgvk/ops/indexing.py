"""Operators that read elements at places given by a tensor. Each is a Lookup, and has no kernel."""

from collections.abc import Sequence
from typing import NamedTuple

from wgvk.codegen.operands import IndexValue, Lookup, Number, Operand, replaced
from wgvk.errors import ArgumentError, ArgumentTypeError, OutOfRangeError, UnsupportedError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_at_most, wrap_dim
from wgvk.layout.symbolic import Size, Sizes, is_less, minimum
from wgvk.ops.promotion import broadcast_sizes, pointwise
from wgvk.ops.registry import operator


def at_least_1d(x: Operand) -> Operand:
    """`x`, or a vector of one element in place of a tensor of rank 0."""
    return x if x.rank else x.reshape(1)


def along(vector: Operand, dim: int, rank: int) -> Operand:
    """A vector's elements along `dim`, in a tensor whose other sizes are 1."""
    return vector.reshape(*replaced([1] * rank, dim, vector.numel))


def ramp(sizes: Sequence[Size], dim: int, start: Size = 0) -> Operand:
    """The int32 tensor that counts up from `start` along `dim`."""
    return IndexValue(sizes, lambda index: start + index[dim])


def take(x: Operand, dim: int, index: Operand, complaint: str | None = None) -> Operand:
    """`x` at the places `index` along `dim`. In the other dims, `index` broadcasts to `x`."""
    index = index.expand(*replaced(x.sizes, dim, index.sizes[dim]))
    return Lookup(x, [index], [x.sizes[dim]], lambda i, at: replaced(i, dim, at[0]), complaint)


def take_or(
    default: Number, x: Operand, dim: int, number: Operand, complaint: str | None = None
) -> Operand:
    """Like `take`, but counts from 1, and gives `default` for 0. So `x` may be empty."""
    return take(x.pad(dim, 1, 0, default), dim, number, complaint)


def provided(condition: Operand, x: Operand, complaint: str) -> Operand:
    """`x`, but reading it where `condition` is false makes the run raise an IndexError."""
    failed = pointwise("!{0}", condition).to(ScalarType.Int).expand(*x.sizes)
    return Lookup(x, [failed], [1], lambda index, _: index, complaint)


@operator("wgvk.asserting", only_moves=True)
def asserting(x: Operand, condition: Operand, complaint: str) -> Operand:
    """`provided`, for the one element of a tensor of any dtype."""
    return provided(condition.reshape().to(ScalarType.Bool), x, complaint)


def range_complaint(index: Operand, x: Operand, dim: int) -> str:
    """Checks what is known of an index before the run, and words what is not."""
    if index.dtype not in (ScalarType.Int, ScalarType.Long):
        raise ArgumentTypeError(f"an index must be int32 or int64, not {index.dtype}")
    complaint = f"an index is out of range for dim {dim} of {x}"
    require_at_most(minimum(index.numel, 1), x.sizes[dim], complaint, OutOfRangeError)
    return complaint


def require_within(index: Operand, x: Operand, except_dim: int | None = None) -> None:
    """Refuses an index of `gather` or `scatter` that has elements where `x` has none."""
    message = f"the index {index} does not fit in {x}"
    if index.rank != x.rank:
        raise ArgumentError(message)
    for dim in range(x.rank):
        if dim != except_dim:
            require_at_most(index.sizes[dim], x.sizes[dim], message)


def corner(x: Operand, sizes: Sequence[Size]) -> Operand:
    """The first `sizes` elements of `x`."""
    for dim, size in enumerate(sizes):
        x = x.narrow(dim, 0, size)
    return x


def index_vector(index: Operand) -> Operand:
    """The index of `index_select` and its kind."""
    if index.rank > 1:
        raise ArgumentError(f"the index must be a vector, not {index}")
    return at_least_1d(index)


class Subscript(NamedTuple):
    """NumPy's advanced indexing, `x[indices]`, with the indexed dims brought together."""

    order: list[int]  # the permutation of `x` that does so
    first: int  # where they then start
    indices: list[Operand]  # of equal sizes, and counted from the front
    limits: Sizes
    sizes: Sizes  # of `x[indices]`
    complaint: str

    @classmethod
    def of(cls, x: Operand, indices: Sequence[Operand | None]) -> "Subscript":
        given = {dim: index for dim, index in enumerate(indices) if index is not None}
        if not given or len(indices) > x.rank:
            raise OutOfRangeError(f"{x} cannot be indexed with {list(indices)}")
        if any(map(is_mask, given.values())):
            raise UnsupportedError(
                "how many elements this mask selects depends on data; use torch.where"
            )
        complaint, *others = (range_complaint(index, x, dim) for dim, index in given.items())
        if others:
            complaint = f"an index is out of range for dims {list(given)} of {x}"
        shape = broadcast_sizes(*(index.sizes for index in given.values()))
        rest = [dim for dim in range(x.rank) if dim not in given]
        first = min(given) if max(given) - min(given) < len(given) else 0
        kept = [x.sizes[dim] for dim in rest]
        return cls(
            [*rest[:first], *given, *rest[first:]],
            first,
            [_from_front(index, x.sizes[dim]).expand(*shape) for dim, index in given.items()],
            tuple(x.sizes[dim] for dim in given),
            (*kept[:first], *shape, *kept[first:]),
            complaint,
        )


def is_mask(index: Operand) -> bool:
    """Whether an index selects by truth. As in PyTorch, uint8 does."""
    return index.dtype in (ScalarType.Bool, ScalarType.Byte)


def _from_front(index: Operand, size: Size) -> Operand:
    return pointwise("select({0} + {1}, {0}, {0} >= {V}())", index, size, dtype=index.dtype)


@operator("aten.index.Tensor", "aten._unsafe_index.Tensor", only_moves=True)
def index_(x: Operand, indices: Sequence[Operand | None]) -> Operand:
    order, first, places, limits, sizes, complaint = Subscript.of(x, indices)
    end = first + places[0].rank
    return Lookup(
        x.permute(*order),
        [place.view(sizes, lambda index: index[first:end]) for place in places],
        limits,
        lambda index, picked: (*index[:first], *picked, *index[end:]),
        complaint,
    )


@operator("aten.index_select", only_moves=True)
def index_select(x: Operand, dim: int, index: Operand) -> Operand:
    dim, source, index = wrap_dim(dim, x.rank), at_least_1d(x), index_vector(index)
    if x.rank == 0 and index.numel != 1:
        raise ArgumentError(f"a tensor of rank 0 takes one index, not {index}")
    found = take(source, dim, along(index, dim, source.rank), range_complaint(index, source, dim))
    return found if x.rank else found.reshape()


@operator("aten.embedding", weight=0, weight_dims="nk", only_moves=True)
def embedding(
    weight: Operand,
    indices: Operand,
    padding_idx: Size = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Operand:
    if weight.rank != 2:
        raise ArgumentError(f"the weight must be a matrix, not {weight}")
    return Lookup(
        weight,
        [indices.unsqueeze(indices.rank).expand(*indices.sizes, weight.sizes[1])],
        weight.sizes[:1],
        lambda index, picked: (picked[0], index[-1]),
        range_complaint(indices, weight, 0),
    )


@operator("aten.one_hot")
def one_hot(x: Operand, num_classes: Size = -1) -> Operand:
    if x.dtype is not ScalarType.Long:
        raise ArgumentTypeError(f"the classes must be int64, not {x.dtype}")
    if num_classes == -1:
        raise UnsupportedError("the size of its result depends on data; give it num_classes")
    require_at_most(1, num_classes, f"needs at least one class, not {num_classes}")
    identity = IndexValue([num_classes] * 2, lambda i: 1 - is_less(*i) - is_less(*i[::-1]))
    return embedding(identity, x).to(ScalarType.Long)


@operator("aten.gather")
def gather(x: Operand, dim: int, index: Operand, sparse_grad: bool = False) -> Operand:
    dim, x, places = wrap_dim(dim, x.rank), at_least_1d(x), at_least_1d(index)
    if index.numel == 0:
        return index.to(x.dtype)
    require_within(places, x, dim)
    source = corner(x, replaced(places.sizes, dim, x.sizes[dim]))
    return take(source, dim, places, range_complaint(index, x, dim)).reshape(*index.sizes)
