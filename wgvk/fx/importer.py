"""Turns a decomposed ExportedProgram into a Program."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from wgvk.compiler.program import Program, Value
from wgvk.errors import Error, UnsupportedError
from wgvk.fx.calls import Calls, name_of, source_of
from wgvk.fx.complex_calls import complex_dtypes
from wgvk.fx.sizes import SizeConverter
from wgvk.model.complex_tensors import as_real, is_marked, mark, require_complex64
from wgvk.trees import Fields, flat, record

_MOST_PLACES = 3


class Importer:
    """Builds `program`, or raises one error that lists everything that stands in the way.

    Args:
        trusts_ones: Whether the caller finds out for itself which dynamic sizes can be 1.
        empty_dims: For each leaf of the arguments, the dims whose size may be 0, likewise.
    """

    def __init__(
        self,
        exported: ExportedProgram,
        keeps_float64: bool,
        trusts_ones: bool = False,
        empty_dims: Sequence[Collection[int]] = (),
    ) -> None:
        self.program = Program()
        self.rebuild: Callable[[Any], Any] | None = None
        size = SizeConverter(self.program, exported.range_constraints)
        self.calls = Calls(self.program, size, _missing, keeps_float64, takes_all=True)
        self.exported = exported
        self.traced_inputs: list[Any] = []  # export's stand-in for each leaf of the arguments
        self._targets: dict[str, Value] = {}  # the states and inputs, by the names that outputs use
        self._problems: dict[str, dict[str, None]] = {}
        self._import_inputs(iter(empty_dims))
        for node in exported.graph.nodes:
            if node.op == "call_function":
                self._import_call(node)
        if self._problems:
            raise UnsupportedError(self._report())
        self._import_outputs()
        size.add_guards(trusts_ones)
        for symbol, known in exported.range_constraints.items() if not trusts_ones else ():
            with contextlib.suppress(UnsupportedError):  # it is no size of an input
                size.keep_minimum(symbol, int(known.lower))

    def _import_inputs(self, empty_dims: Iterator[Collection[int]]) -> None:
        exported, program, given = self.exported, self.program, []
        tensors = {**exported.constants, **exported.state_dict}
        signature = exported.graph_signature
        mutated = {spec.target for spec in signature.output_specs}
        shared: dict[tuple[Any, ...], Value] = {}
        placeholders = exported.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, signature.input_specs, strict=True):
            value, tensor = node.meta.get("val"), tensors.get(str(spec.target))
            if spec.kind is InputKind.USER_INPUT:
                self.traced_inputs.append(value)
                empty = next(empty_dims, ())
                if isinstance(value, torch.Tensor):
                    for dim, size in enumerate(value.shape):
                        self.calls.size.declare(size, dim in empty)
                    value = self._targets[node.name] = self.calls.like(value)
                elif isinstance(value, torch.SymInt):
                    raise UnsupportedError(f"the input {node.name} is a dynamic int; pass a tensor")
                given.append(_marked(value, node))
            elif not isinstance(tensor, torch.Tensor):
                continue
            elif spec.target in mutated:
                value = self._targets[str(spec.target)] = program.state(_on_cpu(tensor))
            elif node.users:
                # Tied weights are two parameters on one storage.
                flags = tensor.is_conj(), tensor.is_neg()
                key = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), flags)
                value = shared[key] = shared.get(key) or program.constant(_on_cpu(tensor))
            self.calls.values[node] = value
        args, kwargs = _plain(pytree.tree_unflatten(given, exported.call_spec.in_spec))
        call = exported.module_call_graph[0].signature
        names = (call and call.forward_arg_names) or []
        names = [*names[: len(args)], *(f"arg{k}" for k in range(len(names), len(args)))]
        program.parameters = {**dict(zip(names, args, strict=True)), **kwargs}
        program.keyword_only = len(kwargs)

    def _import_call(self, node: Node) -> None:
        try:
            return self.calls.add(node)
        except _Missing:
            pass  # its argument comes from a problem that has been noted
        except Error as error:
            name = name_of(node)
            problem = str(error) if str(error).startswith(name) else f"{name}: {error}"
            self._problems.setdefault(problem, {})[source_of(node)] = None
        with contextlib.suppress(Error):  # carry on with a stand-in, to find the other problems
            example = node.meta.get("val")
            self.calls.values[node] = pytree.tree_map_only(torch.Tensor, self.calls.like, example)

    def _import_outputs(self) -> None:
        exported, results = self.exported, []
        (returned,) = exported.graph.output_node().args
        values = self.calls.asserting(self.calls.argument(returned))
        specs = exported.graph_signature.output_specs
        for node, value, spec in zip(returned, values, specs, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                results.append(_marked(value, node))
            elif spec.kind is OutputKind.USER_INPUT_MUTATION and complex_dtypes(node):
                raise UnsupportedError(f"the module changes its complex input {spec.target}")
            elif target := self._targets.get(str(spec.target)):
                self._update(str(spec.target), target, value)
            else:
                raise UnsupportedError(f"the module has an output of kind {spec.kind.name}")
        layout = exported.call_spec.out_spec
        self.program.output(_plain(pytree.tree_unflatten(results, layout)))
        if pytree.tree_structure(self.program.result, is_leaf=is_marked) != layout:
            self.rebuild = partial(_rebuilt, layout)

    def _update(self, name: str, target: Value, value: Value) -> None:
        if target in self.program.inputs or value.meta == target.meta:
            self.program.update(target, self.program.call("aten.copy", target, value))
        elif self.program.count_uses()[target]:
            raise UnsupportedError(
                f"the module replaces its buffer {name}, {target}, with a {value}; a state keeps "
                "its sizes and dtype"
            )

    def _report(self) -> str:
        lines = ["wgvk cannot run this model, which uses:"]
        for problem, places in self._problems.items():
            lines += [f"  {problem}", *(f"    at {p}" for p in list(places)[:_MOST_PLACES] if p)]
            if len(places) > _MOST_PLACES:
                lines.append(f"    and {len(places) - _MOST_PLACES} more")
        return "\n".join(lines)


class _Missing(Exception):
    pass


def _missing(node: Node) -> Value:
    raise _Missing(node)


def _on_cpu(tensor: torch.Tensor) -> Any:
    """A weight's copy, as a Program holds it."""
    if tensor.is_complex():
        require_complex64(tensor.dtype)
    return as_real(tensor.to("cpu", copy=True))


def _marked(value: Any, node: Any) -> Any:
    """What stands for a node among the parameters or in the result."""
    return mark(value) if isinstance(node, Node) and complex_dtypes(node) else value


def _plain(tree: Any) -> Any:
    """The same nest in classes that need no torch."""
    if pytree.tree_is_leaf(tree):
        return tree
    if isinstance(tree, tuple) and (names := getattr(tree, "__match_args__", ())):
        return record(names, map(_plain, tree))
    if isinstance(tree, tuple | list):
        return (list if isinstance(tree, list) else tuple)(map(_plain, tree))
    if isinstance(tree, Mapping):  # diffusers' outputs give no paths
        items = {key: _plain(child) for key, child in tree.items()}
    else:
        children, _ = pytree.tree_flatten_with_path(tree, is_leaf=lambda child: child is not tree)
        keys = (getattr(step, "key", getattr(step, "name", str(step))) for (step,), _ in children)
        items = {key: _plain(child) for key, (_, child) in zip(keys, children, strict=True)}
    return items if type(tree).__module__ in ("builtins", "collections") else Fields(items)


def _rebuilt(layout: pytree.TreeSpec, plain: Any) -> Any:
    """The inverse of `_plain`."""
    return pytree.tree_unflatten(flat(plain), layout)
