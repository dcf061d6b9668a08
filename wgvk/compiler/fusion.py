"""Groups a Program's nodes, so that only each group's results are stored.

A group is at most one operator that has a kernel of its own, the elementwise operators after it,
and any views. Traced as one function, it becomes that kernel with the rest in its loads and stores.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from wgvk.compiler.program import Node, Program, Value
from wgvk.graph.registry import as_results, get_operator
from wgvk.layout.symbolic import surely_less
from wgvk.shaders.operands import Deferred, Operand, Stored, View
from wgvk.trees import map_leaves

_MOST_NODES = 48  # bounds a kernel's text, and how deep its generator recurses
_MOST_CHAINED_VIEWS = 24


class Kind(Enum):
    """What an operator takes to compute."""

    VIEW = "nothing: it rearranges, or it needs no input"
    ELEMENTWISE = "arithmetic on a few elements"
    KERNEL = "a kernel of its own"


def kind_of(node: Node) -> Kind:
    stack, seen = list(node.trace(node.placeholders())), set[Operand]()
    while stack:
        if (operand := stack.pop()) not in seen:
            seen.add(operand)
            stack += operand.inputs
    if any(isinstance(operand, Deferred) for operand in seen):
        return Kind.KERNEL
    is_view = all(isinstance(operand, View | Stored) for operand in seen)
    return (
        Kind.VIEW if is_view or not any(isinstance(x, Stored) for x in seen) else Kind.ELEMENTWISE
    )


@dataclass(eq=False)
class Group:
    """Nodes that run as one. `outputs` are the results of the last that something else reads."""

    nodes: list[Node]
    outputs: list[Value]
    has_kernel: bool = False

    @property
    def inputs(self) -> list[Value]:
        inner = {value for node in self.nodes for value in node.outputs}
        read = (value for node in self.nodes for value in node.inputs)
        return [value for value in dict.fromkeys(read) if value not in inner]


class _Use(NamedTuple):
    group: Group
    is_single: bool  # the group reads each element about once, and not from inside its kernel
    views: int  # how many lie between


def fuse(program: Program) -> list[Group]:
    """The groups, in an order in which they can run."""
    outputs, groups = set(program.outputs), list[Group]()
    uses: defaultdict[Value, set[_Use]] = defaultdict(set)
    for node in reversed(program.nodes):
        kind = kind_of(node)
        readers = {use for value in node.outputs for use in uses[value]}
        homes = {use.group for use in readers}
        is_output = not outputs.isdisjoint(node.outputs)
        if kind is Kind.VIEW:
            joins = all(use.views < _MOST_CHAINED_VIEWS for use in readers)
        else:
            joins = len(homes) == 1 and all(
                use.is_single
                and len(use.group.nodes) < _MOST_NODES
                and not (kind is Kind.KERNEL and use.group.has_kernel)
                for use in readers
            )
        if is_output or not joins:
            stored = [value for value in node.outputs if value in outputs or uses[value]]
            groups.append(Group([], stored))
            readers, homes = {_Use(groups[-1], True, 0)}, {groups[-1]}
        for group in homes:
            group.nodes.append(node)
            group.has_kernel |= kind is Kind.KERNEL
        for value in node.inputs:
            is_single = kind is not Kind.KERNEL and not _broadcasts(node, value)
            uses[value].update(
                _Use(use.group, use.is_single and is_single, (use.views + 1) * (kind is Kind.VIEW))
                for use in readers
            )
    for group in groups:
        group.nodes.reverse()
    return groups[::-1]


def _broadcasts(node: Node, value: Value) -> bool:
    """Whether the node reads each of `value`'s elements many times."""
    (first, *_), grows = node.outputs, node.op.startswith(("aten.cat.", "aten.constant_pad_nd."))
    numel, own = first.meta.numel, value.meta.numel
    return not grows and numel != own and not surely_less(numel, own)


class _Slot(NamedTuple):
    number: int


@dataclass(frozen=True)
class Fused:
    """A group as a function of its inputs. Groups that do the same are equal."""

    text: str
    steps: Sequence[tuple[str, Any]] = field(compare=False)
    results: Sequence[int] = field(compare=False)

    @classmethod
    def of(cls, group: Group) -> Fused:
        values = [*group.inputs, *(value for node in group.nodes for value in node.outputs)]
        slots = {value: _Slot(number) for number, value in enumerate(values)}
        steps = [(n.op, map_leaves(slots.__getitem__, n.args, Value)) for n in group.nodes]
        results = [slots[value].number for value in group.outputs]
        return cls(repr((steps, results)), steps, results)

    def __call__(self, *inputs: Operand) -> list[Operand]:
        operands = list(inputs)
        for op, args in self.steps:
            arguments = map_leaves(lambda slot: operands[slot.number], args, _Slot)
            operands += as_results(get_operator(op)(*arguments))
        return [operands[number] for number in self.results]
