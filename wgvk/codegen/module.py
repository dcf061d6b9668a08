"""Collects what one kernel's text refers to: bindings, dynamic sizes, functions and faults."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from wgvk.codegen import int64_emulation, templates
from wgvk.codegen.operands import Number, Stored
from wgvk.errors import Error, Float64Error, UnsupportedError
from wgvk.gpu.adapter import Traits
from wgvk.gpu.commands import Fault
from wgvk.gpu.pipelines import BindingType, Shader
from wgvk.gpu.queue import SIZES_BYTES
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.meta import StorageType, TensorMeta
from wgvk.layout.symbolic import (
    Atom,
    Size,
    Sizes,
    Symbols,
    bounds,
    from_terms,
    indices_in,
    terms_of,
)

_TRANSCENDENTAL = re.compile(r"(?<![\w.])(exp2?|log2?|pow|a?(sin|cos|tan)h?|atan2)\(")
_WORK_PER_ELEMENT = 64  # that is loaded or stored
_LITERALS_IN_GENERIC_CODE = range(5)  # the arithmetic of lanes, which is the same for all shapes


class Window(NamedTuple):
    """What a binding number stands for: a slot's texture, or its buffer from `offset` on."""

    number: int
    slot: int
    offset: int


class Cost(NamedTuple):
    """What a kernel does: the arithmetic of its products, and how often it reaches each tensor."""

    flops: Size
    reach: tuple[tuple[Size, TensorMeta], ...]
    is_upper_bound: bool = False  # the data decides how much of it is done

    @property
    def work(self) -> Size:
        """Its duration, in the operations that the adapter could do in that time."""
        return self.flops + _WORK_PER_ELEMENT * sum(count for count, _ in self.reach)

    def bytes_moved(self, symbols: Symbols) -> int:
        """Counting each element once at most, as if caches were perfect."""
        count = symbols.evaluate
        return sum(min(count(n), count(meta.numel)) * meta.dtype.itemsize for n, meta in self.reach)


@dataclass(frozen=True)
class Dispatch:
    """A kernel launch, apart from which memory each slot is and what each dynamic size is."""

    name: str
    shader: Shader
    windows: tuple[Window, ...]
    groups: Size
    workgroup: int
    sizes: Sizes
    faults: tuple[Fault, ...]
    cost: Cost
    is_divisible: bool  # the last size stands for the first of the groups that a launch runs
    turns: Size = 1  # launches, one after another. If not 1, the last size stands for the turn

    @property
    def written(self) -> set[int]:
        """The slots that it stores to."""
        return {x.slot for x in self.windows if self.shader.bindings[x.number].access != "read"}

    def renumbered(self, slots: Mapping[int, int]) -> Dispatch:
        windows = tuple(Window(number, slots[slot], at) for number, slot, at in self.windows)
        return replace(self, windows=windows)


@dataclass
class _Tensor:
    name: str
    slot: int
    meta: TensorMeta
    mode: str  # "read", "write" or "update" (both); with a 4, stores take whole groups
    windows: int


class Module:
    """One WGSL module in the making.

    Args:
        count_windows: How many bindings a buffer tensor spans.
        generic: Makes fixed sizes and numbers uniforms too, so that many calls share the module.
    """

    def __init__(
        self, traits: Traits, count_windows: Callable[[TensorMeta], int], generic: bool
    ) -> None:
        self.traits = traits
        self._count_windows, self._generic = count_windows, generic
        self._tensors: dict[tuple[int, ScalarType], _Tensor] = {}
        self._sizes: list[Size] = []
        self._functions: dict[str, str] = {}
        self._faults: dict[str, Fault] = {}
        self._reads_status = self._has_subgroups = False

    def emulates_int64(self, *dtypes: ScalarType) -> bool:
        """Whether one of them is an int64 that has to be held in 32 bits."""
        return ScalarType.Long in dtypes and not self.traits.computes(ScalarType.Long)

    def vector(self, dtype: ScalarType) -> str:
        """The type of four values of `dtype`."""
        if self.emulates_int64(dtype):
            self.define("i64", "alias i64 = i32;")
        elif not self.traits.computes(dtype):
            raise Float64Error(f"this adapter can copy {dtype} tensors but not compute on them")
        return f"vec4<{dtype.wgsl}>"

    def bind(self, tensor: Stored, mode: str) -> str:
        """The prefix of the functions in wgsl/access/ that reach a tensor's memory."""
        fresh = _Tensor(f"tensor{len(self._tensors)}", tensor.slot, tensor.meta, mode, 1)
        bound = self._tensors.setdefault((tensor.slot, tensor.dtype), fresh)
        if {bound.mode, mode} == {"read", "write4"}:
            bound.mode = "update4"
        bound.windows = max(bound.windows, self._count_windows(tensor.meta))
        self.vector(tensor.dtype)
        return bound.name

    def define(self, name: str, source: str) -> None:
        """Adds a function."""
        self._functions[name] = source

    def apply(self, code: str, dtype: ScalarType, *args: str) -> str:
        """The text of a Pointwise's `code` on arguments and a result of `dtype`."""
        if self.emulates_int64(dtype):
            code = int64_emulation.checked(code, [dtype] * len(args), dtype)
        return self.expand(code, dtype, *args)

    def expand(self, code: str, dtype: ScalarType, *args: str) -> str:
        """`apply` for code that has its checks. `dtype` is that of the last argument."""
        _refuse_single_precision_only(code, dtype)
        return code.format(*args, T=dtype.wgsl, V=self.vector(dtype), fn=_Library(self, dtype))

    def include(self, file: str, block: str, dtype: ScalarType) -> str:
        """Adds a function from wgsl/elementwise/, and returns its name."""
        name = f"{block}_{dtype.wgsl}"
        if name not in self._functions:
            variables: dict[str, Any] = {
                "T": dtype.wgsl,
                "V": self.vector(dtype),
                "fn": _Library(self, dtype),
            }
            variables["too_large"] = partial(self.fail, UnsupportedError, int64_emulation.TOO_LARGE)
            path = f"elementwise/{file}.wgsl"
            source = templates.render_block(
                path, block, {"name": name, "traits": self.traits, "fail": self.fail, **variables}
            )
            _refuse_single_precision_only(source, dtype)
            self.define(name, source)
        return name

    def fail(self, error: type[Error], message: str, condition: str = "true") -> str:
        """The statement that makes the run raise `error(message)`, if a condition holds.

        It has no branch: SwiftShader's compile time doubles with each one in a loop.
        """
        fault = self._faults[message] = Fault.of(error, message)
        return (
            f"wgvk_fault = max(wgvk_fault, select(0u, {self._uniform(fault.code)}, {condition}));"
        )

    def has_failed(self) -> str:
        """The condition that a kernel has already made the run raise an error."""
        self._reads_status = True
        return "((atomicLoad(&wgvk_status) | wgvk_fault) != 0u)"

    def subgroups(self) -> tuple[str, str]:
        """The number of the invocation's subgroup, and how many its workgroup has."""
        self._has_subgroups = True
        return "wgvk_subgroup", "wgvk_subgroups"

    def literal(self, value: Number, dtype: ScalarType) -> str:
        """A scalar of `dtype`'s compute type."""
        kind = dtype.wgsl
        if kind == "bool":
            return "true" if value else "false"
        is_uniform = self._generic and value not in (0, 1) and kind != "f64"
        if not dtype.is_floating_point:
            bits = 64 if kind == "i64" else 32
            value = (int(value) + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)
            if self.emulates_int64(dtype):
                value, bits, kind = int64_emulation.narrowed(value), 32, "i32"
            if is_uniform:
                low, high = (self._uniform(word, True) for word in (value, value >> 32))
                # naga widens a u32 with its sign, hence the mask.
                wide = f"((i64({high}) << 32u) | (i64({low}) & i64(0xffffffff)))"
                return f"signed({low})" if bits == 32 else wide
            return f"{kind}({value + 1} - 1)" if value < 0 else f"{kind}({value})"
        with np.errstate(over="ignore"):
            single = np.float32(value)
        if is_uniform:
            return f"float_from_bits({self._uniform(int(single.view(np.uint32)), True)})"
        value = float(value if kind == "f64" else single)
        if math.isfinite(value):
            return f"{value!r}{'lf' if kind == 'f64' else 'f'}"
        return f"{kind}(float_from_bits({single.view(np.uint32):#x}u))"

    def u32(self, size: Size) -> str:
        """An index or a size. The host works out whatever is the same for all invocations."""
        if not indices_in(size):
            return self._uniform(size)
        factors: dict[tuple[Atom, ...], Size] = {}
        for atoms, coefficient in terms_of(size).items():
            varying = tuple(atom for atom in atoms if atom.indices)
            fixed = tuple(atom for atom in atoms if not atom.indices)
            factors[varying] = factors.get(varying, 0) + from_terms({fixed: coefficient})
        added, subtracted = list[str](), list[str]()
        # Outer indices come first, so that a compiler can hoist their sum out of a kernel's loop.
        for varying in sorted(factors, key=lambda atoms: sorted(a.text for a in atoms)):
            factor = factors[varying]
            negative = isinstance(factor, int) and factor < 0
            factor = -factor if negative else factor
            parts = [self._atom(atom) for atom in varying]
            parts += [self._uniform(factor)] * (factor != 1 or not varying)
            (subtracted if negative else added).append(" * ".join(parts))
        text = " - ".join([" + ".join(added) or "0u", *subtracted[::-1]])
        return text if text.isidentifier() else f"({text})"

    def finish(
        self,
        name: str,
        body: str,
        groups: Size,
        workgroup: int,
        trusted: bool,
        cost: Cost,
        turns: Size,
    ) -> Dispatch:
        """Wraps `body`, which defines `run(group, local)`, into a whole kernel."""
        folds = self._generic or bounds(groups)[1] > self.traits.workgroups_per_axis
        group_count = self.u32(groups) if folds else None
        is_long = self._generic or bounds(cost.work)[1] > self.traits.work_per_submit
        is_divisible = turns == 1 and is_long and not self.traits.is_cpu
        first_group = self._uniform(0, always=True) if is_divisible else None
        turn = self._uniform(0, always=True) if turns != 1 else None
        bindings, windows, declarations = list[BindingType](), list[Window](), list[str]()
        for tensor in self._tensors.values():
            numbers = range(len(bindings), len(bindings) + tensor.windows)
            declarations.append(self._declare(tensor, numbers))
            bindings += [_binding_type(tensor, number) for number in numbers]
            step = self.traits.binding_bytes
            windows += [Window(n, tensor.slot, k * step) for k, n in enumerate(numbers)]
        if 4 * len(self._sizes) > SIZES_BYTES:
            raise UnsupportedError(
                f"the kernel {name!r} needs over {SIZES_BYTES // 4} dynamic sizes"
            )
        first, has_status = len(bindings), bool(self._faults) or self._reads_status
        bindings += [BindingType(first, "sizes")] * bool(self._sizes)
        bindings += [BindingType(first + 1, "buffer", "read_write")] * has_status
        source = templates.load("kernel.wgsl").render(
            body=body,
            trusted=trusted,
            parts=[*self._functions.values(), *declarations],
            workgroup=workgroup,
            group_count=group_count,
            first_group=first_group,
            turn=turn,
            size_count=len(self._sizes),
            has_status=has_status,
            has_subgroups=self._has_subgroups,
            next_binding=first,
        )
        shader = Shader(source, tuple(bindings), trusted)
        sizes, faults = tuple(self._sizes), tuple(self._faults.values())
        return Dispatch(
            name,
            shader,
            tuple(windows),
            groups,
            workgroup,
            sizes,
            faults,
            cost,
            is_divisible,
            turns,
        )

    def _declare(self, tensor: _Tensor, numbers: Sequence[int]) -> str:
        meta, to_half = tensor.meta, "round_to_float16"
        if meta.dtype is ScalarType.Half and self.traits.loses_half_infinity:
            to_half = self.include("half_bits", "finite_half", meta.dtype)
        return templates.load(f"access/{'buffer' if meta.is_buffer else 'texture'}.wgsl").render(
            name=tensor.name,
            numbers=numbers,
            mode=tensor.mode,
            dtype=meta.dtype,
            emulates_int64=self.emulates_int64(meta.dtype),
            format=meta.texel_format,
            to_half=to_half,
            rank=2 if meta.storage is StorageType.TEXTURE_2D else 3,
            window_elements=self.traits.binding_bytes // meta.dtype.itemsize,
        )

    def _uniform(self, size: Size, always: bool = False) -> str:
        is_small = isinstance(size, int) and size in _LITERALS_IN_GENERIC_CODE
        if isinstance(size, int) and not always and (is_small or not self._generic):
            return f"{size % (1 << 32)}u"
        if isinstance(size, int) or size not in self._sizes:
            self._sizes.append(size)
            at = len(self._sizes) - 1
        else:
            at = self._sizes.index(size)
        return f"wgvk_sizes[{at // 4}].{'xyzw'[at % 4]}"

    def _atom(self, atom: Atom) -> str:
        if atom.kind == "index":
            return atom.text
        a, b = map(self.u32, atom.args)
        if atom.kind in ("//", "%"):
            return f"({a} {atom.kind[0]} {b})"
        if all(bounds(arg)[0] >= 0 for arg in atom.args):
            return f"{atom.kind}({a}, {b})"
        return f"bitcast<u32>({atom.kind}(bitcast<i32>({a}), bitcast<i32>({b})))"


class _Library:
    """`fn` in shader text: `fn.FILE.BLOCK` adds a function to the module and is its name."""

    def __init__(self, module: Module, dtype: ScalarType, file: str = "") -> None:
        self._module, self._dtype, self._file = module, dtype, file

    def __getattr__(self, name: str) -> Any:
        if self._file:
            return self._module.include(self._file, name, self._dtype)
        return _Library(self._module, self._dtype, name)


def _refuse_single_precision_only(code: str, dtype: ScalarType) -> None:
    """Vulkan lacks these functions for float64, and drivers give garbage instead of an error."""
    if dtype is ScalarType.Double and (found := _TRANSCENDENTAL.search(code)):
        raise Float64Error(f"Vulkan has no float64 {found[1]}")


def _binding_type(tensor: _Tensor, number: int) -> BindingType:
    meta, reads = tensor.meta, tensor.mode == "read"
    if meta.is_buffer:
        return BindingType(number, "buffer", "read" if reads else "read_write")
    dimension = "2d" if meta.storage is StorageType.TEXTURE_2D else "3d"
    format = str(meta.texel_format)
    return BindingType(number, "storage_texture", "read" if reads else "write", format, dimension)
