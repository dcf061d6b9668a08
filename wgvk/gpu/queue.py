"""The one queue of pending work."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from wgvk.gpu import native
from wgvk.gpu.commands import BufferCopy, Command, Fault, Launch, TextureCopy
from wgvk.gpu.resources import Buffer, Device, HostBuffer, create_buffer

SIZES_BYTES = 1024  # what one launch can see of the buffer of dynamic sizes
_SIZES_ALIGNMENT = 256
_COMMANDS_PER_SUBMIT = 1024
_MOST_UNFINISHED = 256  # submits, each of which holds host memory until the GPU is done with it


class _Batch(NamedTuple):
    """The commands of one submit, encoded."""

    handle: Any
    sizes: bytearray
    host_buffers: set[HostBuffer]
    faults: list[Fault]


class Recording:
    """Commands that run many times. The next run is encoded while this one executes."""

    def __init__(self, commands: Sequence[Command]) -> None:
        self.commands = commands
        self.next_run: list[_Batch] | None = None
        self.runs = 0


class Queue:
    """Orders all work on a device. Hold `lock` to make several calls one step."""

    def __init__(self, device: Device) -> None:
        self.lock = threading.RLock()
        self.submits = 0
        self._unfinished = 0  # submits since the last wait
        self._device = device
        self._pending: list[Command] = []
        self._sizes = create_buffer(device, SIZES_BYTES * _COMMANDS_PER_SUBMIT)
        self._status = create_buffer(device, 16)
        self._host_status = HostBuffer(device, 16, write=False)
        self._possible_faults: dict[int, Fault] = {}
        self.sizes_range = native.BufferRange(self._sizes, 0, SIZES_BYTES)
        self.status_range = native.BufferRange(self._status, 0, 16)

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    def enqueue(self, commands: Iterable[Command], batch: int = _COMMANDS_PER_SUBMIT) -> None:
        """Adds commands, to be submitted with the next flush or once `batch` are pending."""
        with self.lock:
            self._pending += commands
            if len(self._pending) >= batch:
                self.flush()
                if self._unfinished > _MOST_UNFINISHED:
                    self.wait()

    def flush(self) -> None:
        """Submits the pending commands."""
        with self.lock:
            if self._pending:
                commands, self._pending = self._pending, []
                for batch in self._encode(commands):
                    self._submit(batch)

    def write(self, buffer: Buffer, offset: int, data: Any) -> None:
        """Writes whole words after all earlier work, without waiting for it."""
        with self.lock:
            self.flush()  # a write overtakes everything in the next submit
            native.write_buffer(self._device, buffer, offset, data)

    def wait(self) -> None:
        """Finishes all work, and raises the error of any kernel that reported one."""
        with self.lock:
            self.flush()
            native.wait(self._device)
            self._unfinished = 0
            faults, self._possible_faults = self._possible_faults, {}
            if faults and (code := int(self._host_status.mapped().view(np.uint32)[0])):
                self.write(self._status, 0, bytes(4))
                if code in faults:  # else it is left over from a run that was interrupted
                    raise faults[code].error(faults[code].message)

    def run(self, recording: Recording) -> None:
        """Runs a recording and waits for it."""
        with self.lock:
            self.flush()
            batches, recording.next_run = recording.next_run, None
            for batch in batches or self._encode(recording.commands):
                self._submit(batch)
            recording.runs += 1
            if recording.runs > 1:  # one that has run twice is likely to run again
                recording.next_run = list(self._encode(recording.commands))
            self.wait()

    def _encode(self, commands: Sequence[Command]) -> Iterator[_Batch]:
        for start in range(0, len(commands), _COMMANDS_PER_SUBMIT):
            yield self._encode_batch(commands[start : start + _COMMANDS_PER_SUBMIT])

    def _encode_batch(self, commands: Sequence[Command]) -> _Batch:
        encoder = native.Encoder(self._device)
        sizes, host_buffers, faults = bytearray(), set[HostBuffer](), list[Fault]()
        offsets: dict[bytes, int | None] = {b"": None}

        def unwrap(buffer: Buffer | HostBuffer) -> Buffer:
            if isinstance(buffer, HostBuffer):
                host_buffers.add(buffer)
                return buffer.buffer
            return buffer

        for command in commands:
            if isinstance(command, Launch):
                if command.sizes not in offsets:
                    offsets[command.sizes] = len(sizes)
                    sizes += command.sizes + bytes(-len(command.sizes) % _SIZES_ALIGNMENT)
                faults += command.faults
                offset = offsets[command.sizes]
                encoder.dispatch(command.pipeline.handle, command.bind_group, command.grid, offset)
            elif isinstance(command, BufferCopy):
                src, dst, nbytes, src_offset, dst_offset = command
                encoder.copy_buffer(unwrap(src), src_offset, unwrap(dst), dst_offset, nbytes)
            elif isinstance(command, TextureCopy):
                encoder.copy_texture(command.src, command.dst, command.extents)
            else:
                encoder.timestamp(*command)
        if faults:
            encoder.copy_buffer(self._status, 0, unwrap(self._host_status), 0, 4)
        return _Batch(encoder.finish(), sizes, host_buffers, faults)

    def _submit(self, batch: _Batch) -> None:
        if batch.sizes:
            native.write_buffer(self._device, self._sizes, 0, batch.sizes)
        for buffer in batch.host_buffers:
            buffer.unmap()
        self._possible_faults.update((fault.code, fault) for fault in batch.faults)
        self._unfinished += 1
        native.submit(self._device, batch.handle)
        self.submits += 1
        for buffer in batch.host_buffers:
            buffer.request_mapping()
