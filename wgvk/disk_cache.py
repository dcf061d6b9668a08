"""Keeps plain data in the user's cache folder. If that cannot be used, only time is lost."""

import contextlib
import io
import logging
import os
import pickle
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_hexdigest

from wgvk.files import cache_folder, replacing

_KEPT_FILES = 256  # of each kind


def recall[T](
    kind: str,
    key: str,
    make: Callable[[], T],
    is_data: Callable[[type], bool],
    renews: bool = False,
) -> T:
    """What `make` has given for this key before, or gives now if it has not, or if this `renews`.

    Reading it builds objects only of imported classes that `is_data`, and calls nothing else.
    """

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = getattr(sys.modules.get(module), name, None)
            if isinstance(found, type) and is_data(found):
                return found
            raise pickle.UnpicklingError(f"{module}.{name} does not belong among the {kind}")

    path = cache_folder() / kind / xxh3_128_hexdigest(key.encode())
    try:
        if not renews:
            known: T = Unpickler(io.BytesIO(zlib.decompress(path.read_bytes()))).load()
            return known
    except (OSError, zlib.error, pickle.UnpicklingError) as error:
        logging.getLogger("wgvk").debug("none of the cached %s: %r", kind, error)
    made = make()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            Path(temporary).write_bytes(zlib.compress(pickle.dumps(made), 1))
        for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-_KEPT_FILES]:
            old.unlink()
    return made
