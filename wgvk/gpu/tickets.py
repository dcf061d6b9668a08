"""Tickets: the handles through which work is waited for, and its faults are raised."""

import threading

import numpy as np

from wgvk.gpu.commands import Fault
from wgvk.gpu.resources import Fence
from wgvk.gpu.staging import Transfer

_STATUS = np.zeros((), np.uint32)


class Ticket:
    """Stands for one run, or for a stretch of one thread's queued operators.

    Attributes:
        faults: The errors that it may yet raise, by their codes.
        status: Brings back the code that its kernels have reported.
        submission: The index of its last submit.
    """

    def __init__(self, fence: Fence, faults: dict[int, Fault]) -> None:
        self.faults, self.thread = faults, threading.current_thread()
        self.status: Transfer | None = None
        self.submission = 0
        self._fence = fence

    def wait(self) -> None:
        """Blocks until the work is done, and raises its fault, if it has one, only once."""
        self._fence.wait(self.submission)
        self.settle()
        faults, self.faults = self.faults, {}
        for fault in faults.values():
            raise fault.error(fault.message)

    def settle(self) -> None:
        """Waits for the status, and keeps of `faults` only the one that has occurred."""
        if status := self.status:
            code = int(status.elements(_STATUS))
            self.faults, self.status = {c: f for c, f in self.faults.items() if c == code}, None
