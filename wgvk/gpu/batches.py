"""Encodes commands into command buffers."""

from collections.abc import Iterator, Sequence

from wgvk.gpu import native
from wgvk.gpu.commands import BufferCopy, ClearBuffer, Command, Launch, TextureCopy
from wgvk.gpu.resources import Buffer, Device, HostBuffer

COMMANDS_PER_SUBMIT = 1024
_SIZES_ALIGNMENT = 256


class Batch:
    """The command buffer of one submit.

    Attributes:
        sizes: What its launches expect in the buffer of dynamic sizes.
        submitted: Empty at first. `submitted.extend(submission)` submits it, at most once.
    """

    def __init__(self, device: Device, commands: Sequence[Command]) -> None:
        self.host_buffers = set[HostBuffer]()
        encoder, sizes = native.Encoder(device), bytearray()
        offsets: dict[bytes, int | None] = {b"": None}
        for command in commands:
            if isinstance(command, Launch):
                _, pipeline, bind_group, grid, _, own, _, _, _ = command
                if own not in offsets:
                    offsets[own] = len(sizes)
                    sizes += own + bytes(-len(own) % _SIZES_ALIGNMENT)
                encoder.dispatch(pipeline.handle, bind_group, grid, offsets[own])
            elif isinstance(command, BufferCopy):
                src, dst, nbytes, src_offset, dst_offset = command
                encoder.copy_buffer(self._use(src), src_offset, self._use(dst), dst_offset, nbytes)
            elif isinstance(command, TextureCopy):
                encoder.copy_texture(command.src, command.dst, command.extents)
            elif isinstance(command, ClearBuffer):
                encoder.clear_buffer(command.buffer)
            else:
                encoder.timestamp(*command)
        self.sizes, self.submitted = bytes(sizes), list[int]()
        self.submission = native.submission(device, encoder.finish())

    def _use(self, buffer: Buffer | HostBuffer) -> Buffer:
        if isinstance(buffer, HostBuffer):
            self.host_buffers.add(buffer)
            return buffer.buffer
        return buffer


def encode(device: Device, commands: Sequence[Command], work_per_submit: int) -> Iterator[Batch]:
    """Cuts commands into submits, none of which a slow GPU's watchdog would end."""
    start = work = 0
    for at, command in enumerate(commands):
        own = command.work if isinstance(command, Launch) else 0
        if at - start == COMMANDS_PER_SUBMIT or (work and work + own > work_per_submit):
            yield Batch(device, commands[start:at])
            start, work = at, 0
        work += own
    if commands:
        yield Batch(device, commands[start:])
