"""Looks backwards through a Program, for passes that recognise several operators as one."""

from collections.abc import Callable, Sequence
from typing import Any

from wgvk.compiler.program import Node, Program, Value
from wgvk.layout.symbolic import bounds, product

RESHAPES = ("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze")
_VIEWS = (*RESHAPES, "expand", "permute", "t", "transpose", "slice", "select", "repeat_heads")


class Matcher:
    """Answers which node computes a value."""

    def __init__(self, program: Program) -> None:
        self._producers = {node.outputs[0]: node for node in program.nodes if node.outputs}
        self.uses = program.count_uses()

    def args(self, value: Any, *ops: str) -> Sequence[Any] | None:
        """The arguments of the call that computes `value`, if that is one of `ops`.

        An op is named without "aten." and without its overload. A view stands for its copy too.
        """
        node = self.producer(value)
        if node is None:
            return None
        name = node.builtin_name.removesuffix("_copy")
        return node.args if (name if name in _VIEWS else node.builtin_name) in ops else None

    def producer(self, value: Any) -> Node | None:
        """The node whose first result `value` is."""
        return self._producers.get(value) if isinstance(value, Value) else None

    def view_of(self, value: Any) -> Node | None:
        """The producer, if it only rearranges its first argument."""
        return self.producer(value) if self.args(value, *_VIEWS) else None

    def beneath_views(self, value: Value) -> Value:
        """The tensor whose elements `value` has."""
        while node := self.view_of(value):
            value = node.args[0]
        return value


def rewrite(program: Program, replace: Callable[[Node, Matcher, Program], Value | None]) -> Program:
    """Offers each node to `replace`, which may add other calls that give the node's result."""
    matcher, result = Matcher(program), program.rewritten([])
    renames: dict[Value, Value] = {}
    for node in program.nodes:
        replacement = replace(node, matcher, result)
        if replacement is None:
            result.nodes.append(node)
        else:
            renames[node.outputs[0]] = replacement
    return result.rewritten(result.nodes, renames)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def may_be_one_row(x: Value) -> bool:
    """Whether a layer's input can be a single vector, as in a step of text generation."""
    return bounds(product(x.sizes[:-1]))[0] == 1
