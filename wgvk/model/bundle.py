"""The methods of one model, each lowered when it is first wanted."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from wgvk.compiler.program import Program
from wgvk.compiler.residents import Residents
from wgvk.errors import MissingMethodError, OutOfMemoryError, StateError
from wgvk.gpu.context import Context
from wgvk.gpu.forks import check_process
from wgvk.model.runner import Runner

T = TypeVar("T")


def check_method(name: str, names: Collection[str]) -> None:
    if name not in names:
        raise MissingMethodError(f"there is no method {name!r}; there are {list(names)}")


class Bundle:
    """Hold `lock` while using it.

    Args:
        builders: For each method, what gives its Program after the passes.
        blame: Explains the errors that building and lowering raise.
    """

    def __init__(
        self,
        builders: Mapping[str, Callable[[], Program]],
        context: Context,
        blame: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self.names, self.context, self._lock = list(builders), context, threading.RLock()
        # Waiting for the lock inside this keeps its last holder from taking it straight back.
        self.turnstile = threading.Lock()
        self._builders, self._blame = builders, blame
        self._programs: dict[str, Program] = {}
        self._runners: dict[str, Runner] = {}
        self._residents: Residents | None = Residents(context)

    @property
    def lock(self) -> threading.RLock:
        check_process()  # another thread may have held it at the fork
        return self._lock

    @property
    def residents(self) -> Residents:
        if self._residents is None:
            raise StateError("this model has been closed")
        return self._residents

    def program(self, name: str) -> Program:
        if name not in self._programs:
            check_method(name, self.names)
            with self._blame():
                self._programs[name] = self._builders[name]()
        return self._programs[name]

    def runner(self, name: str) -> Runner:
        if name not in self._runners:
            residents, program = self.residents, self.program(name)
            with self._blame():
                self._runners[name] = Runner(program, residents)
        return self._runners[name]

    def use(self, name: str, action: Callable[[Runner], T]) -> T:
        """A graph that grows past what memory holds is dropped. Weights and state stay."""
        runner = self.runner(name)
        try:
            return action(runner)
        except MemoryError as error:
            self._runners.pop(name).graph.close()
            raise OutOfMemoryError(str(error)) from None

    def close(self) -> None:
        if self._residents:
            self.context.synchronize()
        for runner in self._runners.values():
            runner.graph.close()
        self._runners, self._residents = {}, None
