"""Creates buffers and textures, and turns a failure into an error that says how much was asked."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import wgpu
from wgpu import GPUBuffer as Buffer
from wgpu import GPUDevice as Device
from wgpu import GPUTexture as Texture

from wgvk.errors import ArgumentError, ArgumentTypeError, OutOfMemoryError
from wgvk.gpu import native
from wgvk.layout.dtypes import Array
from wgvk.locks import Lock

__all__ = [
    "STORAGE",
    "Buffer",
    "Device",
    "Fence",
    "HostBuffer",
    "Texture",
    "check_usable",
    "create_buffer",
    "create_texture",
]

_USAGE = wgpu.BufferUsage
STORAGE = _USAGE.STORAGE | _USAGE.UNIFORM | _USAGE.COPY_SRC | _USAGE.COPY_DST
_TEXTURE_USAGE = (
    wgpu.TextureUsage.STORAGE_BINDING
    | wgpu.TextureUsage.TEXTURE_BINDING
    | wgpu.TextureUsage.COPY_SRC
    | wgpu.TextureUsage.COPY_DST
)


def _allocating(what: str) -> AbstractContextManager[None]:
    return native.explained(OutOfMemoryError, f"the adapter could not allocate {what}")


def create_buffer(
    device: Device, nbytes: int, usage: int = STORAGE, mapped: bool = False
) -> Buffer:
    """A buffer of zeros."""
    with _allocating(f"a buffer of {nbytes:,} bytes"):
        return device.create_buffer(size=nbytes, usage=usage, mapped_at_creation=mapped)


def create_texture(device: Device, extents: Sequence[int], format: str, rank: int) -> Texture:
    """A 2D or 3D texture of zeros."""
    x, y, z = extents
    with _allocating(f"a {x} x {y} x {z} {format} texture"):
        return device.create_texture(
            size=(x, y, z), dimension=f"{rank}d", format=format, usage=_TEXTURE_USAGE
        )


def check_usable(resource: Buffer | Texture, device: Device) -> None:
    """Refuses somebody else's buffer or texture unless wgvk can bind it and copy it."""
    if not isinstance(resource, Buffer | Texture):
        raise ArgumentTypeError(f"expected a wgpu buffer or texture, not {type(resource).__name__}")
    if isinstance(resource, Buffer):
        flags, needed = _USAGE, ("STORAGE", "COPY_SRC", "COPY_DST")
        if resource.map_state != "unmapped":
            raise ArgumentError("the buffer is mapped; unmap() it first")
        if resource.usage & (_USAGE.MAP_READ | _USAGE.MAP_WRITE):
            raise ArgumentError("the buffer must be created without MAP_READ and MAP_WRITE")
    else:
        flags, needed = wgpu.TextureUsage, ("STORAGE_BINDING", "COPY_SRC", "COPY_DST")
        is_array = resource.dimension == "2d" and resource.size[2] > 1
        if resource.dimension == "1d" or is_array or resource.sample_count > 1:
            raise ArgumentError("only a plain 2D or 3D texture can hold a tensor")
    if missing := [name for name in needed if not resource.usage & getattr(flags, name)]:
        raise ArgumentError(
            f"the resource must be created with the usage {' | '.join(missing)} too"
        )
    if native.device_of(resource) is not device:
        raise ArgumentError(
            "the resource belongs to another device; create it on context.device, or pass "
            "context=wgvk.Context(device=...)"
        )
    if native.is_destroyed(resource):
        raise ArgumentError("the resource has been destroyed")


class Fence:
    """How far a device has come, in the indices of its submissions."""

    def __init__(self, device: Device, submitting: Lock) -> None:
        self.device, self.submitted, self.completed = device, 0, 0
        self._submitting = submitting

    def wait(self, index: int) -> None:
        """Blocks until a submission is done. Later ones may still be running."""
        if index > self.completed:
            with self._submitting:  # wgpu lets nobody submit during a wait, so those go first
                pass
            native.wait(self.device, index)
            self.completed = max(self.completed, index)


class HostBuffer:
    """A buffer that the host writes or reads. It stays mapped except while the GPU has it.

    wgpu aborts when a mapped buffer is submitted, so the flags err on the safe side wherever
    a Ctrl-C may fall between a call and its bookkeeping.
    """

    def __init__(self, fence: Fence, nbytes: int, write: bool) -> None:
        usage = _USAGE.MAP_WRITE | _USAGE.COPY_SRC if write else _USAGE.MAP_READ | _USAGE.COPY_DST
        self.buffer = create_buffer(fence.device, nbytes, usage, mapped=write)
        self.submission = 0  # the last that has used it
        self._fence, self._write = fence, write
        self._maybe_mapped = self._requested = write
        self._bytes = native.mapped_bytes(self.buffer) if write else None

    def unmap(self) -> None:
        """Hands the buffer to the GPU."""
        self._bytes, self._requested = None, False
        if self._maybe_mapped:
            native.unmap(self.buffer)
            self._maybe_mapped = False

    def request_mapping(self, submission: int) -> None:
        """Asks for the buffer back once a submission is done with it."""
        self.unmap()
        self._maybe_mapped, self.submission = True, submission
        native.request_mapping(self.buffer, self._write)
        self._requested = True

    def mapped(self) -> Array:
        """The bytes, valid until the next submit that uses the buffer."""
        if self._bytes is None:
            self._fence.wait(self.submission)
            if not self._requested:
                self.request_mapping(self.submission)
                native.poll(self._fence.device)
            self._bytes = native.mapped_bytes(self.buffer)
        return self._bytes
