"""Turns a decomposed ExportedProgram into a Program."""

import contextlib
import operator
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from wgvk.compiler.program import Program, Value
from wgvk.errors import Error, UnsupportedError
from wgvk.graph.registry import has_operator
from wgvk.layout.dtypes import convert_dtype
from wgvk.layout.symbolic import Symbols
from wgvk.torch.sizes import SizeConverter
from wgvk.trees import leaves

_TORCH_FOLDER = str(Path(torch.__file__).parent)
_CHECKS = ("aten._assert_tensor_metadata.", "aten.sym_constrain_range", "aten._assert_scalar.")
_MOST_PLACES = 3


class Importer:
    """Builds `program`, or raises one error that lists everything that stands in the way."""

    def __init__(self, exported: ExportedProgram) -> None:
        self.program = Program()
        self.rebuild: Callable[[Any], Any] | None = None
        self._exported = exported
        self._size = SizeConverter(self.program, exported.range_constraints)
        self._values: dict[Node, Any] = {}
        self._problems: dict[str, dict[str, None]] = {}
        self._import_inputs()
        for node in exported.graph.nodes:
            if node.op == "call_function":
                self._import_call(node)
        self._import_outputs()
        if self._problems:
            raise UnsupportedError(self._report())

    def _import_inputs(self) -> None:
        exported, given = self._exported, []
        tensors = {**exported.constants, **exported.state_dict}
        shared: dict[tuple[Any, ...], Value] = {}
        placeholders = exported.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
            example = node.meta.get("val")
            if spec.kind is InputKind.USER_INPUT:
                if isinstance(example, torch.Tensor):
                    example = self.program.value(
                        map(self._size.declare, example.shape), example.dtype
                    )
                elif isinstance(example, torch.SymInt):
                    raise UnsupportedError(f"the input {node.name} is a dynamic int; pass a tensor")
                given.append(example)
                self._values[node] = example
            elif node.users and isinstance(tensor := tensors.get(str(spec.target)), torch.Tensor):
                # Tied weights are two parameters on one storage.
                key = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
                if key not in shared:
                    shared[key] = self.program.constant(tensor.cpu())
                self._values[node] = shared[key]
        args, kwargs = _plain(pytree.tree_unflatten(given, exported.call_spec.in_spec))
        signature = exported.module_call_graph[0].signature
        names = (signature and signature.forward_arg_names) or []
        names = [*names[: len(args)], *(f"arg{k}" for k in range(len(names), len(args)))]
        self.program.parameters = {**dict(zip(names, args, strict=True)), **kwargs}

    def _import_call(self, node: Node) -> None:
        name, example = str(node.target), node.meta.get("val")
        if name.startswith(_CHECKS) or isinstance(
            example, torch.SymInt | torch.SymBool | torch.SymFloat
        ):
            return  # a size is converted where it is used, from its whole expression
        if not isinstance(node.target, torch._ops.OpOverload):
            name = getattr(node.target, "__name__", name)
        try:
            if node.target is operator.getitem:
                results, position = self._argument(node.args)
                self._values[node] = results[position]
            elif not has_operator(name):
                raise UnsupportedError(name)
            else:
                _refuse_strided_storage(name, node)
                args = self._argument(list(bound_arguments(node).values()))
                self._values[node] = self.program.call(name, *args, source=source_of(node))
                self._check_result(name, self._values[node], example)
        except _Skipped:
            self._stand_in(node)
        except Error as error:
            problem = str(error) if str(error).startswith(name) else f"{name}: {error}"
            self._problems.setdefault(problem, {})[source_of(node)] = None
            self._stand_in(node)

    def _stand_in(self, node: Node) -> None:
        """Carries on past a problem, to find the others."""

        def value(example: torch.Tensor) -> Value:
            return self.program.value(map(self._size, example.shape), example.dtype)

        with contextlib.suppress(Error):
            self._values[node] = pytree.tree_map_only(torch.Tensor, value, node.meta.get("val"))

    def _check_result(self, name: str, result: Any, example: Any) -> None:
        """PyTorch has worked out sizes and dtype too, which makes a free check on wgvk's."""
        symbols = Symbols()
        symbols.update(self.program.examples)
        ours, theirs = next(leaves(result, Value), None), next(leaves(example, torch.Tensor), None)
        if ours and theirs is not None:
            expected = Value(tuple(map(self._size, theirs.shape)), convert_dtype(theirs.dtype))
            if ours.meta.evaluated(symbols) != expected.meta.evaluated(symbols):
                raise UnsupportedError(f"{name}: wgvk would give {ours} for PyTorch's {expected}")

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, Node):
            example = argument.meta.get("val")
            if argument in self._values:
                return self._values[argument]
            if isinstance(example, torch.SymInt | int):
                return self._size(example)
            if self._problems:
                raise _Skipped
            raise UnsupportedError(f"an argument that is {example}")
        if isinstance(argument, list | tuple):
            return tuple(map(self._argument, argument))
        if isinstance(argument, torch.dtype):
            return convert_dtype(argument)
        if isinstance(argument, torch.device | torch.layout | torch.memory_format):
            return None
        return argument

    def _import_outputs(self) -> None:
        exported, results = self._exported, []
        (returned,) = exported.graph.output_node().args
        assert isinstance(returned, tuple | list)
        for result, spec in zip(returned, exported.graph_signature.output_specs, strict=True):
            if spec.kind is not OutputKind.USER_OUTPUT:
                where = source_of(result) if isinstance(result, Node) else ""
                self._problems.setdefault(f"changing {spec.target} in place", {})[where] = None
            elif not self._problems:
                results.append(self._argument(result))
        if not self._problems:
            layout = exported.call_spec.out_spec
            self.program.output(_plain(pytree.tree_unflatten(results, layout)))
            if pytree.tree_structure(self.program.result) != layout:
                self.rebuild = lambda plain: pytree.tree_unflatten(
                    pytree.tree_leaves(plain), layout
                )

    def _report(self) -> str:
        lines = ["wgvk cannot run this model, which uses:"]
        for problem, places in self._problems.items():
            lines += [f"  {problem}", *(f"    at {p}" for p in list(places)[:_MOST_PLACES] if p)]
            if len(places) > _MOST_PLACES:
                lines.append(f"    and {len(places) - _MOST_PLACES} more")
        return "\n".join(lines)


class _Skipped(Exception):
    """An argument is the result of a problem that has been noted."""


def _refuse_strided_storage(name: str, node: Node) -> None:
    """These two index their input's storage, which a Program knows only if it is contiguous."""
    if name.startswith(("aten.as_strided", "aten.resize")) and isinstance(node.args[0], Node):
        x = node.args[0].meta["val"]
        if not x.is_contiguous() or x.storage_offset() != 0:
            raise UnsupportedError(f"{name} of a view; call .contiguous().clone() on it first")


def bound_arguments(node: Node) -> dict[str, Any]:
    """Every argument of an ATen call by name. A node leaves out those that have their default."""
    assert isinstance(node.target, torch._ops.OpOverload)
    schema = node.target._schema.arguments
    given = {
        **dict(zip((parameter.name for parameter in schema), node.args, strict=False)),
        **node.kwargs,
    }
    return {
        parameter.name: given.get(parameter.name, parameter.default_value) for parameter in schema
    }


def source_of(node: Node) -> str:
    """The innermost line outside PyTorch that led to a node."""
    frames = re.findall(
        r'File "(.*)", line (\d+), in .*\n(?!\s*File ")(.*)', node.stack_trace or ""
    )
    own = [frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)] or frames
    if not own:
        return f"the graph's node {node.name}"
    path, line, code = own[-1]
    return f"{path}:{line}: {code.strip()}".rstrip(": ")


def _plain(tree: Any) -> Any:
    """The same nest in plain tuples, lists and dicts."""
    children, layout = pytree.tree_flatten_with_path(tree, is_leaf=lambda child: child is not tree)
    if layout.is_leaf():
        return tree
    if isinstance(tree, tuple | list):
        return (list if isinstance(tree, list) else tuple)(map(_plain, tree))
    keys = (getattr(step, "key", getattr(step, "name", str(step))) for (step,), _ in children)
    return {key: _plain(child) for key, (_, child) in zip(keys, children, strict=True)}
