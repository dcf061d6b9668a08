"""The calls made on every run, straight into wgpu's C library.

wgpu-py's methods cost four times as much host time per round trip. Only this file and patches.py
touch its private names, and they are why `wgpu` is pinned to one minor version.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import wgpu
from wgpu.backends.wgpu_native import _api
from wgpu.backends.wgpu_native._ffi import ffi, lib

from wgvk.errors import ArgumentError, Error, StateError
from wgvk.gpu.patches import RELEASE, free_even_if_unsubmitted
from wgvk.layout.dtypes import Array

_checked: Any = _api.libf  # the same functions, raising wgpu's errors
_NULL = ffi.NULL


class Handle(ctypes.c_void_p):
    """A pointer for ctypes, which keeps the cffi pointer that it was made from alive."""

    def __init__(self, owner: Any) -> None:
        super().__init__(int(ffi.cast("uintptr_t", owner)))
        self._owner = owner


class _QuickFunction(ctypes._CFuncPtr):
    """One that keeps the GIL. cffi would wake a waiting thread three times for each dispatch."""

    _flags_ = ctypes._FUNCFLAG_CDECL | ctypes._FUNCFLAG_PYTHONAPI  # type: ignore[attr-defined]
    _restype_ = None


_set_pipeline, _set_bind_group, _dispatch = (
    _QuickFunction(Handle(getattr(lib, f"wgpuComputePassEncoder{name}")).value or 0)
    for name in ("SetPipeline", "SetBindGroup", "DispatchWorkgroups")
)
type Offsets = tuple[ctypes.c_size_t, Any]
NO_OFFSETS: Offsets = ctypes.c_size_t(0), None


def dynamic_offset(offset: int) -> Offsets:
    """For a bind group with one such binding."""
    return ctypes.c_size_t(1), ctypes.byref(ctypes.c_uint32(offset))


def pipeline_handle(pipeline: wgpu.GPUComputePipeline) -> Handle:
    """Valid for as long as the pipeline is kept."""
    return Handle(pipeline._internal)


# Waiting tells us that a mapping is done, so the callback has nothing to do. It is a C function
# because Python would swallow a Ctrl-C that arrived inside a callback of its own.
_ON_MAPPED = ffi.new("WGPUBufferMapCallbackInfo *")
_ON_MAPPED.mode = lib.WGPUCallbackMode_AllowProcessEvents
_ON_MAPPED.callback = ffi.cast("WGPUBufferMapCallback", lib.wgpuGetVersion)


LOST = "the GPU device is lost; open a new wgvk.Context"


@contextlib.contextmanager
def explained(
    kind: type[Error] = ArgumentError, failure: str = "wgpu refused a kernel's resources"
) -> Iterator[None]:
    """Raises wgpu's errors as `kind`. By default, a user's own shader or resource is to blame."""
    try:
        yield
    except wgpu.GPUError as error:
        reason = " ".join(error.message.partition("Caused by:")[2].split()) or error.message
        if "is lost" in reason:
            raise StateError(LOST) from None
        raise kind(f"{failure}: {reason}") from None


def is_destroyed(resource: Any) -> bool:
    """Whether an unmapped buffer or a texture has been destroyed, which only an error tells."""
    try:
        if isinstance(resource, wgpu.GPUBuffer):
            _checked.wgpuBufferUnmap(resource._internal)
        else:
            resource.create_view()
    except wgpu.GPUError as error:
        return "destroyed" in error.message
    return False


class BufferRange(NamedTuple):
    """The part of a buffer that one binding sees."""

    buffer: wgpu.GPUBuffer
    offset: int
    size: int


class Encoder:
    """Records commands, opening and closing compute passes as they need."""

    def __init__(self, device: wgpu.GPUDevice) -> None:
        with explained():
            handle = _checked.wgpuDeviceCreateCommandEncoder(device._internal, _NULL)
        self._handle = ffi.gc(handle, RELEASE["CommandEncoder"])
        self._pass: Any = None

    def dispatch(
        self,
        pipelines: Iterable[Handle],
        bind_groups: Iterable[Handle],
        offsets: Iterable[Offsets],
        grids: Iterable[Sequence[int]],
    ) -> None:
        """Records many dispatches, in a loop that runs no Python."""
        if self._pass is None:
            self._pass = lib.wgpuCommandEncoderBeginComputePass(self._handle, _NULL)
        current = repeat(Handle(self._pass))
        calls = (
            map(_set_pipeline, current, pipelines),
            map(_set_bind_group, current, repeat(0), bind_groups, *zip(*offsets, strict=True)),
            map(_dispatch, current, *zip(*grids, strict=True)),
        )
        deque(zip(*calls, strict=True), 0)

    def copy_buffer(self, src: Any, src_offset: int, dst: Any, dst_offset: int, size: int) -> None:
        self._end_pass()
        lib.wgpuCommandEncoderCopyBufferToBuffer(
            self._handle, src._internal, src_offset, dst._internal, dst_offset, size
        )

    def copy_texture(self, src: Any, dst: Any, extents: Sequence[int]) -> None:
        self._end_pass()
        ends = [
            ffi.new("WGPUTexelCopyTextureInfo *", {"texture": texture._internal, "aspect": 1})
            for texture in (src, dst)
        ]
        size = ffi.new("WGPUExtent3D *", list(extents))
        lib.wgpuCommandEncoderCopyTextureToTexture(self._handle, *ends, size)

    def clear_buffer(self, buffer: Any) -> None:
        self._end_pass()
        lib.wgpuCommandEncoderClearBuffer(self._handle, buffer._internal, 0, buffer.size)

    def timestamp(self, query_set: Any, index: int) -> None:
        """Writes the time at which all earlier commands have finished."""
        self._end_pass()
        writes = ffi.new("WGPUPassTimestampWrites *")
        writes.querySet = query_set._internal
        writes.beginningOfPassWriteIndex, writes.endOfPassWriteIndex = index, 0xFFFFFFFF
        descriptor = ffi.new("WGPUComputePassDescriptor *", {"timestampWrites": writes})
        self._pass = lib.wgpuCommandEncoderBeginComputePass(self._handle, descriptor)

    def finish(self) -> Any:
        """The command buffer, good for one `submit`. Any mistake in encoding raises here."""
        self._end_pass()
        with explained():
            commands = _checked.wgpuCommandEncoderFinish(self._handle, _NULL)
        free_even_if_unsubmitted(commands)
        return ffi.gc(commands, RELEASE["CommandBuffer"])

    def _end_pass(self) -> None:
        current, self._pass = self._pass, None
        if current is not None:
            lib.wgpuComputePassEncoderEnd(current)
            lib.wgpuComputePassEncoderRelease(current)


def submission(device: wgpu.GPUDevice, commands: Any) -> Iterator[int]:
    """An iterator that submits a command buffer when it is first advanced, and gives its index.

    Submitting one twice aborts. No Ctrl-C can fall between this submit and the record of it.
    """
    return map(lib.wgpuQueueSubmitForIndex, [device.queue._internal], [1], [[commands]])


def wait(device: wgpu.GPUDevice, index: int | None = None) -> None:
    """Blocks until a submission, or else all work, is done, with the mappings that wait for it.

    wgpu lets no other thread submit meanwhile.
    """
    which = _NULL if index is None else ffi.new("WGPUSubmissionIndex *", index)
    lib.wgpuDevicePoll(device._internal, True, which)


def poll(device: wgpu.GPUDevice) -> None:
    """Delivers the mappings of buffers that the GPU is not using."""
    lib.wgpuDevicePoll(device._internal, False, _NULL)


def write_buffer(device: wgpu.GPUDevice, buffer: Any, data: bytes | bytearray) -> None:
    """Writes whole words, ahead of the next submit."""
    source = ffi.from_buffer(data)
    with explained():
        _checked.wgpuQueueWriteBuffer(
            device.queue._internal, buffer._internal, 0, source, len(source)
        )


def request_mapping(buffer: Any, write: bool) -> None:
    """Asks for a buffer to be mapped once the GPU is done with it."""
    mode = lib.WGPUMapMode_Write if write else lib.WGPUMapMode_Read
    lib.wgpuBufferMapAsync(buffer._internal, mode, 0, buffer.size, _ON_MAPPED[0])


def mapped_bytes(buffer: Any) -> Array:
    """The contents of a mapped buffer, valid until it is unmapped."""
    pointer = lib.wgpuBufferGetMappedRange(buffer._internal, 0, buffer.size)
    if not pointer:
        raise StateError("a buffer could not be mapped; the GPU device may be lost")
    return np.frombuffer(ffi.buffer(pointer, buffer.size), np.uint8)


def unmap(buffer: Any) -> None:
    """Unmaps a buffer or cancels the request, if there is either."""
    with contextlib.suppress(wgpu.GPUValidationError):
        _checked.wgpuBufferUnmap(buffer._internal)


def create_bind_group(
    device: wgpu.GPUDevice, layout: Any, resources: Iterable[tuple[int, Any]]
) -> Handle:
    """Binds buffer ranges and texture views, which it keeps alive, to their numbers."""
    rows = []
    for number, item in resources:
        if isinstance(item, BufferRange):
            row = {"buffer": item.buffer._internal, "offset": item.offset, "size": item.size}
        else:
            row = {"textureView": item._internal}
        rows.append({"binding": number, **row})
    entries = ffi.new("WGPUBindGroupEntry[]", rows)
    fields = {"layout": layout._internal, "entryCount": len(rows), "entries": entries}
    descriptor = ffi.new("WGPUBindGroupDescriptor *", fields)
    with explained():
        group = _checked.wgpuDeviceCreateBindGroup(device._internal, descriptor)
    return Handle(ffi.gc(group, RELEASE["BindGroup"]))


def create_trusted_module(device: wgpu.GPUDevice, source: str) -> wgpu.GPUShaderModule:
    """Compiles WGSL without the bounds checks and loop counters that wgpu would add."""
    text = ffi.from_buffer(source.encode())
    wgsl = ffi.new("WGPUShaderSourceWGSL *", {"code": [text, len(text)]})
    wgsl.chain.sType = lib.WGPUSType_ShaderSourceWGSL
    descriptor = ffi.new("WGPUShaderModuleDescriptor *", [ffi.cast("WGPUChainedStruct *", wgsl)])
    handle = _checked.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, 0)
    module: wgpu.GPUShaderModule = _api.GPUShaderModule("", handle, device)
    return module


def device_of(resource: Any) -> object:
    """The device that created a buffer or a texture."""
    return resource._device


def timestamp_period(device: wgpu.GPUDevice) -> float:
    """Nanoseconds per tick of a timestamp."""
    return float(lib.wgpuQueueGetTimestampPeriod(device.queue._internal))
