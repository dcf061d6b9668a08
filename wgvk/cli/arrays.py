"""Reads and writes the .npy and .npz files of inputs and results."""

import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from wgvk.compiler.program import Program, Value
from wgvk.errors import ArgumentError, FileError
from wgvk.files import accessing, replacing
from wgvk.layout.dtypes import Array, ScalarType
from wgvk.model.complex_tensors import unmarked
from wgvk.runtime.host import HostTensor, to_bfloat16
from wgvk.trees import Record, map_leaves

Named = tuple[str | None, Callable[[], Array]]  # an array's name if it has one, and its reader


def list_arrays(path: str) -> list[Named]:
    """A file's arrays. Each is read only if it is wanted, so the others can hold anything."""

    def read(name: str | None = None) -> Any:
        with accessing(path), open(path, "rb") as file:
            try:
                loaded = np.load(file)
                return loaded if name is None else loaded[name]
            except Exception as error:  # NumPy passes on whatever its parsers raise
                is_pickle = "pickle" in str(error)
                problem = "it holds pickled objects, or is neither" if is_pickle else error
                raise FileError(f"cannot read {path!r} as .npy or .npz: {problem}") from None

    if isinstance(loaded := read(), np.ndarray):
        return [(None, lambda: loaded)]
    with zipfile.ZipFile(path) as archive:
        names = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
    if loaded.files and not names:
        raise FileError(f"{path!r} is a zip archive of other things than arrays")
    numbered = {int(name[4:]): name for name in names if re.fullmatch(r"arr_\d+", name)}
    return [
        *((None, partial(read, numbered[number])) for number in sorted(numbered)),
        *((name, partial(read, name)) for name in names if name not in numbered.values()),
    ]


def write_arrays(path: str, arrays: Mapping[str, Array]) -> None:
    """A .npz file, or for a path that ends in .npy, the only array."""
    with replacing(path) as temporary, temporary.open("wb") as file:
        if path.lower().endswith(".npy"):
            return np.save(file, next(iter(arrays.values())))
        with zipfile.ZipFile(file, "w") as archive:  # `savez` reserves some names
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def named_leaves(tree: Any) -> list[tuple[str, Any]]:
    """Each leaf under its path, such as "logits" or "extras.ids.0". Those without are "out0"...

    A path that is spelled like an earlier one gets a "~" at its end.
    """
    found: dict[str, Any] = {}
    for name, leaf in _paths(tree, ""):
        while name in found:
            name += "~"
        found[name] = leaf
    return list(found.items())


def _paths(tree: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(tree := unmarked(tree), dict | Record):
        items = tree.items() if isinstance(tree, dict) else zip(tree._fields, tree, strict=True)
        for key, child in items:
            yield from _paths(child, f"{name}.{key}" if name else str(key))
    elif isinstance(tree, tuple | list):
        for at, child in enumerate(tree):
            yield from _paths(child, f"{name}.{at}" if name else f"out{at}")
    elif tree is not None:
        yield name or "out0", tree


def match_arrays(names: Sequence[str], arrays: Sequence[Named], role: str) -> dict[str, Array]:
    """An array for each name: its namesake, or else the next of those that have no name.

    Arrays with other names may be there too. A lone array suits a lone name, whatever its own.
    """
    if len(names) == len(arrays) == 1:
        return {names[0]: arrays[0][1]()}
    spelled = {zipfile.ZipInfo(name).filename: name for name in names}  # Windows turns \ into /
    arrays = [(name and spelled.get(name, name), array) for name, array in arrays]
    given = [name for name, _ in arrays if name is not None]
    by_name, unnamed = dict(arrays), [array for name, array in arrays if name is None]
    missing = [name for name in names if name not in by_name]
    if len(missing) != len(unnamed) or any(given.count(name) > 1 for name in names):
        found = [*map(repr, given), *([f"{len(unnamed)} without a name"] if unnamed else [])]
        raise ArgumentError(
            f"the model's {role} are {list(names)}, and the files have {', '.join(found) or 'none'}"
        )
    by_name.update(zip(missing, unnamed, strict=True))
    return {name: by_name[name]() for name in names}


def read_arguments(program: Program, paths: Sequence[str]) -> dict[str, Any]:
    """A call's arguments by name, with those that were fixed at export filled in."""
    names = {x: name for name, x in named_leaves(program.parameters) if isinstance(x, Value)}
    arrays = [array for path in paths for array in list_arrays(path)]
    matched = match_arrays(list(names.values()), arrays, "inputs")

    def argument(value: Value) -> Array | HostTensor:
        array = matched[names[value]]
        is_for_bfloat16 = value.dtype is ScalarType.BFloat16 and array.dtype.name == "float32"
        return to_bfloat16(array) if is_for_bfloat16 else array  # which NumPy cannot save

    arguments: dict[str, Any] = map_leaves(argument, program.parameters, Value)
    return arguments
