"""Traces a function on lazy operands into a Schedule, once for all calls that are alike."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from wgvk.caches import Cache
from wgvk.codegen.builder import Builder
from wgvk.codegen.operands import Stored
from wgvk.codegen.schedule import Schedule
from wgvk.errors import ArgumentError, ArgumentTypeError, Error
from wgvk.gpu.adapter import Traits
from wgvk.gpu.pipelines import Shader
from wgvk.layout.guards import check_guards, collecting_guards
from wgvk.layout.meta import TensorMeta
from wgvk.layout.symbolic import Expr, Sizes, Symbols
from wgvk.ops.registry import as_results
from wgvk.trees import leaves, map_leaves

_KEPT_TRACES = 4096


@dataclass(frozen=True)
class Input:
    """A tensor among a call's arguments."""

    slot: int
    meta: TensorMeta
    is_constant: bool


class Output(NamedTuple):
    """Where a result goes. Its sizes are the result's, whatever `meta` says."""

    slot: int
    meta: TensorMeta
    base: TensorMeta | None = None  # of a view, whose last texels may be partly the base's


class Trace(NamedTuple):
    """A call's schedule, whose assumptions include its guards, and the sizes of each result."""

    schedule: Schedule
    sizes: list[Sizes]


@dataclass
class Tracer:
    """Traces calls for one adapter.

    Attributes:
        on_shader: Hears of each new shader, so that it can compile while the next is written.
        half_weights, map_workgroup: See Builder.
    """

    traits: Traits
    on_shader: Callable[[Shader, str], object] = lambda shader, name: None
    half_weights: bool = False
    map_workgroup: int | None = None
    _traces: Cache[Hashable, Trace] = field(default_factory=lambda: Cache(_KEPT_TRACES))

    def __call__(
        self,
        name: str,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        outputs: Sequence[Output | None],
        symbols: Symbols,
        unless_failed: bool = False,
    ) -> Trace:
        """Stores `function(*arguments)`, with an operand for each Input, in the outputs.

        With `unless_failed`, an elementwise kernel stores nothing in a run that has faulted.
        """
        call = name, function, tuple(outputs), unless_failed
        try:
            return self._cached(call, arguments, [], symbols)
        except Error:
            if not symbols.values:
                raise
        # The sizes are wrong, or need a kernel of their own. Plain numbers will tell which.
        pinned = [*leaves([arguments, [x.meta.sizes for x in leaves(arguments, Input)]], Expr)]
        arguments = map_leaves(symbols.evaluate, arguments, Expr)
        arguments = map_leaves(
            lambda x: replace(x, meta=x.meta.evaluated(symbols)), arguments, Input
        )
        return self._cached(call, arguments, pinned, symbols)

    def _cached(self, call: Any, arguments: Any, pinned: list[Expr], symbols: Symbols) -> Trace:
        name, function, outputs, unless_failed = call
        # Equal numbers can differ as arguments: 1, 1.0 and True, or 0.0 and -0.0.
        scalars = repr(map_leaves(lambda x: ..., arguments, Input))
        placed = (y and (y.slot, _without_sizes(y.meta), y.base) for y in outputs)
        key = (name, function, unless_failed, scalars, *leaves(arguments, Input), *placed, *pinned)
        trace = self._traces.get(key)
        if trace is None or not trace.schedule.suits(symbols):
            trace = self._trace(call, arguments, symbols)
            for size in pinned:
                value = symbols.evaluate(size)
                trace.schedule.assumptions += [size - value, value - size]
            self._traces.keep(key, trace)
            for dispatch in trace.schedule.all_dispatches:
                self.on_shader(dispatch.shader, dispatch.name)
        return trace

    def _trace(self, call: Any, arguments: Any, symbols: Symbols) -> Trace:
        name, function, outputs, unless_failed = call
        operands = {x: Stored(x.slot, x.meta, x.is_constant) for x in leaves(arguments, Input)}
        first_slot = 1 + max((x.slot for x in (*operands, *outputs) if x), default=-1)
        with collecting_guards() as guards:
            results = as_results(function(*map_leaves(operands.__getitem__, arguments, Input)))
            if len(results) != len(outputs):
                raise ArgumentTypeError(
                    f"{name} has {len(results)} results, and got {len(outputs)} outputs"
                )
            check_guards(guards, symbols)
            pairs = [
                (Stored(y.slot, _resized(name, y, result.sizes, symbols)), result)
                for y, result in zip(outputs, results, strict=True)
                if y
            ]
            builder = Builder(self.traits, symbols, first_slot)
            builder.half_weights, builder.stops_at_fault = self.half_weights, True
            builder.maps_stop_at_fault = unless_failed
            if self.map_workgroup is not None:
                builder.set_map_workgroup(self.map_workgroup)
            builder.assign_all(pairs, {x.slot for x in operands}, name)
        check_guards(guards, symbols)
        builder.schedule.assumptions += [guard.slack for guard in guards]
        return Trace(builder.schedule, [result.sizes for result in results])


def wrong_sizes(name: str, sizes: Sizes, output: Sizes) -> Error:
    message = f"the result has sizes {list(sizes)}, and the output tensor {list(output)}"
    return ArgumentError(f"{name}: {message}")


def _resized(name: str, output: Output, sizes: Sizes, symbols: Symbols) -> TensorMeta:
    if len(sizes) != output.meta.rank:
        raise wrong_sizes(name, sizes, output.meta.evaluated(symbols).sizes)
    return replace(output.meta, sizes=sizes).as_view_of(output.base)


def _without_sizes(meta: TensorMeta) -> tuple[object, ...]:
    layout = meta.packed_dim, meta.axis_map, meta.dim_order, meta.padded, meta.offset
    return meta.dtype, meta.storage, meta.is_unorm, *layout
