"""Finds the methods, delegates and weights in a mapped .pte file and its .ptd files."""

import hashlib
import math
import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from wgvk.errors import FileError, MissingWeightsError, UnsupportedError
from wgvk.files import FilePath, name_of, open_model_file, require_unchanged
from wgvk.layout.dtypes import Array, ScalarType
from wgvk.layout.meta import MAX_BUFFER_RANK
from wgvk.pte import schema
from wgvk.pte.tables import item, part, unpack
from wgvk.pte.versions import require_format

VULKAN = "VulkanBackend"
_HASHED = re.compile("(scale_)?[0-9a-f]{64}")
_IN_NAMED_DATA = 2**64 - 1
_SHARED_MEMORY = 2  # where ExecuTorch plans the mutable buffers that methods share


class Blob(NamedTuple):
    """A Vulkan delegate."""

    graph: schema.VkGraph
    data: Array
    specs: dict[str, bytes]


def is_pte(raw: Array) -> bool:
    """Whether a file starts as .pte files of any version do."""
    return bool(re.fullmatch(rb"ET\d\d", raw[4:8].tobytes()))


def is_ptd(raw: Array) -> bool:
    """Whether a file starts as .ptd files of any version do."""
    return bool(re.fullmatch(rb"FT\d\d", raw[4:8].tobytes()))


class Container:
    """Arrays are views of the files, and the same bytes are always the same array."""

    def __init__(self, raw: Array, data: Sequence[FilePath]) -> None:
        self._root, self._files = schema.Root.root(raw), [raw]
        require_format(raw[4:8].tobytes().decode(), "ET12", self._root.version)
        base = 0
        if raw[8:12].tobytes() == b"eh00":
            size, base = unpack("QQ", raw, 16, "the header")
            part(raw, 0, size, "the program")
        self._segments = _segments(raw, base, self._root.segments)
        self._named = _by_key(self._root.named_data, self._segments)
        self._unverified = {key for key in self._named if _HASHED.fullmatch(key)}
        self._external: dict[str, Array] = {}
        self._arrays: dict[Hashable, Array] = {}
        for path in data:
            self._add_data(path)
        self.methods = {plan.name: plan for plan in self._root.plans}

    def require_unchanged(self) -> None:
        for raw in self._files:
            require_unchanged(raw)

    def delegate_bytes(self, delegate: schema.Delegate) -> Array:
        if delegate.data is None:
            raise FileError("it is damaged: a delegate has no data")
        if delegate.data.is_segment:
            return item(self._segments, delegate.data.index, "segment")
        return item(self._root.inline_delegates, delegate.data.index, "delegate").data

    def blob(self, delegate: schema.Delegate) -> Blob:
        raw = self.delegate_bytes(delegate)
        magic, _, start, size, data_start, data_size = unpack("4sHIIIQ", raw, 4, "a delegate")
        if not magic.startswith(b"VH"):
            raise FileError("it is damaged: a Vulkan delegate has no header")
        graph = schema.VkGraph.root(part(raw, start, size, "a delegate's graph"))
        require_format(magic.decode(errors="replace"), "VH00", graph.version)
        data = part(
            raw, data_start, data_size or max(raw.size - data_start, 0), "a delegate's data"
        )
        return Blob(graph, data, {spec.key: spec.value.tobytes() for spec in delegate.specs})

    def delegate_constant(self, blob: Blob, tensor: schema.VkTensor) -> Array:
        entry = item(blob.graph.constants, tensor.constant, "constant")
        if not math.prod(tensor.sizes):
            raw = blob.data
        elif entry.key and entry.offset == _IN_NAMED_DATA:
            raw = self.find(entry.key)
        else:
            raw = part(blob.data, entry.offset, entry.length, "a constant")
        return self.array(raw, tensor.sizes, range(len(tensor.sizes)), tensor.dtype)

    def contents(self, tensor: schema.Tensor) -> Array | None:
        """A tensor's data, if the file holds any."""
        root, info = self._root, tensor.info
        if info and info.is_external:
            raw = self.find(info.name)
        elif not tensor.data_index:
            return None
        elif tensor.allocation:
            where = item(root.mutable_segments, info.mutable_segment if info else 0, "segment")
            raw = self._subsegment(where, tensor.data_index)
        elif root.constants and root.constants.offsets:
            raw = self._subsegment(root.constants, tensor.data_index)
        else:
            raw = item(root.inline_constants, tensor.data_index, "constant").data
        return self.array(raw, tensor.sizes, tensor.dim_order, tensor.dtype)

    def state(self, tensor: schema.Tensor) -> Array:
        """A mutable buffer's first contents: one array for the methods that share the buffer."""
        at, owner = tensor.allocation, object()
        if tensor.info and tensor.info.name:
            owner = tensor.info.name
        elif at and at.memory_id == _SHARED_MEMORY:
            owner = at.offset
        key = (owner, *tensor.sizes, tensor.dtype)
        if key not in self._arrays:
            saved = self.contents(tensor)
            zeros = np.broadcast_to(np.zeros((), tensor.dtype.numpy), checked_sizes(tensor.sizes))
            self._arrays[key] = zeros if saved is None else saved.copy()
        return self._arrays[key]

    def _subsegment(self, where: schema.Subsegment, index: int) -> Array:
        return item(self._segments, where.segment, "segment")[
            item(where.offsets, index, "tensor") :
        ]

    def find(self, key: str) -> Array:
        if key in self._unverified:  # the backends name their weights by their hash
            if hashlib.sha256(self._named[key].data).hexdigest() != key[-64:]:
                raise FileError("it is damaged: a weight does not match its checksum")
            self._unverified.remove(key)
        found = self._named.get(key, self._external.get(key))
        if found is None:
            advice = "pass its .ptd as data= or --data"
            advice = "none of the .ptd files has it" if self._files[1:] else advice
            raise MissingWeightsError(f"its weight {key!r} is in another file; {advice}")
        return found

    def array(
        self, raw: Array, sizes: Sequence[int], order: Sequence[int], dtype: ScalarType
    ) -> Array:
        if sorted(order) != list(range(len(checked_sizes(sizes)))):
            raise FileError(f"it is damaged: {list(order)} is no order of the dims of {sizes}")
        raw = part(raw, 0, math.prod(sizes) * dtype.itemsize, f"a constant of sizes {sizes}")
        array = raw.view(dtype.numpy).reshape([sizes[dim] for dim in order])
        key = (raw.ctypes.data, dtype, *sizes, *order)
        return self._arrays.setdefault(key, array.transpose(np.argsort(order).tolist()))

    def _add_data(self, path: FilePath) -> None:
        raw = open_model_file(path)
        try:
            if not is_ptd(raw):
                raise FileError("it is no .ptd file")
            root = schema.DataRoot.root(raw)
            require_format(raw[4:8].tobytes().decode(), "FT01", root.version)
            (base,) = unpack("Q", raw, 32, "the header")
            self._external |= _by_key(root.named_data, _segments(raw, base, root.segments))
        except (FileError, UnsupportedError) as error:
            raise type(error)(f"its data {name_of(path)!r}: {error}") from None
        self._files.append(raw)


def checked_sizes(sizes: Sequence[int]) -> tuple[int, ...]:
    """The sizes of a tensor that can exist."""
    if min(sizes, default=0) < 0:
        raise FileError(f"it is damaged: a tensor has the sizes {sizes[:MAX_BUFFER_RANK]}")
    if len(sizes) > MAX_BUFFER_RANK or math.prod(max(size, 1) for size in sizes) >= 1 << 31:
        raise UnsupportedError(
            f"it has a tensor of sizes {sizes[:16]}, and the limits are {MAX_BUFFER_RANK} dims and "
            "2^31 - 1 elements; give each dynamic size a max when exporting"
        )
    return tuple(sizes)


def _segments(raw: Array, base: int, segments: Sequence[schema.Segment]) -> list[Array]:
    return [
        part(raw, base + s.offset, s.size, "a segment") if s.size else raw[:0] for s in segments
    ]


def _by_key(entries: Sequence[schema.NamedData], segments: Sequence[Array]) -> dict[str, Array]:
    return {entry.key: item(segments, entry.segment, "segment") for entry in entries}
