"""Event: a point in the device's work, to wait for or to time."""

import time
from typing import Any

from wgvk.errors import StateError
from wgvk.torch.runtime import get_runtime


class Event:
    """As `torch.Event`, but one that is timed waits for the GPU when it is recorded."""

    def __init__(self, device: Any = None, *, enable_timing: bool = False, **_: bool) -> None:
        self._is_timed = enable_timing
        self._seconds: float | None = None

    def record(self, stream: Any = None) -> None:
        if self._is_timed:
            self.synchronize()
            self._seconds = time.perf_counter()

    def synchronize(self) -> None:
        get_runtime().context.synchronize()

    def query(self) -> bool:
        self.synchronize()
        return True

    def wait(self, stream: Any = None) -> None:
        """There is one stream, whose work is in order."""

    def elapsed_time(self, end: "Event") -> float:
        """In milliseconds."""
        if self._seconds is None or end._seconds is None:
            raise StateError("both events must have enable_timing=True, and have been recorded")
        return 1e3 * (end._seconds - self._seconds)
