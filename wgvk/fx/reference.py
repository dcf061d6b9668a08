"""Runs an ExportedProgram in PyTorch."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Interpreter, Node
from torch.utils import _pytree as pytree

from wgvk.accuracy import relative_error
from wgvk.errors import ArgumentTypeError, UnsupportedError
from wgvk.fx.calls import name_of
from wgvk.layout.dtypes import Array
from wgvk.model.complex_tensors import as_real
from wgvk.runtime.host import as_host, to_numpy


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


class Traced(NamedTuple):
    """What running a graph gave. `inputs` and `states` are as the call leaves them."""

    results: list[Any]
    inputs: list[Any]
    states: dict[str, Any]
    values: dict[Node, Any]  # of all nodes, if they were kept


def run_graph(
    exported: ExportedProgram,
    inputs: Sequence[Any],
    states: Mapping[str, Any] = {},
    size_of: Callable[[torch.SymInt], int] | None = None,
    keep: bool = False,
) -> Traced:
    """Runs a functional program.

    Args:
        states: Contents for some of its buffers.
        size_of: Works out a size as wgvk does, from the expression that export has simplified.
    """

    class Sized(Interpreter):
        def run_node(self, node: Node) -> Any:
            if size_of and isinstance(size := node.meta.get("val"), torch.SymInt):
                with contextlib.suppress(UnsupportedError):
                    return size_of(size)
            is_check = name_of(node).startswith("aten._assert")
            return None if is_check else super().run_node(node)

    signature = exported.graph_signature
    users = [spec.arg.name for spec in signature.input_specs if spec.kind is InputKind.USER_INPUT]
    given = list(inputs)
    remaining, weights = iter(inputs), {**exported.constants, **exported.state_dict, **states}
    arguments = [
        next(remaining) if spec.kind is InputKind.USER_INPUT else weights[str(spec.target)]
        for spec in signature.input_specs
    ]
    interpreter = Sized(exported.graph_module, garbage_collect_values=not keep)
    with torch.no_grad():
        outputs = interpreter.run(*arguments, enable_io_processing=False)
    traced = Traced([], given, {}, dict(interpreter.env))
    for value, spec in zip(outputs, signature.output_specs, strict=True):
        if spec.kind is OutputKind.USER_OUTPUT:
            traced.results.append(value)
        elif spec.kind is OutputKind.USER_INPUT_MUTATION:
            given[users.index(str(spec.target))] = value
        else:
            traced.states[str(spec.target)] = value
    return traced


def as_array(tensor: Any) -> Array:
    """A tensor or an array in a dtype that NumPy can compute with."""
    host = as_host(as_real(tensor.cpu() if isinstance(tensor, torch.Tensor) else tensor))
    return to_numpy(host.array, host.dtype)


def error_of(got: Any, want: torch.Tensor) -> float:
    """`relative_error` for torch tensors."""
    return relative_error(as_array(got), as_array(want))
