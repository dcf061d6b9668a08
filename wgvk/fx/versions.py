"""The releases of PyTorch whose private names wgvk has been tested against."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from wgvk.errors import UnsupportedError

OLDEST, NEWEST = (2, 11), (2, 16)


@contextmanager
def relying_on_torch(what: str) -> Iterator[None]:
    """For code that patches PyTorch. Another release gets a warning, or the blame if it fails."""
    release = tuple(map(int, torch.__version__.split(".")[:2]))
    if OLDEST <= release <= NEWEST:
        yield
        return
    age = "old" if release < OLDEST else "new"
    advice = "upgrade torch" if release < OLDEST else "upgrade wgvk, or install an earlier torch"
    tested = " to ".join(".".join(map(str, end)) for end in (OLDEST, NEWEST))
    problem = f"too {age} for {what}, which is tested with {tested}; {advice}"
    try:
        yield
    except (AttributeError, ImportError, RuntimeError, TypeError) as error:
        raise UnsupportedError(f"torch {torch.__version__} is {problem}") from error
    warnings.warn(f"torch {torch.__version__} may be {problem}", stacklevel=3)
