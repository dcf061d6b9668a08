"""Prepack: uploads constants, and rearranges them once into the forms that kernels want."""

from collections.abc import Callable, Hashable, Mapping, MutableMapping
from weakref import WeakValueDictionary

from wgvk.codegen.schedule import Schedule
from wgvk.files import require_unchanged
from wgvk.gpu.context import Context
from wgvk.layout.meta import TensorMeta
from wgvk.progress import tracked
from wgvk.runtime.allocation import Allocation
from wgvk.runtime.executable import Executable
from wgvk.runtime.host import HostTensor, dense


class TensorRef:
    """Constant data on the host, borrowed until it has been prepacked."""

    def __init__(self, host: HostTensor) -> None:
        self.host = host
        self.data, self.dtype = host.array, host.dtype
        self.sizes: tuple[int, ...] = host.array.shape
        self.declared = TensorMeta(self.sizes, self.dtype)

    def __repr__(self) -> str:
        return f"TensorRef({list(self.sizes)}, {self.dtype.name})"

    # References to one array are equal, so that it is uploaded once.
    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, TensorRef) and self.data is other.data and self.dtype is other.dtype
        )

    def __hash__(self) -> int:
        return id(self.data)


# Each constant in each form that has been made, by the form and what it was made from.
Prepacked = MutableMapping[Hashable, Allocation]


class _Form:
    """Stands for one way to pack. Comparing the shaders on each call would be slow."""


_forms = WeakValueDictionary[Hashable, _Form]()


class Prepack:
    """The part of a schedule that runs once for each set of constants."""

    def __init__(self, context: Context, schedule: Schedule) -> None:
        self._context = context
        self._bound = {window.slot for d in schedule.dispatches for window in d.windows}
        self._steps = []
        for slot, (meta, dispatches) in schedule.packed.items():
            read = list(dict.fromkeys(w.slot for d in dispatches for w in d.windows))
            form = _forms.setdefault((meta, *((d.shader, d.sizes) for d in dispatches)), _Form())
            self._steps.append((slot, [x for x in read if x != slot], form, meta, dispatches))
        self._last_reader = {x: slot for slot, read, *_ in self._steps for x in read}
        self._executables: dict[int, Executable] = {}

    def __call__(
        self,
        sources: Mapping[int, Allocation | TensorRef],
        cache: Prepacked,
        allocate: Callable[[Context, TensorMeta], Allocation] = Allocation,
    ) -> dict[int, Allocation]:
        """The memory of each packed slot, and of each TensorRef that kernels read as it is."""
        made, context = dict[int, Allocation](), self._context
        plain = dict[int, Allocation]()  # uploads that wait for their last reader
        for slot, read, form, meta, dispatches in tracked(self._steps, "Packing weights"):
            inputs = [made.get(x) or sources[x] for x in read]
            if not (packed := cache.get(key := (form, *inputs))):
                if slot not in self._executables:
                    self._executables[slot] = Executable(
                        context, Schedule(dispatches), [slot, *read]
                    )
                packed = allocate(context, meta)
                for x, source in zip(read, inputs, strict=True):
                    if isinstance(source, TensorRef) and x not in plain:
                        plain[x] = self._upload(source)
                memory = [
                    y if isinstance(y, Allocation) else plain[x]
                    for x, y in zip(read, inputs, strict=True)
                ]
                with context.queue.lock:
                    self._executables[slot].enqueue([packed, *memory])
                    if plain:
                        context.queue.flush()  # so that the plain copies can go
                cache[key] = packed
            made[slot] = packed
            plain = {x: y for x, y in plain.items() if self._last_reader[x] != slot}
        for slot, source in sources.items():
            if isinstance(source, TensorRef) and slot in self._bound:
                made[slot] = cache[source] = cache.get(source) or self._upload(source)
        return made

    def _upload(self, constant: TensorRef) -> Allocation:
        require_unchanged(constant.data)
        allocation = Allocation(self._context, constant.declared)
        self._context.transfers.upload(allocation.buffer, dense(constant.host))
        return allocation
