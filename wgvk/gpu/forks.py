"""Keeps a forked child away from Vulkan, where any call would hang."""

import ctypes
import os
from functools import cache

from wgvk.errors import StateError
from wgvk.gpu import patches

_is_child = False


@cache
def watch_for_forks() -> None:
    """Call it when Vulkan starts. A child that was forked earlier may start its own."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_become_child)


def check_process() -> None:
    if _is_child:
        raise StateError(
            "Vulkan cannot be used in a forked process; start workers with "
            'multiprocessing.get_context("spawn")'
        )


def _become_child() -> None:
    global _is_child
    _is_child = True
    patches.abandon_objects()
    # NVIDIA's own exit handlers would take the parent's device with them. This one runs first.
    if hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)
