"""Imports `torch.cond`, `while_loop`, `scan` and `map`, whose bodies become Programs."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.fx import Node

from wgvk.compiler.outlining import add_scan
from wgvk.compiler.program import LARGEST_READING, Program, Value
from wgvk.errors import UnsupportedError
from wgvk.layout.dtypes import ScalarType
from wgvk.trees import leaves

type _Calls = Any  # of calls.py, which imports this module


class _Body:
    """A Program that takes the tensors among some arguments. Weights stay constants in it."""

    def __init__(self, outer: _Calls, carried: Sequence[Value], operands: Sequence[Any]) -> None:
        self.program = program = Program()
        self.calls, constants = outer.within(program), outer.program.constants
        self.arguments = [
            self._input(x)
            if at < len(carried) or (isinstance(x, Value) and x not in constants)
            else program.borrowed(constants[x], x.dtype)
            if isinstance(x, Value)
            else x
            for at, x in enumerate((*carried, *operands))
        ]

    def fill(self, attribute: Node, arguments: Sequence[Any] | None = None) -> list[Any]:
        """Adds the calls of the graph that a node names, and gives its results."""
        graph = attrgetter(str(attribute.target))(attribute.graph.owning_module).graph
        given = self.arguments if arguments is None else arguments
        self.calls.values.update(zip(graph.find_nodes(op="placeholder"), given, strict=True))
        for node in graph.nodes:
            if node.op == "call_function":
                self.calls.add(node)
        results = self.calls.argument(graph.output_node().args[0])
        tensors = _tensors(results if isinstance(results, tuple) else [results], "gives")
        return list(self.calls.asserting(tensors))

    def whole(self, attribute: Node) -> Program:
        self.program.output(tuple(self.fill(attribute)))
        return self.program

    def _input(self, like: Value) -> Value:
        return self.program.input(f"x{len(self.program.parameters)}", like.sizes, like.dtype)


def _cond(calls: _Calls, node: Node) -> Any:
    test, *branches, given = _arguments(node)
    example = test.meta.get("val") if isinstance(test, Node) else test
    if isinstance(example, torch.Tensor):
        test = calls.program.call("aten._to_copy", calls.argument(test), ScalarType.Bool)
    else:
        test = calls.size.truth(example) if isinstance(example, torch.SymBool) else bool(example)
    operands = calls.argument(given)
    bodies = [_Body(calls, (), operands).whole(branch) for branch in branches]
    sizes = [x for x in (*operands, test) if not isinstance(x, Value)]
    arguments = test, *bodies, _passed(calls, operands)
    return calls.program.call("wgvk.cond", _results(calls, node), sizes, *arguments)


def _while_loop(calls: _Calls, node: Node) -> Any:
    *graphs, carried, operands = _arguments(node)
    carried, operands = _tensors(calls.argument(carried), "carries"), calls.argument(operands)
    bodies = [_Body(calls, carried, operands).whole(graph) for graph in graphs]
    sizes = [x for x in operands if not isinstance(x, Value)]
    arguments = *bodies, carried, _passed(calls, operands)
    return calls.program.call("wgvk.while_loop", _results(calls, node), sizes, *arguments)


def _scan(calls: _Calls, node: Node) -> Any:
    graph, *rest = _arguments(node)
    carried, xs, operands = calls.argument(rest if len(rest) == 3 else [(), *rest])  # or a map
    carried, step = _tensors(carried, "carries"), calls.program.late_symbol(0, LARGEST_READING)
    body, end = _Body(calls, carried, (*xs, *operands)), len(carried) + len(xs)
    arguments = list(body.arguments)
    arguments[len(carried) : end] = (
        body.program.call("aten.select.int", x, 0, step) for x in arguments[len(carried) : end]
    )
    body.program.output(tuple(body.fill(graph, arguments)))
    sizes = [x for x in operands if not isinstance(x, Value)]
    passed = _passed(calls, (*xs, *operands))
    return add_scan(calls.program, sizes, step, xs[0].sizes[0], body.program, carried, passed)


def _arguments(node: Node) -> list[Any]:
    if node.kwargs.get("mutated_arg_indices"):
        raise UnsupportedError("its body changes a tensor from outside in place")
    return list(node.args)


def _tensors(given: Sequence[Any], verb: str) -> list[Any]:
    if not all(isinstance(x, Value) for x in given):
        raise UnsupportedError(f"its body {verb} something that is no tensor; make it one")
    return list(given)


def _passed(calls: _Calls, operands: Sequence[Any]) -> list[Value]:
    return [x for x in leaves(list(operands), Value) if x not in calls.program.constants]


def _results(calls: _Calls, node: Node) -> list[Any]:
    for size in (size for example in node.meta["val"] for size in example.shape):
        if calls.size.is_new(size):
            calls.size.bind(size, calls.program.late_symbol(0, LARGEST_READING))
    return [(value.sizes, value.dtype) for value in map(calls.like, node.meta["val"])]


CONTROL_FLOW: dict[str, Callable[[_Calls, Node], Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": _scan,
}
