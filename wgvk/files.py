"""Maps files, so that their contents are never in memory twice, and replaces them safely."""

import mmap
import os
import secrets
import stat
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from wgvk.errors import AccessError, ArgumentTypeError, Error, FileError, MissingFileError
from wgvk.layout.dtypes import Array

type FilePath = str | os.PathLike[str]

_PACKAGE = Path(__file__).parent
WGSL_FOLDERS = (_PACKAGE / "wgsl", _PACKAGE.parent / "wgsl")  # in a wheel, and in a checkout


class _Mapping(mmap.mmap):
    name: str
    descriptor: int
    version: tuple[int, int]


def name_of(path: FilePath) -> str:
    """A path as text, and an error for anything else."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"expected the path of a file, not {type(path).__name__}")
    return os.fsdecode(path)


@contextmanager
def accessing(path: FilePath) -> Iterator[None]:
    """Turns the system's errors about a file into wgvk's."""
    try:
        yield
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else AccessError
        raise kind(error.errno, error.strerror, name_of(path)) from None


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Names a model's file in errors. Nonsense in it can trip anything that interprets it."""
    try:
        yield
    except AccessError:
        raise
    except Error as error:
        raise type(error)(f"cannot load {name!r}: {error}") from error.__cause__
    except Exception as error:
        raise FileError(
            f"cannot load {name!r}: it is damaged, or holds something that wgvk does not "
            f"expect ({error!r})"
        ) from error


@contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """A file to write, which then takes the place of `path` in one step, or not at all."""
    target = Path(os.path.realpath(name_of(path)))
    temporary = target.parent / f".wgvk-{secrets.token_hex(8)}.part"
    if target.exists() and not target.is_file():
        raise FileError(f"{name_of(path)!r} is there already, and is no file")
    with accessing(path):
        try:
            temporary.touch(exist_ok=False)
            mode = (target if target.exists() else temporary).stat().st_mode
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.chmod(mode & 0o777)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


def map_file(path: FilePath) -> Array:
    """A file's bytes, read-only."""
    name = name_of(path)
    with accessing(name):
        found = os.stat(name)
        if not stat.S_ISREG(found.st_mode) or not found.st_size:
            raise FileError(f"{name!r} is {'empty' if stat.S_ISREG(found.st_mode) else 'no file'}")
        with open(name, "rb") as file:
            mapping = _Mapping(file.fileno(), 0, access=mmap.ACCESS_READ)
            mapping.name, mapping.descriptor = name, os.dup(file.fileno())
    weakref.finalize(mapping, os.close, mapping.descriptor)
    mapping.version = _version(mapping)
    if mapping[:32].startswith(b"version https://git-lfs"):
        raise FileError(f"{name!r} is a Git LFS pointer; fetch the model with `git lfs pull`")
    return np.frombuffer(mapping, np.uint8)


def open_model_file(path: FilePath) -> Array:
    """`map_file` for one that people export again and again. Windows could not replace it then."""
    mapped = map_file(path)
    return np.frombuffer(mapped.tobytes(), np.uint8) if sys.platform == "win32" else mapped


def require_unchanged(array: Array) -> None:
    """Refuses an array in a file that has been overwritten: reading it could crash the process."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, _Mapping) and _version(owner) != owner.version:
        raise FileError(f"{owner.name!r} has changed since it was loaded; load it again")


def _version(mapping: _Mapping) -> tuple[int, int]:
    found = os.fstat(mapping.descriptor)
    return found.st_size, found.st_mtime_ns


def cache_folder() -> Path:
    """Where wgvk keeps what it can work out again."""
    return Path(os.environ.get("WGVK_CACHE") or platformdirs.user_cache_dir("wgvk"))
