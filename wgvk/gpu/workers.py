"""Threads for the host work that runs without the GIL: copying, encoding and compiling.

A Ctrl-C can leave the locks of `concurrent.futures` held, and its pools close when the main thread
ends. Here each step of a caller is one call into C, and work goes on until the process does.
"""

import _thread
import atexit
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

THREADS = min(os.cpu_count() or 1, 8)


class Job[Result]:
    """A call on another thread. Any number of threads may wait for it.

    Attributes:
        error: What it has raised.
    """

    def __init__(self, call: Callable[[], Result]) -> None:
        self.error: BaseException | None = None
        self._call: Callable[[], Result] | None = call
        self._waiters: list[SimpleQueue[None]] = []

    def run(self) -> None:
        assert self._call
        try:
            self._result = self._call()
        except BaseException as error:
            self.error = error
        self._call = None
        for waiter in [*self._waiters]:
            waiter.put(None)

    def wait(self) -> None:
        waiter: SimpleQueue[None] = SimpleQueue()
        self._waiters.append(waiter)
        if self._call:
            waiter.get()
        self._waiters.remove(waiter)

    def result(self) -> Result:
        """Waits, and gives what it has returned or raises what it has raised."""
        self.wait()
        if self.error:
            raise self.error
        return self._result


class Pool:
    """Up to `THREADS` threads, started as jobs come. Without any, the caller does the work."""

    def __init__(self) -> None:
        self._jobs, self._ended = SimpleQueue[Job[Any] | None](), SimpleQueue[None]()
        self._threads, self._most = 0, THREADS

    def submit[Result](self, function: Callable[..., Result], *args: Any) -> Job[Result]:
        job = Job(partial(function, *args))
        if self._threads < self._most:
            with suppress(RuntimeError):  # Python is exiting
                _thread.start_new_thread(self._work, ())
                self._threads += 1
        if self._threads:
            self._jobs.put(job)
        else:
            job.run()
        return job

    def close(self) -> None:
        """Finishes all jobs: a driver must not be unloaded under a thread that is in it."""
        threads, self._threads, self._most = self._threads, 0, 0
        for _ in range(threads):
            self._jobs.put(None)
            self._ended.get()

    def _work(self) -> None:
        while job := self._jobs.get():
            job.run()
            del job  # which may hold a model's memory
        self._ended.put(None)


_pools: dict[str, Pool] = {}


def workers(kind: str = "compile") -> Pool:
    """A pool for each kind of job, so that none waits behind another kind."""
    return _pools.get(kind) or _pools.setdefault(kind, Pool())


@atexit.register
def _close_pools() -> None:
    for pool in [*_pools.values()]:
        pool.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)  # a child has none of the threads
