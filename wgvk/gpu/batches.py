"""Encodes commands into command buffers."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from itertools import groupby
from operator import attrgetter
from typing import Any

from wgvk.gpu import native
from wgvk.gpu.commands import BufferCopy, ClearBuffer, Command, Launch, TextureCopy
from wgvk.gpu.resources import Buffer, Device, HostBuffer
from wgvk.gpu.workers import workers

COMMANDS_PER_SUBMIT = 1024
_SIZES_ALIGNMENT = 256
_FEWEST_FOR_A_THREAD = 16  # commands; waking it takes as long as finishing so many
_dynamic_offset, _handle_of = cache(native.dynamic_offset), attrgetter("handle")


class Batch:
    """The command buffer of one submit.

    Args:
        is_ahead: Whether it is for later. Then another thread does wgpu's half of the encoding.

    Attributes:
        sizes: What its launches expect in the buffer of dynamic sizes.
        submitted: Empty at first. `submitted.extend(submission())` submits it, at most once.
    """

    def __init__(self, device: Device, commands: Sequence[Command], is_ahead: bool = False) -> None:
        self.host_buffers: set[HostBuffer] = set()
        self.submitted: list[int] = []
        self.sizes, self._offsets = bytearray(), {b"": native.NO_OFFSETS}
        encoder = native.Encoder(device)
        stretch: Iterator[Any]
        for kind, stretch in groupby(commands, type):
            if kind is Launch:
                self._launch(encoder, stretch)
            else:
                for command in stretch:
                    self._record(encoder, command)

        def finish() -> Iterator[int]:
            return native.submission(device, encoder.finish())

        job: Future[Iterator[int]] | None = None
        if is_ahead and len(commands) >= _FEWEST_FOR_A_THREAD:
            with suppress(RuntimeError):  # pools close when the main thread ends
                job = workers("encode").submit(finish)
        self.submission = job.result if job else finish().__iter__

    def _launch(self, encoder: native.Encoder, launches: Iterator[Launch]) -> None:
        columns: Iterator[Any] = zip(*launches, strict=True)
        _, pipelines, bind_groups, grids, _, sizes, *_ = columns
        for own in dict.fromkeys(sizes):
            if own not in self._offsets:
                self._offsets[own] = _dynamic_offset(len(self.sizes))
                self.sizes += own + bytes(-len(own) % _SIZES_ALIGNMENT)
        offsets = map(self._offsets.__getitem__, sizes)
        encoder.dispatch(map(_handle_of, pipelines), bind_groups, offsets, grids)

    def _record(self, encoder: native.Encoder, command: Any) -> None:
        if isinstance(command, BufferCopy):
            src, dst, nbytes, src_offset, dst_offset = command
            encoder.copy_buffer(self._use(src), src_offset, self._use(dst), dst_offset, nbytes)
        elif isinstance(command, TextureCopy):
            encoder.copy_texture(command.src, command.dst, command.extents)
        elif isinstance(command, ClearBuffer):
            encoder.clear_buffer(command.buffer)
        else:
            encoder.timestamp(*command)

    def _use(self, buffer: Buffer | HostBuffer) -> Buffer:
        if isinstance(buffer, HostBuffer):
            self.host_buffers.add(buffer)
            return buffer.buffer
        return buffer


def cut(commands: Sequence[Command], work_per_submit: int) -> Iterator[Sequence[Command]]:
    """The commands of each submit, none of which a slow GPU's watchdog would end."""
    start = work = 0
    for at, command in enumerate(commands):
        own = command.work if type(command) is Launch else 0
        if at - start == COMMANDS_PER_SUBMIT or (work and work + own > work_per_submit):
            yield commands[start:at]
            start, work = at, 0
        work += own
    if commands:
        yield commands[start:]
