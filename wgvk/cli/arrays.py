"""Reads and writes the .npy and .npz files of inputs and results."""

import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from wgvk.compiler.program import Program, Value
from wgvk.errors import ArgumentError, FileError
from wgvk.files import accessing, replacing
from wgvk.layout.dtypes import Array, ScalarType
from wgvk.tensor.host import HostTensor, to_bfloat16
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
    if not all(isinstance(x, np.ndarray) for _, x in named):
        raise FileError(f"{path!r} is a zip archive of other things than arrays")
    numbered = {int(name[4:]): x for name, x in named if re.fullmatch(r"arr_\d+", name)}
    others = [(name, x) for name, x in named if not re.fullmatch(r"arr_\d+", name)]
    return [*((None, numbered[number]) for number in sorted(numbered)), *others]


def write_arrays(path: str, arrays: Mapping[str, Array]) -> None:
    """A .npz file, or for a path that ends in .npy, the only array."""
    with replacing(path) as temporary, temporary.open("wb") as file:
        if path.lower().endswith(".npy"):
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
    """An array for each name: its namesake, or else the next of those that have no name.

    Arrays with other names may be there too. A lone array suits a lone name, whatever its own.
    """
    if len(names) == len(arrays) == 1:
        return {names[0]: arrays[0][1]}
    given = [name for name, _ in arrays if name is not None]
    by_name, unnamed = dict(arrays), [array for name, array in arrays if name is None]
    missing = [name for name in names if name not in by_name]
    if len(missing) != len(unnamed) or any(given.count(name) > 1 for name in names):
        found = [*map(repr, given), *([f"{len(unnamed)} without a name"] if unnamed else [])]
        raise ArgumentError(
            f"the model's {role} are {list(names)}, and the files have {', '.join(found) or 'none'}"
        )
    by_name.update(zip(missing, unnamed, strict=True))
    return {name: by_name[name] for name in names}


def read_arguments(program: Program, paths: Sequence[str]) -> dict[str, Any]:
    """A call's arguments by name, with those that were fixed at export filled in."""
    names = {x: name for name, x in named_leaves(program.parameters) if isinstance(x, Value)}
    arrays = [array for path in paths for array in read_arrays(path)]
    matched = match_arrays(list(names.values()), arrays, "inputs")

    def argument(value: Value) -> Array | HostTensor:
        array = matched[names[value]]
        is_for_bfloat16 = value.dtype is ScalarType.BFloat16 and array.dtype.name == "float32"
        return to_bfloat16(array) if is_for_bfloat16 else array  # which NumPy cannot save

    arguments: dict[str, Any] = map_leaves(argument, program.parameters, Value)
    return arguments
