"""Adds the calls of an ATen FX graph to a Program."""

import operator
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from wgvk.compiler.program import Program, Value
from wgvk.errors import UnsupportedError
from wgvk.fx.complex_calls import ComplexCalls, complex_dtypes, needs_rewriting, rule_for
from wgvk.fx.control_flow import CONTROL_FLOW
from wgvk.fx.sizes import SizeConverter
from wgvk.layout.dtypes import ScalarType, convert_dtype, dtype_numbered
from wgvk.layout.symbolic import Symbols
from wgvk.model.complex_tensors import require_complex64
from wgvk.ops import sized_by_data
from wgvk.ops.registry import get_operator, has_operator

_TORCH_FOLDER = f"{Path(torch.__file__).parent}{os.sep}"
# What these assert about sizes is among the guards of the graph's shape environment too.
_CHECKS = ("aten._assert_tensor_metadata.", "aten.sym_constrain_range", "aten._assert_scalar.")
_ITEMS = ("aten._local_scalar_dense.default", "aten.item.default")
_NORMS = ("aten.native_layer_norm.", "aten.native_batch_norm.", "aten._native_batch_norm_legit")
SYMBOLIC = (torch.SymInt, torch.SymBool, torch.SymFloat)


class Calls:
    """`values` maps nodes to what they are in `program`; `outside` supplies any other tensor.

    If it `takes_all`, that is complex tensors, each as a float32 one with a last dim of 2, and
    the calls that make a run wait: branches, loops, and those whose sizes depend on data.
    """

    def __init__(
        self,
        program: Program,
        size: SizeConverter,
        outside: Callable[[Node], Value],
        keeps_float64: bool,
        takes_all: bool = False,
    ) -> None:
        self.program, self.size, self._outside = program, size, outside
        self._keeps_float64 = keeps_float64
        self.values: dict[Node, Any] = {}
        self._takes_all = takes_all
        self._complex = ComplexCalls(program)
        self._assertions: list[tuple[Value, str]] = []

    def add(self, node: Node) -> None:
        """Adds a call, or raises and leaves the Program as good as unchanged."""
        name, example = name_of(node), node.meta.get("val")
        if name.startswith(_CHECKS):
            condition = node.args[0].meta.get("val") if isinstance(node.args[0], Node) else None
            if isinstance(condition, torch.SymBool):
                self.size.require(condition)
        elif self._takes_all and name.startswith("aten._assert_async."):
            message = bound_arguments(node).get("assert_msg", "an assertion has failed")
            self._assertions.append((self.argument(node.args[0]), message))
        elif self._takes_all and name in CONTROL_FLOW:
            self.values[node] = CONTROL_FLOW[name](self, node)
        elif isinstance(example, SYMBOLIC):  # a size is converted where it is used, as a whole
            if self._takes_all and name in _ITEMS:
                self.size.read(example, self.argument(node.args[0]))
            elif name.startswith("aten.") and not name.startswith("aten.sym_"):
                raise UnsupportedError(f"{name}: it reads a tensor's value into Python")
        elif node.target is operator.getitem:
            results, position = self.argument(node.args)
            self.values[node] = results[position]
        else:
            _refuse_strided_storage(name, node)
            is_complex = self._takes_all and needs_rewriting(name, node)
            result = self._call_complex(name, node) if is_complex else self._call(name, node)
            if isinstance(result, Value):
                self._check_result(name, result, example)
            for user in node.users if isinstance(result, tuple) else ():
                if user.target is operator.getitem and user.users:
                    self._check_result(name, result[user.args[1]], user.meta.get("val"))
            self.values[node] = result

    def asserting(self, results: Sequence[Any]) -> Iterator[Any]:
        """The same results. Only what they depend on runs, so one carries the assertions."""
        for result in results:
            while self._assertions and isinstance(result, Value) and result.meta.numel != 0:
                result = self.program.call("wgvk.asserting", result, *self._assertions.pop())
            yield result

    def within(self, body: Program) -> "Calls":
        """For the body of a branch or a loop."""
        return Calls(body, self.size.within(body), self._outside, self._keeps_float64, True)

    def like(self, example: torch.Tensor) -> Value:
        """A new Value with a fake tensor's sizes and dtype."""
        sizes = list(map(self.size, example.shape))
        if example.is_complex() and self._takes_all:
            require_complex64(example.dtype)
            return self.program.value([*sizes, 2], ScalarType.Float)
        return self.program.value(sizes, example.dtype)

    def argument(self, argument: Any) -> Any:
        """An FX argument as a Program's."""
        if isinstance(argument, Node):
            example = argument.meta.get("val")
            if argument in self.values:
                return self.values[argument]
            if isinstance(example, torch.SymInt | int):
                return self.size(example)
            if isinstance(example, torch.SymBool):
                return self.size.truth(example)
            if isinstance(example, SYMBOLIC):
                return self.size.as_float(example.node.expr)
            return self._outside(argument)
        if isinstance(argument, list | tuple):
            return tuple(map(self.argument, argument))
        if isinstance(argument, torch.dtype):
            return convert_dtype(argument)
        if isinstance(argument, torch.device | torch.layout | torch.memory_format):
            return None
        return argument

    def _call(self, name: str, node: Node) -> Any:
        if not has_operator(name) and name not in sized_by_data.RULES:
            raise UnsupportedError(name)
        args = self.argument(list(bound_arguments(node).values()))
        if sized_by_data.rule_for(name, args):
            if not self._takes_all:
                raise UnsupportedError(f"{name}: the size of its result depends on data")
            found = self.program.call(name, *args, source=source_of(node))
            if isinstance(found, Value):
                return self._with_traced_sizes(found, node.meta["val"])
            return tuple(map(self._with_traced_sizes, found, node.meta["val"]))
        if not get_operator(name).properties.takes_runtime_floats and any(
            isinstance(x.meta.get("val"), torch.SymFloat) for x in node.all_input_nodes
        ):
            raise UnsupportedError(f"{name}: a float argument depends on a dynamic size")
        result = self.program.call(name, *args, source=source_of(node))
        if self._keeps_float64:  # raises now what the Program has put off
            self.program.nodes[-1].trace(self.program.nodes[-1].placeholders())
        if name.startswith(_NORMS):  # only the CPU keeps their statistics in 16 bits
            pairs = zip(result, node.meta["val"], strict=True)
            return tuple(self._as_dtype_of(example, value) for value, example in pairs)
        is_slice = self._takes_all and name.startswith(("aten.slice.", "aten.slice_copy."))
        if is_slice and any(map(self.size.is_new, node.meta["val"].shape)):  # an item bounds it
            return self._with_traced_sizes(result, node.meta["val"])
        return result

    def _as_dtype_of(self, example: torch.Tensor | None, value: Value) -> Any:
        dtype = value.dtype if example is None else convert_dtype(example.dtype)
        return value if dtype is value.dtype else self.program.call("aten._to_copy", value, dtype)

    def _with_traced_sizes(self, value: Value, example: torch.Tensor) -> Any:
        """The trace may know that a size equals another. Calls then check that."""
        if len(value.sizes) != example.ndim or value.meta.numel == 0:
            return value  # a result that was not asked for
        for own, size in zip(value.sizes, example.shape, strict=True):
            if self.size.is_new(size):
                self.size.bind(size, own)
        sizes = tuple(map(self.size, example.shape))
        return value if sizes == value.sizes else self.program.call("aten.view", value, sizes)

    def _call_complex(self, name: str, node: Node) -> Any:
        def convert(argument: Any) -> Any:
            if isinstance(argument, list | tuple):
                return tuple(map(convert, argument))
            if isinstance(argument, torch.dtype) and argument.is_complex:
                return ScalarType.Float
            value = self.argument(argument)
            is_complex = isinstance(argument, Node) and complex_dtypes(argument)
            return self._complex.parts(value) if is_complex else value

        rule = rule_for(name, node)
        args = {key: convert(argument) for key, argument in bound_arguments(node).items()}
        return self._complex.add(rule, name, args, bool(complex_dtypes(node)), source_of(node))

    def _check_result(self, name: str, result: Any, example: Any) -> None:
        """PyTorch has worked out sizes and dtype too, which makes a free check on wgvk's."""
        symbols = Symbols()
        symbols.update(self.program.examples)
        if isinstance(example, torch.Tensor):
            expected = self.like(example)
            if result.meta.evaluated(symbols) != expected.meta.evaluated(symbols):
                raise UnsupportedError(f"{name}: wgvk would give {result} for PyTorch's {expected}")


def name_of(node: Node) -> str:
    """The name of what a node calls."""
    is_aten = isinstance(node.target, torch._ops.OpOverload)
    return str(node.target if is_aten else getattr(node.target, "__name__", node.target))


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
        parameter.name: given.get(parameter.name, default_of(parameter)) for parameter in schema
    }


def default_of(parameter: Any) -> Any:
    """The default of a schema's parameter. A schema gives a dtype as its number."""
    default = parameter.default_value
    is_dtype = type(default) is int and "ScalarType" in str(parameter.real_type)
    return dtype_numbered(default) if is_dtype else default


def source_of(node: Node) -> str:
    """The innermost line outside PyTorch that led to a node, and the submodule that it is in."""
    frames = re.findall(
        r'File "(.*)", line (\d+), in .*\n(?!\s*File ")(.*)', node.stack_trace or ""
    )
    own = [frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)] or frames
    if not own:
        return f"the graph's node {node.name}"
    path, line, code = own[-1]
    source = f"{path}:{line}: {code.strip()}".rstrip(": ")
    layers = [name for name, _ in (node.meta.get("nn_module_stack") or {}).values() if name]
    return f"{source} (in {layers[-1]})" if layers else source
