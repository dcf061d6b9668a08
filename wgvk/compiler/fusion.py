"""Groups a Program's nodes, so that only each group's results are stored.

A group is at most one operator that has a kernel of its own, the elementwise operators around it,
and any views. Traced as one function, it becomes that kernel with the rest in its loads and stores.
A group without such an operator may store several results of one size.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from wgvk.codegen.operands import KernelResult, Operand, Stored, View
from wgvk.compiler.program import Node, Program, Value
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.meta import TensorMeta
from wgvk.layout.symbolic import surely_less
from wgvk.ops.registry import as_results, get_operator
from wgvk.trees import leaves, map_leaves

_MOST_NODES = 48  # bounds a kernel's text, and how deep its generator recurses
_MOST_CHAINED_VIEWS = 24


class Kind(Enum):
    """What an operator takes to compute."""

    VIEW = "nothing: it rearranges, or it needs no input"
    ELEMENTWISE = "arithmetic on a few elements"
    KERNEL = "a kernel of its own"


_kinds: WeakKeyDictionary[Node, Kind] = WeakKeyDictionary()


def kind_of(node: Node) -> Kind:
    if node not in _kinds:
        _kinds[node] = _classify(node)
    return _kinds[node]


def _classify(node: Node) -> Kind:
    stack, seen = list(node.trace(node.placeholders())), set[Operand]()
    while stack:
        if (operand := stack.pop()) not in seen:
            seen.add(operand)
            stack += operand.inputs
    if any(isinstance(operand, KernelResult) for operand in seen):
        return Kind.KERNEL
    if all(isinstance(operand, View | Stored) for operand in seen):
        return Kind.VIEW
    return Kind.ELEMENTWISE if any(isinstance(x, Stored) for x in seen) else Kind.VIEW


@dataclass(eq=False)
class Group:
    """Nodes that run as one. `outputs` are the results that something else reads."""

    nodes: list[Node]
    outputs: list[Value]
    has_kernel: bool = False

    @property
    def inputs(self) -> list[Value]:
        inner = {value for node in self.nodes for value in node.outputs}
        read = (value for node in self.nodes for value in node.inputs)
        return [value for value in dict.fromkeys(read) if value not in inner]

    def operands(self, metas: Iterable[TensorMeta], program: Program) -> dict[Value, Stored]:
        """Stand-ins for the inputs, stored like this."""
        placed = enumerate(zip(self.inputs, metas, strict=True))
        return {x: Stored(slot, meta, x in program.constants) for slot, (x, meta) in placed}


class _Use(NamedTuple):
    group: Group
    is_single: bool  # the group reads each element about once
    in_kernel: bool  # it is the group's kernel that reads it
    views: int  # how many lie between


def fuse(program: Program) -> list[Group]:
    """The groups, in an order in which they can run."""
    outputs, groups = set(program.outputs), list[Group]()
    uses: defaultdict[Value, set[_Use]] = defaultdict(set)
    epilogues, fixed = _possible_epilogues(program), program.fixed_values()
    for node in reversed(program.nodes):
        kind = kind_of(node)
        if kind is Kind.ELEMENTWISE and fixed.issuperset(node.outputs):
            kind = Kind.VIEW  # a weight that is joined or dequantized: each reader packs it
        readers = {use for value in node.outputs for use in uses[value]}
        homes = {use.group for use in readers}
        is_output = not outputs.isdisjoint(node.outputs)
        if kind is Kind.VIEW:
            joins = all(use.views < _MOST_CHAINED_VIEWS for use in readers)
        else:
            joins = len(homes) == 1 and all(
                use.is_single
                and not (use.in_kernel and node in epilogues)
                and len(use.group.nodes) < _MOST_NODES
                and not (kind is Kind.KERNEL and use.group.has_kernel)
                for use in readers
            )
        if is_output or not joins:
            stored = [value for value in node.outputs if value in outputs or uses[value]]
            groups.append(Group([], stored))
            readers, homes = {_Use(groups[-1], True, False, 0)}, {groups[-1]}
        for group in homes:
            group.nodes.append(node)
            group.has_kernel |= kind is Kind.KERNEL
        for value in node.inputs:
            is_kernel = kind is Kind.KERNEL
            is_single = is_kernel or not _broadcasts(node, value)
            uses[value].update(
                _Use(
                    use.group,
                    use.is_single and is_single,
                    use.in_kernel or is_kernel,
                    use.views + 1 if kind is Kind.VIEW else 0,
                )
                for use in readers
            )
    for group in groups:
        group.nodes.reverse()
    return _with_shared_kernels(groups[::-1], program)


def _with_shared_kernels(groups: list[Group], program: Program) -> list[Group]:
    """Lets an elementwise group's first reader, if that is one too, store its result as well."""
    updates, waiting, merged = set(program.updates.values()), dict[Value, Group](), set[Group]()

    def is_elementwise(group: Group) -> bool:
        computes = kind_of(group.nodes[-1]) is Kind.ELEMENTWISE and bool(group.outputs)
        return computes and not group.has_kernel and updates.isdisjoint(group.outputs)

    for group in groups:
        for earlier in dict.fromkeys(waiting[x] for x in group.inputs if x in waiting):
            for value in earlier.outputs:
                del waiting[value]
            nodes = list(dict.fromkeys([*earlier.nodes, *group.nodes]))
            is_alike = len({value.sizes for value in (*earlier.outputs, *group.outputs)}) == 1
            if is_elementwise(group) and is_alike and len(nodes) <= _MOST_NODES:
                group.nodes, group.outputs = nodes, earlier.outputs + group.outputs
                merged.add(earlier)
        if is_elementwise(group):
            waiting |= dict.fromkeys(group.outputs, group)
    return [group for group in groups if group not in merged]


def keep_apart(program: Program) -> list[Group]:
    """A group for each node."""
    uses = program.count_uses()
    return [Group([node], [y for y in node.outputs if uses[y]]) for node in program.nodes]


def _possible_epilogues(program: Program) -> set[Node]:
    """The nodes that could run in an earlier kernel's stores, which is their cheapest place."""
    readers = Counter(value for node in program.nodes for value in set(node.inputs))
    in_registers, found = set[Value](), set[Node]()
    for node in program.nodes:
        follows = any(x in in_registers and not _broadcasts(node, x) for x in node.inputs)
        is_part = kind_of(node) is Kind.VIEW and len(node.outputs) > 1  # of a split
        if (follows and not is_part) or kind_of(node) is Kind.KERNEL:
            found.add(node)
            in_registers.update(value for value in node.outputs if readers[value] <= 2)
    return found


def _broadcasts(node: Node, value: Value) -> bool:
    """Whether the node reads each of `value`'s elements many times."""
    placed = leaves([node.args[at] for at in node.properties.placed], Value)
    numel, own = node.outputs[0].meta.numel, value.meta.numel
    return numel != own and not surely_less(numel, own) and value not in placed


class _Slot(NamedTuple):
    number: int


@dataclass(frozen=True)
class Fused:
    """A group as a function of its inputs. Groups that do the same are equal."""

    text: str
    dtypes: tuple[ScalarType, ...]  # of the inputs, however they are stored
    narrowed: tuple[bool, ...]  # for each result, whether it is a float32 that is stored as a half
    steps: Sequence[tuple[str, Any]] = field(compare=False)
    results: Sequence[int] = field(compare=False)

    @classmethod
    def of(cls, group: Group, halves: Container[Value]) -> Fused:
        values = [*group.inputs, *(value for node in group.nodes for value in node.outputs)]
        slots = {value: _Slot(number) for number, value in enumerate(values)}
        steps = [(n.op, map_leaves(slots.__getitem__, n.args, Value)) for n in group.nodes]
        results = [slots[value].number for value in group.outputs]
        dtypes = tuple(value.dtype for value in group.inputs)
        narrowed = tuple(value in halves for value in group.outputs)
        return cls(repr((steps, results)), dtypes, narrowed, steps, results)

    def __call__(self, *inputs: Operand) -> list[Operand]:
        operands = [x.retyped(dtype) for x, dtype in zip(inputs, self.dtypes, strict=True)]

        def fill(slot: _Slot) -> Operand:
            return operands[slot.number]

        for op, args in self.steps:
            arguments = map_leaves(fill, args, _Slot)
            operands += as_results(get_operator(op)(*arguments))
        return [
            operands[number].checked_for_half() if is_narrowed else operands[number]
            for number, is_narrowed in zip(self.results, self.narrowed, strict=True)
        ]
