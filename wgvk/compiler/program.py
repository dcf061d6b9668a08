"""Program: a model as a list of ATen operators, with no storage, layout or adapter in it."""

from __future__ import annotations

import copy
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from wgvk.codegen.operands import Fill, Operand, Stored
from wgvk.errors import ArgumentError, ArgumentTypeError, Float64Error
from wgvk.layout.dtypes import Array, ScalarType, ScalarTypeLike, convert_dtype
from wgvk.layout.guards import Guard, collecting_guards
from wgvk.layout.meta import TensorMeta, as_sizes
from wgvk.layout.symbolic import Expr, Size, Sizes, symbol, symbols_in
from wgvk.ops.registry import Properties, as_results, full_name, get_operator
from wgvk.ops.sized_by_data import rule_for
from wgvk.runtime.host import as_host, is_torch_tensor
from wgvk.trees import leaves, map_leaves

LARGEST_READING = (1 << 31) - 1


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a Program."""

    sizes: Sizes
    dtype: ScalarType

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.sizes)}"

    @property
    def meta(self) -> TensorMeta:
        """That of a contiguous buffer."""
        return TensorMeta(self.sizes, self.dtype)


@dataclass(frozen=True, eq=False)
class Node:
    """One operator call. `args` are all of its arguments, in order, with tuples for lists."""

    op: str
    args: tuple[Any, ...]
    outputs: tuple[Value, ...]
    source: str = ""  # where in the user's code it comes from

    @property
    def inputs(self) -> list[Value]:
        return list(leaves(self.args, Value))

    @property
    def dynamic_sizes(self) -> list[Expr]:
        """The arguments that depend on symbols."""
        return list(leaves(self.args, Expr))

    def trace(self, operands: Mapping[Value, Operand]) -> tuple[Operand, ...]:
        """The results as lazy operands."""
        return as_results(
            get_operator(self.op)(*map_leaves(operands.__getitem__, self.args, Value))
        )

    @property
    def properties(self) -> Properties:
        return get_operator(self.op).properties

    @property
    def base_name(self) -> str:
        """The operator without its namespace and overload, such as "add"."""
        return self.op.split(".")[1]

    @property
    def builtin_name(self) -> str:
        """`base_name` for an operator of ATen or wgvk. Others may mean anything by that name."""
        return self.base_name if self.op.startswith(("aten.", "wgvk.")) else self.op

    def placeholders(self) -> dict[Value, Operand]:
        """Stand-ins for the inputs, enough to learn what the operator makes of them."""
        return {value: Stored(0, value.meta) for value in self.inputs}


class Reading(NamedTuple):
    """Where a symbol gets its value: from a tensor's element, by its row-major position.

    If that tensor is no input, the call has to wait for it.
    """

    input: Value
    position: int


class Placement(NamedTuple):
    """The numbers of a StorageType and a GPUMemoryLayout. Those past 2 are int8 block layouts."""

    storage: int
    layout: int


@dataclass(repr=False)
class Program:
    """A model as a list of operators, which `wgvk.compile` takes. Building one needs no torch.

    Example:
        program = wgvk.Program()
        x = program.input("x", [1, 3, 8, 8], "float32")
        y = program.call("aten.conv2d", x, weights, padding=[1, 1])
        program.output(program.call("aten.relu", y))
    """

    parameters: dict[str, Any] = field(default_factory=dict)  # each a Value, or a nest with some
    keyword_only: int = 0  # how many of the last parameters cannot be passed by position
    constants: dict[Value, Array] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    result: Any = None
    states: dict[Value, Array] = field(default_factory=dict)  # each with its first contents
    updates: dict[Value, Value] = field(default_factory=dict)  # of a state or an input, by a call
    examples: dict[str, int] = field(default_factory=dict)  # a typical value of each symbol
    guards: list[Guard] = field(default_factory=list)
    readings: dict[str, Reading] = field(default_factory=dict)  # for symbols that no size gives
    strides: dict[Value, Sizes] = field(default_factory=dict)  # that the caller's inputs must have
    # For each tensor in the result, any order other than its own in which its dims are to lie.
    # The caller gets it permuted to that order.
    dim_orders: Sequence[Sequence[int] | None] = ()
    precision: str | None = None  # that the passes were run for
    placements: dict[Value, Placement] | None = None  # if given, each node runs as it stands
    _known: set[Value] = field(default_factory=set, repr=False)

    def __repr__(self) -> str:
        return f"<wgvk.Program of {len(self.nodes)} operators, {self.parameters} -> {self.result}>"

    def __str__(self) -> str:
        values = [
            *self.inputs,
            *self.constants,
            *self.states,
            *(y for node in self.nodes for y in node.outputs),
        ]
        names = {value: _Name(f"%{number}") for number, value in enumerate(values)}

        def show(tree: Any) -> str:
            return repr(map_leaves(names.__getitem__, tree, Value))

        lines = [f"inputs {show(self.parameters)}: {self.inputs}"]
        lines += [
            f"{show(list(n.outputs))} = {n.op}{show(n.args)}: {n.outputs}" for n in self.nodes
        ]
        return "\n".join([*lines, f"output {show(self.result)}"])

    @property
    def inputs(self) -> list[Value]:
        """The input tensors."""
        return list(leaves(self.parameters, Value))

    @property
    def outputs(self) -> list[Value]:
        """The tensors in the result, then the updates, then those that sizes are read from."""
        read = [reading.input for reading in self.measurements.values()]
        return list(leaves((self.result, self.updates, read), Value))

    @property
    def measurements(self) -> dict[str, Reading]:
        """The readings of tensors that are no inputs."""
        inputs = self.inputs if self.readings else ()
        return {name: x for name, x in self.readings.items() if x.input not in inputs}

    @property
    def late_symbols(self) -> set[str]:
        """Those that are known only once a part of a call has run."""
        controls = [node for node in self.nodes if node.properties.is_control]
        found = symbol_names(y.sizes for node in controls for y in node.outputs)
        return self.measurements.keys() | found - symbol_names(x.sizes for x in self.inputs)

    @property
    def early_guards(self) -> list[Guard]:
        """Those that can be checked before a call."""
        late = self.late_symbols
        return [x for x in dict.fromkeys(self.guards) if late.isdisjoint(symbol_names([x.slack]))]

    def count_uses(self) -> Counter[Value]:
        """How often each value is read or returned."""
        return Counter([*self.outputs, *(value for node in self.nodes for value in node.inputs)])

    def fixed_values(self) -> set[Value]:
        """The constants, and what is computed from them and nothing else."""
        fixed = set(self.constants)
        for node in self.nodes:
            if node.inputs and fixed.issuperset(node.inputs) and not node.dynamic_sizes:
                fixed.update(node.outputs)
        return fixed

    def next_draw(self) -> tuple[Value, int] | None:
        """The state that gets a new seed for each call, and how many draws are made from it."""
        draws = filter(None, (x.args[-1] for x in reversed(self.nodes) if x.properties.draws))
        return next(((seed, number + 1) for seed, number in draws if seed in self.states), None)

    def symbol(self, name: str, example: int, min: int = 0, max: float = math.inf) -> Size:
        """A size that may differ from call to call. Kernels are tuned for `example`."""
        if not name.isidentifier() or name in self.examples:
            raise ArgumentError(f"a symbol needs an identifier of its own, not {name!r}")
        if not -LARGEST_READING <= min <= example <= max:
            raise ArgumentError(f"the example {example} of {name} is not between {min} and {max}")
        self.examples[name] = example
        return symbol(name, min, max)

    def read(self, value: Value, min: int = 0, max: int = LARGEST_READING) -> Size:
        """The one element of an integer tensor, as a size. Calls wait for it there."""
        if self._known_value(value).dtype.is_floating_point or value.meta.numel != 1:
            raise ArgumentError(f"only a single integer can be read as a size, not {value}")
        own = self.call("aten._to_copy", value, ScalarType.Long)
        size = self.late_symbol(min, max)
        self.readings[str(size)] = Reading(own, 0)
        return size

    def late_symbol(self, low: int, high: float) -> Size:
        """A new symbol that no input gives."""
        names = (f"u{number}" for number in itertools.count(len(self.examples)))
        name = next(name for name in names if name not in self.examples)
        return self.symbol(name, int(min(max(2, low), high)), low, high)

    def input(self, name: str, sizes: Iterable[Size], dtype: ScalarTypeLike = "float32") -> Value:
        """Adds a parameter that is one tensor. A caller passes it by position or by name."""
        if name in self.parameters:
            raise ArgumentError(f"there is an input named {name!r} already")
        self.parameters[name] = self.value(sizes, dtype)
        return self._known_value(self.parameters[name])

    def value(self, sizes: Iterable[Size], dtype: ScalarTypeLike) -> Value:
        """A tensor that nothing defines yet, for front ends that fill in `parameters`."""
        value = Value(as_sizes(sizes), convert_dtype(dtype))
        self._known.add(value)
        return value

    def adopt(self, values: Iterable[Value]) -> None:
        """Lets calls take values that another Program has made."""
        self._known.update(values)

    def constant(self, data: Any) -> Value:
        """Adds a copy of an array or a torch tensor, as `call` does for those that it is given."""
        host = as_host(data, "a constant")
        return self.borrowed(np.array(host.array, host.dtype.numpy, order="C"), host.dtype)

    def borrowed(self, array: Array, dtype: ScalarType, is_state: bool = False) -> Value:
        """Adds a constant or a state without copying. Methods that get one array share it."""
        value = self.value(array.shape, dtype)
        (self.states if is_state else self.constants)[value] = array
        return value

    def state(self, data: Any) -> Value:
        """Adds a tensor that starts as `data`, and stays on the GPU from call to call."""
        value = self.constant(data)
        self.states[value] = self.constants.pop(value)
        return value

    def update(self, target: Value, value: Value) -> None:
        """Makes each call end by overwriting a state, or an input in the caller's memory."""
        if target not in self.states and target not in self.inputs:
            raise ArgumentError("only a state or an input can be updated")
        if self._known_value(value).meta != target.meta:
            raise ArgumentError(f"cannot update {target} with {value}")
        self.updates[target] = value

    def call(self, op: str, *args: Any, source: str = "", **kwargs: Any) -> Any:
        """Adds an operator, such as "aten.add.Tensor". Returns its Value, or a tuple of several."""
        if rule := rule_for(full_name(op), args):
            return rule(
                partial(self.call, source=source), self.read, *self._argument(args), **kwargs
            )
        operator = get_operator(op)
        args = operator.bind(args, kwargs)
        if operator.properties.draws and args[-1] is None:
            args = (*args[:-1], self.next_draw() or (self.state(np.zeros(4, np.int32)), 0))
        node = Node(operator.name, self._argument(args), (), source)
        with collecting_guards() as guards:
            returned = _sketch(node)
            outputs = tuple(self.value(y.sizes, y.dtype) for y in as_results(returned))
        self.guards += [
            guard._replace(message=f"{operator.name}: {guard.message}") for guard in guards
        ]
        self.nodes.append(replace(node, outputs=outputs))
        return outputs[0] if isinstance(returned, Operand) else outputs

    def output(self, result: Any) -> None:
        """Sets what the model returns: a Value, or tuples, lists and dicts of them."""
        self.result = map_leaves(self._known_value, result, Value)

    def rewritten(self, nodes: Sequence[Node], renames: Mapping[Value, Value] = {}) -> Program:
        """A copy with other nodes, in which some values are read in place of others."""

        def rename(tree: Any) -> Any:
            return map_leaves(lambda value: renames.get(value, value), tree, Value)

        program = copy.copy(self)
        program.constants, program._known = dict(self.constants), set(self._known)
        program.guards, program.states = list(self.guards), dict(self.states)
        program.result, program.updates = rename(self.result), rename(self.updates)
        program.readings = {x: Reading(rename(y), at) for x, (y, at) in self.readings.items()}
        program.nodes = [replace(n, args=rename(n.args)) if renames else n for n in nodes]
        return program

    def _known_value(self, value: Value) -> Value:
        if value not in self._known:
            raise ArgumentError(f"the value {value} belongs to another Program")
        return value

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, Value):
            return self._known_value(argument)
        if isinstance(argument, list | tuple):
            return tuple(map(self._argument, argument))
        if isinstance(argument, np.ndarray) or is_torch_tensor(argument):
            return self.constant(argument)
        if isinstance(argument, np.generic):
            return argument.item()
        if isinstance(argument, np.dtype | type):
            return convert_dtype(argument)
        if argument is None or isinstance(argument, int | float | str | Expr | Program):
            return argument
        raise ArgumentTypeError(f"an operator cannot take {argument!r} as an argument")


def symbol_names(sizes: Iterable[Any]) -> set[str]:
    """Those in any nest of sizes."""
    return {atom.text for size in leaves(list(sizes), Expr) for atom in symbols_in(size)}


def _sketch(node: Node) -> Any:
    """Operands with the sizes and dtypes of a node's results."""
    operator = get_operator(node.op)
    try:
        return operator(*map_leaves(node.placeholders().__getitem__, node.args, Value))
    except Float64Error:  # it is raised again when the Program is compiled without a precision
        args = map_leaves(lambda x: Fill(x.sizes, single(x.dtype), 1), node.args, Value)
        returned = operator(*map_leaves(single, args, ScalarType))
        return map_leaves(
            lambda y: y.to(ScalarType.Double) if y.dtype.is_floating_point else y, returned, Operand
        )


def single(dtype: ScalarType) -> ScalarType:
    """float32 in place of any float."""
    return ScalarType.Float if dtype.is_floating_point else dtype


class _Name(str):
    def __repr__(self) -> str:
        return str(self)
