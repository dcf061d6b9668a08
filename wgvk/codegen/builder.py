"""Schedules lazy operands as dispatches. Nothing here touches the GPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

from wgvk.codegen import int64_emulation, templates
from wgvk.codegen.access import define_loads, define_stores, moves_whole_groups
from wgvk.codegen.module import Cost, Dispatch, Module
from wgvk.codegen.operands import (
    Epilogue,
    KernelResult,
    Operand,
    Overlay,
    PackedConstant,
    Patch,
    Pointwise,
    Stored,
    Variable,
    View,
)
from wgvk.codegen.placement import buffer_for, place, working_type
from wgvk.codegen.schedule import Schedule
from wgvk.codegen.traversal import Traversal, traverse
from wgvk.errors import UnsupportedError
from wgvk.gpu.adapter import Traits
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.meta import MAX_BUFFER_RANK, TensorMeta
from wgvk.layout.symbolic import Size, Symbols, bounds, ceil_div, is_less, round_up, surely_less

_MANY = 32  # what a schedule for many rows is tuned to, if the example has fewer

# For each type that values are computed in, the code that makes int32 of them, and its inverse.
_AS_WORDS = {
    "f32": ("bitcast<vec4i>({0})", "bitcast<vec4f>({0})"),
    "i32": ("{0}", "{0}"),
    "bool": ("vec4i({0})", "{0} != vec4i()"),
}


class KernelArgument(NamedTuple):
    """An operand of a kernel, which takes it four at a time along `lanes`, or else one by one."""

    operand: Operand
    lanes: int | None = None


class Builder:
    """Writes a Schedule.

    Args:
        symbols: The current value of each dynamic size, to choose schedules by.
        first_slot: The slots below this one are the caller's.
        generic: Trades a little speed for kernels that many shapes share.
    """

    def __init__(
        self, traits: Traits, symbols: Symbols, first_slot: int, generic: bool = False
    ) -> None:
        self.traits = traits
        self.schedule = Schedule()
        self._symbols, self._next_slot, self._generic = symbols, first_slot, generic
        # What kernels read in place of an operand that has been stored, packed or fused.
        self._replacements: dict[Operand, Operand] = {}
        self.half_weights = False  # whether `vectorised` keeps float32 constants as halves
        self.stops_at_fault = False  # whether a run that has failed leaves its states alone
        self.maps_stop_at_fault = False  # the same for copies and elementwise kernels
        self._name = "copy"
        self._packing: list[Dispatch] | None = None
        self._map_workgroup = min(256, traits.workgroup_size)

    def set_map_workgroup(self, size: int) -> None:
        """Sets the workgroup size of copies and elementwise kernels."""
        if size > self.traits.workgroup_size:
            raise UnsupportedError(f"this adapter's workgroups hold {self.traits.workgroup_size}")
        self._map_workgroup = size

    def typical(self, size: Size) -> int:
        """The current value of a size. It may decide how fast a kernel is, never what it does."""
        return self._symbols.evaluate(size)

    def at_most(self, size: Size, limit: int) -> bool:
        """Whether `size <= limit`. If that changes for a dynamic size, the schedule is rebuilt."""
        holds = self.typical(size) <= limit
        slack = limit - size if holds else size - limit - 1
        if not surely_less(-1, slack):
            self.schedule.assumptions.append(slack)
        return holds

    def one_or_many(self, count: Size) -> Iterator[int]:
        """Yields a typical value of `count` for each schedule that it needs.

        A dynamic count that can be 1 needs two, and only one's dispatches run at a time. The
        value is 1 only for a schedule that is never used for more.
        """
        low, high = bounds(count)
        if low > 1 or high <= 1:
            yield max(self.typical(count), 1)
            return
        many = max(self.typical(count), int(min(high, _MANY)))
        for typical, applies in ((1, is_less(count, 2)), (many, is_less(1, count))):
            dispatches, first = self.schedule.dispatches, len(self.schedule.dispatches)
            outer = dict(self._replacements)
            yield typical
            dispatches[first:] = [replace(d, groups=d.groups * applies) for d in dispatches[first:]]
            self._replacements = outer

    @contextmanager
    def port_to_rows(
        self, target: Operand, rows: Callable[[Operand], Operand], lanes: int
    ) -> Iterator[KernelArgument]:
        """Stores through a view that is all of `target` whenever the kernel runs.

        Its sizes need not show that, and then it may seem to be a part of each texel.
        """
        if self.can_store(rows(target), lanes):
            yield KernelArgument(rows(target), lanes)
        else:
            meta = buffer_for(target.sizes, target.dtype, target.rank - 1)
            yield KernelArgument(
                rows(temporary := self.scratch(meta).reshape(*target.sizes)), lanes
            )
            self.assign(target, temporary)

    def choose[T: tuple[int, ...]](self, problem: str, schedules: Sequence[T]) -> T:
        """The first of `schedules`, unless `wgvk tune` has found another to be faster."""
        self.schedule.choices[problem] = schedules
        tuned = self.traits.tunings.get(problem)
        return next((schedule for schedule in schedules if schedule == tuned), schedules[0])

    def scratch(self, meta: TensorMeta) -> Stored:
        """Memory that lasts until the schedule's last dispatch."""
        tensor = Stored(self._next_slot, meta)
        self._next_slot += 1
        self.schedule.scratch[tensor.slot] = meta
        return tensor

    def is_stored(self, operand: Operand) -> bool:
        """Whether it is a view of memory, so that reading it again computes nothing."""
        return isinstance(self._beneath_views(operand), Stored)

    def stored(self, operand: Operand) -> Operand:
        """`operand`, stored if it is not."""
        if not self.is_stored(operand):
            self._store(operand, operand.lanes)
        return operand

    def vectorised(self, operand: Operand, lanes: int) -> Operand:
        """`operand` in the form that is fastest to read many times, by fours along `lanes`."""
        if _is_packed(operand):
            return operand
        root, current = self._beneath_views(operand), self._replacements.get(operand, operand)
        if self.half_weights and operand.is_constant and operand.dtype is ScalarType.Float:
            narrow = operand.checked_for_half().retyped(ScalarType.Half)
            return self.copy_of(narrow, lanes).retyped(operand.dtype)
        if isinstance(root, Stored) and not (operand.is_constant and self.traits.is_cpu):
            best = self._place(operand, lanes)
            is_whole = operand.sizes[lanes] == 1 or moves_whole_groups(current, lanes)
            if is_whole and (best.is_buffer or not root.meta.is_buffer):
                return operand
        return self.copy_of(operand, lanes)

    def multiplies_halves(self, *factors: Operand) -> bool:
        """Whether a product may use fp16 arithmetic: it is asked for, and loses no input bit."""
        return (
            self.half_weights
            and "shader-f16" in self.traits.features
            and not any(isinstance(x, Pointwise | KernelResult) for x in self._walk(factors))
            and all(x.dtype is ScalarType.Half for x in self._tensors(factors))
        )

    def assign_all(
        self, pairs: Sequence[tuple[Stored, Operand]], read: set[int], name: str
    ) -> None:
        """Stores each value in its tensor, as if all were computed first.

        No kernel may read and write one resource, so a tensor in one of the slots `read` gets its
        value through a temporary, unless that is a Patch of it.
        """
        self._name = name
        if len(pairs) == 1 and is_patch_of(*pairs[0][::-1]):
            ((dest, patch),) = pairs
            assert isinstance(patch, Patch)
            if not _shares_texels(dest) and patch.write(self, dest):
                return
        read = read | {dest.slot for dest, _ in pairs if _shares_texels(dest)}
        pairs = [_whole_texels(*pair) if _shares_texels(pair[0]) else pair for pair in pairs]
        overlapping = [(dest, value) for dest, value in pairs if dest.slot in read]
        copies = [(dest, self.copy_of(value, value.lanes)) for dest, value in overlapping]
        apart = [pair for pair in pairs if pair not in overlapping]
        for dest, value in self._map_together(apart, name) + copies:
            self.assign(dest, value)

    def assign(self, dest: Operand, value: Operand, name: str | None = None) -> None:
        """`dest[...] = value`, converted to its dtype. `name` is the kernel's, if one is needed."""
        if dest.numel == 0:
            return
        value = _for_storing(dest, value)
        while isinstance(dest, View) and dest.undo:
            value, dest = dest.undo(value), dest.source
        if isinstance(dest, Epilogue):
            self._replacements[dest.result] = dest.as_result(value)
            self.assign(dest.dest, dest.value, name)
        elif epilogue := self._fuse(dest, value):
            epilogue.result.emit(self, epilogue.as_result(epilogue))
        else:
            self._map(dest, value, name or self._name)

    def apart_from(self, dest: Operand, value: Operand) -> Operand:
        """`value`, in a form that a kernel can read while it writes `dest`."""
        self._schedule([value])
        written = self._tensors([dest])[0].slot
        is_read = any(tensor.slot == written for tensor in self._tensors([value]))
        return self.copy_of(value, value.lanes) if is_read else value

    def can_store(self, dest: Operand, lanes: int | None) -> bool:
        """Whether a kernel can store to `dest` directly. None can write part of a texel."""
        root = self._beneath_views(dest)
        assert isinstance(root, Stored)
        return root.meta.is_buffer or moves_whole_groups(dest, lanes, storing=True)

    def dispatch(
        self,
        template: str,
        name: str,
        *,
        reads: Mapping[str, KernelArgument],
        writes: Mapping[str, KernelArgument],
        updates: Mapping[str, Operand] = {},
        groups: Size,
        workgroup: int,
        trusted: bool = True,
        flops: Size = 0,
        skips: bool = False,
        turns: Size = 1,
        **variables: Any,
    ) -> None:
        """Adds a kernel. Its template, a path in wgsl/, defines `run(group: u32, local: u32)`.

        Each of `reads` gets a load function, each of `writes` a store function, and each of
        `updates`, a view of a scratch buffer, both. The template also has `u(size)`,
        `literal(number, dtype)`, `apply(code, dtype, *args)`, `fail(error, message, condition)`,
        `has_failed()` and `subgroups()`.
        A kernel that is not `trusted` has every index checked. One that `skips` does as much of
        its `flops` as its data calls for. One with several `turns` is launched so often, and
        finds the number of each in `turn`.
        """
        if groups == 0:
            return
        writes, detours = dict(writes), list[tuple[Operand, Operand]]()
        bundled: list[Stored] = []

        def detour(key: str) -> None:
            dest, lanes = writes[key]
            meta = buffer_for(dest.sizes, dest.dtype, lanes)
            writes[key] = KernelArgument(self.scratch(meta), lanes)
            detours.append((dest, writes[key].operand))

        for key, port in list(writes.items()):
            if not self.can_store(*port):
                detour(key)
        while True:
            operands = [*(port.operand for port in (*reads.values(), *writes.values()))]
            self._schedule(operands)
            if self._fits([*operands, *updates.values()]):
                break
            fused = [k for k, port in writes.items() if len(self._tensors([port.operand])) > 1]
            loaded, stored = operands[: len(reads)], operands[len(reads) :]
            # A long epilogue is no reason to unpack a weight into memory.
            epilogue_is_larger = len(self._tensors(stored)) > len(self._tensors(loaded))
            if (fused and epilogue_is_larger) or not self._spill(loaded):
                if fused:
                    detour(fused[0])
                elif bundled or not (bundled := self._bundle(loaded, [*stored, *updates.values()])):
                    raise UnsupportedError(
                        f"the kernel {name!r} needs more than this adapter's "
                        f"{self.traits.buffer_bindings} bindings of "
                        f"{self.traits.binding_bytes:,} bytes for {self._tensors(operands)}"
                    )

        traits = self.traits if trusted else replace(self.traits, check_bounds=True)
        module = Module(traits, self._count_windows, self._generic)
        unchecked = operands[len(reads) :] if trusted else operands
        if (flops != 0 or not trusted) and module.emulates_int64(*(x.dtype for x in unchecked)):
            raise UnsupportedError(int64_emulation.REFUSED)  # its arithmetic is beyond our checks
        for key, port in reads.items():
            define_loads(module, key, *port, self._replacements)
        for key, port in writes.items():
            define_stores(module, key, *port, self._replacements)
        for key, operand in updates.items():
            define_loads(module, key, operand, None, {}, "update")
            define_stores(module, key, operand, None, {}, "update")
        helpers = {"u": module.u32, "literal": module.literal, "apply": module.apply}
        body = templates.load(template).render(
            **helpers,
            fail=module.fail,
            has_failed=module.has_failed,
            subgroups=module.subgroups,
            workgroup=workgroup,
            turn="0u" if turns == 1 else "wgvk_turn",
            **variables,
        )
        dispatches = self.schedule.dispatches if self._packing is None else self._packing
        reach = [(x.numel, tensor.meta) for x in operands for tensor in self._tensors([x])]
        cost = Cost(flops * turns, tuple(reach), skips)
        dispatches.append(module.finish(name, body, groups, workgroup, trusted, cost, turns))
        for tensor in bundled:  # it may change, and other kernels are faster without
            del self._replacements[tensor]
        for dest, temporary in detours:
            self.assign(dest, temporary)

    def _map(self, dest: Operand, value: Operand, name: str) -> None:
        source = self._beneath_views(value)
        is_move = isinstance(source, Stored) and source.dtype is dest.dtype
        if is_move and not self.traits.computes(dest.dtype):
            dest, value = self._as_words(dest), self._as_words(value)
        self._dispatch_map([traverse(dest, value)], name)

    def _map_together(
        self, pairs: list[tuple[Stored, Operand]], name: str
    ) -> list[tuple[Stored, Operand]]:
        """Stores like elementwise results with one kernel, and returns the other pairs."""
        alike = defaultdict[object, list[tuple[Stored, Operand, Traversal]]](list)
        for dest, value in pairs if len(pairs) > 1 else ():
            is_computed = not self.is_stored(value) and dest.numel != 0
            if is_computed and not any(isinstance(x, KernelResult) for x in self._walk([value])):
                plan = traverse(dest, _for_storing(dest, value))
                alike[plan.dest.sizes, plan[2:]].append((dest, value, plan))
        for found in alike.values():
            plans, stored = [plan for *_, plan in found], [pair[:2] for pair in found]
            if len(plans) > 1 and self._fits(x for plan in plans for x in plan[:2]):
                self._dispatch_map(plans, name)
                pairs = [pair for pair in pairs if pair not in stored]
        return pairs

    def _dispatch_map(self, plans: Sequence[Traversal], name: str) -> None:
        """The plans differ only in their operands."""
        self.dispatch(
            "elementwise/map.wgsl",
            name,
            reads={f"x{n}": KernelArgument(x.value, x.across) for n, x in enumerate(plans)},
            writes={f"y{n}": KernelArgument(x.dest, x.lanes) for n, x in enumerate(plans)},
            groups=ceil_div(plans[0].items, self._map_workgroup),
            workgroup=self._map_workgroup,
            plan=plans[0],
            results=range(len(plans)),
            stops_at_fault=self.maps_stop_at_fault,
        )

    def _as_words(self, operand: Operand) -> Operand:
        """A view of 64-bit elements as pairs of int32, which any adapter can move exactly."""
        operand = self._replacements.get(operand, operand)
        sizes = (*operand.sizes, 2)
        if isinstance(operand, View):
            view = operand
            return self._as_words(view.source).view(sizes, lambda i: (*view.locate(i[:-1]), i[-1]))
        assert isinstance(operand, Stored)
        meta = operand.meta
        start = None if meta.offset is None else 0
        words = TensorMeta((2 * meta.span,), ScalarType.Int, offset=start)
        flat = Stored(operand.slot, words, operand.is_constant)
        if meta.is_contiguous:
            return flat.reshape(*sizes)
        return flat.view(sizes, lambda i: [2 * meta.address(i[:-1]) + i[-1]])

    def _fuse(self, dest: Operand, value: Operand) -> Epilogue | None:
        """Finds a kernel whose stores can compute `value` on the way to `dest`."""
        routes: dict[Operand, set[tuple[View, ...] | None]] = {}
        stack: list[tuple[Operand, tuple[View, ...] | None]] = [(value, ())]
        while stack:
            operand, route = stack.pop()
            if route in routes.setdefault(operand, set()):
                continue
            routes[operand].add(route)
            if operand in self._replacements:
                stack.append((self._replacements[operand], route))
                continue
            if isinstance(operand, View) and operand.undo and route is not None:
                route = (*route, operand)
            elif not isinstance(operand, Pointwise):
                route = None
            stack += [(x, route) for x in reversed(operand.inputs)]

        pending = [x for x in routes if isinstance(x, KernelResult) and x not in self._replacements]
        for result in reversed(pending):
            if len(routes[result]) == 1 and (route := next(iter(routes[result]))) is not None:
                self._schedule(x for x in pending if x is not result)
                if result not in self._replacements:  # none of the others has needed it
                    return Epilogue(dest, value, result, route)
        return None

    def _schedule(self, operands: Iterable[Operand]) -> None:
        """Stores every kernel result that the operands read, and places their constants."""
        for operand in self._walk(operands):
            if isinstance(operand, KernelResult) and operand not in self._replacements:
                self._store(operand, operand.lanes)
            elif isinstance(operand, PackedConstant) and self._packing is None:
                self._replacements[operand] = operand.prepare(self)
            elif isinstance(operand, Stored) and operand.is_constant and self._packing is None:
                is_raw = (
                    operand.slot not in self.schedule.packed and operand not in self._replacements
                )
                if is_raw and not self._place(operand, operand.lanes).is_buffer:
                    self._store(operand, operand.lanes)

    def _walk(self, operands: Iterable[Operand]) -> Iterator[Operand]:
        """Everything that evaluating the operands evaluates."""
        stack, seen = list(operands)[::-1], set[Operand]()
        while stack:
            operand = stack.pop()
            if operand not in seen:
                seen.add(operand)
                if isinstance(operand, Epilogue):
                    seen.add(operand.result)
                if operand not in self._replacements:
                    yield operand
                replacement = self._replacements.get(operand)
                stack += operand.inputs[::-1] if replacement is None else [replacement]

    def _tensors(self, operands: Iterable[Operand]) -> list[Stored]:
        found = [x for x in self._walk(operands) if isinstance(x, Stored)]
        found.sort(key=lambda x: self.typical(x.meta.nbytes))
        return list({(x.slot, x.dtype): x for x in found}.values())

    def _fits(self, operands: Iterable[Operand], spare: int = 0) -> bool:
        tensors = self._tensors(operands)
        buffers = sum(self._count_windows(x.meta) for x in tensors if x.meta.is_buffer)
        textures = sum(not x.meta.is_buffer for x in tensors)
        has_room = buffers + spare < self.traits.buffer_bindings  # one is the status word's
        return has_room and textures + spare <= self.traits.texture_bindings

    def _spill(self, operands: Sequence[Operand]) -> bool:
        """Stores a large part of the operands, so that they need fewer bindings."""
        for part in self._walk(operands):
            is_computed = bool(part.inputs) and not isinstance(part, View)
            is_computed &= not any(isinstance(x, Variable) for x in self._walk([part]))
            if is_computed and len(self._tensors([part])) > 1:
                copy_windows = self._count_windows(self._place(part, part.lanes))
                if self._fits([part], spare=copy_windows):
                    self._store(part, part.lanes)
                    return True
        textures = [x for x in self._tensors(operands) if not x.meta.is_buffer]
        if len(textures) < self.traits.texture_bindings:
            return False
        texture = textures[0]  # there may be more bindings for buffers
        meta = buffer_for(texture.sizes, texture.dtype, texture.lanes)
        self.assign(copy := self.scratch(meta).reshape(*texture.sizes), texture, "copy")
        self._replacements[texture] = copy
        return True

    def _bundle(self, loaded: Sequence[Operand], written: Sequence[Operand]) -> list[Stored]:
        """Replaces the buffers that a kernel only reads by copies in one binding, and lists them.

        It is the last resort of an adapter with Vulkan's minimum of four bindings.
        """
        changing = {x.slot for x in self._tensors(written)}
        found = [
            x
            for x in self._walk(loaded)
            if isinstance(x, Stored) and x.meta.is_buffer and x.slot not in changing
            if x.dtype.wgsl in _AS_WORDS
        ]
        starts = list(accumulate((round_up(x.numel, 4) for x in found), initial=0))
        meta = TensorMeta((starts.pop(),), ScalarType.Int)
        is_small = self.typical(meta.nbytes) <= self.traits.binding_bytes
        if len(found) < 2 or not is_small or self._packing is not None:
            return []
        bundle = self.scratch(meta)
        for x, start in zip(found, starts, strict=True):
            to_words, from_words = _AS_WORDS[x.dtype.wgsl]
            words = bundle.narrow(0, start, x.numel).reshape(*x.sizes)
            self.assign(words, Pointwise(to_words, [x], ScalarType.Int), "copy")
            self._replacements[x] = Pointwise(from_words, [words], x.dtype)
        return found

    def _count_windows(self, meta: TensorMeta) -> int:
        if not meta.is_buffer:
            return 1
        count = int(ceil_div(self.typical(meta.nbytes), self.traits.binding_bytes))
        self.at_most(meta.nbytes, count * self.traits.binding_bytes)
        return count

    def _beneath_views(self, operand: Operand) -> Operand:
        while operand in self._replacements or isinstance(operand, View | Epilogue):
            operand = self._replacements.get(operand) or operand.inputs[0]
        return operand

    def _place(self, operand: Operand, lanes: int | None) -> TensorMeta:
        if operand.rank > MAX_BUFFER_RANK:
            return TensorMeta((operand.numel,), operand.dtype)
        keeps_dtype = operand.is_constant and not self.traits.is_cpu
        dtype = operand.dtype if keeps_dtype else working_type(operand.dtype)
        return place(operand.sizes, dtype, lanes, self.traits)

    def _store(self, operand: Operand, lanes: int | None) -> None:
        self._replacements[operand] = self.copy_of(operand, lanes)

    def copy_of(self, operand: Operand, lanes: int | None, generic: bool = True) -> Operand:
        """`operand` in memory of its own, packed along `lanes`.

        A constant is copied only once: by a `generic` kernel, unless its indices are too involved.
        """
        copy = self.scratch(self._place(operand, lanes))
        if operand.is_constant:
            outer, copy.is_constant = (self._packing, self._generic), True
            self._packing, self._generic = [], generic
            self.assign(copy.reshape(*operand.sizes), operand, "prepack")
            self.schedule.packed[copy.slot] = self.schedule.scratch.pop(copy.slot), self._packing
            self._packing, self._generic = outer
        else:
            is_move = self.is_stored(operand)
            self.assign(copy.reshape(*operand.sizes), operand, "copy" if is_move else None)
        return copy.reshape(*operand.sizes).retyped(operand.dtype)


def is_patch_of(value: Operand, tensor: Stored) -> bool:
    """Whether `value` is `tensor` with a few elements changed."""
    under = value.under if isinstance(value, Patch) else None
    return isinstance(under, Stored) and (under.slot, under.meta) == (tensor.slot, tensor.meta)


def _for_storing(dest: Operand, value: Operand) -> Operand:
    """`value` in the type that `dest` is computed in. The store does any narrowing."""
    are_numbers = not (dest.dtype.is_storage_only or value.dtype.is_storage_only)
    return value if are_numbers and dest.dtype.wgsl == value.dtype.wgsl else value.to(dest.dtype)


def _is_packed(operand: Operand) -> bool:
    while isinstance(operand, View) and not isinstance(operand, PackedConstant):
        operand = operand.source
    return isinstance(operand, PackedConstant)


def _shares_texels(dest: Stored) -> bool:
    return not dest.meta.is_buffer and dest.meta.offset is not None


def _whole_texels(dest: Stored, value: Operand) -> tuple[Stored, Operand]:
    """The same store, filling the rest of each last texel with what it holds already."""
    meta = dest.meta
    assert meta.lane_dim is not None
    whole = Stored(dest.slot, replace(meta, sizes=meta.padded_sizes[-meta.rank :], offset=None))
    return whole, Overlay(whole, value.to(dest.dtype), meta.lane_dim, 0)
