"""Turns a batch norm with constant statistics into one multiplication and one addition."""

import numpy as np

from wgvk.compiler.program import Program, Value
from wgvk.layout.dtypes import ScalarType


def expand_batch_norm(program: Program) -> Program:
    used = {value for node in program.nodes for value in node.inputs}.union(program.outputs)
    result, renames = program.rewritten([]), dict[Value, Value]()
    for node in program.nodes:
        if (
            node.op != "aten._native_batch_norm_legit_no_training.default"
            or any(value.dtype is not ScalarType.Float for value in node.inputs)
            or any(value not in program.constants for value in node.inputs[1:])
            or not used.isdisjoint(node.outputs[1:])
        ):
            result.nodes.append(node)
            continue
        x, *parameters, _, eps = node.args
        shape = (-1, *[1] * (len(x.sizes) - 2))
        weight, bias, mean, variance = (
            default if value is None else program.constants[value].reshape(shape).astype(np.float64)
            for value, default in zip(parameters, np.array([1.0, 0, 0, 1]), strict=True)
        )
        with np.errstate(all="ignore"):
            scale = weight / np.sqrt(variance + eps)
            scale, shift = scale.astype(np.float32), (bias - mean * scale).astype(np.float32)
        scaled = result.call("aten.mul.Tensor", x, scale, source=node.source)
        renames[node.outputs[0]] = result.call("aten.add.Tensor", scaled, shift, source=node.source)
    return result.rewritten(result.nodes, renames)
