"""Losses and their gradients."""

from wgvk.codegen.operands import Fill, Operand
from wgvk.errors import ArgumentError, ArgumentTypeError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_equal
from wgvk.layout.symbolic import Size
from wgvk.ops.indexing import along, ramp, range_complaint, take
from wgvk.ops.kernels.byproducts import Byproducts
from wgvk.ops.kernels.reduce import reduce, sum_each
from wgvk.ops.normalization import wide
from wgvk.ops.pointwise import eq, mul, ne, neg, sub, true_divide, where
from wgvk.ops.promotion import as_operand, require_floats, require_one_dtype, result_type, widened
from wgvk.ops.registry import operator
from wgvk.ops.views import require_sizes

_NONE, _MEAN, _SUM = _REDUCTIONS = range(3)


def _require_known(reduction: int) -> None:
    if reduction not in _REDUCTIONS:
        raise ArgumentError(f"the reduction must be 0 (none), 1 (mean) or 2 (sum), not {reduction}")


def _difference(x: Operand, target: Operand) -> tuple[Operand, ScalarType]:
    dtype = result_type(x, target)
    return sub(wide(x.to(dtype)), wide(target.to(dtype))), dtype


@operator("aten.mse_loss", is_unbounded=True)
def mse_loss(x: Operand, target: Operand, reduction: int = _MEAN) -> Operand:
    _require_known(reduction)
    gaps, dtype = _difference(x, target)
    loss = reduce(mul(gaps, gaps), range(0 if reduction == _NONE else gaps.rank), "sum")
    return (true_divide(loss, gaps.numel) if reduction == _MEAN else loss).to(dtype)


@operator("aten.mse_loss_backward")
def mse_loss_backward(grad: Operand, x: Operand, target: Operand, reduction: int) -> Operand:
    _require_known(reduction)
    gaps, dtype = _difference(x, target)
    slope = true_divide(as_operand(2, gaps.dtype, ()), x.numel if reduction == _MEAN else 1)
    return mul(mul(gaps, slope), wide(grad)).to(dtype)


class _Targets:
    """The checked arguments of a negative log likelihood. Each tensor has a dim for the classes."""

    def __init__(
        self, x: Operand, target: Operand, weight: Operand | None, reduction: int, ignored: Size
    ) -> None:
        _require_known(reduction)
        require_floats(x)
        require_one_dtype(x, weight)
        if target.dtype not in (ScalarType.Long, ScalarType.Int, ScalarType.Byte):
            raise ArgumentTypeError(f"the targets must be int64 or uint8, not {target.dtype}")
        if x.rank not in (1, 2, 4):
            raise ArgumentError(f"needs scores of rank 1, 2 or 4, not {x}")
        self.is_reduced = reduction != _NONE or x.rank == 1
        if x.rank == 1:
            require_equal(target.numel, 1, f"needs one target for {x}, not {target}")
            x, target = x.unsqueeze(0), target.reshape(1)
        require_sizes(target, (x.sizes[0], *x.sizes[2:]))
        target = target.unsqueeze(1)
        target = target.to(ScalarType.Int) if target.dtype is ScalarType.Byte else target
        self.x, self.counts = wide(x), ne(target, ignored)
        self._classes = where(self.counts, target, 0)
        range_complaint(target, x, 1)
        weights: Operand = Fill(x.sizes[1:2], widened(x.dtype), 1)
        if weight:
            require_equal(weight.numel, x.sizes[1], f"needs a weight for each class of {x}")
            weights = wide(weight)
        self.weights = where(self.counts, self.pick(along(weights, 1, x.rank).expand(*x.sizes)), 0)

    def pick(self, x: Operand) -> Operand:
        """Each target's element. It is that of class 0 for one that is ignored."""
        return take(x, 1, self._classes, f"a target is out of range for {x.sizes[1]} classes")


@operator("aten.nll_loss_forward", "aten.nll_loss2d_forward", is_unbounded=True)
def nll_loss(
    x: Operand, target: Operand, weight: Operand | None, reduction: int, ignore_index: Size
) -> tuple[Operand, Operand]:
    """The loss, and the total weight of the targets that it is reduced over."""
    targets = _Targets(x, target, weight, reduction, ignore_index)
    losses = where(targets.counts, neg(mul(targets.pick(targets.x), targets.weights)), 0)
    if not targets.is_reduced:
        return losses.select(1, 0).to(x.dtype), Fill((), x.dtype, 0)
    loss, total_weight = (
        y.reshape() for y in sum_each([losses, targets.weights], range(losses.rank))
    )
    loss = true_divide(loss, total_weight) if reduction == _MEAN else loss
    loss, total_weight = Byproducts(loss, total_weight).results
    return loss.to(x.dtype), total_weight.to(x.dtype)


@operator("aten.nll_loss_backward", "aten.nll_loss2d_backward")
def nll_loss_backward(
    grad: Operand,
    x: Operand,
    target: Operand,
    weight: Operand | None,
    reduction: int,
    ignore_index: Size,
    total_weight: Operand,
) -> Operand:
    targets = _Targets(x, target, weight, reduction, ignore_index)
    for single in (total_weight, grad) if targets.is_reduced else (total_weight,):
        require_equal(single.numel, 1, f"needs a single number, not {single}")
    if not targets.is_reduced:
        require_sizes(grad, target.sizes)
    grad = wide(grad).reshape() if targets.is_reduced else wide(grad).unsqueeze(1)
    grad = true_divide(grad, wide(total_weight).reshape()) if reduction == _MEAN else grad
    numbers = ramp(targets.x.sizes, 1)
    is_target = mul(eq(numbers, targets.pick(numbers)), targets.counts)
    return where(is_target, neg(mul(grad, targets.weights)), 0).reshape(*x.sizes).to(x.dtype)
