"""The part of a ComputeGraph that its nodes are built on: tensors, and their memory."""

from __future__ import annotations

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any

from wgvk.errors import ArgumentError, ArgumentTypeError, StateError
from wgvk.gpu.allocator import Allocator
from wgvk.gpu.commands import Command
from wgvk.gpu.context import Context
from wgvk.gpu.resources import Buffer, Texture
from wgvk.graph.config import GraphConfig
from wgvk.graph.shared import SharedObject
from wgvk.graph.values import TypeTag, ValueRef, ValueTable
from wgvk.layout.dtypes import ScalarTypeLike
from wgvk.layout.meta import GPUMemoryLayout, StorageType, TensorMeta, as_sizes
from wgvk.layout.symbolic import Size
from wgvk.ops.tracing import Tracer
from wgvk.runtime.allocation import Allocation
from wgvk.runtime.prepack import Prepacked
from wgvk.tensor.staging_buffer import StagingBuffer
from wgvk.tensor.vtensor import make_meta, vTensor
from wgvk.tensor.wgpu_resources import wrap_resource


class Graph(ValueTable, ABC):
    """Adds tensors, views and staging buffers."""

    execute_nodes: list[Any]
    prepack_nodes: list[Any]

    def __init__(self, config: GraphConfig, context: Context) -> None:
        super().__init__()
        self.config, self.context = dataclasses.replace(config), context
        self.shared_objects: dict[int, SharedObject] = {}
        self.allocator = Allocator(context.queue, context.traits)  # of the nodes' scratch memory
        self.constants: Prepacked = {}
        self.tracer = Tracer(context.traits, context.start_compiling, config.half_weights)
        if config.enable_local_wg_size_override:
            self.tracer.map_workgroup = math.prod(config.local_wg_size_override)
        self._released: list[int] = []
        self._tensors: list[vTensor] = []
        self._growing: set[vTensor] = set()
        self._prepared = False

    @property
    def allocations(self) -> set[Allocation]:
        """The memory of all tensors and staging buffers."""
        found = {tensor.allocation for tensor in self._tensors}
        return found | {value.allocation for tag, value in self._values if tag is TypeTag.STAGING}

    @abstractmethod
    def record(self, commands: Iterable[Command]) -> None:
        """Takes a node's commands, during its `encode`. At any other time, queues them."""

    @abstractmethod
    def link_staging(self, staging: StagingBuffer, tensor: vTensor, is_output: bool) -> None:
        """Notes whose elements a staging buffer holds."""

    def close(self) -> None:
        super().close()
        self._tensors, self._growing, self.shared_objects, self.constants = [], set(), {}, {}
        self.allocator.trim()

    def suggested_storage_type(self) -> StorageType:
        """The storage of a tensor that names none."""
        overridden = self.config.enable_storage_type_override
        return self.config.storage_type_override if overridden else StorageType.TEXTURE_3D

    def suggested_memory_layout(self, sizes: Sequence[Size]) -> GPUMemoryLayout:
        """The layout of a tensor that names none."""
        if self.config.enable_memory_layout_override:
            return self.config.memory_layout_override
        if len(sizes) < 3 or sizes[-3] == 1:
            return GPUMemoryLayout.TENSOR_WIDTH_PACKED
        return GPUMemoryLayout.TENSOR_CHANNELS_PACKED

    def add_tensor(
        self,
        sizes: Iterable[Size] | vTensor | Texture | Buffer,
        dtype: ScalarTypeLike | None = None,
        storage_type: StorageType | GPUMemoryLayout | None = None,
        memory_layout: GPUMemoryLayout | None = None,
        shared_object_idx: int = -1,
    ) -> ValueRef:
        """Adds a tensor. Tensors with the same `shared_object_idx` take turns in one memory.

        As in the original, the storage, the layout or both may be left out before the index.
        In place of `sizes`, a vTensor, a wgpu texture or a wgpu buffer is used where it is.
        """
        if isinstance(sizes, Texture | Buffer):
            sizes = wrap_resource(sizes, dtype=dtype, context=self.context)
        if isinstance(sizes, vTensor):
            if sizes.context is not self.context:
                raise ArgumentError("that vTensor belongs to another context than this graph")
            return self._add_over(sizes.allocation, sizes.meta, like=sizes)
        if dtype is None:
            raise ArgumentTypeError("add_tensor needs a dtype after the sizes")
        sizes = as_sizes(sizes)
        storage, layout, index = _sort_options(storage_type, memory_layout, shared_object_idx)
        storage = self.suggested_storage_type() if storage is None else storage
        layout = self.suggested_memory_layout(sizes) if layout is None else layout
        return self.add_described_tensor(make_meta(sizes, dtype, storage, layout), index)

    def add_described_tensor(self, meta: TensorMeta, shared_object_idx: int = -1) -> ValueRef:
        """Adds a tensor from its metadata. One with symbolic sizes grows as they do."""
        now = meta.evaluated(self.symbols)
        if shared_object_idx < 0:
            return self._add_over(Allocation(self.context, now), meta)
        if self._prepared:
            raise StateError("a tensor can join a shared object only before prepare()")
        shared = self.shared_objects.setdefault(shared_object_idx, SharedObject(self.context))
        if shared.would_discard(now):
            raise StateError(f"shared object {shared_object_idx} is in use, so it cannot grow")
        return self._add_over(shared.place(now), meta)

    def add_tensor_like(
        self,
        ref: ValueRef,
        storage_type: StorageType | GPUMemoryLayout | None = None,
        memory_layout: GPUMemoryLayout | None = None,
    ) -> ValueRef:
        """Adds a tensor with another's sizes and dtype, and by default its storage and layout."""
        storage, layout, _ = _sort_options(storage_type, memory_layout, -1)
        storage = self.storage_type_of(ref) if storage is None else storage
        if layout is None and self.val_is_tensor(ref):
            layout = self.estimate_memory_layout_of(ref)
        return self.add_tensor(self.sizes_of(ref), self.dtype_of(ref), storage, layout)

    def add_tensor_view(
        self,
        ref: ValueRef,
        sizes: Sequence[Size] | None = None,
        dim_order: Sequence[int] | None = None,
        offset_numel: int = 0,
    ) -> ValueRef:
        """Adds a tensor in another's memory. With `sizes`, it is a part of that one's buffer."""
        base = self.get_tensor(ref)
        meta = base.meta
        if sizes is not None:
            sizes = as_sizes(sizes)
            meta = meta.reconfigured(sizes, range(len(sizes)) if dim_order is None else dim_order)
            if not 0 <= offset_numel <= base.numel - meta.numel:
                raise ArgumentError(
                    f"a view of {meta.numel} elements at offset {offset_numel} does not fit in "
                    f"a tensor of {base.numel}"
                )
            meta = dataclasses.replace(meta, offset=(meta.offset or 0) + int(offset_numel))
        elif dim_order is not None or offset_numel:
            raise ArgumentTypeError("a view with a dim order or an offset needs sizes")
        elif meta.is_buffer:  # once it is resized, it is only a part
            meta = dataclasses.replace(meta, offset=meta.offset or 0)
        return self._add_over(base.allocation, meta, like=base, is_view=True)

    def add_staging(self, dtype: ScalarTypeLike, numel: int) -> ValueRef:
        """Adds a staging buffer for `numel` elements."""
        return self._add(TypeTag.STAGING, StagingBuffer(dtype, numel, self.context))

    def _add_over(
        self,
        allocation: Allocation,
        meta: TensorMeta,
        like: vTensor | None = None,
        is_view: bool = False,
    ) -> ValueRef:
        tensor = vTensor.over(allocation, meta, self.symbols)
        if like:
            tensor.scale, tensor.zero_point = like.scale, like.zero_point
            tensor.created = like.created.evaluated(like.symbols)
            tensor.is_view = is_view or like.is_view
            tensor.declared = tensor.mark_part(meta)
        self._tensors.append(tensor)
        if not meta.is_static:
            self._growing.add(tensor)
        return self._add(TypeTag.TENSOR, tensor)

    def _fit_tensors(self) -> None:
        """Makes sure that every tensor has room for its current sizes."""
        for tensor in self._tensors:
            if tensor not in self._growing:
                tensor.check_fits(tensor.declared)
            elif not tensor.allocation.holds(tensor.declared, self.symbols):
                self.symbols.epoch += 1
                tensor.allocation.reserve(tensor.meta)


class TmpTensor:
    """A scratch tensor for a `with` block. The next one takes over its shared object.

    It can be passed wherever a ValueRef can.
    """

    def __init__(self, graph: Graph, *description: Any) -> None:
        """`description` is `sizes, dtype, [storage_type], [memory_layout]`."""
        self._graph = graph
        taken = [*graph.shared_objects, -1]
        self.sobj_idx = graph._released[-1] if graph._released else max(taken) + 1
        self.vref = graph.add_tensor(*description, shared_object_idx=self.sobj_idx)  # type: ignore[misc]
        graph._released[-1:] = []

    def __repr__(self) -> str:
        return f"<wgvk.TmpTensor {self.vref} in shared object {self.sobj_idx}>"

    def __index__(self) -> int:
        return self.vref

    def __enter__(self) -> TmpTensor:
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        self._graph._released.append(self.sobj_idx)


def _sort_options(
    storage: Any, layout: Any, index: int
) -> tuple[StorageType | None, GPUMemoryLayout | None, int]:
    """Tells the original's overloads apart by the types of their trailing arguments."""
    given = [option for option in (storage, layout) if option is not None]
    storage = given.pop(0) if given and isinstance(given[0], StorageType) else None
    layout = given.pop(0) if given and isinstance(given[0], GPUMemoryLayout) else None
    if len(given) == 1 and type(given[0]) is int and index == -1:
        index = given.pop()
    if given:
        raise ArgumentTypeError(
            f"expected a StorageType, then a GPUMemoryLayout, then an index; got {given[0]!r}"
        )
    return storage, layout, index
