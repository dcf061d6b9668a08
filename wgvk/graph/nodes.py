"""The steps of a graph's run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from wgvk.codegen.schedule import Schedule
from wgvk.graph.tensors import Graph
from wgvk.graph.values import ValueRef
from wgvk.layout.meta import TensorMeta
from wgvk.ops.tracing import Input, Output, Trace, wrong_sizes
from wgvk.runtime.executable import Executable
from wgvk.runtime.prepack import Prepack, TensorRef
from wgvk.tensor.vtensor import vTensor
from wgvk.trees import leaves, map_leaves

_Tensor: Any = vTensor | TensorRef
type ResizeFunction = Callable[[Any, Sequence[Any], Sequence[ValueRef]], None]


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

    def trigger_resize(self, graph: Graph) -> None:
        """Brings the sizes of the node's outputs up to date."""
        if self.resize_fn:
            self.resize_fn(graph, self.args, self.resize_args)

    def prepare(self, graph: Graph) -> None:
        """Compiles and reserves what the current sizes need."""

    def prepack(self, graph: Graph) -> None:
        """Uploads the node's constants."""

    def encode(self, graph: Graph) -> None:
        """Hands the node's commands to `graph.record`."""


class OperatorNode(ExecuteNode):
    """Stores `function(*arguments)` in `outputs`, and resizes them to match.

    The function gets an operand for each vTensor and TensorRef in `arguments`. An output that is
    None is not computed.
    """

    def __init__(
        self,
        graph: Graph,
        name: str,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        outputs: Sequence[vTensor | None],
    ) -> None:
        super().__init__(name=name)
        self._function, self._outputs = function, outputs
        self._arguments = tuple(arguments)
        inputs = list(dict.fromkeys(leaves(arguments, _Tensor)))
        self.reads, self.writes = list(leaves(inputs, vTensor)), list(filter(None, outputs))
        owners = {x: getattr(x, "allocation", x) for x in (*inputs, *self.writes)}
        self._memory: list[Any] = list(dict.fromkeys(owners.values()))
        self._slot = {x: self._memory.index(owner) for x, owner in owners.items()}
        self._executable: Executable | None = None
        self._trace = self._find_trace(graph)
        self._declared = self._declarations()
        for output, sizes in zip(outputs, self._trace.sizes, strict=True):
            if output and (expected := tuple(map(graph.symbols.evaluate, sizes))) != output.sizes:
                raise wrong_sizes(name, expected, output.sizes)

    @property
    def schedule(self) -> Schedule:
        return self._trace.schedule

    @property
    def reads_constants(self) -> bool:
        return any(isinstance(owner, TensorRef) for owner in self._memory)

    def trigger_resize(self, graph: Graph) -> None:
        if self._declared != self._declarations() or not self.schedule.suits(graph.symbols):
            self._trace, self._executable = self._find_trace(graph), None
        for output, sizes in zip(self._outputs, self._trace.sizes, strict=True):
            if output and sizes != output.declared.sizes:
                output.redeclare(replace(output.declared, sizes=sizes))
        self._declared = self._declarations()

    def prepare(self, graph: Graph) -> None:
        self.trigger_resize(graph)
        for dispatch in self.schedule.dispatches:
            graph.context.pipeline(dispatch.shader, dispatch.name)

    def prepack(self, graph: Graph) -> None:
        sources, context = dict(enumerate(self._memory)), graph.context
        weights = Prepack(context, self.schedule)(sources, graph.constants)
        slots = [slot for slot, x in sources.items() if not isinstance(x, TensorRef)]
        self._executable = Executable(
            context, self.schedule, slots, weights, graph.allocator, graph.symbols
        )

    def encode(self, graph: Graph) -> None:
        if not self._executable:  # a resize has changed the schedule, or there are no constants
            self.prepack(graph)
        assert self._executable
        memory = [x for x in self._memory if not isinstance(x, TensorRef)]
        with graph.context.queue.lock:
            graph.record(self._executable.record(memory, graph.symbols).commands)

    def _declarations(self) -> list[TensorMeta]:
        return [tensor.declared for tensor in self._slot]

    def _find_trace(self, graph: Graph) -> Trace:
        arguments = map_leaves(
            lambda x: Input(self._slot[x], x.declared, isinstance(x, TensorRef)),
            self._arguments,
            _Tensor,
        )
        outputs = [
            Output(self._slot[y], y.declared, y.created if y.is_view else None) if y else None
            for y in self._outputs
        ]
        return graph.tracer(self.name, self._function, arguments, outputs, graph.symbols)
