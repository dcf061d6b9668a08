"""The operators behind `fused=True` and `GradScaler`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wgvk.codegen.operands import Operand
from wgvk.errors import UnsupportedError
from wgvk.ops.blends import addcdiv, addcmul, lerp
from wgvk.ops.pointwise import add, eq, maximum, mul, neg, sqrt, sub, true_divide, where
from wgvk.ops.registry import get_operator
from wgvk.torch import foreach


def register(library: torch.library.Library) -> None:
    kernels: dict[str, Callable[..., Any]] = {
        "_amp_foreach_non_finite_check_and_unscale_": _unscale,
        "_amp_update_scale_": _update_scale,
    }
    for end in ("", ".tensor_lr"):
        kernels[f"_fused_adam_{end}"] = partial(_fused_adam, False)
        kernels[f"_fused_adamw_{end}"] = partial(_fused_adam, True)
        kernels[f"_fused_sgd_{end}"] = _fused_sgd
    for name, kernel in kernels.items():
        library.impl(name, kernel, "PrivateUse1")


@dataclass(frozen=True)
class _Adam:
    """The new parameter, averages and any peak, from those and the gradient."""

    is_decoupled: bool
    decays: bool

    def __call__(self, state: Sequence[Operand], grad: Operand, *given: Operand) -> list[Operand]:
        (x, mean, square, *peak), (step, lr, decay, eps, rest1, rest2, log1, log2) = state, given
        if self.decays and self.is_decoupled:
            x = sub(x, mul(mul(lr, decay), x))
        elif self.decays:
            grad = add(grad, x, decay)
        mean, square = (
            lerp(mean, grad, rest1),
            addcmul(sub(square, square, rest2), grad, grad, rest2),
        )
        peak = [maximum(old, square) for old in peak]
        # 1 - beta ** step, which would cancel in float32.
        share1, share2 = (neg(get_operator("aten.expm1")(mul(step, log))) for log in (log1, log2))
        divisor = add(true_divide(sqrt([square, *peak][-1]), sqrt(share2)), eps)
        return [addcdiv(x, mean, divisor, neg(true_divide(lr, share1))), mean, square, *peak]


@dataclass(frozen=True)
class _Sgd:
    """The new parameter and any velocity, from those and the gradient."""

    decays: bool
    is_first: bool
    looks_ahead: bool

    def __call__(self, state: Sequence[Operand], grad: Operand, *given: Operand) -> list[Operand]:
        (x, *velocity), (lr, decay, momentum, undamped) = state, given
        grad = add(grad, x, decay) if self.decays else grad
        if velocity:
            velocity = [grad if self.is_first else add(mul(velocity[0], momentum), grad, undamped)]
            grad = add(grad, velocity[0], momentum) if self.looks_ahead else velocity[0]
        return [sub(x, grad, lr), *velocity]


@dataclass(frozen=True)
class _Step:
    """A rule on `count` lists of state, with what all fused optimizers do to the gradient."""

    rule: _Adam | _Sgd
    count: int
    maximizes: bool
    is_scaled: bool
    may_skip: bool

    def __call__(self, *operands: Operand) -> list[Operand]:
        old, given = operands[: self.count + 1], list(operands[self.count + 1 :])
        found_inf = given.pop() if self.may_skip else None
        grad = true_divide(old[-1], given.pop()) if self.is_scaled else old[-1]
        new = self.rule(old[:-1], neg(grad) if self.maximizes else grad, *given)
        new += [grad] * self.is_scaled
        if found_inf is None:
            return new
        return [where(eq(found_inf, 1), *pair) for pair in zip(old, new, strict=False)]


def _fused_adam(
    is_decoupled: bool,
    params: list[Tensor],
    grads: list[Tensor],
    *lists: list[Tensor],
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    **options: Any,
) -> None:
    logs = [math.log(beta) if beta else -math.inf for beta in (beta1, beta2)]
    given = [lists[3], lr, weight_decay, eps, 1 - beta1, 1 - beta2, *logs]
    rule = _Adam(is_decoupled, weight_decay != 0)
    _take_step(rule, [params, *lists[: 2 + amsgrad]], grads, given, **options)


def _fused_sgd(
    params: list[Tensor],
    grads: list[Tensor],
    velocities: list[Tensor],
    *,
    weight_decay: float,
    momentum: float,
    lr: float | Tensor,
    dampening: float,
    nesterov: bool,
    is_first_step: bool,
    **options: Any,
) -> None:
    state = [params, velocities] if momentum else [params]
    if momentum and is_first_step:
        torch._foreach_zero_(velocities)  # they are unset, and stay so if the step is skipped
    rule = _Sgd(weight_decay != 0, is_first_step, nesterov)
    _take_step(rule, state, grads, [lr, weight_decay, momentum, 1 - dampening], **options)


def _take_step(
    rule: _Adam | _Sgd,
    state: Sequence[list[Tensor]],
    grads: list[Tensor],
    given: Sequence[Any],
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    step = _Step(rule, len(state), maximize, grad_scale is not None, found_inf is not None)
    lists, count = [*state, grads], len(state) + step.is_scaled
    given = [*given, *(x.reshape(()) for x in (grad_scale, found_inf) if x is not None)]
    if foreach.apply(step, [*lists, *given], lists[:count]):
        return
    for at, column in enumerate(zip(*lists, strict=True)):
        own = [[x[at]] if isinstance(x, list) else x for x in given]
        if column[0].numel():
            _step_on_copies(step, column, own, count)


def _step_on_copies(
    step: _Step, column: Sequence[Tensor], given: Sequence[Any], count: int
) -> None:
    """For tensors that are views, or that lie in different orders, or that outgrow a binding."""
    most = foreach.longest_vector()
    flat = [x.reshape(-1) for x in column]
    parts = [[[x[at : at + most].clone()] for x in flat] for at in range(0, len(flat[0]), most)]
    for lists in parts:
        if not foreach.apply(step, [*lists, *given], lists[:count]):
            raise UnsupportedError(
                f"this adapter has no such fused step for {column[0].dtype}; leave out fused=True"
            )
    for at, x in enumerate(column[:count]):
        x.copy_(torch.cat([lists[at][0] for lists in parts]).view(x.shape))


def _unscale(grads: list[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    if grads := [x for x in grads if x.numel()]:
        peaks = torch.cat([x for _, x in foreach.norms(grads, math.inf)])
        found_inf.masked_fill_(~peaks.isfinite().all(), 1)
        torch._foreach_mul_(grads, inv_scale.reshape(()))


def _update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    has_failed, grown = found_inf.reshape(()) != 0, scale * growth
    is_due = streak + 1 == interval
    kept = torch.where(is_due & grown.isfinite(), grown, scale)
    scale.copy_(torch.where(has_failed, scale * backoff, kept))
    streak.copy_(torch.where(has_failed | is_due, 0, streak + 1))
    return scale
