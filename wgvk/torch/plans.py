"""Traces one call of an operator into dispatches, for every later call that is like it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from wgvk.codegen.builder import Builder, is_patch_of
from wgvk.codegen.operands import IndexValue, Operand, Pointwise, Stored
from wgvk.codegen.placement import place
from wgvk.errors import ArgumentError, ArgumentTypeError, DeviceError
from wgvk.fx.calls import default_of
from wgvk.layout.dtypes import ScalarType, convert_dtype
from wgvk.layout.meta import MAX_BUFFER_RANK
from wgvk.layout.symbolic import symbol
from wgvk.ops.promotion import rounded
from wgvk.torch.dim_orders import dim_orders
from wgvk.torch.eager_executable import EagerExecutable
from wgvk.torch.generator import runtime_seed
from wgvk.torch.memory import Layouts
from wgvk.torch.tensors import (
    Blank,
    Strided,
    is_whole,
    memory_of,
    memory_order,
    plain_meta,
    torch_dtype,
)
from wgvk.trees import flat, leaves, map_leaves

_PLACEMENT: Any = torch.device | torch.layout | torch.memory_format


class Kernel(NamedTuple):
    """How an ATen operator is computed: `function` takes the arguments of `op`'s schema."""

    op: Any
    function: Callable[..., Any]
    in_place: bool = False  # the result goes into the first argument
    weight: int | None = None  # the position of an argument that is worth keeping packed
    takes_runtime_floats: bool = False
    draws: bool = False


@dataclass(frozen=True)
class RuntimeFloat:
    """A float argument that is no part of a plan: each run gives its bits, as the symbol `name`."""

    name: str

    def operand(self) -> Operand:
        bits = IndexValue((), lambda _: symbol(self.name, 0, 2**32 - 1))
        return Pointwise("bitcast<vec4f>({0})", [bits], ScalarType.Float)


class NeedsContiguous(Exception):
    """The tensor at this position among a call's must be in a contiguous buffer first."""


class Plan:
    """An eager call, traced: its Executable and the tensors that it creates.

    An operator in place creates one only if that replaces all of its tensor's memory.

    Attributes:
        inputs: Each distinct Memory that it reads, in the slot of its position.
        layouts: Those of the results, whose slots come next.
        leads, follows: Whether it can start a Chain, and whether it can join one.
        numel: The size of its result, if it can do either.
    """

    def __init__(
        self,
        kernel: Kernel,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        slots: Sequence[int],
        layouts: Layouts,
    ) -> None:
        schema = kernel.op._schema
        given = [*args, *(kwargs.get(x.name, default_of(x)) for x in schema.arguments[len(args) :])]
        self._tensors = list(leaves((args, kwargs), torch.Tensor))
        self.name, self._kernel, self._layouts = schema.name.partition("::")[2], kernel, layouts
        weight = None if kernel.weight is None else given[kernel.weight]
        stored = {
            slots[at]: self._stored(at, slots[at], x is weight and slots.count(slots[at]) == 1)
            for at, x in enumerate(self._tensors)
        }
        self.inputs = list(stored.values())
        views = {id(x): Strided.of(x, slot) for x, slot in zip(self._tensors, slots, strict=True)}
        given = map_leaves(lambda x: views[id(x)], given, torch.Tensor)
        given = map_leaves(lambda _: None, given, _PLACEMENT)
        has_floats = any(isinstance(x, RuntimeFloat) for x in given)
        given = [x.operand() if isinstance(x, RuntimeFloat) else x for x in given]
        given += [(runtime_seed(), 0)] * kernel.draws
        self._given = map_leaves(convert_dtype, given, torch.dtype)

        first, returned = self._trace(self.inputs)
        if torch.get_default_dtype() is not torch.float32 and not kernel.in_place:
            self._refuse_promotion(returned)
        self.is_single = isinstance(returned, Operand)
        self.results: list[Blank | None] = []
        values = returned if isinstance(returned, tuple | list) else [returned]
        orders = [] if kernel.in_place else dim_orders(kernel.op, args, kwargs, values)
        self.executable = EagerExecutable(
            layouts,
            len(self.inputs) + len(values),
            next((x.slot for x in self.inputs if x.is_constant), 0),
            lambda builder: self._build(builder, first, values, orders),
        )
        made = [result for result in self.results if result]
        self.tensors, self.layouts = [x[1:] for x in made], [x.layout for x in made]
        is_plain = (
            len(made) == len(values) == 1
            and made[0].dtype.is_floating_point
            and all(view.dtype is stored[view.slot].dtype for view in views.values())
        )
        is_elementwise = torch.Tag.pointwise in kernel.op.tags or self.name == "batch_norm"
        self.numel = self.layouts[0].meta.numel if is_plain else None
        self.leads = is_plain and kernel.weight is not None
        self.follows = is_plain and is_elementwise and not has_floats and not kernel.draws
        del self._tensors

    def contents(self, inputs: Sequence[Operand]) -> Operand:
        """What the Memory of the only result will hold, given what those of the inputs do."""
        meta, (_, value) = self.layouts[0].meta, self._trace(inputs)
        value = value.permute(*self._result_dim_order)
        return rounded(value.to(meta.dtype)).reshape(*meta.sizes)

    def _stored(self, at: int, slot: int, is_weight: bool) -> Stored:
        tensor = self._tensors[at]
        memory = memory_of(tensor)
        if memory.layout.owner is not self._layouts:
            raise DeviceError("a tensor belongs to another context than the device's current one")
        meta = memory.layout.meta
        if convert_dtype(tensor.dtype) is not meta.dtype and not meta.is_contiguous:
            raise NeedsContiguous(at)
        is_kept = is_weight and type(tensor) is torch.nn.Parameter and not memory.shared
        return Stored(slot, meta, is_kept)

    def _trace(self, inputs: Sequence[Operand]) -> tuple[Any, Any]:
        """The first argument, and what the operator returns."""
        views = {x: x.over(inputs[x.slot]) for x in leaves(self._given, Strided)}
        given = map_leaves(views.__getitem__, self._given, Strided)
        arguments = (tuple(x) if isinstance(x, list) else x for x in given)
        return given[0], self._kernel.function(*arguments)

    def _refuse_promotion(self, returned: Any) -> None:
        given = (x for x in flat(self._given) if isinstance(x, Strided | ScalarType))
        known = {getattr(x, "dtype", x) for x in given}
        if {y.dtype for y in leaves(returned, Operand)} & ({ScalarType.Float} - known):
            raise ArgumentTypeError("wgvk promotes integers to float32, which is not the default")

    def _build(
        self, builder: Builder, first: Any, values: Sequence[Any], orders: Sequence[Sequence[int]]
    ) -> None:
        self.results = []
        if self._kernel.in_place:
            return self._store_in_place(builder, first, values[0], self.name)
        pairs = []
        for value, order in zip(values, orders, strict=True):
            if value is None:
                self.results.append(None)
            else:
                pairs.append(self._add_result(value, order))
        builder.assign_all(pairs, set(), self.name)

    def _add_result(self, value: Operand, order: Sequence[int]) -> tuple[Stored, Operand]:
        sizes, value = tuple(map(int, value.sizes)), value.permute(*order)
        meta = plain_meta(tuple(map(int, value.sizes)), value.dtype)
        if value.rank <= MAX_BUFFER_RANK and value.numel != 0:
            meta = place(value.sizes, value.dtype, value.lanes, self._layouts.context.traits)
        self._result_dim_order = order
        slot = len(self.inputs) + sum(result is not None for result in self.results)
        self.results.append(Blank.of(self._layouts.of(meta), sizes, order))
        return Stored(slot, meta), value.reshape(*meta.sizes)

    def _store_in_place(self, builder: Builder, dest: Operand, value: Operand, name: str) -> None:
        tensor = self._tensors[0]
        memory = memory_of(tensor)
        if value.sizes != dest.sizes:
            raise ArgumentError(f"{name}: a result {value} cannot be stored in {dest}")
        if not torch.can_cast(torch_dtype(value.dtype), tensor.dtype):
            raise ArgumentTypeError(f"{name}: a result {value} cannot be stored in {dest}")
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        if name != "fill_" and dest.numel != 0 and any(n > 1 and not step for n, step in steps):
            raise DeviceError(
                f"{name}: more than one element of {dest} is in one place; clone() it"
            )
        order = memory_order(tensor.shape, tensor.stride())
        if order is None or not is_whole(tensor):
            if not memory.layout.meta.is_contiguous:
                raise NeedsContiguous(0)
            builder.assign(dest, builder.apart_from(dest, value), name)
        elif memory.shared or (isinstance(dest, Stored) and is_patch_of(value, dest)):
            base = Stored(0, memory.layout.meta)
            builder.assign_all([(base, value.permute(*order).reshape(*base.sizes))], {0}, name)
        else:  # no kernel can read and write one buffer, and a new one spares a copy back
            builder.assign_all([self._add_result(value.to(dest.dtype), order)], set(), name)
