"""A lock that a Ctrl-C cannot leave held."""

import _thread


class Lock(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock, for `with`.

    Python 3.14 can raise a KeyboardInterrupt between a built-in `__enter__` and the block that it
    guards. It raises none on the return from one that is written in Python.
    """

    def __enter__(self) -> None:  # type: ignore[override]
        taken: list[bool] = []
        try:
            taken.extend(map(self.acquire, [True]))  # no interrupt falls between the two
        except BaseException:
            if taken:
                self.release()
            raise
