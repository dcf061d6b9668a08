"""`torch.compile(module, backend="wgvk")`.

A graph is cut into runs of operators that wgvk has, each a Segment; PyTorch runs what lies between.
A backward pass is another such graph.
"""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node, map_arg
from torch.utils.checkpoint import CheckpointPolicy

from wgvk.caches import Cache
from wgvk.compiler.passes.precision import check_precision
from wgvk.errors import ArgumentError, Error
from wgvk.fx.calls import SYMBOLIC, name_of
from wgvk.fx.decompositions import decompositions
from wgvk.fx.dim_orders import dim_order, in_order
from wgvk.fx.segments import Segment
from wgvk.fx.weights import Watch, can_watch
from wgvk.gpu.context import Context, context_or_default
from wgvk.locks import Lock
from wgvk.ops.registry import OperatorCrashError
from wgvk.tensor.torch_device import device_tensors, is_on_device

_KEPT_MODULES = 256  # that one graph serves, as the layers of a model with graph breaks do
type _Role = Literal["inference", "forward", "backward"]


class _Options(NamedTuple):
    precision: str | None = None
    context: Context | None = None
    freeze: bool = False


class _Build(NamedTuple):
    """A graph's steps for one set of weights.

    Attributes:
        rearranged: The inputs that PyTorch reads, and that were saved in another order than its.
        donors: The writes to inputs whose new contents nothing else holds.
    """

    steps: list[Segment | Node]
    watch: Watch
    rearranged: list[Node]
    donors: set[Node]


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

    def compiler(role: _Role) -> Callable[[GraphModule, Any], Any]:
        return lambda aten_graph, _: make_boxed_func(_CompiledGraph(aten_graph, chosen, role))

    return aot_autograd(
        inference_compiler=compiler("inference"),
        fw_compiler=compiler("forward"),
        bw_compiler=compiler("backward"),
        partition_fn=_partition,
        decompositions=decompositions(takes_all=False),
        keep_inference_input_mutations=True,
    )(graph, examples)


def _partition(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Saves what is cheapest. PyTorch cannot draw wgvk's random numbers again, so those too."""
    for node in joint.graph.nodes:
        if node.target is torch.ops.aten.native_batch_norm_backward.default and node.args[7]:
            node.args = *node.args[:3], None, None, *node.args[5:]  # the unread running statistics
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            for own in (node, *(x for x in node.users if name_of(x) == "getitem")):
                if "recompute" in own.meta:
                    own.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    with functorch_config.patch(recompute_views=True):  # a saved view is one more tensor to make
        return min_cut_rematerialization_partition(joint, *args, **kwargs)


class _CompiledGraph:
    """Runs one ATen graph. Its steady inputs are constants of a build, for as long as they last."""

    def __init__(self, module: GraphModule, options: _Options, role: _Role) -> None:
        if role == "backward" and options.precision:  # small gradients would vanish as halves
            options = options._replace(precision="fp32")
        self._module, self._options, self._role = module, options, role
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._output = module.graph.output_node()
        examples = [node.meta.get("val") for node in module.graph.nodes]
        self._device = "wgvk" if any(map(is_on_device, examples)) else "cpu"
        default = device_tensors().context if self._device == "wgvk" else None
        self._context = context_or_default(options.context or default)
        metadata: Any = role != "backward" and torch._guards.TracingContext.get().fw_metadata
        self._steady = [
            at
            for at in (metadata.static_input_indices if metadata else [])
            if not metadata.input_info[at].mutates_data
            and not (role == "forward" and metadata.input_info[at].requires_grad)
            and _has_fixed_sizes(examples[at])
        ]
        results: Any = self._output.args[0]
        first = metadata.num_forward if role == "forward" else len(results)
        self._saved = set(results[first:]) - set(results[:first])
        self._builds = Cache[tuple[int, ...], _Build](_KEPT_MODULES)
        self._lost: list[Watch] = []
        self._calls = self._most_builds = 0
        self._last_change: dict[int, int] = {}
        self._lock, self._has_warned = Lock(), False

    def __call__(self, *args: Any) -> Any:
        with self._lock:
            steps, _, rearranged, donors = self._current_build(args)
        values = dict(zip(self._placeholders, args, strict=True))
        for node in rearranged:
            values[node] = in_order(values[node], dim_order(node.meta["val"]))
        for step in steps:
            if isinstance(step, Segment):
                step.run(values)
            elif step in donors:
                values[step] = device_tensors().donate(*map_arg(step.args, values.__getitem__))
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
        given = dict(zip(self._placeholders, args, strict=True))
        steps = self._cut(given, {self._placeholders[at] for at in self._steady})
        self._most_builds = max(self._most_builds, len(self._builds) + 1)
        own = [x for x in steps if isinstance(x, Node) and x is not self._output]
        read = {x for step in own for x in step.all_input_nodes if self._role == "backward"}
        rearranged = [x for x in given if x in read and isinstance(given[x], torch.Tensor)]
        return self._builds.keep(key, _Build(steps, watch, rearranged, self._donors(steps)))

    def _donors(self, steps: Sequence[Segment | Node]) -> set[Node]:
        own = {step for step in steps if isinstance(step, Node)}
        writes = (x for x in own if _is_final_write(x) and self._device == "wgvk")
        return {
            write
            for write in writes
            if isinstance(source := write.args[1], Node)
            and source.op == "call_function"
            and not any(x in own for x in (source, *source.users) if x is not write)
        }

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

    def _cut(self, given: Mapping[Node, Any], steady: set[Node]) -> list[Segment | Node]:
        start = partial(Segment, given, steady, self._device, self._options.precision)
        steps, segment, in_pytorch = list[Segment | Node](), start(), dict[str, None]()
        *nodes, _ = (x for x in self._module.graph.nodes if x.op != "placeholder")
        for node in [*sorted(nodes, key=_is_final_write), self._output]:
            is_computed = not segment.nodes.keys().isdisjoint(node.all_input_nodes)
            if node.op == "get_attr":
                steps.append(node)
                continue
            is_call = node.op == "call_function" and not _is_final_write(node)
            if is_call and (is_computed or not _is_free_in_pytorch(node)):
                try:
                    segment.add(node)
                    continue
                except OperatorCrashError:
                    raise
                except Error:
                    in_pytorch[name_of(node)] = None
            if is_computed or not is_call:
                steps += segment.finish(self._context, self._saved)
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


def _is_final_write(node: Node) -> bool:
    """Whether it stores an input's new contents, which is all that a graph does in place."""
    is_copy = node.target is torch.ops.aten.copy_.default
    return is_copy and all(user.op == "output" for user in node.users)


def _is_free_in_pytorch(node: Node) -> bool:
    """Arithmetic on sizes, and picking from a tuple, need no GPU."""
    return name_of(node) == "getitem" or isinstance(node.meta.get("val"), SYMBOLIC)
