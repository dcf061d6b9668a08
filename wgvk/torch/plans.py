"""Traces one call of an operator into dispatches, for every later call that is like it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from wgvk.errors import ArgumentError, ArgumentTypeError, DeviceError, UnsupportedError
from wgvk.fx.calls import default_of
from wgvk.layout.dtypes import ScalarType, convert_dtype
from wgvk.layout.meta import MAX_BUFFER_RANK
from wgvk.layout.symbolic import Symbols
from wgvk.shaders.builder import Builder, is_patch_of
from wgvk.shaders.module import Dispatch
from wgvk.shaders.operands import Operand, Stored
from wgvk.shaders.placement import place
from wgvk.shaders.recipe import Recipe
from wgvk.tensor.launch import Launcher
from wgvk.torch.pool import Layout, Pool
from wgvk.torch.tensors import (
    dense_strides,
    is_whole,
    memory_of,
    memory_order,
    operand_of,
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


class Result(NamedTuple):
    """A tensor that a call creates."""

    layout: Layout
    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    nbytes: int


class Packed(NamedTuple):
    """A copy of the weight in the slot `source`, which `dispatches` make."""

    key: Hashable
    source: int
    layout: Layout
    dispatches: list[Dispatch]


class NeedsContiguous(Exception):
    """The tensor at this position among a call's must be in a contiguous buffer first."""


class Plan:
    """Its slots are the inputs' memories, then `layouts` (results and scratch), then `packed`.

    An operator in place has a result only if that replaces all of its tensor's memory.
    """

    def __init__(
        self,
        kernel: Kernel,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        slots: Sequence[int],
        pool: Pool,
    ) -> None:
        schema = kernel.op._schema
        given = [*args, *(kwargs.get(x.name, default_of(x)) for x in schema.arguments[len(args) :])]
        self._tensors = list(leaves((args, kwargs), torch.Tensor))
        self._pool, self._first = pool, max(slots, default=-1) + 1
        weight = None if kernel.weight is None else given[kernel.weight]
        operands = {
            id(x): self._operand(at, slots[at], x is weight and slots.count(slots[at]) == 1)
            for at, x in enumerate(self._tensors)
        }
        given = map_leaves(lambda x: operands[id(x)], given, torch.Tensor)
        given = map_leaves(
            convert_dtype, map_leaves(lambda _: None, given, _PLACEMENT), torch.dtype
        )
        returned = kernel.function(*(tuple(x) if isinstance(x, list) else x for x in given))
        if torch.get_default_dtype() is not torch.float32 and not kernel.in_place:
            known = {
                getattr(x, "dtype", x) for x in flat(given) if isinstance(x, Operand | ScalarType)
            }
            if {y.dtype for y in leaves(returned, Operand)} & ({ScalarType.Float} - known):
                raise ArgumentTypeError(
                    "wgvk promotes integers to float32, which is not the default"
                )
        self.is_single = isinstance(returned, Operand)
        self.results: list[Result | None] = []
        try:
            recipe = self._build(kernel, given[0], returned, generic=True)
        except UnsupportedError:  # it may have more sizes than uniforms can hold
            recipe = self._build(kernel, given[0], returned, generic=False)

        self.launchers = [Launcher(pool.context, dispatch) for dispatch in recipe.dispatches]
        made = [result for result in self.results if result]
        self.tensors = [result[1:] for result in made]
        self.layouts = [*(x.layout for x in made), *map(pool.layout, recipe.scratch.values())]
        self.packed = [
            Packed(
                _Key((meta, *((d.shader, d.sizes) for d in dispatches))),
                next((slots[at] for at, x in enumerate(self._tensors) if x is weight), 0),
                pool.layout(meta),
                dispatches,
            )
            for meta, dispatches in recipe.packed.values()
        ]
        self.slots = [*range(self._first + len(made)), *recipe.scratch, *recipe.packed]
        del self._tensors

    def _operand(self, at: int, slot: int, is_weight: bool) -> Operand:
        tensor = self._tensors[at]
        memory = memory_of(tensor)
        if memory.layout.pool is not self._pool:
            raise DeviceError("a tensor belongs to another context than the device's current one")
        meta = memory.layout.meta
        if convert_dtype(tensor.dtype) is not meta.dtype and not meta.is_contiguous:
            raise NeedsContiguous(at)
        is_kept = is_weight and type(tensor) is torch.nn.Parameter and not memory.shared
        return operand_of(tensor, slot, is_kept)

    def _build(self, kernel: Kernel, first: Any, returned: Any, generic: bool) -> Recipe:
        values = returned if isinstance(returned, tuple | list) else [returned]
        builder = Builder(self._pool.context.traits, Symbols(), self._first + len(values), generic)
        name, self.results = kernel.op._schema.name.partition("::")[2], []
        if kernel.in_place:
            self._store_in_place(builder, first, returned, name)
            return builder.recipe
        like = self._tensors if torch.Tag.pointwise in kernel.op.tags else []
        pairs = []
        for value in values:
            if value is None:
                self.results.append(None)
            else:
                pairs.append(self._add_result(value, _order_like(value, like)))
        builder.assign_all(pairs, set(), name)
        return builder.recipe

    def _add_result(self, value: Operand, order: Sequence[int]) -> tuple[Stored, Operand]:
        sizes, value = tuple(map(int, value.sizes)), value.permute(*order)
        meta = plain_meta(tuple(map(int, value.sizes)), value.dtype)
        if value.rank <= MAX_BUFFER_RANK and value.numel != 0:
            meta = place(value.sizes, value.dtype, value.lanes, self._pool.context.traits)
        slot = self._first + sum(result is not None for result in self.results)
        nbytes, strides = int(value.numel) * value.dtype.itemsize, dense_strides(sizes, order)
        layout = self._pool.layout(meta)
        self.results.append(Result(layout, torch_dtype(value.dtype), sizes, strides, nbytes))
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


class _Key(tuple[Any, ...]):
    """A tuple that is hashed once."""

    _hash = 0

    def __hash__(self) -> int:
        self._hash = self._hash or super().__hash__()
        return self._hash


def _order_like(value: Operand, inputs: Sequence[torch.Tensor]) -> Sequence[int]:
    """An elementwise result's dims lie in the order of its first input's, as `view` may expect."""
    for x in inputs:
        if x.shape == value.sizes and 0 not in x.stride():
            like = torch.empty_like(torch.empty_strided(x.shape, x.stride(), device="meta"))
            return memory_order(like.shape, like.stride()) or range(value.rank)
    return range(value.rank)
