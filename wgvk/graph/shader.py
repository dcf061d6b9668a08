"""A node for a whole shader with bindings of its own, such as one translated from GLSL."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from wgvk.codegen.custom import cut_short
from wgvk.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from wgvk.gpu.adapter import AdapterClass, class_of
from wgvk.gpu.commands import Fault, Launch
from wgvk.gpu.native import BufferRange
from wgvk.gpu.pipelines import BindingType, Shader
from wgvk.gpu.resources import Buffer
from wgvk.graph.nodes import ExecuteNode, ResizeFunction
from wgvk.graph.shader_interface import read_interface, with_loop_check
from wgvk.graph.tensors import Graph, TmpTensor
from wgvk.graph.values import ValueRef
from wgvk.layout.dtypes import Array, ScalarType
from wgvk.layout.meta import MAX_BUFFER_RANK, TensorMeta
from wgvk.runtime.allocation import Allocation

type Parameters = bytes | Array
type Argument = ValueRef | Parameters | Callable[[Graph], Parameters]


class ShaderNode(ExecuteNode):
    """Runs a whole WGSL shader.

    Args:
        source: WGSL with one entry point, and its bindings in group 0.
        args: What to bind, by position or by binding number: a tensor, a staging buffer, a
            symbolic integer, bytes, an array, or a function of the graph that gives bytes or an
            array. A function is called again when sizes change.
        global_size: How many invocations to run along x, y and z, or a function of the graph that
            says so. It is rounded up to whole workgroups.
    """

    def __init__(
        self,
        graph: Graph,
        source: str,
        args: Sequence[Argument] | Mapping[int, Argument],
        global_size: Sequence[int] | Callable[[Graph], Sequence[int]],
        resize_fn: ResizeFunction | None = None,
        resize_args: Sequence[ValueRef] = (),
        name: str = "shader",
    ) -> None:
        numbered = args.items() if isinstance(args, Mapping) else enumerate(args)
        self._arguments = {n: x.copy() if isinstance(x, np.ndarray) else x for n, x in numbered}
        super().__init__(resize_fn, resize_args, list(self._arguments.values()), name)
        source = source.removeprefix("\ufeff")
        self._bindings, self._workgroup = read_interface(source)
        self._global_size = global_size
        shader, self._faults = Shader(source, self._bindings), tuple[Fault, ...]()
        if class_of(graph.context.adapter) is AdapterClass.CPU:
            self._faults = (Fault.of(UnsupportedError, cut_short(name)),)
            numbers = {binding.number for binding in self._bindings}
            self._status = min(set(range(len(numbers) + 1)) - numbers)
            shader = Shader(
                with_loop_check(source, self._status, self._faults[0].code),
                (*self._bindings, BindingType(self._status, "buffer", "read_write")),
            )
        self._pipeline = graph.context.pipeline(shader, name)
        written = (self._arguments.get(b.number) for b in self._bindings if b.access != "read")
        refs = (ref for ref in written if isinstance(ref, int | TmpTensor))
        self.writes = [graph.get_tensor(ref) for ref in map(int, refs) if graph.val_is_tensor(ref)]
        if missing := [b.number for b in self._bindings if b.number not in self._arguments]:
            raise ArgumentTypeError(f"{name}: there is no argument for binding {missing[0]}")

    def encode(self, graph: Graph) -> None:
        size = self._global_size(graph) if callable(self._global_size) else self._global_size
        if np.shape(size) not in ((1,), (2,), (3,)) or min(size) < 0:
            raise ArgumentError(f"{self.name}: a global size is one to three counts, not {size}")
        x, y, z = (math.ceil(a / b) for a, b in zip([*size, 1, 1], self._workgroup, strict=False))
        if max(x, y, z) > (limit := graph.context.traits.workgroups_per_axis):
            raise ArgumentError(
                f"{self.name} needs {x} x {y} x {z} workgroups; an axis has {limit}"
            )
        memory = {b: self._memory(graph, self._arguments[b.number]) for b in self._bindings}
        for binding, allocation in memory.items():
            others = [b for b, other in memory.items() if other is allocation and b != binding]
            if others and binding.access != "read":
                raise ArgumentError(
                    f"{self.name}: binding {binding.number} is written, so binding "
                    f"{others[0].number} cannot be the same memory"
                )
        entries = [(b.number, self._entry(b, a)) for b, a in memory.items()]
        entries += [(self._status, graph.context.queue.status_range) for _ in self._faults]
        launch = Launch(
            self.name, self._pipeline, self._pipeline.bind(entries), (x, y, z), self._workgroup
        )
        if x * y * z:
            graph.record([launch._replace(faults=self._faults)])

    def _memory(self, graph: Graph, argument: Any) -> Allocation:
        argument = argument(graph) if callable(argument) else argument
        if isinstance(argument, bytes | np.ndarray | np.generic):
            return _upload(graph, argument)
        if graph.val_is_symint(argument):
            return _upload(graph, np.int32(graph.read_symint(argument)))
        if graph.val_is_staging(argument):
            return graph.get_staging(argument).allocation
        tensor = graph.get_tensor(argument)
        if tensor.declared.offset:
            raise ArgumentError(f"{self.name}: a shader cannot be told a view's offset")
        return tensor.allocation

    def _entry(self, binding: BindingType, allocation: Allocation) -> object:
        resource, wants_texture = allocation.resource, binding.kind.endswith("texture")
        if isinstance(resource, Buffer) == wants_texture:
            kind = "a texture" if wants_texture else "a buffer"
            raise ArgumentTypeError(f"{self.name}: binding {binding.number} must be {kind}")
        return (
            BufferRange(resource, 0, resource.size)
            if isinstance(resource, Buffer)
            else allocation.block.view
        )


def _upload(graph: Graph, data: Any) -> Allocation:
    if not isinstance(data, bytes):
        if data.dtype.names is None and data.dtype.itemsize == 8:
            raise ArgumentTypeError(f"a shader's parameters are 32 bits wide, not {data.dtype}")
        data = np.asarray(data, data.dtype.newbyteorder("=")).tobytes()
    allocation = Allocation(graph.context, TensorMeta((len(data),), ScalarType.Byte))
    graph.context.transfers.upload(allocation.buffer, np.frombuffer(data, np.uint8))
    return allocation


def sizes_ubo(ref: ValueRef) -> Callable[[Graph], Array]:
    """A ShaderNode's argument: a tensor's sizes, as an ivec4 of W, H, C and N."""
    return lambda graph: np.array([graph.size_at(-1 - dim, ref) for dim in range(4)], np.int32)


def strides_ubo(ref: ValueRef) -> Callable[[Graph], Array]:
    """A ShaderNode's argument: a buffer's unsqueezed strides, in the order of `sizes_ubo`."""
    return lambda graph: np.array(graph.get_tensor(ref).unsqueezed_strides[::-1], np.int32)


def logical_limits_ubo(ref: ValueRef) -> Callable[[Graph], Array]:
    """A ShaderNode's argument: a texture tensor's logical limits as an ivec3."""
    return lambda graph: np.array(graph.logical_limits_of(ref), np.int32)


def numel_ubo(ref: ValueRef) -> Callable[[Graph], Array]:
    """A ShaderNode's argument: a tensor's number of elements as an int."""
    return lambda graph: np.array([graph.numel_of(ref)], np.int32)


def meta_ubo(ref: ValueRef) -> Callable[[Graph], Array]:
    """A ShaderNode's argument: a tensor's BufferMetadata or TextureMetadata, as in ExecuTorch."""

    def metadata(graph: Graph) -> Array:
        x = graph.get_tensor(ref)
        sizes = [*x.sizes[::-1], *[1] * MAX_BUFFER_RANK]
        if not x.declared.is_buffer:
            return np.array(
                [*sizes[:4], *x.logical_limits, 1, *x.axis_map, x.packed_dim, 0, 0, 0], "i4"
            )
        strides = [*x.strides[::-1], *[x.numel] * MAX_BUFFER_RANK]
        arrays = (row[:MAX_BUFFER_RANK] for row in (sizes, x.declared.fastest_dims, strides))
        return np.concatenate([*arrays, [x.dim, x.numel, 0, 0]]).astype(np.uint32)

    return metadata
