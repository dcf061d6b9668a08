"""Runs a model on one batch after another, and moves the data of each while its neighbours run."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from wgvk.model.bundle import Bundle


def stream(bundle: Bundle, method: str, batches: Iterable[Any]) -> Iterator[Any]:
    """Starts each call before the last is finished, unless it would change something unasked."""
    previous: Callable[[], Any] | None = None
    items, end = iter(batches), object()
    while True:
        try:
            if (batch := next(items, end)) is end:
                break
            if isinstance(batch, Mapping):
                started = bundle.start(method, (), batch)
            else:
                started = bundle.start(
                    method, batch if isinstance(batch, tuple | list) else (batch,), {}
                )
        except Exception:
            if previous:  # the batches before a bad one are not lost
                yield previous()
            raise
        if previous:
            yield previous()
        previous = started
        if bundle.program(method).updates or (isinstance(batch, Mapping) and "out" in batch):
            previous = None
            yield started()
    if previous:
        yield previous()
