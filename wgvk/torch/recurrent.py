"""Recurrent layers whose gradient is wanted, and the cells that PyTorch expects to be fused."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from wgvk.ops.recurrent import CELLS
from wgvk.torch.dispatch import is_traced, run_operator, run_unless_recorded, spelled_out

_own = torch.library.Library("wgvk", "FRAGMENT")
_operators: Any = torch.ops.wgvk
_is_batched = torch._C._functorch.is_legacy_batchedtensor  # as for a vectorized Jacobian
_BACKWARD = (
    "rnn_backward(Tensor[] grads, Tensor x, Tensor[] hx, Tensor[] params, str kind) -> Tensor[]"
)


def register(library: torch.library.Library) -> None:
    _own.impl(
        _own.define(_BACKWARD),
        partial(run_operator, _operators.rnn_backward.default),
        "PrivateUse1",
    )
    for kind in CELLS:
        library.impl(f"{kind}.input", partial(_run_layers, kind), "AutogradPrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # autograd then records their parts
        library.impl("_thnn_fused_lstm_cell", lstm_cell, key)
        library.impl("_thnn_fused_gru_cell", gru_cell, key)


def _run_layers(kind: str, x: Tensor, hx: Any, params: list[Tensor], *options: Any) -> Any:
    """Each layer is one step for autograd, which would otherwise record each step of time."""
    has_biases, layers, dropout, trains, is_bidirectional, batch_first = options
    first, directions = hx if kind == "lstm" else [hx], 1 + is_bidirectional
    count, tensors = directions * (2 + 2 * has_biases), (x, *first, *params)
    wants_gradient = torch.is_grad_enabled() and any(y.requires_grad for y in tensors)
    is_usual = len(params) == layers * count and x.ndim == 3 and x.numel() and not is_traced()
    if not (wants_gradient and is_usual and all(y.dtype is x.dtype for y in tensors)):
        return run_unless_recorded(_operator(kind), x, hx, params, *options)
    x, ends = x.transpose(0, 1) if batch_first else x, []
    for layer in range(layers):
        x = torch.dropout(x, dropout, trains) if layer else x
        states = (y.narrow(0, layer * directions, directions) for y in first)
        own = params[layer * count : (layer + 1) * count]
        x, *last = _Layer.apply(kind, has_biases, is_bidirectional, x, *states, *own)
        ends.append(last)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*ends, strict=True))


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kind: str, has_biases: bool, is_bidirectional: bool, *tensors: Tensor
    ) -> Any:
        ctx.save_for_backward(*tensors)
        ctx.kind, ctx.options = kind, (has_biases, 1, 0.0, False, is_bidirectional, False)
        return tuple(run_operator(_operator(kind), *_arguments(kind, tensors), *ctx.options))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        kind, tensors = ctx.kind, ctx.saved_tensors
        is_recorded = torch.is_grad_enabled()  # with create_graph=True
        if is_recorded or is_traced() or any(map(_is_batched, grads)):
            with torch.enable_grad():
                own = [
                    y.view_as(y) if y.requires_grad else y.detach().requires_grad_()
                    for y in tensors
                ]
                results = spelled_out(_operator(kind), *_arguments(kind, own), *ctx.options)
            return (
                None,
                None,
                None,
                *torch.autograd.grad(results, own, grads, create_graph=is_recorded),
            )
        x, hx, params = tensors[0], tensors[1 : len(grads)], tensors[len(grads) :]
        return None, None, None, *_operators.rnn_backward(grads, x, hx, params, kind)


def _operator(kind: str) -> Any:
    return getattr(torch.ops.aten, kind).input


def _arguments(kind: str, tensors: Any) -> Any:
    """The input, the state and the parameters."""
    x, *rest = tensors
    return (x, rest[:2], rest[2:]) if kind == "lstm" else (x, rest[0], rest[1:])


def lstm_cell(
    given: Tensor, hidden: Tensor, cell: Tensor, *biases: Tensor | None
) -> tuple[Tensor, ...]:
    enter, keep, new, leave = sum((b for b in biases if b is not None), given + hidden).chunk(4, 1)
    cell = keep.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def gru_cell(
    given: Tensor,
    hidden: Tensor,
    state: Tensor,
    given_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    terms = (x if b is None else x + b for x, b in ((given, given_bias), (hidden, hidden_bias)))
    reset, keep, new = zip(*(x.chunk(3, 1) for x in terms), strict=True)
    candidate = (new[0] + torch.add(*reset).sigmoid() * new[1]).tanh()
    return candidate.lerp(state, torch.add(*keep).sigmoid()), state.new_empty(0)
