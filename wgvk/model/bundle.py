"""The methods of one model, each lowered when it is first wanted."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from wgvk.compiler.program import Program
from wgvk.compiler.weights_and_state import WeightsAndState
from wgvk.errors import MissingMethodError, OutOfMemoryError, StateError
from wgvk.gpu.forks import check_process
from wgvk.locks import Lock
from wgvk.model.runner import Runner


def check_method(name: str, names: Collection[str]) -> None:
    if name not in names:
        raise MissingMethodError(f"there is no method {name!r}; there are {list(names)}")


class Bundle:
    """A model's methods, and the GPU memory that they share.

    Args:
        builders: For each method, what gives its Program after the passes.
        blame: Explains the errors that building and lowering raise.
    """

    def __init__(
        self,
        builders: Mapping[str, Callable[[], Program]],
        memory: WeightsAndState,
        blame: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self.names, self._lock = list(builders), memory.lock
        self._builders, self._blame = builders, blame
        self._programs: dict[str, Program] = {}
        self._runners: dict[str, Runner] = {}
        self._memory: WeightsAndState | None = memory

    @property
    def lock(self) -> Lock:
        check_process()  # another thread may have held it at the fork
        return self._lock

    @property
    def memory(self) -> WeightsAndState:
        if self._memory is None:
            raise StateError("this model has been closed")
        return self._memory

    def program(self, name: str) -> Program:
        with self.lock:
            if name not in self._programs:
                check_method(name, self.names)
                _ = self.memory
                with self._blame():
                    self._programs[name] = self._builders[name]()
            return self._programs[name]

    def runner(self, name: str) -> Runner:
        with self.lock:
            if name not in self._runners:
                program = self.program(name)
                with self._blame():
                    self._runners[name] = Runner(program, self.memory)
            return self._runners[name]

    def start(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[], Any]:
        """`Runner.start`. One that outgrows the GPU gives back what it has taken."""
        check_process()
        runner = self._runners.get(name) or self.runner(name)
        try:
            return runner.start(args, kwargs)
        except MemoryError as error:
            with self.lock:
                runner.runnable.shrink()
            raise OutOfMemoryError(str(error)) from None

    def close(self) -> None:
        with self.lock:
            memory, self._memory = self._memory, None
            for runner in self._runners.values():
                if "graph" in vars(runner):
                    runner.graph.close()
            self._runners, self._programs, self._builders, self._blame = {}, {}, {}, nullcontext
            if memory:
                memory.context.synchronize()
