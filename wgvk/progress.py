"""Shows on a terminal how far a long job has come."""

import sys
import time
from collections.abc import Iterator, Sequence

_QUIET_SECONDS = 2.0


def tracked[Item](items: Sequence[Item], description: str) -> Iterator[Item]:
    """The items. Once they have taken a while, the rest get a bar, which goes when it is done."""
    start = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - start > _QUIET_SECONDS and sys.stderr and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import track

            yield from track(
                items[done:], description, console=Console(stderr=True), transient=True
            )
            return
        yield item
