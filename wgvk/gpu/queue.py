"""The one queue of pending work."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from wgvk.errors import Error
from wgvk.gpu import native
from wgvk.gpu.commands import BufferCopy, Command, Fault, Launch, TakeStatus, TextureCopy
from wgvk.gpu.resources import Buffer, Device, HostBuffer, create_buffer
from wgvk.layout.dtypes import Array

SIZES_BYTES = 1024  # what one launch can see of the buffer of dynamic sizes
_SIZES_ALIGNMENT = 256
_COMMANDS_PER_SUBMIT = 1024
_MOST_UNFINISHED = 256  # submits, each of which holds host memory until the GPU is done with it
_MOST_ENCODED_AHEAD = 32  # recordings


class Batch(NamedTuple):
    """The commands of one submit, encoded."""

    handle: Any
    sizes: bytes
    host_buffers: set[HostBuffer]
    faults: dict[int, Fault]


class Recording:
    """Commands that run many times. The next run is encoded while this one executes."""

    def __init__(self, commands: Sequence[Command]) -> None:
        self.commands = commands
        self.next_run: list[Batch] | None = None
        self.runs = 0


class Queue:
    """Orders all work on a device. Hold `lock` to make several calls one step."""

    def __init__(self, device: Device, work_per_submit: int) -> None:
        self.lock = threading.RLock()
        self.submits = 0
        self._unfinished = 0  # submits since the last wait
        self._device, self._work_per_submit = device, work_per_submit
        self._mapped: Buffer | None = None
        self.held_back: Callable[[], None] | None = None
        self._pending: list[Command] = []
        self._unsent: list[Batch] = []
        self._sizes = create_buffer(device, SIZES_BYTES * _COMMANDS_PER_SUBMIT)
        self._sizes_written = b""
        self._status = create_buffer(device, 16)
        self._host_status = HostBuffer(device, 16, write=False)
        self._possible_faults: dict[int, Fault] = {}
        self._ahead: deque[weakref.ref[Recording]] = deque()
        self.sizes_range = native.BufferRange(self._sizes, 0, SIZES_BYTES)
        self.status_range = native.BufferRange(self._status, 0, 16)

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    def enqueue(self, commands: Iterable[Command], batch: int = _COMMANDS_PER_SUBMIT) -> None:
        """Adds commands, to be submitted with the next flush or once `batch` are pending."""
        with self.lock:
            if self.held_back:
                self.release_held()
            self._pending += commands
            if len(self._pending) >= batch:
                self.flush()
                if self._unfinished > _MOST_UNFINISHED:
                    self.wait()

    def hold_back(self, work: Callable[[], None]) -> None:
        """Calls `work`, which enqueues commands, just before anything else is enqueued or flushed.

        Hold `lock`. If `work` raises, it is called again the next time.
        """
        self.release_held()
        self.held_back = work

    def release_held(self) -> None:
        """Lets the work that is held back enqueue its commands now. Hold `lock`."""
        work = self.held_back
        try:
            self.held_back = None
            if work:
                work()
        except BaseException:
            self.held_back = work
            raise

    def flush(self) -> None:
        """Submits the pending commands. A Ctrl-C leaves them pending: tensors depend on them."""
        with self.lock:
            self.release_held()
            if self._pending:
                try:
                    self._unsent, self._pending = [*self._unsent, *self.encode(self._pending)], []
                except Error:
                    self._pending = []
                    raise
            while self._unsent:
                self._prepare(batch := self._unsent[0])
                native.submit(self._device, self._unsent.pop(0).handle)
                self._note_submit(batch)

    def write(self, buffer: Buffer, offset: int, data: Any) -> None:
        """Writes whole words after all earlier work, without waiting for it."""
        with self.lock:
            self.flush()  # a write overtakes everything in the next submit
            self.unmap()
            native.write_buffer(self._device, buffer, offset, data)

    def wait(self) -> None:
        """Finishes all work, and raises the error of any kernel that reported one."""
        with self.lock:
            self.flush()
            native.wait(self._device)
            self._unfinished = 0
            if self._possible_faults:
                faults, code = self._possible_faults, status_in(self._host_status)
                if code:
                    self.write(self._status, 0, bytes(4))
                self._possible_faults = {}
                raise_fault(code, faults)

    def map(self, buffer: Buffer, write: bool) -> Array:
        """A MAPPABLE buffer's bytes, once all work is done. Hold `lock` while using them."""
        self.wait()
        self.unmap()
        self._mapped = buffer
        native.request_mapping(buffer, write)
        native.wait(self._device)
        return native.mapped_bytes(buffer)

    def unmap(self) -> None:
        """Ends `map`. Each submit calls it too, since a Ctrl-C can skip even a `finally`."""
        if self._mapped:
            native.unmap(self._mapped)
            self._mapped = None

    def run(self, recording: Recording) -> None:
        """Runs a recording and waits for it."""
        with self.lock:
            self.flush()
            has_others_faults = bool(self._possible_faults)
            try:
                self._start(recording)
                self.wait()
            except KeyboardInterrupt:
                if not has_others_faults:  # or the next run would raise this one's error
                    self.write(self._status, 0, bytes(4))
                    self._possible_faults = {}
                raise

    def _start(self, recording: Recording) -> None:
        batches, recording.next_run = recording.next_run, None
        self.submit(batches or self.encode(recording.commands))
        recording.runs += 1
        if recording.runs > 1:  # one that has run twice is likely to run again
            recording.next_run = list(self.encode(recording.commands))
            if not batches:
                self._ahead.append(weakref.ref(recording))
            if len(self._ahead) > _MOST_ENCODED_AHEAD and (oldest := self._ahead.popleft()()):
                oldest.next_run = None

    def encode(self, commands: Sequence[Command]) -> Iterator[Batch]:
        """Cuts commands into submits, none of which a slow GPU's watchdog would end."""
        start = work = 0
        for at, command in enumerate(commands):
            own = command.work if isinstance(command, Launch) else 0
            if at - start == _COMMANDS_PER_SUBMIT or (work and work + own > self._work_per_submit):
                yield self._encode_batch(commands[start:at], commands[-1])
                start, work = at, 0
            work += own
        if commands:
            yield self._encode_batch(commands[start:], commands[-1])

    def submit(self, batches: Iterable[Batch]) -> None:
        """Starts what `encode` has given, at once."""
        for batch in batches:
            self._prepare(batch)
            native.submit(self._device, batch.handle)
            self._note_submit(batch)

    def _prepare(self, batch: Batch) -> None:
        self.unmap()
        for buffer in batch.host_buffers:
            buffer.unmap()
        self._possible_faults |= batch.faults
        if batch.sizes and batch.sizes != self._sizes_written:
            self._sizes_written = b""
            native.write_buffer(self._device, self._sizes, 0, batch.sizes)
            self._sizes_written = batch.sizes
        self._unfinished += 1

    def _note_submit(self, batch: Batch) -> None:
        self.submits += 1
        for buffer in batch.host_buffers:
            buffer.request_mapping()

    def _encode_batch(self, commands: Sequence[Command], last: Command) -> Batch:
        encoder = native.Encoder(self._device)
        sizes, host_buffers, faults = bytearray(), set[HostBuffer](), dict[int, Fault]()
        offsets: dict[bytes, int | None] = {b"": None}

        def unwrap(buffer: Buffer | HostBuffer) -> Buffer:
            if isinstance(buffer, HostBuffer):
                host_buffers.add(buffer)
                return buffer.buffer
            return buffer

        for command in commands:
            if isinstance(command, Launch):
                _, pipeline, bind_group, grid, _, own, possible, _, _ = command
                if own not in offsets:
                    offsets[own] = len(sizes)
                    sizes += own + bytes(-len(own) % _SIZES_ALIGNMENT)
                for fault in possible:
                    faults[fault.code] = fault
                encoder.dispatch(pipeline.handle, bind_group, grid, offsets[own])
            elif isinstance(command, BufferCopy):
                src, dst, nbytes, src_offset, dst_offset = command
                encoder.copy_buffer(unwrap(src), src_offset, unwrap(dst), dst_offset, nbytes)
            elif isinstance(command, TextureCopy):
                encoder.copy_texture(command.src, command.dst, command.extents)
            elif isinstance(command, TakeStatus):
                encoder.copy_buffer(self._status, 0, unwrap(command.into), 0, 4)
                encoder.clear_buffer(self._status)
            else:
                encoder.timestamp(*command)
        if isinstance(last, TakeStatus):
            faults = {}
        if faults:
            encoder.copy_buffer(self._status, 0, unwrap(self._host_status), 0, 4)
        return Batch(encoder.finish(), bytes(sizes), host_buffers, faults)


def status_in(buffer: HostBuffer) -> int:
    return int(buffer.mapped().view(np.uint32)[0])


def raise_fault(code: int, faults: Mapping[int, Fault]) -> None:
    """Raises the error that a status word stands for, if any."""
    if code in faults:
        raise faults[code].error(faults[code].message)
