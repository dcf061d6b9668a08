"""FlatBuffers tables with declared fields. The library checks no offset, so this does."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from flatbuffers.table import Table as Reader

from wgvk.errors import FileError
from wgvk.layout.dtypes import Array

_LONGEST_NAME = 1 << 24


def part(raw: Array, start: int, size: int, what: str) -> Array:
    """`size` bytes from `start` on."""
    if not 0 <= start <= start + size <= raw.size:
        raise FileError(f"it is damaged or incomplete: {what} reaches past the end")
    return raw[start : start + size]


def unpack(layout: str, raw: Array, start: int, what: str) -> tuple[Any, ...]:
    """Little-endian numbers, as `struct` describes them."""
    return struct.unpack(f"<{layout}", part(raw, start, struct.calcsize(f"<{layout}"), what).data)


class Table:
    """Subclasses declare their fields, each with its slot."""

    def __init__(self, raw: Array, position: int) -> None:
        (back,) = unpack("i", raw, position, "a table")
        (length,) = unpack("H", raw, position - back, "a table's index")
        part(raw, position - back, length, "a table's index")
        self._raw, self._reader = raw, Reader(raw.data, position)

    @classmethod
    def root(cls, raw: Array) -> Self:
        return cls(raw, *unpack("I", raw, 0, "the header"))

    def _find(self, slot: int) -> int | None:
        offset: int = self._reader.Offset(4 + 2 * slot)
        return self._reader.Pos + offset if offset else None

    def _follow(self, position: int) -> int:
        return position + int(unpack("I", self._raw, position, "an offset")[0])

    def _vector(self, slot: int, itemsize: int) -> tuple[int, Array]:
        if (position := self._find(slot)) is None:
            return 0, self._raw[:0]
        start = self._follow(position) + 4
        (count,) = unpack("I", self._raw, start - 4, "a list")
        return start, part(self._raw, start, count * itemsize, "a list")


class Field[T]:
    """Read on first use."""

    def __init__(self, read: Callable[[Table], T]) -> None:
        self._read = read

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, table: Table, owner: type) -> T:
        value = table.__dict__[self._name] = self._read(table)
        return value


def number(slot: int, layout: str, default: float = 0) -> Field[Any]:
    def read(table: Table) -> Any:
        position = table._find(slot)
        return default if position is None else unpack(layout, table._raw, position, "a number")[0]

    return Field(read)


def numbers(slot: int, dtype: str) -> Field[list[Any]]:
    kind = np.dtype(dtype).newbyteorder("<")
    return Field(lambda table: list(table._vector(slot, kind.itemsize)[1].view(kind).tolist()))


def blob(slot: int) -> Field[Array]:
    return Field(lambda table: table._vector(slot, 1)[1])


def text(slot: int) -> Field[str]:
    return Field(lambda t: t._vector(slot, 1)[1][:_LONGEST_NAME].tobytes().decode(errors="replace"))


def child[T: Table](slot: int, kind: type[T]) -> Field[T | None]:
    def read(table: Table) -> T | None:
        position = table._find(slot)
        return None if position is None else kind(table._raw, table._follow(position))

    return Field(read)


def children[T: Table](slot: int, kind: type[T]) -> Field[Sequence[T]]:
    def read(table: Table) -> list[T]:
        start, offsets = table._vector(slot, 4)
        places = range(start, start + offsets.size, 4)
        return [kind(table._raw, table._follow(place)) for place in places]

    return Field(read)


def union(slot: int, *members: type[Table]) -> Field[Table]:
    """The tag in `slot`, which counts the members from 1, and the table in the next."""

    def read(table: Table) -> Table:
        tag: int = number(slot, "B")._read(table)
        found = child(slot + 1, members[tag - 1])._read(table) if 0 < tag <= len(members) else None
        if found is None:
            raise FileError(
                f"it is damaged, or from a newer ExecuTorch: it has an entry of kind {tag}"
            )
        return found

    return Field(read)


def item[T](items: Sequence[T], index: int, what: str) -> T:
    """`items[index]`, for an index that a file gives."""
    if not 0 <= index < len(items):
        raise FileError(f"it is damaged: it refers to {what} {index}, and has {len(items)}")
    return items[index]
