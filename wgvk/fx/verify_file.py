"""Finds where a model's file first departs from the module that it was made from.

A file does not say which of its tensors stands for which of the module's, and a lowering fuses,
folds and transposes. So tensors are paired by their contents: an operator is right if the file
computes its result, or the result of any operator that depends on it.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from wgvk.accuracy import differences, relative_error
from wgvk.compiler.program import Program
from wgvk.errors import ArgumentError
from wgvk.fx.calls import name_of
from wgvk.fx.export import export_functional, own_examples
from wgvk.fx.reference import as_array, flat_inputs, run_graph
from wgvk.fx.verify import Verdict, blame, default_tolerance
from wgvk.layout.dtypes import Array
from wgvk.model.model import Model

_QUANTIZERS = ("quantized_decomposed.", "torchao.")
_QUANTIZED_TOLERANCE = 5e-2  # a backend rounds biases and ties in its own way: a few steps of int8
_SAMPLES = 256  # elements that choose the tensor to compare in full


def compare_file(
    module: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    program: Program,
    build: Callable[[Program], Model],
    tolerance: float | None,
) -> Verdict:
    """`wgvk.verify` with a file, whose method is `program`."""
    if isinstance(module, ExportedProgram) and not args and not kwargs and module.example_inputs:
        args, kwargs = module.example_inputs
    args, kwargs = own_examples(args, kwargs)
    exported = export_functional(module, args, kwargs)
    inputs = flat_inputs(exported, args, kwargs)
    traced = run_graph(exported, inputs, keep=True)
    expected = _activations(exported, traced.values)
    is_quantized = any(map(_is_rounding, exported.graph.nodes))
    if tolerance is None:
        floats = default_tolerance(expected.values(), program.precision)
        tolerance = _QUANTIZED_TOLERANCE if is_quantized else floats
    is_named = kwargs.keys() <= program.parameters.keys()
    args, kwargs = (pytree.tree_leaves(args), kwargs) if is_named else (inputs, {})

    def run(result: Any) -> list[Array]:
        part = copy.copy(program)
        part.result, part.updates = result, {}
        with build(part) as model:
            return _arrays(model(*args, **kwargs))

    got = run([program.result, *program.updates.values()])
    count = len(got) - len(program.updates)
    worst, culprit = _compare_results(got[:count], _arrays(traced.results)), "the result"
    changed = [y for x, y in zip(inputs, traced.inputs, strict=True) if x is not y]
    for name, tensor in [*traced.states.items(), *(("an input", y) for y in changed)]:
        # A lowering may keep a cache in another order of dims.
        want = np.sort(as_array(tensor), None)
        alike = (np.sort(y, None) for y in got[count:] if y.size == want.size)
        if (error := min((relative_error(y, want) for y in alike), default=math.inf)) > worst:
            worst, culprit = error, f"the update of {name}"
    if worst <= tolerance:
        return Verdict(worst, tolerance)

    fixed = program.fixed_values()
    computed = _Tensors(run([y for node in program.nodes for y in node.outputs if y not in fixed]))
    errors: dict[Node, float] = {}  # of the operators that nothing vouches for
    for node, tensor in reversed(expected.items()):
        users = [user for user in _tensor_users(node, expected) if _varies(expected[user])]
        if not all(user in errors for user in users):
            continue
        if (error := computed.least_error(as_array(tensor))) > tolerance:
            # The file may hold only the end of a fused chain.
            errors[node] = min(error, errors[users[0]]) if len(users) == 1 else error
    for node, error in reversed(errors.items()):
        if not is_quantized or not (_is_rounding(node) or getattr(node.target, "is_view", False)):
            return blame(node, worst if math.isinf(error) else error, tolerance)
    return Verdict(worst, tolerance, culprit, "the end of the module's forward")


def _compare_results(got: Sequence[Array], wanted: Sequence[Array]) -> float:
    shapes = [[list(array.shape) for array in side] for side in (got, wanted)]
    if shapes[0] != shapes[1]:
        raise ArgumentError(f"the file returns sizes {shapes[0]}, and the module {shapes[1]}")
    return max(map(relative_error, got, wanted), default=0.0)


def _is_rounding(node: Node) -> bool:
    """Whether a quantizer has put it there."""
    source = node.args[0] if name_of(node) == "getitem" else node
    return isinstance(source, Node) and name_of(source).startswith(_QUANTIZERS)


class _Tensors:
    """What the file computes, to be searched by contents."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._by_numel: dict[int, list[Array]] = defaultdict(list)
        for array in arrays:
            self._by_numel[array.size].append(array.reshape(-1))

    def least_error(self, want: Array) -> float:
        """That of the nearest tensor, in `want`'s order of dims or with channels last."""
        if not (candidates := self._by_numel[want.size]) or not want.size:
            return math.inf if want.size else 0.0
        at = np.random.default_rng(0).integers(want.size, size=_SAMPLES)
        samples = np.stack([candidate[at].astype(np.float64) for candidate in candidates])
        least = math.inf
        for order in [want, np.moveaxis(want, 1, -1)] if want.ndim > 2 else [want]:
            flat = order.reshape(-1)
            nearest = np.argsort(differences(samples, flat[at]).sum(1), kind="stable")[:4]
            least = min(least, *(relative_error(candidates[n], flat) for n in nearest))
        return least


def _activations(exported: ExportedProgram, values: Mapping[Node, Any]) -> dict[Node, torch.Tensor]:
    """The tensors that depend on an input, in order. The exporter may have folded the others."""
    names = set(exported.graph_signature.user_inputs)
    reached = {node for node in exported.graph.nodes if node.name in names}
    for node in exported.graph.nodes:
        if reached.intersection(node.all_input_nodes):
            reached.add(node)
    return {
        node: value
        for node, value in values.items()
        if node in reached and node.op == "call_function" and isinstance(value, torch.Tensor)
    }


def _tensor_users(node: Node, tensors: Mapping[Node, torch.Tensor]) -> list[Node]:
    """Those that read a node, through the operators that return several results."""
    return [
        found
        for user in node.users
        for found in ([user] if user in tensors else _tensor_users(user, tensors))
    ]


def _varies(tensor: torch.Tensor) -> bool:
    """A mask, an index or a constant can be right though what it comes from is wrong."""
    return tensor.is_floating_point() and bool((tensor != tensor.flatten()[:1]).any())


def _arrays(results: Any) -> list[Array]:
    tensors = torch.Tensor | np.ndarray
    return [as_array(x) for x in pytree.tree_leaves(results) if isinstance(x, tensors)]
