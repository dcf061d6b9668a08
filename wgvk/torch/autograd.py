"""Keeps autograd's engine from aborting the process on a device that is written in Python."""

import ctypes
import threading
from typing import Any

import torch

_caught = threading.local()
_raise_pending = ctypes.pythonapi.PyErr_Occurred  # ctypes raises what a call leaves pending


class Guard(torch._C._acc.DeviceGuard):
    """The engine calls this while an error unwinds, and aborts if the call fails because of it."""

    def type_(self) -> Any:
        try:
            _raise_pending()
        except BaseException as error:
            _caught.error = error
        return torch._C._autograd.DeviceType.PrivateUse1


def register(library: torch.library.Library) -> None:
    autograd: Any = torch.autograd
    run = autograd._engine_run_backward

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        _caught.error = None
        try:
            # The engine's threads know only the devices of its first run, and abort at exit.
            with torch.autograd.set_multithreading_enabled(False):
                return run(*args, **kwargs)
        except SystemError:
            error, _caught.error = _caught.error, None
            if error is None:
                raise
        raise error

    autograd._engine_run_backward = run_backward
