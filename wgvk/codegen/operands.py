"""Lazy tensors: what operators take and return, and what kernels load from and store to.

An operand says how to get the element at an index. Nothing is computed when one is made: its
description becomes the body of a kernel's load or store function. Views, padding, broadcasting,
im2col and fused activations all reach a kernel this way, and the kernel knows of none of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

from wgvk.errors import ArgumentError
from wgvk.layout.dtypes import FLOAT8_MANTISSAS, ScalarType
from wgvk.layout.guards import require_equal
from wgvk.layout.meta import TensorMeta
from wgvk.layout.symbolic import (
    Size,
    Sizes,
    flatten,
    index_variable,
    indices_in,
    product,
    symbols_in,
    unflatten,
)

if TYPE_CHECKING:
    from wgvk.codegen.builder import Builder

type Number = bool | int | float
type IndexMap = Callable[[Sizes], Sequence[Size]]


class Operand:
    """A lazy tensor. Its methods count dims from the front, and leave checks to operators."""

    def __init__(self, sizes: Sequence[Size], dtype: ScalarType, *inputs: Operand) -> None:
        self.sizes: Sizes = tuple(sizes)
        self.dtype = dtype
        self.inputs = inputs

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.sizes)}"

    @property
    def rank(self) -> int:
        """The number of dims."""
        return len(self.sizes)

    @cached_property
    def numel(self) -> Size:
        """The number of elements."""
        return product(self.sizes)

    @cached_property
    def is_constant(self) -> bool:
        """Whether it is the same in every run."""
        return isinstance(self.numel, int) and all(x.is_constant for x in self.inputs)

    @cached_property
    def lanes(self) -> int | None:
        """The dim along which four elements are cheapest to get at once."""
        by_preference = sorted(self.inputs, key=lambda x: (x.is_constant, x.is_repeated))
        return next((x.lanes for x in by_preference if x.lanes is not None), None)

    @cached_property
    def is_repeated(self) -> bool:
        """Whether all its values come from something smaller, as after a broadcast."""
        return all(operand.is_repeated for operand in self.inputs)

    def view(self, sizes: Sequence[Size], locate: IndexMap) -> Operand:
        """The tensor whose element at `index` is this one's at `locate(index)`."""
        return View(self, sizes, locate)

    def permute(self, *dims: int) -> Operand:
        """Dim `k` of the result is `dims[k]`."""
        if list(dims) == list(range(self.rank)):
            return self
        inverse = [dims.index(dim) for dim in range(self.rank)]
        return View(
            self,
            [self.sizes[dim] for dim in dims],
            lambda index: [index[dim] for dim in inverse],
            undo=lambda other: other.permute(*inverse),
        )

    def move(self, dim: int, to: int) -> Operand:
        """Moves one dim. Both numbers may be negative."""
        dims = list(range(self.rank))
        dims.insert(to % self.rank, dims.pop(dim))
        return self.permute(*dims)

    def reshape(self, *sizes: Size) -> Operand:
        """The same elements in row-major order."""
        if sizes == self.sizes:
            return self
        groups = _matching_groups(sizes, self.sizes)

        def locate(index: Sizes) -> list[Size]:
            found: list[Size] = []
            for new, old in groups:
                found += unflatten(flatten(index[new], sizes[new]), self.sizes[old])
            return found

        return View(self, sizes, locate, undo=lambda other: other.reshape(*self.sizes))

    def unsqueeze(self, dim: int) -> Operand:
        """Adds a dim of size 1."""
        return self.reshape(*self.sizes[:dim], 1, *self.sizes[dim:])

    def expand(self, *sizes: Size) -> Operand:
        """Broadcasts to `sizes`."""
        if sizes == self.sizes:
            return self
        message = f"cannot broadcast sizes {list(self.sizes)} to {list(sizes)}"
        if len(sizes) < self.rank:
            raise ArgumentError(message)
        added = len(sizes) - self.rank
        for own, size in zip(self.sizes, sizes[added:], strict=True):
            if own != 1:
                require_equal(own, size, message)
        if product(sizes) == self.numel:
            return self.reshape(*sizes)
        return self.view(
            sizes,
            lambda index: [
                i * (own != 1) for i, own in zip(index[added:], self.sizes, strict=True)
            ],
        )

    def narrow(self, dim: int, start: Size, length: Size, step: Size = 1) -> Operand:
        """`length` elements along `dim`, every `step`-th from `start` on."""
        if (start, length, step) == (0, self.sizes[dim], 1):
            return self
        return self.view(
            replaced(self.sizes, dim, length),
            lambda index: replaced(index, dim, start + index[dim] * step),
        )

    def select(self, dim: int, position: Size) -> Operand:
        """One slice, without its dim."""
        return self.narrow(dim, position, 1).reshape(*self.sizes[:dim], *self.sizes[dim + 1 :])

    def pad(self, dim: int, before: Size, after: Size, value: Number = 0) -> Operand:
        """Adds copies of `value` at both ends of `dim`."""
        if before == 0 and after == 0:
            return self
        sizes = replaced(self.sizes, dim, before + self.sizes[dim] + after)
        return Overlay(Fill(sizes, self.dtype, value), self, dim, before)

    def to(self, dtype: ScalarType) -> Operand:
        """Converts as PyTorch does."""
        if dtype is self.dtype:
            return self
        if self.dtype.is_storage_only or dtype.is_storage_only:
            return _through_storage(self, dtype)
        if dtype is ScalarType.Float and self.dtype.wgsl == "f32":
            return self.retyped(dtype)
        if dtype is ScalarType.Bool:
            return Pointwise("!({0} == {V}())", [self], dtype)
        code = f"vec4<{dtype.wgsl}>({{0}})"
        if (self.dtype.wgsl, dtype.wgsl) == ("i32", "i64"):
            # The shifts change nothing. Without them, lavapipe gets `i64(x) < constant` wrong.
            code = f"(({code} << vec4(32u)) >> vec4(32u))"
        if dtype in (ScalarType.Half, ScalarType.BFloat16):
            code = f"round_to_{dtype}({code})"
        return Pointwise(code, [self], dtype)

    def retyped(self, dtype: ScalarType) -> Operand:
        """The same values under another dtype that is computed alike. Nothing is rounded."""
        if dtype is self.dtype:
            return self
        view = View(self, self.sizes, lambda index: index, undo=lambda other: other)
        view.dtype = dtype
        return view

    def checked_for_half(self) -> Operand:
        """The same values. One that is too large for a half makes the run raise an error."""
        return Pointwise("{fn.basic.within_half_range}({0})", [self], self.dtype, raises=True)


class Stored(Operand):
    """A tensor in memory. Tensors in the same buffer or texture have the same `slot`."""

    def __init__(self, slot: int, meta: TensorMeta, is_constant: bool = False) -> None:
        super().__init__(meta.sizes, meta.dtype)
        self.slot, self.meta, self.is_constant = slot, meta, is_constant
        self.is_repeated = False
        fastest = [meta.lane_dim] if not meta.is_buffer else meta.dim_order[: meta.rank][::-1]
        self.lanes = next((d for d in fastest if d is not None and meta.sizes[d] != 1), None)


class Fill(Operand):
    """One number everywhere."""

    def __init__(self, sizes: Sequence[Size], dtype: ScalarType, value: Number) -> None:
        super().__init__(sizes, dtype)
        self.value = value


class IndexValue(Operand):
    """An int32 tensor whose element is `compute(index)`, such as a ramp or a dynamic size."""

    def __init__(
        self, sizes: Sequence[Size], compute: Callable[[Sizes], Size], fixed: bool = False
    ) -> None:
        super().__init__(sizes, ScalarType.Int)
        self.compute = compute
        self.is_constant = fixed  # by default it may depend on a dynamic size


class View(Operand):
    """Another operand's elements, rearranged.

    A view that keeps each element exactly once has `undo`, which rearranges any operand of the
    view's sizes back into the source's.
    """

    def __init__(
        self,
        source: Operand,
        sizes: Sequence[Size],
        locate: IndexMap,
        undo: Callable[[Operand], Operand] | None = None,
    ) -> None:
        super().__init__(sizes, source.dtype, source)
        self.source, self.locate, self.undo = source, locate, undo
        self.is_repeated = source.is_repeated or undo is None

    @cached_property
    def lanes(self) -> int | None:
        if self.source.lanes is None or self.numel == 0:
            return None
        return max(map(int, indices_in(self._probe[self.source.lanes])), default=None)

    @cached_property
    def is_constant(self) -> bool:
        is_fixed = self.source.is_constant and isinstance(self.numel, int)
        return is_fixed and not any(map(symbols_in, self._probe))

    @cached_property
    def _probe(self) -> Sequence[Size]:
        return self.locate(tuple(index_variable(str(d), n) for d, n in enumerate(self.sizes)))


class PackedConstant(View):
    """A constant that kernels read through `prepare(builder)`, an equal operand that is packed."""

    def __init__(self, plain: Operand, prepare: Callable[[Builder], Operand]) -> None:
        super().__init__(plain, plain.sizes, lambda index: index)
        self.prepare, self.is_repeated = prepare, plain.is_repeated


class Patch(View):
    """`whole`, which is `under` with a few elements changed.

    Where it is to be stored over `under` itself, `write(builder, dest)` changes only those. That
    returns False, having done nothing, if it cannot.
    """

    def __init__(
        self, whole: Operand, under: Operand, write: Callable[[Builder, Operand], bool]
    ) -> None:
        super().__init__(whole, whole.sizes, lambda index: index, undo=lambda other: other)
        self.under, self.write = under, write


class Pointwise(Operand):
    """A WGSL expression of operands of equal sizes, on vectors of four.

    In `code`, `{0}`, `{1}` and so on are the operands, `{T}` and `{V}` the last one's scalar and
    vector types, and `{fn.basic.maximum}` is that block of wgsl/elementwise/basic.wgsl.
    Lanes past the end hold anything, or zeros if the code `raises` errors.
    """

    def __init__(
        self, code: str, inputs: Sequence[Operand], dtype: ScalarType, raises: bool = False
    ) -> None:
        super().__init__(inputs[0].sizes, dtype, *inputs)
        self.code, self.raises = code, raises


class Overlay(Operand):
    """`under`, with `over` laid on it from `start` along `dim`. Only the visible one is read."""

    def __init__(self, under: Operand, over: Operand, dim: int, start: Size) -> None:
        super().__init__(under.sizes, under.dtype, over, under)
        self.under, self.over, self.dim, self.start = under, over, dim, start
        self.is_constant &= isinstance(start, int)


class Lookup(Operand):
    """Elements of `source` at places that depend on data.

    `locate(index, picked)` gives the place, where `picked` holds the elements of `indices` at
    `index`. One that is not in `range(limit)` makes the run raise an IndexError with `complaint`.
    """

    def __init__(
        self,
        source: Operand,
        indices: Sequence[Operand],
        limits: Sequence[Size],
        locate: Callable[[Sizes, Sizes], Sequence[Size]],
        complaint: str | None = None,  # None for indices that cannot be out of range
    ) -> None:
        super().__init__(indices[0].sizes, source.dtype, source, *indices)
        self.source, self.indices, self.limits = source, tuple(indices), tuple(limits)
        self.locate, self.complaint = locate, complaint
        self.is_constant = self.is_repeated = False

    @cached_property
    def lanes(self) -> int | None:
        if self.source.lanes is None or self.numel == 0:
            return None
        picked = (0,) * len(self.indices)
        return self.source.view(self.sizes, lambda index: self.locate(index, picked)).lanes


class KernelResult(Operand):
    """The result of a kernel that has not been scheduled yet.

    `emit(builder, target)` adds the dispatches that store it. Where it can, the builder hands
    over a target that applies the elementwise operators that follow.
    """

    def __init__(
        self,
        sizes: Sequence[Size],
        dtype: ScalarType,
        emit: Callable[[Builder, Operand], None],
        lanes: int | None = None,
    ) -> None:
        super().__init__(sizes, dtype)
        self.emit, self.lanes = emit, lanes
        self.is_constant = self.is_repeated = False


class Epilogue(Operand):
    """A place to store to: given an element of `result`, it stores that of `value` in `dest`."""

    def __init__(
        self, dest: Operand, value: Operand, result: KernelResult, views: Sequence[View]
    ) -> None:
        super().__init__(dest.sizes, result.dtype, dest, value)
        self.dest, self.value, self.result, self._views = dest, value, result, views

    def as_result(self, operand: Operand) -> Operand:
        """Rearranges an operand of `dest`'s sizes into `result`'s."""
        for view in self._views:
            assert view.undo
            operand = view.undo(operand)
        return operand


class Variable(Operand):
    """A module-scope WGSL variable of the kernel, a vector of four."""

    def __init__(self, sizes: Sequence[Size], dtype: ScalarType, name: str) -> None:
        super().__init__(sizes, dtype)
        self.name = name
        self.is_constant = False


def replaced(values: Sequence[Size], dim: int, value: Size) -> Sizes:
    """`values` with one of them changed."""
    return (*values[:dim], value, *values[dim + 1 :])


def _through_storage(x: Operand, dtype: ScalarType) -> Operand:
    """A conversion from or to a type whose bits are all that kernels know."""
    if mantissa := FLOAT8_MANTISSAS.get(x.dtype):
        code = f"{{fn.float8.from_float8}}({{0}}, {mantissa}u)"
        return Pointwise(code, [x], ScalarType.Float).to(dtype)
    if mantissa := FLOAT8_MANTISSAS.get(dtype):
        code = f"{{fn.float8.to_float8}}({{0}}, {mantissa}u)"
        return Pointwise(code, [x.to(ScalarType.Float)], dtype)
    if x.dtype is ScalarType.UInt32 and dtype.wgsl in ("f32", "f64", "i64"):
        if dtype is ScalarType.Long:
            low, high = (
                Pointwise(f"({{0}} >> vec4({n}u)) & vec4(65535)", [x], ScalarType.Int).to(dtype)
                for n in (0, 16)
            )
            high = Pointwise("{0} * {1}", [high, Fill(x.sizes, dtype, 65536)], dtype)
            return Pointwise("{0} + {1}", [high, low], dtype)
        wide = ScalarType.Double if dtype is ScalarType.Double else ScalarType.Float
        return Pointwise(f"vec4<{wide.wgsl}>(bitcast<vec4u>({{0}}))", [x], wide).to(dtype)
    if x.dtype.is_storage_only:
        return x.retyped(ScalarType.Int).to(dtype)
    if x.dtype.is_floating_point and dtype is ScalarType.UInt32:
        return Pointwise("bitcast<vec4i>(vec4u({0}))", [x], dtype)
    code = "{0} & vec4(65535)" if dtype is ScalarType.UInt16 else "{0}"
    return Pointwise(code, [x.to(ScalarType.Int)], dtype)


def _matching_groups(new: Sizes, old: Sizes) -> list[tuple[slice, slice]]:
    """Cuts two shapes into the shortest runs of dims that hold equally many elements."""
    ends: dict[Size, int] = {}
    for end in range(len(old) + 1):
        ends.setdefault(product(old[:end]), end)
    cuts = [(0, 0)]
    for end in range(1, len(new)):
        if ends.get(product(new[:end]), -1) >= cuts[-1][1]:
            cuts.append((end, ends[product(new[:end])]))
    cuts.append((len(new), len(old)))
    return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in pairwise(cuts)]
