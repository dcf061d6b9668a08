"""Checks on sizes. One that depends on a dynamic size is kept, and made whenever that changes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from wgvk.errors import ArgumentError, Error, OutOfRangeError
from wgvk.layout.symbolic import Size, Symbols, surely_less


class Guard(NamedTuple):
    """Holds while `slack` is not negative."""

    slack: Size
    message: str
    error: type[Error]


_collected: ContextVar[list[Guard] | None] = ContextVar("guards", default=None)


@contextmanager
def collecting_guards() -> Iterator[list[Guard]]:
    """Gathers the checks that cannot be decided yet."""
    guards: list[Guard] = []
    token = _collected.set(guards)
    try:
        yield guards
    finally:
        _collected.reset(token)


def check_guards(guards: Iterable[Guard], symbols: Symbols) -> None:
    """Raises the error of the first guard that fails."""
    for slack, message, error in guards:
        if symbols.evaluate(slack) < 0:
            raise error(f"{message}, where {symbols}")


def require_at_most(a: Size, b: Size, message: str, error: type[Error] = ArgumentError) -> None:
    """Raises `error(message)` unless `a <= b`."""
    if surely_less(b, a):
        raise error(message)
    guards = _collected.get()
    if guards is not None and not surely_less(a, b + 1):
        guards.append(Guard(b - a, message, error))


def require_equal(a: Size, b: Size, message: str) -> None:
    """Raises an ArgumentError unless `a == b`."""
    if a != b:
        require_at_most(a, b, message)
        require_at_most(b, a, message)


def wrap_dim(dim: int, rank: int) -> int:
    """`dim` counted from the front. As in PyTorch, rank 0 accepts the dims of rank 1."""
    count = max(rank, 1)
    if not -count <= dim < count:
        raise OutOfRangeError(f"dimension {dim} is out of range for a tensor of rank {rank}")
    return dim % count
