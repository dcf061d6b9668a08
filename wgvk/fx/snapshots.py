"""Records the Python objects that a module holds, to notice and to undo what a call changes."""

import array
import contextlib
import pickle
import random
import threading
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping
from functools import cache, partial
from types import (
    CellType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch

from wgvk.errors import UnsupportedError

_PLAIN = (bool, int, float, complex, str, bytes, type(None))
# These keep their state where only pickle finds it.
_OPAQUE = (
    Iterator,
    bytearray,
    array.array,
    random.Random,
    np.random.Generator,
    np.random.RandomState,
)
# The objects of these packages are shared with other code, or change as a module is traced.
_NOT_STATE = {"torch", "logging", "threading", "queue", "asyncio", "concurrent", "multiprocessing"}
_CACHE: Any = type(cache(print))
_REGISTRIES = ("_parameters", "_buffers", "_modules")


class Snapshot:
    """All that can be reached from `root` by attribute, item, closure or class, at one moment.

    A `with` block restores it at its end.

    Attributes:
        leaves: For each path, such as "layers.0.cache[1]", the tensor or plain value that it held.
    """

    def __init__(self, root: Any) -> None:
        self.leaves: dict[str, Any] = {}
        self._holders: list[tuple[Any, dict[Any, Any]]] = []
        self._contents: dict[int, tuple[Any, bytes]] = {}
        self._caches: list[tuple[Any, int]] = []
        self._stand_ins: dict[int, object] = {}
        stack, seen = [("", root)], set[int]()
        while stack:
            path, value = stack.pop()
            if isinstance(value, (*_PLAIN, torch.Tensor, torch.SymInt)):
                self.leaves[path] = value
                if type(value) in (torch.Tensor, torch.nn.Parameter) and vars(value):
                    stack.append((f"{path}.", vars(value)))
            elif isinstance(value, _CACHE):
                self._caches.append((value, value.cache_info().misses))
            elif _is_sealed(value):
                self._stand_ins[id(value)] = _SealedIterator(path)
            elif (contents := _pickled(value)) is not None:
                self.leaves[path], self._contents[id(value)] = contents, (value, contents)
            else:
                is_named = isinstance(value, type | ModuleType) or not _has_state(value)
                self.leaves[path] = repr(value) if is_named else type(value)
                if id(value) not in seen:
                    seen.add(id(value))
                    self._holders.append((value, children := _children(value)))
                    stack += [(_joined(path, value, key), x) for key, x in children.items()]

    def __enter__(self) -> None:
        if self._stand_ins:
            self._put_all_back(dict(self._stand_ins))

    def __exit__(self, *_: object) -> None:
        self.restore()

    def has_changed(self) -> bool:
        """Whether anything has been assigned, added or removed since."""
        return any(_pickled(x) != contents for x, contents in self._contents.values()) or any(
            not _are_same(_children(holder), children) for holder, children in self._holders
        )

    def restore(self) -> None:
        """Undoes that. What tensors hold is not recorded."""
        for cached, misses in self._caches:
            if cached.cache_info().misses != misses:  # it may hold a tracer's stand-ins
                cached.cache_clear()
        renewed = {}
        for key, (value, contents) in self._contents.items():
            if _pickled(value) != contents:
                if isinstance(value, np.ndarray):
                    value[...] = pickle.loads(contents)
                else:
                    renewed[key] = pickle.loads(contents)
        self._put_all_back(renewed)

    def _put_all_back(self, substitutes: dict[int, object]) -> None:
        """With substitutes for some objects, by their ids, and for the tuples that hold those."""
        for holder, children in reversed(self._holders):
            wanted = {key: substitutes.get(id(x), x) for key, x in children.items()}
            if not _are_same(_children(holder), wanted):
                if isinstance(holder, tuple):
                    items = (x for key, x in wanted.items() if isinstance(key, int))
                    substitutes[id(holder)] = tuple.__new__(type(holder), items)
                else:
                    _put_back(holder, wanted)


class _SealedIterator:
    """Stands in for a built-in iterator, most of which cannot be inspected or rewound."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        raise UnsupportedError(
            f"each call advances the iterator {self._path}, which a compiled model cannot do; "
            "keep that state in a buffer"
        )


class _Attribute(str):
    """The key of a child that is reached by a dot, and not by brackets."""

    __slots__ = ()


_DICT = _Attribute("__dict__")


def _is_sealed(value: Any) -> bool:
    is_built_in = _package_of(type(value)) in ("builtins", "itertools")
    return is_built_in and isinstance(value, Iterator) and not isinstance(value, GeneratorType)


def _has_state(value: Any) -> bool:
    return isinstance(value, torch.nn.Module) or _package_of(type(value)) not in _NOT_STATE


def _package_of(definition: Any) -> str:
    return str(definition.__module__).partition(".")[0]


def _pickled(value: Any) -> bytes | None:
    if isinstance(value, (*_OPAQUE, np.ndarray, np.generic, torch.Generator)):
        with contextlib.suppress(Exception):  # a file, a generator or the like
            return pickle.dumps(value)
    return None


def _children(value: Any) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    if isinstance(value, type):  # only its data, and only a module's class
        is_own = issubclass(value, torch.nn.Module) and _package_of(value) != "torch"
        own = vars(value).items() if is_own else ()
        data = ((n, x) for n, x in own if isinstance(x, _CACHE) or not hasattr(x, "__get__"))
        return {_Attribute(name): x for name, x in data if not name.startswith("__")}
    if isinstance(value, ModuleType) or not _has_state(value):
        return found
    if isinstance(value, dict):
        found.update(value.items())
    elif isinstance(value, list | tuple | deque):
        found.update(enumerate(value))
    elif isinstance(value, set):
        found.update((item, item) for item in value)
    elif isinstance(value, GeneratorType) and value.gi_frame:
        found.update(value.gi_frame.f_locals, position=value.gi_frame.f_lasti)
    elif isinstance(value, FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return {} if _package_of(value) == "torch" else {_Attribute(n): x for n, x in cells}
    for name in _slots_of(value):
        with contextlib.suppress(AttributeError, ValueError):  # it is empty
            found[_Attribute(name)] = getattr(value, name)
    if type(value).__dictoffset__ or isinstance(value, threading.local):
        found[_DICT] = vars(value)
    if isinstance(value, torch.nn.Module):
        found.update((_Attribute(kind.__name__), kind) for kind in type(value).__mro__[:-2])
    return found


def _slots_of(value: Any) -> list[str]:
    for kind, names in (
        (CellType, ["cell_contents"]),
        (MethodType, ["__self__", "__func__"]),
        (partial, ["func", "args", "keywords"]),
    ):
        if isinstance(value, kind):
            return names
    slotted = (vars(kind) for kind in type(value).__mro__ if "__slots__" in vars(kind))
    return [name for own in slotted for name, x in own.items() if type(x) is MemberDescriptorType]


def _joined(path: str, holder: Any, key: Any) -> str:
    """A path that ends in a dot is that of a dict whose keys are spelled as attributes."""
    if key is _DICT or (path.endswith(".") and key in _REGISTRIES):
        return f"{path}." if key is _DICT else f"{path} ."
    if path.endswith("."):
        return f"{path.removesuffix(' .')}{key}".lstrip(".")
    if isinstance(holder, CellType):
        return f"{path} "
    return f"{path}.{key}".lstrip(".") if isinstance(key, _Attribute) else f"{path}[{key!r}]"


def _are_same(a: Mapping[Any, Any], b: Mapping[Any, Any]) -> bool:
    return list(a) == list(b) and all(
        x is b[key] or (type(x) is type(b[key]) and type(x) in _PLAIN and x == b[key])
        for key, x in a.items()
    )


def _put_back(holder: Any, children: Mapping[Any, Any]) -> None:
    attributes = {key: x for key, x in children.items() if isinstance(key, _Attribute)}
    items = {key: x for key, x in children.items() if key not in attributes}
    if isinstance(holder, dict):  # a subclass may forbid changes
        base: Any = OrderedDict if isinstance(holder, OrderedDict) else dict
        base.clear(holder)
        for key, item in items.items():
            base.__setitem__(holder, key, item)
    elif isinstance(holder, list | deque | set):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(items.values())
    owner: Any = type if isinstance(holder, type) else object
    current = {key: x for key, x in _children(holder).items() if isinstance(key, _Attribute)}
    for name in current.keys() - attributes.keys():
        owner.__delattr__(holder, name)
    for name, value in attributes.items():
        if current.get(name, current) is not value:
            owner.__setattr__(holder, str(name), value)
