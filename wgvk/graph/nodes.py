"""The steps of a graph's run."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from wgvk.codegen.builder import Builder
from wgvk.codegen.operands import Stored
from wgvk.codegen.recipe import Recipe
from wgvk.errors import ArgumentError, ArgumentTypeError, Error
from wgvk.graph.shared import SharedObject
from wgvk.graph.values import TensorRef, ValueRef
from wgvk.layout.guards import Guard, check_guards, collecting_guards
from wgvk.layout.meta import TensorMeta
from wgvk.layout.symbolic import Expr, Sizes
from wgvk.ops.registry import as_results
from wgvk.tensor.launch import Launcher
from wgvk.tensor.vtensor import vTensor
from wgvk.trees import leaves, map_leaves

if TYPE_CHECKING:
    from wgvk.graph.graph import ComputeGraph

_Tensor: Any = vTensor | TensorRef
ResizeFunction: TypeAlias = Callable[["ComputeGraph", Sequence[Any], Sequence[ValueRef]], None]


class ExecuteNode:
    """A step with no kernel of its own. Subclasses record commands in `encode`.

    `propagate_resize` calls `resize_fn(graph, args, resize_args)`.
    """

    def __init__(
        self,
        resize_fn: ResizeFunction | None = None,
        resize_args: Sequence[ValueRef] = (),
        args: Sequence[Any] = (),
        name: str = "Graph Node",
    ) -> None:
        self.resize_fn, self.resize_args = resize_fn, list(resize_args)
        self.args, self.name = list(args), name
        self.node_id, self.source = 0, ""  # where in the user's code it comes from
        self.reads: Sequence[vTensor] = ()  # as far as they are known
        self.writes: Sequence[vTensor] = ()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def trigger_resize(self, graph: ComputeGraph) -> None:
        """Brings the sizes of the node's outputs up to date."""
        if self.resize_fn:
            self.resize_fn(graph, self.args, self.resize_args)

    def prepare(self, graph: ComputeGraph) -> None:
        """Compiles and reserves what the current sizes need."""

    def prepack(self, graph: ComputeGraph) -> None:
        """Uploads the node's constants."""

    def encode(self, graph: ComputeGraph) -> None:
        """Hands the node's commands to `graph.record`."""


class Plan(NamedTuple):
    """What tracing a function gave, for one set of declared tensors."""

    recipe: Recipe
    guards: list[Guard]
    sizes: list[Sizes]  # of each output


class OperatorNode(ExecuteNode):
    """Stores `function(*arguments)` in `outputs`, and resizes them to match.

    The function gets an operand for each vTensor and TensorRef in `arguments`. An output that is
    None is not computed.
    """

    def __init__(
        self,
        graph: ComputeGraph,
        name: str,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        outputs: Sequence[vTensor | None],
    ) -> None:
        super().__init__(name=name)
        self._function, self._outputs = function, outputs
        self._inputs = list(dict.fromkeys(leaves(arguments, _Tensor)))
        numbers = {tensor: _Input(number) for number, tensor in enumerate(self._inputs)}
        self._arguments = map_leaves(numbers.__getitem__, tuple(arguments), _Tensor)
        self.reads, self.writes = list(leaves(self._inputs, vTensor)), list(filter(None, outputs))
        tensors = [*self._inputs, *self.writes]
        owners = [x.allocation if isinstance(x, vTensor) else x for x in tensors]
        self._memory = list(dict.fromkeys(owners))
        self._slot = {
            x: self._memory.index(owner) for x, owner in zip(tensors, owners, strict=True)
        }
        self._slots: dict[int, Any] = {}
        self.idle_memory: Sequence[SharedObject] = ()  # what holds nothing while this node runs
        self._launchers: list[Launcher] | None = None
        self._plan = self._find_plan(graph)
        self._declared = self._declarations()
        for output, sizes in zip(outputs, self._plan.sizes, strict=True):
            if output and (expected := tuple(map(graph.symbols.evaluate, sizes))) != output.sizes:
                raise self._wrong_sizes(expected, output)

    @property
    def recipe(self) -> Recipe:
        return self._plan.recipe

    @property
    def reads_constants(self) -> bool:
        return any(isinstance(owner, TensorRef) for owner in self._memory)

    def trigger_resize(self, graph: ComputeGraph) -> None:
        if self._declared != self._declarations() or not _suits(self._plan, graph):
            self._plan, self._launchers, self._slots = self._find_plan(graph), None, {}
        for output, sizes in zip(self._outputs, self._plan.sizes, strict=True):
            if output and sizes != output.declared.sizes:
                output.redeclare(replace(output.declared, sizes=sizes))
        self._declared = self._declarations()

    def prepare(self, graph: ComputeGraph) -> None:
        self.trigger_resize(graph)
        recipe = self._plan.recipe
        if self._launchers is None:
            self._launchers = [Launcher(graph.context, d) for d in recipe.dispatches]
        metas = (meta.evaluated(graph.symbols) for meta in recipe.scratch.values())
        self._slots.update(
            zip(recipe.scratch, graph.place_scratch(metas, self.idle_memory), strict=True)
        )

    def prepack(self, graph: ComputeGraph) -> None:
        recipe, slots = self._plan.recipe, dict[int, Any](enumerate(self._memory))
        for slot, (meta, dispatches) in recipe.packed.items():
            slots[slot] = graph.constants.packed(slot, meta, dispatches, slots)
        for window in (window for d in recipe.dispatches for window in d.windows):
            if isinstance(slots.get(window.slot), TensorRef):
                slots[window.slot] = graph.constants.plain(slots[window.slot])
        self._slots.update(slots)

    def encode(self, graph: ComputeGraph) -> None:
        if 0 not in self._slots:  # a resize has changed the recipe, or there are no constants
            self.prepack(graph)
        for launcher in self._launchers or ():
            graph.record(launcher.launches(self._slots, graph.symbols))

    def _declarations(self) -> list[TensorMeta]:
        return [tensor.declared for tensor in self._slot]

    def _find_plan(self, graph: ComputeGraph) -> Plan:
        metas = [tensor.declared for tensor in self._inputs]
        try:
            return self._cached_plan(graph, self._arguments, metas, [])
        except Error:
            if not graph.symbols.values:
                raise
        # The sizes are wrong, or need a kernel of their own. Plain numbers will tell which.
        pinned = list(leaves([self._arguments, [meta.sizes for meta in metas]], Expr))
        arguments = map_leaves(graph.symbols.evaluate, self._arguments, Expr)
        metas = [meta.evaluated(graph.symbols) for meta in metas]
        return self._cached_plan(graph, arguments, metas, pinned)

    def _cached_plan(
        self, graph: ComputeGraph, arguments: Any, metas: list[TensorMeta], pinned: list[Expr]
    ) -> Plan:
        key: Hashable = (
            (self.name, self._function, repr(arguments), *metas, *pinned),
            tuple((self._slot[x], type(x)) for x in self._inputs),
            tuple(y and (self._slot[y], _without_sizes(y)) for y in self._outputs),
        )
        plan = graph.plans.get(key)
        if plan is None or not _suits(plan, graph):
            plan = self._trace(graph, arguments, metas)
            for size in pinned:
                value = graph.symbols.evaluate(size)
                plan.recipe.assumptions += [size - value, value - size]
            graph.remember_plan(key, plan)
            for dispatch in plan.recipe.all_dispatches:
                graph.context.start_compiling(dispatch.shader, dispatch.name)
        return plan

    def _trace(self, graph: ComputeGraph, arguments: Any, metas: list[TensorMeta]) -> Plan:
        operands = [
            Stored(self._slot[tensor], meta, isinstance(tensor, TensorRef))
            for tensor, meta in zip(self._inputs, metas, strict=True)
        ]
        arguments = map_leaves(lambda x: operands[x.number], arguments, _Input)
        with collecting_guards() as guards:
            results = as_results(self._function(*arguments))
            if len(results) != len(self._outputs):
                raise ArgumentTypeError(
                    f"{self.name} has {len(results)} results, and got {len(self._outputs)} outputs"
                )
            check_guards(guards, graph.symbols)
            pairs = [
                (Stored(self._slot[output], self._resized(output, result.sizes)), result)
                for output, result in zip(self._outputs, results, strict=True)
                if output
            ]
            builder = Builder(graph.context.traits, graph.symbols, len(self._memory))
            builder.half_weights, builder.stops_at_fault = graph.config.half_weights, True
            if graph.config.enable_local_wg_size_override:
                builder.set_map_workgroup(math.prod(graph.config.local_wg_size_override))
            builder.assign_all(pairs, {x.slot for x in operands}, self.name)
        check_guards(guards, graph.symbols)
        return Plan(builder.recipe, guards, [result.sizes for result in results])

    def _resized(self, output: vTensor, sizes: Sizes) -> TensorMeta:
        if len(sizes) != output.dim:
            raise self._wrong_sizes(sizes, output)
        return output.mark_part(replace(output.declared, sizes=sizes))

    def _wrong_sizes(self, sizes: Sizes, output: vTensor) -> Error:
        message = f"the result has sizes {list(sizes)}, and the output tensor {list(output.sizes)}"
        return ArgumentError(f"{self.name}: {message}")


class _Input(NamedTuple):
    number: int


def _without_sizes(output: vTensor) -> tuple[object, ...]:
    meta = output.declared
    return (
        output.is_view and output.created,
        meta.dtype,
        meta.storage,
        meta.packed_dim,
        meta.axis_map,
        meta.dim_order,
        meta.padded,
        meta.offset,
        meta.is_unorm,
    )


def _suits(plan: Plan, graph: ComputeGraph) -> bool:
    slacks = [*(guard.slack for guard in plan.guards), *plan.recipe.assumptions]
    return all(graph.symbols.evaluate(slack) >= 0 for slack in slacks)
