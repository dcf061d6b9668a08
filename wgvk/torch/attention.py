"""Attention whose gradient is wanted. PyTorch would spell it out, and keep all its scores."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from wgvk.errors import UnsupportedError
from wgvk.torch.dispatch import is_transformed, run_operator, run_unless_recorded

aten: Any = torch.ops.aten
_OPTIONS = "Tensor seed, float dropout_p, bool is_causal, Tensor? attn_mask, float? scale"
_SCHEMAS = (
    f"attention_with_dropout(Tensor q, Tensor k, Tensor v, {_OPTIONS}) -> (Tensor, Tensor)",
    "attention_with_dropout_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, "
    f"Tensor logsumexp, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
)
_own = torch.library.Library("wgvk", "FRAGMENT")
_operators: Any = torch.ops.wgvk


def register(library: torch.library.Library) -> None:
    for schema, fake in zip(_SCHEMAS, (_fake_results, _fake_gradients), strict=True):
        op = getattr(_operators, _own.define(schema)).default
        _own.impl(op, partial(run_operator, op), "PrivateUse1")
        _own.impl(op, fake, "Meta")
    library.impl("scaled_dot_product_attention", _attend, "AutogradPrivateUse1")


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    wants_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    # With dropout also when none is: a checkpoint must draw the same mask both times.
    if (wants_gradient or p) and _is_usual(q, k, v, mask, is_causal, enable_gqa):
        return _Attention.apply(q, k, v, mask, p, is_causal, scale)
    op = aten.scaled_dot_product_attention.default
    return run_unless_recorded(op, q, k, v, mask, p, is_causal, scale=scale, enable_gqa=enable_gqa)


def _is_usual(q: Tensor, k: Tensor, v: Tensor, mask: Any, is_causal: bool, shares: bool) -> bool:
    """PyTorch's own code takes the rest, and words the errors."""
    if is_transformed() or not torch.backends.cuda.flash_sdp_enabled():
        return False
    if {(x.ndim, x.dtype, x.device) for x in (q, k, v)} != {(4, q.dtype, q.device)}:
        return False
    if mask is not None:
        is_plain = mask.dtype in (torch.bool, q.dtype) and mask.device == q.device
        if is_causal or mask.requires_grad or not is_plain or mask.ndim > 4:
            return False
    return (
        q.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and (q.shape[0], q.shape[3], *k.shape[:3]) == (k.shape[0], k.shape[3], *v.shape[:3])
        and all(x.numel() for x in (q, k, v))
        and (q.shape[1] % k.shape[1] == 0 if shares else q.shape[1] == k.shape[1])
        and q.shape[3] == v.shape[3]
    )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, p: float, is_causal: bool, scale: Any
    ) -> Any:
        seed = torch.randint(1 << 28, (4,), dtype=torch.int32, device=q.device) if p else None
        if p:
            found = _operators.attention_with_dropout(q, k, v, seed, p, is_causal, mask, scale)
        else:
            attend = aten._scaled_dot_product_flash_attention_for_cpu
            found = attend(q, k, v, p, is_causal, attn_mask=mask, scale=scale)
        ctx.save_for_backward(q, k, v, *found, seed, mask)
        ctx.options = p, is_causal, scale
        return found[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (*saved, seed, mask), (p, is_causal, scale) = ctx.saved_tensors, ctx.options
        if torch.is_grad_enabled():
            found = _differentiable_gradients(grad, saved[:3], mask, *ctx.options)
        elif p:
            backward = _operators.attention_with_dropout_backward
            found = backward(grad, *saved, seed, p, is_causal, mask, scale)
        else:
            backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
            found = backward(grad, *saved, p, is_causal, attn_mask=mask, scale=scale)
        return *found, None, None, None, None


def _differentiable_gradients(
    grad: Tensor, inputs: list[Tensor], mask: Any, p: float, is_causal: bool, scale: Any
) -> Any:
    """For `create_graph=True`."""
    if p:
        raise UnsupportedError(
            "attention with dropout has no second derivative; call it under "
            "torch.nn.attention.sdpa_kernel(SDPBackend.MATH)"
        )
    inputs = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
    with sdpa_kernel(SDPBackend.MATH):
        attend = aten.scaled_dot_product_attention
        y = attend(*inputs, mask, p, is_causal, scale=scale, enable_gqa=True)
    return torch.autograd.grad(y, inputs, grad, create_graph=True)


def _fake_results(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=torch.float32)


def _fake_gradients(_: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in inputs[:3])
