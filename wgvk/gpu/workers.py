"""Threads for the host work that runs without the GIL: copying and compiling."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

THREADS = min(os.cpu_count() or 1, 8)


@cache
def workers(job: str = "compile") -> ThreadPoolExecutor:
    """A pool for each kind of job, so that none waits behind another kind."""
    return ThreadPoolExecutor(THREADS, f"wgvk-{job}")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=workers.cache_clear)  # a child has none of the threads
