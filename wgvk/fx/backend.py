"""`torch.compile(module, backend="wgvk")`.

A graph is cut into runs of operators that wgvk has, each a Segment; PyTorch runs what lies between,
and the backward pass.
"""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch.fx import GraphModule, Node, map_arg

from wgvk.caches import Cache
from wgvk.compiler.passes.precision import check_precision
from wgvk.errors import ArgumentError, Error
from wgvk.fx.calls import SYMBOLIC, name_of
from wgvk.fx.export import decompositions
from wgvk.fx.segments import Segment
from wgvk.fx.weights import Watch, can_watch
from wgvk.gpu.context import Context, context_or_default
from wgvk.locks import Lock
from wgvk.ops.registry import OperatorCrashError
from wgvk.tensor.torch_device import device_tensors, is_on_device

_KEPT_MODULES = 256  # that one graph serves, as the layers of a model with graph breaks do


class _Options(NamedTuple):
    precision: str | None = None
    context: Context | None = None
    freeze: bool = False


class _Build(NamedTuple):
    """A graph's steps for one set of weights."""

    steps: list[Segment | Node]
    watch: Watch


def backend(
    graph: GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Any:
    """The backend. `options` may hold `precision` and `context`, and `freeze`."""
    if unknown := (options or {}).keys() - set(_Options._fields):
        raise ArgumentError(
            f"wgvk's options are context, freeze and precision, not {', '.join(sorted(unknown))}"
        )
    chosen = _Options(**options or {})
    check_precision(chosen.precision)

    def forward(aten_graph: GraphModule, _: Any) -> Any:
        return make_boxed_func(_CompiledGraph(aten_graph, chosen))

    def backward(aten_graph: GraphModule, _: Any) -> Any:
        return make_boxed_func(aten_graph.forward)

    compiler = aot_autograd(
        fw_compiler=forward, bw_compiler=backward, decompositions=decompositions()
    )
    return compiler(graph, examples)


class _CompiledGraph:
    """Runs one ATen graph. Its steady inputs are constants of a build, for as long as they last."""

    def __init__(self, module: GraphModule, options: _Options) -> None:
        self._module, self._options = module, options
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._output = module.graph.output_node()
        examples = [node.meta.get("val") for node in module.graph.nodes]
        self._device = "wgvk" if any(map(is_on_device, examples)) else "cpu"
        default = device_tensors().context if self._device == "wgvk" else None
        self._context = context_or_default(options.context or default)
        metadata = torch._guards.TracingContext.get().fw_metadata
        self._steady = [
            at
            for at in (metadata.static_input_indices if metadata else [])
            if metadata
            and not metadata.input_info[at].mutates_data
            and _has_fixed_sizes(examples[at])
        ]
        self._builds = Cache[tuple[int, ...], _Build](_KEPT_MODULES)
        self._lost: list[Watch] = []
        self._calls = self._most_builds = 0
        self._last_change: dict[int, int] = {}
        self._lock, self._has_warned = Lock(), False

    def __call__(self, *args: Any) -> Any:
        with self._lock:
            steps = self._current_build(args).steps
        values = dict(zip(self._placeholders, args, strict=True))
        for step in steps:
            if isinstance(step, Segment):
                step.run(values)
            elif step.op == "get_attr":
                values[step] = attrgetter(str(step.target))(self._module)
            else:
                call_args, kwargs = map_arg((step.args, step.kwargs), values.__getitem__)
                target: Callable[..., Any] = (lambda x: x) if step.op == "output" else step.target  # type: ignore[assignment]
                values[step] = target(*call_args, **kwargs)
        return values[self._output]

    def _current_build(self, args: Sequence[Any]) -> _Build:
        self._calls += 1
        weights = [args[at] for at in self._steady]
        build = self._builds.get(key := tuple(map(torch.Tensor.data_ptr, weights)))
        changed = build.watch.rewritten(weights) if build else set()
        if build and not changed:
            return build
        self._builds.pop(key, build := None)  # frees the old weights first
        while self._lost:
            changed |= self._lost.pop().lost()
        self._note_changes({self._steady[at] for at in changed}, args)
        weights = [args[at] for at in self._steady]
        key = tuple(map(torch.Tensor.data_ptr, weights))
        watch = Watch(weights, partial(_drop_build, weakref.ref(self), key), self._options.freeze)
        steps = self._cut({self._placeholders[at]: args[at] for at in self._steady})
        self._most_builds = max(self._most_builds, len(self._builds) + 1)
        return self._builds.keep(key, _Build(steps, watch))

    def _note_changes(self, changed: set[int], args: Sequence[Any]) -> None:
        """A weight that changes in two of its module's calls running is an input from then on."""
        since = self._calls - self._most_builds
        restless = {at for at in changed if self._last_change.get(at, -1) >= max(since, 0)}
        self._last_change |= dict.fromkeys(changed, self._calls)
        steady = [at for at in self._steady if at not in restless and can_watch(args[at])]
        if steady != self._steady:
            self._steady = steady
            self._builds.clear()
            self._lost.clear()

    def _cut(self, constants: Mapping[Node, Any]) -> list[Segment | Node]:
        start = partial(
            Segment, self._placeholders, constants, self._device, self._options.precision
        )
        steps, segment, in_pytorch = list[Segment | Node](), start(), dict[str, None]()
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
                except OperatorCrashError:
                    raise
                except Error:
                    in_pytorch[name_of(node)] = None
            if is_computed or node.op == "output":
                steps += segment.finish(self._context)
                segment = start()
            steps.append(node)
        in_pytorch.pop("getitem", None)
        if in_pytorch and not self._has_warned:
            self._has_warned = True
            where = "on the CPU" if self._device == "cpu" else "one by one"
            warnings.warn(
                f"wgvk leaves these to PyTorch, {where}: {', '.join(in_pytorch)}", stacklevel=2
            )
        return steps


def _drop_build(graph: "weakref.ref[_CompiledGraph]", key: tuple[int, ...], _: object) -> None:
    if (owner := graph()) and (build := owner._builds.pop(key, None)):
        owner._lost.append(build.watch)


def _has_fixed_sizes(example: Any) -> bool:
    is_dense = isinstance(example, torch.Tensor) and example.layout == torch.strided
    return is_dense and all(type(size) is int for size in example.shape)


def _is_free_in_pytorch(node: Node) -> bool:
    """Arithmetic on sizes, and picking from a tuple, need no GPU."""
    return name_of(node) == "getitem" or isinstance(node.meta.get("val"), SYMBOLIC)
