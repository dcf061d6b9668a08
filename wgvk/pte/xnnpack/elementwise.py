"""XNNPACK's elementwise nodes and reductions, which work in whatever order their input has."""

import math
from functools import partial
from typing import Any

from wgvk.compiler.program import Value
from wgvk.pte.xnnpack import schema
from wgvk.pte.xnnpack.registry import KEEP_DIMS, translates
from wgvk.pte.xnnpack.tensors import Order, Tensor, as_floats, plain
from wgvk.pte.xnnpack.values import Values

_UNARY = {
    "Abs": "abs",
    "Ceiling": "ceil",
    "Cos": "cos",
    "Exp": "exp",
    "Floor": "floor",
    "Gelu": "gelu",
    "Hardswish": "hardswish",
    "Log": "log",
    "Negate": "neg",
    "ReciprocalSquareRoot": "rsqrt",
    "Sigmoid": "sigmoid",
    "Sin": "sin",
    "SquareRoot": "sqrt",
    "Tanh": "tanh",
}
_BINARY = {
    "Add": "add.Tensor",
    "Div": "div.Tensor",
    "Maximum": "maximum",
    "Minimum": "minimum",
    "Multiply": "mul.Tensor",
    "Subtract": "sub.Tensor",
}


def _operands(values: Values, *numbers: int) -> tuple[list[Value], Order]:
    return values.together([as_floats(values.call, values.get(n, True)) for n in numbers])


def _unary(name: str, values: Values, node: schema.Unary | schema.Activation, *args: Any) -> Tensor:
    (x,), order = _operands(values, node.input)
    return Tensor(values.call(f"aten.{name}", x, *args), order)


def _binary(name: str, values: Values, node: schema.Binary) -> Tensor:
    (x, y), order = _operands(values, node.input, node.other)
    if not x.sizes and name in ("add.Tensor", "mul.Tensor"):  # the passes look for a scalar last
        x, y = y, x
    return Tensor(values.call(f"aten.{name}", x, y), order)


for _kind, _name in _UNARY.items():
    translates(_kind)(partial(_unary, _name))
for _kind, _name in _BINARY.items():
    translates(_kind)(partial(_binary, _name))


@translates("ApproxGelu")
def approximate_gelu(values: Values, node: schema.Unary) -> Tensor:
    return _unary("gelu", values, node, "tanh")


@translates("ELU")
def elu(values: Values, node: schema.Activation) -> Tensor:
    return _unary("elu", values, node, node.parameter)


@translates("LeakyReLU")
def leaky_relu(values: Values, node: schema.Activation) -> Tensor:
    return _unary("leaky_relu", values, node, node.parameter)


@translates("Square")
def square(values: Values, node: schema.Unary) -> Tensor:
    return _unary("pow.Tensor_Scalar", values, node, 2)


@translates("PReLU")
def prelu(values: Values, node: schema.Binary) -> Tensor:
    ((x, slope), order), call = _operands(values, node.input, node.other), values.call
    is_positive, scaled = call("aten.gt.Scalar", x, 0), call("aten.mul.Tensor", x, slope)
    return Tensor(call("aten.where.self", is_positive, x, scaled), order)


@translates("Clamp")
@translates("Copy")
def identity(values: Values, node: schema.Unary) -> Tensor:
    """Any node's result is `limited`, and gets the type of its value."""
    return values.get(node.input, True)


@translates("Convert")
def convert(values: Values, node: schema.Unary) -> Tensor:
    """A dynamically quantized tensor is held as the floats that its codes stand for."""
    quantization = values.entry(node.output).quantization
    if not isinstance(quantization, schema.PerToken):
        return identity(values, node)
    x = as_floats(values.call, values.get(node.input))
    token = sorted(x.order[max(len(x.order) - quantization.token_rank, 0) :])
    return Tensor(values.call("wgvk.round_to_int8_range", x.value, token), x.order)


def limited(values: Values, y: Tensor, limits: schema.Limits | None) -> Tensor:
    """A node's result after the clamp that is fused into it."""
    if limits is None or (limits.low, limits.high) == (-math.inf, math.inf):
        return y
    x = as_floats(values.call, y).value
    if (limits.low, limits.high) == (0, math.inf):
        return Tensor(values.call("aten.relu", x), y.order)
    low, high = (None if math.isinf(limit) else limit for limit in (limits.low, limits.high))
    return Tensor(values.call("aten.clamp", x, low, high), y.order)


@translates("Softmax")
def softmax(values: Values, node: schema.Unary) -> Tensor:
    return plain(values.call("aten._softmax", values.floats(node.input), -1))


@translates("StaticMean", KEEP_DIMS)
def mean(values: Values, node: schema.Reduction) -> Tensor:
    return _mean(values, node, node.dims)


@translates("GlobalAvgPooling2d", KEEP_DIMS)
def global_average(values: Values, node: schema.Unary) -> Tensor:
    return _mean(values, node, [1, 2])


def _mean(values: Values, node: schema.Reduction | schema.Unary, dims: list[int]) -> Tensor:
    x, keepdim = as_floats(values.call, values.get(node.input)), bool(node.flags & KEEP_DIMS)
    reduced = sorted(map(x.dim, dims))
    kept = [dim for dim in x.order if keepdim or dim not in reduced]
    y = values.call("aten.mean.dim", x.value, reduced, keepdim)
    return Tensor(y, tuple(map(sorted(kept).index, kept)))
