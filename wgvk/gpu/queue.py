"""The one queue of pending work."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence

from wgvk.errors import Error
from wgvk.gpu import native
from wgvk.gpu.batches import COMMANDS_PER_SUBMIT, Batch, cut
from wgvk.gpu.commands import ClearBuffer, Command, Fault, faults_of
from wgvk.gpu.resources import Device, Fence, create_buffer
from wgvk.gpu.staging import Staging, Transfer
from wgvk.gpu.tickets import Ticket
from wgvk.locks import Lock

SIZES_BYTES = 1024  # what one launch can see of the buffer of dynamic sizes
_MOST_UNFINISHED = 256  # submits, each of which holds host memory until the GPU is done with it
_MOST_PENDING_TRANSFERS = 32
# The launches of a streamed submit: so many for each submit since the last wait, up to a limit.
_STREAMED, _MOST_LEAD = 24, 4
_MOST_DEFERRED = 64  # tickets
_RECENT_RUNS = 32  # one that has come twice among so many is likely to come again


class Recording:
    """Commands that run many times. The next run is encoded while this one executes."""

    def __init__(self, commands: Sequence[Command], faults: dict[int, Fault] | None = None) -> None:
        self.commands, self.faults = commands, faults_of(commands) if faults is None else faults
        self.encoded: dict[tuple[Command, ...], list[Batch]] = {}  # by the copies around it


class Queue:
    """Orders all work on a device. Hold `lock` to make several calls one step.

    Kernels report faults in one status word, so a ticket takes it, and clears it, before the
    commands of the next ticket run. A Ctrl-C leaves commands pending: tensors depend on them.

    Attributes:
        deferred: The tickets that nobody waits for. `raise_faults` does that.
    """

    def __init__(self, device: Device, work_per_submit: int) -> None:
        self.lock = Lock()
        self.submits, self.fence = 0, Fence(device, self.lock)
        self.staging = Staging(self.fence)
        self.held_back: Callable[[], None] | None = None
        self.deferred: list[Ticket] = []
        self._device, self._work_per_submit = device, work_per_submit
        self._pending: list[Command] = []
        self._unsent: list[Batch] = []
        self._transfers: list[Transfer] = []  # of both, whose host buffers must not be lent again
        self._collecting: Ticket | None = None  # whose faults the status word holds
        self._recent: deque[int] = deque(maxlen=_RECENT_RUNS)
        self._ahead: deque[tuple[weakref.ref[Recording], int]] = deque()
        self._sizes = create_buffer(device, SIZES_BYTES * COMMANDS_PER_SUBMIT)
        self._sizes_written: bytes | bytearray = b""
        self._status = create_buffer(device, 16)
        self.sizes_range = native.BufferRange(self._sizes, 0, SIZES_BYTES)
        self.status_range = native.BufferRange(self._status, 0, 16)

    def enqueue(
        self,
        commands: Sequence[Command],
        faults: dict[int, Fault] | None = None,
        is_streamed: bool = False,
    ) -> Ticket | None:
        """Adds commands, to be submitted with the next flush, or once many are pending.

        Streamed ones go sooner, so that the GPU works on them while the host queues the next.
        Returns their deferred ticket, if they can fault.
        """
        with self.lock:
            if self.held_back:
                self.release_held()
            faults = faults_of(commands) if faults is None else faults
            ticket = self._collect(faults) if faults else None
            self._pending += commands
            lead = min(self.fence.submitted - self.fence.completed + 1, _MOST_LEAD)
            if len(self._pending) >= (lead * _STREAMED if is_streamed else COMMANDS_PER_SUBMIT):
                self.flush()
            return ticket

    def enqueue_transfer(self, transfer: Transfer) -> None:
        with self.lock:
            self.release_held()  # which may flush, and so let go of the transfers
            self._transfers.append(transfer)
            self._pending.append(transfer.command)
            if len(self._transfers) >= _MOST_PENDING_TRANSFERS:
                self.flush()

    def submit(
        self, recording: Recording, sends: Sequence[Transfer] = (), fetches: Sequence[Transfer] = ()
    ) -> Ticket:
        """Starts a run at once, in one submit with its uploads and downloads, and does not wait."""
        with self.lock:
            self.flush(with_status=True)
            ticket = Ticket(self.fence, recording.faults)
            before = [x.command for x in sends]
            after: list[Command] = [x.command for x in fetches]
            if ticket.faults:
                after += self._take_status(ticket)
            key = (*before, *after)
            commands = [*before, *recording.commands, *after]
            batches = recording.encoded.pop(key, None) or self._encode(commands)
            self._transfers += [*sends, *fetches]
            self._unsent = batches
            self.flush()
            ticket.submission, run = self.fence.submitted, hash((id(recording), key))
            if run in self._recent:
                recording.encoded[key] = self._encode(commands, is_ahead=True)
                self._note_ahead(recording, hash(key))
            self._recent.append(run)
            return ticket

    def defer(self, ticket: Ticket) -> None:
        """Leaves a ticket's fault to `raise_faults`. Hold `lock`."""
        if len(self.deferred) >= _MOST_DEFERRED:
            self.flush(with_status=True)
            for old in self.deferred[: _MOST_DEFERRED // 2]:
                old.settle()
            self.deferred = [old for old in self.deferred if old.faults]
        self.deferred.append(ticket)

    def raise_faults(self, tickets: Collection[Ticket] = ()) -> None:
        """Raises the first fault among these deferred tickets and the calling thread's own."""
        if not self.deferred:
            return
        thread = threading.current_thread()
        with self.lock:
            due = [x for x in self.deferred if x.thread is thread or x in tickets]
            if due:
                self.flush(with_status=True)
            for ticket in due:
                ticket.settle()
            self.deferred = [x for x in self.deferred if x not in due]
        for ticket in due:
            ticket.wait()

    def wait(self) -> None:
        """Finishes all work, and raises the faults of this thread and of those that have ended."""
        with self.lock:
            self.flush(with_status=True)
            last = self.fence.submitted
        native.wait(self._device)
        self.fence.completed = max(self.fence.completed, last)
        self.raise_faults([x for x in self.deferred if not x.thread.is_alive()])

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

    def flush(self, with_status: bool = False) -> None:
        """Submits the pending commands, and if asked, the download of their faults."""
        with self.lock:
            if self.held_back:
                self.release_held()
            if with_status and self._collecting:
                self._stop_collecting()
            if self._pending:
                try:
                    self._unsent, self._pending = self._unsent + self._encode(self._pending), []
                except Error:
                    self._pending = []
                    raise
            while self._unsent:
                self._send(self._unsent[0])
                del self._unsent[0]
            self._transfers = []

    def _encode(self, commands: Sequence[Command], is_ahead: bool = False) -> list[Batch]:
        return [Batch(self._device, x, is_ahead) for x in cut(commands, self._work_per_submit)]

    def _send(self, batch: Batch) -> None:
        """It may be called again after a Ctrl-C at any point."""
        if not batch.submitted:
            if self.fence.submitted - self.fence.completed > _MOST_UNFINISHED:
                self.fence.wait(self.fence.submitted - _MOST_UNFINISHED // 2)
            for buffer in batch.host_buffers:
                buffer.unmap()
            if batch.sizes and batch.sizes != self._sizes_written:
                self._sizes_written = b""
                native.write_buffer(self._device, self._sizes, batch.sizes)
                self._sizes_written = batch.sizes
            batch.submitted.extend(batch.submission())
            self.submits += 1
        for buffer in batch.host_buffers:
            buffer.request_mapping(batch.submitted[0])
        self.fence.submitted = batch.submitted[0]

    def _collect(self, faults: dict[int, Fault]) -> Ticket:
        """The calling thread's ticket for the commands that come next."""
        if self._collecting and self._collecting.thread is not threading.current_thread():
            self._stop_collecting()
        if not self._collecting:
            self.defer(ticket := Ticket(self.fence, {}))
            self._collecting = ticket
        self._collecting.faults.update(faults)
        return self._collecting

    def _stop_collecting(self) -> None:
        assert self._collecting
        self._pending, self._collecting = self._pending + self._take_status(self._collecting), None

    def _take_status(self, ticket: Ticket) -> list[Command]:
        ticket.status = status = self.staging.fetch(self._status, 4)
        self._transfers.append(status)
        return [status.command, ClearBuffer(self._status)]

    def _note_ahead(self, recording: Recording, key: int) -> None:
        """Bounds the command buffers that wait, without keeping any model's memory alive."""
        self._ahead.append(entry := (weakref.ref(recording), key))
        if len(self._ahead) > _RECENT_RUNS:
            entry = self._ahead.popleft()
            if entry not in self._ahead and (old := entry[0]()):
                old.encoded = {k: x for k, x in old.encoded.items() if hash(k) != entry[1]}
