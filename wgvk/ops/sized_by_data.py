"""Operators whose results' sizes depend on data, as calls of ones whose sizes are given.

A rule takes `call`, which applies an operator, and `read`, which waits for an integer of rank 0 and
gives it as a size. Its tensors are a Program's values, or torch's on the device.
"""

from collections.abc import Callable, Sequence
from typing import Any

from wgvk.codegen.operands import IndexValue, Operand
from wgvk.errors import ArgumentTypeError, OutOfRangeError, UnsupportedError
from wgvk.layout.dtypes import ScalarType, convert_dtype
from wgvk.layout.guards import require_at_most
from wgvk.layout.symbolic import Size, Sizes, product
from wgvk.ops.creation import full, zeros
from wgvk.ops.pointwise import lt, ne, where
from wgvk.ops.promotion import pointwise
from wgvk.ops.registry import Call, Tensor, operator
from wgvk.ops.scan import scan
from wgvk.ops.sort import count_below
from wgvk.ops.views import cat

type Read = Callable[[Tensor], Size]
type Rule = Callable[..., Any]
Bool, Int, Long = ScalarType.Bool, ScalarType.Int, ScalarType.Long


@operator("aten.nonzero_static")
def nonzero_static(x: Operand, size: Size, fill_value: int = -1) -> Operand:
    require_at_most(0, size, f"the size cannot be {size}")
    if x.rank == 0 or x.numel == 0:
        return full((size, x.rank), fill_value, Long)
    ends = scan(ne(x, 0).to(Int).reshape(x.numel), 0, "sum")
    places = count_below(ends, 0, IndexValue([size], lambda index: index[0] + 1)).unsqueeze(1)
    digits = [
        pointwise(
            "{0} / max({1}, {V}(1)) % max({2}, {V}(1))", places, product(x.sizes[dim + 1 :]), length
        )
        for dim, length in enumerate(x.sizes)
    ]
    return where(lt(places, x.numel), cat(digits, 1).to(Long), fill_value)


@operator("wgvk.starts_of_runs")
def starts_of_runs(x: Operand) -> Operand:
    """Whether each element of a vector differs from the one before."""
    return (
        zeros([0], Bool)
        if x.numel == 0
        else where(
            IndexValue(x.sizes, lambda index: index[0]),
            ne(x, x.pad(0, 1, 0).narrow(0, 0, x.numel)),
            True,
        )
    )


@operator("wgvk.checked_mask")
def checked_mask(mask: Operand, x: Operand, dim: int) -> Operand:
    """A mask, which must have the sizes of `x` from `dim` on."""
    message = f"the mask {mask} does not match {x} from dim {dim} on"
    if not 0 < mask.rank <= x.rank - dim:
        raise OutOfRangeError(message)
    for own, size in zip(mask.sizes, x.sizes[dim:], strict=False):
        for pair in ((own, size), (size, own)):
            require_at_most(*pair, message, OutOfRangeError)
    return mask.to(Bool)


def rule_for(name: str, args: Sequence[Any]) -> Rule | None:
    """The rule for a call whose results' sizes depend on data."""
    if name in ("aten.index.Tensor", "aten._unsafe_index.Tensor"):
        has_mask = isinstance(args[-1], list | tuple) and any(map(_is_mask, args[-1]))
        return _index if has_mask else None
    if name == "aten.repeat_interleave.Tensor":
        return _repeat_interleave if [*args, None][1] is None else None
    return RULES.get(name)


def _nonzero(call: Call, read: Read, x: Tensor) -> Tensor:
    count = call("aten.sum", call("aten.ne.Scalar", x, 0), Int)
    return call("aten.nonzero_static", x, read(count), -1)


def _index(call: Call, read: Read, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    places: list[Tensor | None] = []
    for index in indices:
        if _is_mask(index):
            found = _nonzero(call, read, call("wgvk.checked_mask", index, x, len(places)))
            places += call("aten.unbind_copy.int", found, 1)
        else:
            places.append(index)
    return call("aten.index.Tensor", x, places)


def _masked_select(call: Call, read: Read, x: Tensor, mask: Tensor) -> Tensor:
    if convert_dtype(mask.dtype) is not Bool:
        raise ArgumentTypeError(f"the mask must be of bools, not {mask.dtype}")
    x, mask = (
        call("aten.where.self", mask, x, x),
        call("aten.logical_and", mask, call("aten.ones_like", x)),
    )
    return _index(call, read, _flat(call, x), [_flat(call, mask)])


def _repeat_interleave(call: Call, read: Read, repeats: Tensor, output_size: None = None) -> Tensor:
    total = call("aten.clamp", call("aten.sum", repeats, None), 0, None)
    return call("aten.repeat_interleave.Tensor", repeats, read(total))


def _unique_consecutive(
    call: Call,
    read: Read,
    x: Tensor,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> tuple[Tensor, ...]:
    if dim is not None and len(_sizes(x)) != 1:
        raise UnsupportedError("whole slices cannot be compared; leave out dim")
    flat = _flat(call, x)
    starts = call("wgvk.starts_of_runs", flat)
    places = _flat(call, _nonzero(call, read, starts))
    inverse = counts = call("aten.slice_copy.Tensor", places, 0, 0, 0, 1)
    if return_inverse:
        inverse = call("aten.sub.Tensor", call("aten.cumsum", starts, 0, None), 1, 1)
        inverse = call("aten.view", inverse, list(_sizes(x)))
    if return_counts:
        ends = call("aten.cat", [places, call("aten.full", [1], _sizes(flat)[0], Long)], 0)
        counts = call(
            "aten.sub.Tensor", call("aten.slice_copy.Tensor", ends, 0, 1, None, 1), places, 1
        )
    return call("aten.index_select", flat, 0, places), inverse, counts


def _unique(
    call: Call,
    read: Read,
    x: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> tuple[Tensor, ...]:
    rising, order = call("aten.sort", _flat(call, x), 0, False)
    values, inverse, counts = _unique_consecutive(call, read, rising, return_inverse, return_counts)
    if return_inverse:
        inverse = call("aten.scatter.src", inverse, 0, order, inverse)
        inverse = call("aten.view", inverse, list(_sizes(x)))
    return values, inverse, counts


def _bincount(
    call: Call, read: Read, x: Tensor, weights: Tensor = None, minlength: int = 0
) -> Tensor:
    least = call("aten.full", [1], minlength - 1, Long)
    largest = call("aten.amax", call("aten.cat", [_flat(call, x), least], 0), [0], False)
    return call("wgvk.bincount", x, weights, read(call("aten.add.Tensor", largest, 1, 1)))


def _nms(call: Call, read: Read, boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    kept, count = call("wgvk.nms", boxes, scores, iou_threshold)
    return call("aten.narrow_copy", kept, 0, 0, read(count))


def _flat(call: Call, x: Tensor) -> Tensor:
    return call("aten.view", x, [product(_sizes(x))])


def _sizes(x: Tensor) -> Sizes:
    return tuple(x.sizes if hasattr(x, "sizes") else x.shape)


def _is_mask(index: Tensor) -> bool:
    return hasattr(index, "dtype") and convert_dtype(index.dtype) in (Bool, ScalarType.Byte)


RULES: dict[str, Rule] = {
    "aten.nonzero.default": _nonzero,
    "aten.masked_select.default": _masked_select,
    "aten.unique_consecutive.default": _unique_consecutive,
    "aten._unique2.default": _unique,
    "aten.bincount.default": _bincount,
    "torchvision.nms.default": _nms,
}
