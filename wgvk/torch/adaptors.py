"""Calls of the registry's operators that give just the results which a gradient needs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from wgvk.codegen.operands import Operand
from wgvk.errors import UnsupportedError
from wgvk.layout.symbolic import product
from wgvk.ops.gradients.embedding import embedding_bag_for_training
from wgvk.ops.normalization import wide
from wgvk.ops.registry import get_operator, list_operators

aten: Any = torch.ops.aten


def _first(name: str, *args: Any) -> Any:
    return get_operator(name)(*args)[0]


def batch_norm(x: Operand, *args: Any) -> Any:
    weight, bias, mean, variance, training, momentum, eps, _ = args
    if training or mean is None:
        raise UnsupportedError("it needs the batch's statistics")
    name = "aten._native_batch_norm_legit_no_training"
    return _first(name, x, weight, bias, mean, variance, momentum, eps)


def layer_norm(*args: Any) -> Any:
    return _first("aten.native_layer_norm", *args[:5])


def group_norm(x: Operand, groups: int, weight: Any, bias: Any, eps: float, _: bool) -> Any:
    if x.rank < 2:
        raise UnsupportedError("it has no channels")
    sizes = *x.sizes[:2], product(x.sizes[2:])
    return _first("aten.native_group_norm", x, weight, bias, *sizes, groups, eps)


def _masked(name: str, *args: Any) -> Sequence[Any]:
    gradients = get_operator(name)(*args)
    return [x if is_wanted else None for x, is_wanted in zip(gradients, args[-1], strict=True)]


def _with_wide_statistics(name: str, *args: Any) -> Sequence[Any]:
    """As on CUDA, a norm of 16-bit floats saves its mean and rstd in float32."""
    y, mean, rstd, *others = get_operator(name)(*args)
    return y, wide(mean), wide(rstd), *others


def _with_output_mask() -> Iterator[Any]:
    for operator in list_operators():
        space, name, overload = operator.name.split(".")
        has_mask = space == "aten" and "output_mask" in operator.signature.parameters
        if has_mask and hasattr(aten, name):
            yield getattr(getattr(aten, name), overload)


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    getattr(aten, function.__name__).default: function
    for function in (batch_norm, layer_norm, group_norm)
} | {op: partial(_masked, str(op)) for op in _with_output_mask()}
FUNCTIONS[aten._embedding_bag.default] = embedding_bag_for_training
FUNCTIONS |= {
    op: partial(_with_wide_statistics, str(op))
    for op in (
        aten.native_layer_norm.default,
        aten.native_batch_norm.default,
        aten._native_batch_norm_legit.default,
        aten._native_batch_norm_legit.no_stats,
        aten._native_batch_norm_legit_functional.default,
    )
}
