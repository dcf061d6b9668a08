"""Reads and writes the .npy and .npz files of inputs and results."""

import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from wgvk.compiler.program import Program, Value
from wgvk.errors import ArgumentError, FileError
from wgvk.layout.dtypes import Array
from wgvk.tensor.files import accessing, replacing
from wgvk.trees import Record, map_leaves


def read_arrays(path: str) -> list[tuple[str | None, Array]]:
    """A file's arrays, each with its name if it was saved with one."""
    with accessing(path), open(path, "rb") as file:
        try:
            loaded = np.load(file)
            named = [("arr_0", loaded)] if isinstance(loaded, np.ndarray) else list(loaded.items())
        except Exception as error:  # NumPy passes on whatever its parsers raise
            problem = "it holds pickled objects, or is neither" if "pickle" in str(error) else error
            raise FileError(f"cannot read {path!r} as .npy or .npz: {problem}") from None
    return [(None if re.fullmatch(r"arr_\d+", name) else name, x) for name, x in named]


def write_arrays(path: str, arrays: Mapping[str, Array]) -> None:
    """A .npz file, or for a path that ends in .npy, the only array."""
    with replacing(path) as temporary, temporary.open("wb") as file:
        if path.endswith(".npy"):
            return np.save(file, next(iter(arrays.values())))
        with zipfile.ZipFile(file, "w") as archive:  # `savez` reserves some names
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def named_leaves(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf under its path, such as "logits" or "extras.ids.0". Those without are "out0"..."""
    if isinstance(tree, dict | Record):
        items = tree.items() if isinstance(tree, dict) else zip(tree._fields, tree, strict=True)
        for key, child in items:
            yield from named_leaves(child, f"{name}.{key}" if name else str(key))
    elif isinstance(tree, tuple | list):
        for at, child in enumerate(tree):
            yield from named_leaves(child, f"{name}.{at}" if name else f"out{at}")
    elif tree is not None:
        yield name or "out0", tree


def match_arrays(
    names: Sequence[str], arrays: Sequence[tuple[str | None, Array]], role: str
) -> dict[str, Array]:
    """An array for each name: its namesake, or else the next of those that have no name."""
    given = [name for name, _ in arrays if name is not None]
    by_name, unnamed = dict(arrays), [array for name, array in arrays if name is None]
    missing = [name for name in names if name not in by_name]
    if len(missing) != len(unnamed) or len(set(given) & set(names)) != len(given):
        found = ", ".join([*map(repr, given), *[f"{len(unnamed)} without a name"] * bool(unnamed)])
        raise ArgumentError(
            f"the model's {role} are {list(names)}, and there are {found or 'none'}"
        )
    by_name.update(zip(missing, unnamed, strict=True))
    return {name: by_name[name] for name in names}


def read_arguments(program: Program, paths: Sequence[str]) -> dict[str, Any]:
    """A call's arguments by name, with those that were fixed at export filled in."""
    names = {x: name for name, x in named_leaves(program.parameters) if isinstance(x, Value)}
    arrays = [array for path in paths for array in read_arrays(path)]
    matched = match_arrays(list(names.values()), arrays, "inputs")
    arguments: dict[str, Any] = map_leaves(lambda x: matched[names[x]], program.parameters, Value)
    return arguments
