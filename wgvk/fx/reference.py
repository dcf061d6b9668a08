"""Runs an ExportedProgram in PyTorch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Interpreter, Node
from torch.utils import _pytree as pytree

from wgvk.errors import ArgumentTypeError


def flat_inputs(exported: ExportedProgram, args: Any, kwargs: Any) -> list[Any]:
    """The leaves of a call's arguments, in the order of the graph's inputs."""
    count = exported.call_spec.in_spec.num_leaves
    expected = pytree.tree_unflatten([None] * count, exported.call_spec.in_spec)[1]
    inputs = pytree.tree_leaves((args, [kwargs[name] for name in expected if name in kwargs]))
    if len(inputs) != count or kwargs.keys() != expected.keys():
        raise ArgumentTypeError(
            "the inputs do not have the structure that the program was exported with"
        )
    return inputs


def run_graph(
    exported: ExportedProgram, inputs: Sequence[Any], keep: bool
) -> tuple[list[Any], dict[Node, Any]]:
    """The outputs of a functional program and, if it is to `keep` them, all nodes' results."""
    signature, given = exported.graph_signature, iter(inputs)
    weights = {**exported.constants, **exported.state_dict}
    arguments = [
        next(given) if spec.kind is InputKind.USER_INPUT else weights[str(spec.target)]
        for spec in signature.input_specs
    ]
    interpreter = Interpreter(exported.graph_module, garbage_collect_values=not keep)
    with torch.no_grad():
        results = zip(
            interpreter.run(*arguments, enable_io_processing=False),
            signature.output_specs,
            strict=True,
        )
    return [y for y, spec in results if spec.kind is OutputKind.USER_OUTPUT], dict(interpreter.env)


def relative_error(got: Any, want: torch.Tensor) -> float:
    """The L2 error. It is infinite if NaN or infinity are misplaced, or if integers differ."""
    got = torch.as_tensor(got)
    if not want.is_floating_point():
        return 0.0 if torch.equal(got, want) else math.inf
    got, want = got.double(), want.double()
    is_same = (got == want) | (got.isnan() & want.isnan())
    difference = torch.where(is_same, 0, got - want).nan_to_num(math.inf, math.inf, math.inf).norm()
    return float(difference / want.nan_to_num(0, 0, 0).norm()) if difference else 0.0
