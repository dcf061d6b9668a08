"""`torch.compile(module, backend="wgvk")`.

A graph is cut into runs of operators that wgvk has, each a Model; PyTorch runs what lies between,
and the backward pass.
"""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch.fx import GraphModule, Node, map_arg

from wgvk.compiler.passes.precision import check_precision
from wgvk.errors import ArgumentError, Error
from wgvk.fx.calls import SYMBOLIC, name_of
from wgvk.fx.export import decompositions
from wgvk.fx.segments import Segment
from wgvk.fx.weights import Weights
from wgvk.gpu.context import Context, context_or_default


def backend(
    graph: GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Any:
    """The backend. `options` may hold `precision` and `context`, as for `wgvk.compile`."""
    options = dict(options or {})
    check_precision(precision := options.pop("precision", None))
    context = context_or_default(options.pop("context", None))
    if options:
        raise ArgumentError(f"wgvk's options are context and precision, not {', '.join(options)}")

    def forward(aten_graph: GraphModule, _: Any) -> Any:
        return make_boxed_func(_Runner(aten_graph, context, precision))

    def backward(aten_graph: GraphModule, _: Any) -> Any:
        return make_boxed_func(aten_graph.forward)

    compiler = aot_autograd(
        fw_compiler=forward, bw_compiler=backward, decompositions=decompositions()
    )
    return compiler(graph, examples)


class _Runner:
    """Runs one ATen graph."""

    def __init__(self, module: GraphModule, context: Context, precision: str | None) -> None:
        self._module, self._context, self._precision = module, context, precision
        self._placeholders = module.graph.find_nodes(op="placeholder")
        metadata = torch._guards.TracingContext.get().fw_metadata
        static = metadata.static_input_indices if metadata else []
        steady = (at for at in static if metadata and not metadata.input_info[at].mutates_data)
        self._weights = Weights(self._placeholders[at] for at in steady)
        self._steps: list[Segment | Node] = []
        self._lock = threading.Lock()
        self._has_warned = False

    def __call__(self, *args: Any) -> Any:
        values = dict(zip(self._placeholders, args, strict=True))
        with self._lock:
            if self._weights.have_changed(values) or not self._steps:
                self._steps = []  # frees the old weights first
                self._steps = self._cut(values)
            steps = self._steps
        for step in steps:
            if isinstance(step, Segment):
                step.run(values)
            elif step.op == "get_attr":
                values[step] = attrgetter(str(step.target))(self._module)
            else:
                call_args, kwargs = map_arg((step.args, step.kwargs), values.__getitem__)
                target: Callable[..., Any] = (lambda x: x) if step.op == "output" else step.target  # type: ignore[assignment]
                values[step] = target(*call_args, **kwargs)
        return values[self._module.graph.output_node()]

    def _cut(self, values: Mapping[Node, Any]) -> list[Segment | Node]:
        steps: list[Segment | Node] = []
        constants = {node: values[node] for node in self._weights.steady}
        segment, in_pytorch = (
            Segment(self._placeholders, constants, self._precision),
            dict[str, None](),
        )
        for node in self._module.graph.nodes:
            if node.op == "placeholder":
                continue
            is_computed = not segment.nodes.keys().isdisjoint(node.all_input_nodes)
            if node.op == "get_attr":
                steps.append(node)
                continue
            if node.op == "call_function" and (is_computed or not _is_free_in_pytorch(node)):
                try:
                    segment.add(node)
                    continue
                except Error:
                    in_pytorch[name_of(node)] = None
            if is_computed or node.op == "output":
                if segment.finish(self._context):
                    steps.append(segment)
                segment = Segment(self._placeholders, constants, self._precision)
            steps.append(node)
        in_pytorch.pop("getitem", None)
        if in_pytorch and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"wgvk leaves these to PyTorch, on the CPU: {', '.join(in_pytorch)}", stacklevel=2
            )
        return steps


def _is_free_in_pytorch(node: Node) -> bool:
    """Arithmetic on sizes, and picking from a tuple, need no GPU."""
    return name_of(node) == "getitem" or isinstance(node.meta.get("val"), SYMBOLIC)
