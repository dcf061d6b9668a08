"""The things that a queue can be asked to do."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

from wgvk.errors import Error
from wgvk.gpu.pipelines import Pipeline
from wgvk.gpu.resources import Buffer, HostBuffer, Texture


class Fault(NamedTuple):
    """An error that a kernel reports by writing `code` to the status word."""

    code: int
    error: type[Error]
    message: str

    @classmethod
    def of(cls, error: type[Error], message: str) -> "Fault":
        return cls(zlib.crc32(message.encode(errors="replace")) | 1, error, message)


class Launch(NamedTuple):
    """One dispatch of a kernel."""

    name: str
    pipeline: Pipeline
    bind_group: object
    grid: tuple[int, int, int]
    workgroup: tuple[int, int, int]
    sizes: bytes = b""  # the contents of its "sizes" binding
    faults: tuple[Fault, ...] = ()
    work: int = 0  # roughly, in operations
    dispatch: int = 0  # the position in its schedule of the dispatch that it is a part of


class BufferCopy(NamedTuple):
    """A copy of whole words between two buffers."""

    src: Buffer | HostBuffer
    dst: Buffer | HostBuffer
    nbytes: int
    src_offset: int = 0
    dst_offset: int = 0


class TextureCopy(NamedTuple):
    """A copy between two textures of one format and dimension, from origin to origin."""

    name: str
    src: Texture
    dst: Texture
    extents: Sequence[int]


class Timestamp(NamedTuple):
    """Notes the time at which everything before it has finished."""

    query_set: object
    query: int


class ClearBuffer(NamedTuple):
    """Fills a buffer with zeros."""

    buffer: Buffer


Command = Launch | BufferCopy | TextureCopy | Timestamp | ClearBuffer


def faults_of(commands: Sequence[Command]) -> dict[int, Fault]:
    """The errors that some commands can report, by their codes."""
    return {f.code: f for command in commands if type(command) is Launch for f in command.faults}
