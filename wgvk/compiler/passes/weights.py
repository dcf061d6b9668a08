"""Folds a constant scale or shift per output channel into the layer before it."""

from collections import Counter
from dataclasses import replace

import numpy as np

from wgvk.compiler.program import Node, Program, Value
from wgvk.layout.dtypes import Array, ScalarType

_LINEAR = "aten.linear.default"


def fold_into_weights(program: Program, halves: bool) -> Program:
    """Weights are left alone if scaling would take them out of range: with `halves`, a half's.

    A shift only becomes a bias where there is none, since `(y + a) + b` is not `y + (a + b)`.
    """
    uses = program.count_uses()
    result = program.rewritten([])
    layers: dict[Value, int] = {}  # where the layer that computes each value stands
    for node in program.nodes:
        at = layers.get(node.args[0]) if node.args and isinstance(node.args[0], Value) else None
        folded = None
        if at is not None and uses[node.args[0]] == 1:
            folded = _fold(result, result.nodes[at], node, uses, halves)
        if folded and at is not None:
            result.nodes[at] = folded
            layers[folded.outputs[0]] = at
            continue
        if _is_layer(node, program):
            layers[node.outputs[0]] = len(result.nodes)
        result.nodes.append(node)
    return result


def _is_layer(node: Node, program: Program) -> bool:
    """Whether it is `x, weight, bias` with constant weights whose first dim is the output's."""
    is_transposed = node.op == "aten.convolution.default" and node.args[6]
    if not node.properties.is_layer or is_transposed:
        return False
    weight, bias = node.args[1:3]
    is_constant = all(
        x in program.constants and x.dtype is ScalarType.Float for x in node.inputs[1:]
    )
    return (
        is_constant and len(weight.sizes) > 1 and (bias is None or bias.sizes == weight.sizes[:1])
    )


def _fold(
    program: Program, layer: Node, node: Node, uses: Counter[Value], halves: bool
) -> Node | None:
    x, weight, bias, *rest = layer.args
    is_scale = node.op == "aten.mul.Tensor"
    is_shift = node.op == "aten.add.Tensor" and node.args[2] == 1 and bias is None
    if (
        not ((is_scale and uses[weight] <= 1) or is_shift)
        or node.outputs[0].meta != layer.outputs[0].meta
    ):
        return None
    spatial = 0 if layer.op == _LINEAR else len(weight.sizes) - 2
    factor = _per_channel(program.constants.get(node.args[1]), weight.sizes[0], spatial)
    if factor is None:
        return None
    if is_shift:
        return replace(
            layer, args=(x, weight, program.constant(factor), *rest), outputs=node.outputs
        )
    scaled = {}
    for value in layer.inputs[1:]:
        data = program.constants[value]
        with np.errstate(all="ignore"):
            scaled[value] = data * factor.reshape(-1, *[1] * (data.ndim - 1))
        low, high = (2.0**-10, 2.0**15) if halves and value is weight else (2.0**-100, 2.0**100)
        peaks = np.abs(data).max(tuple(range(1, data.ndim)), initial=0) * np.abs(
            factor, dtype=float
        )
        if not np.all((peaks == 0) | ((peaks > low) & (peaks < high))):
            return None
    weight, bias = program.constant(scaled[weight]), bias and program.constant(scaled[bias])
    return replace(layer, args=(x, weight, bias, *rest), outputs=node.outputs)


def _per_channel(data: Array | None, channels: int, spatial: int) -> Array | None:
    """`data` as a finite value per channel, if that is what it broadcasts as."""
    if data is None or data.dtype != np.float32 or not np.isfinite(data).all():
        return None
    if data.size != 1 and (data.ndim <= spatial or data.shape[-1 - spatial] != data.size):
        return None
    return np.broadcast_to(data.reshape(-1), channels)
