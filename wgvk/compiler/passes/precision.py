"""Makes a Program compute in float32, whichever floats its inputs, outputs and weights are."""

from typing import Any

from wgvk.compiler.program import Program, Reading, Value, single
from wgvk.errors import ArgumentError
from wgvk.layout.dtypes import ScalarType
from wgvk.ops.bit_casts import BIT_CAST
from wgvk.trees import leaves, map_leaves


def check_precision(precision: object) -> None:
    if precision not in (None, "fp32", "fp16"):
        raise ArgumentError(f"precision must be None, 'fp32' or 'fp16', not {precision!r}")


def compute_in_float32(program: Program) -> Program:
    values = [x for node in program.nodes for x in (*node.inputs, *node.outputs)]
    if all(single(value.dtype) is value.dtype for value in values):
        return program
    result, twins = program.rewritten([]), dict[Value, Value]()

    def twin(value: Value) -> Value:
        if value not in twins:
            twins[value] = result.call("aten._to_copy", value, single(value.dtype))
        return twins[value]

    def restore(value: Value) -> Any:
        return result.call("aten._to_copy", twins[value], value.dtype) if value in twins else value

    for node in program.nodes:
        if node.op == BIT_CAST or node.properties.is_control:  # these need the model's own dtypes
            own = result.call(node.op, *map_leaves(restore, node.args, Value), source=node.source)
            twins.update(zip(node.outputs, map(twin, leaves(own, Value)), strict=True))
            continue
        args = map_leaves(single, map_leaves(twin, node.args, Value), ScalarType)
        outputs = leaves(result.call(node.op, *args, source=node.source), Value)
        twins.update(zip(node.outputs, outputs, strict=True))
    result.result = map_leaves(restore, program.result, Value)
    result.updates = map_leaves(restore, program.updates, Value)
    result.readings |= {x: Reading(restore(y), at) for x, (y, at) in program.measurements.items()}
    return result
