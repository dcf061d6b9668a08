"""Moves bytes between the host and GPU buffers."""

from itertools import pairwise

import numpy as np

from wgvk.gpu.commands import BufferCopy
from wgvk.gpu.queue import Queue
from wgvk.gpu.resources import Buffer, Device, HostBuffer, Texture
from wgvk.gpu.workers import THREADS, workers
from wgvk.layout.dtypes import Array

_CHUNK_BYTES = 16 << 20
_SMALL_BYTES = 64 << 10
_BYTES_PER_THREAD = 1 << 20


def copy_array(dst: Array, src: Array) -> None:
    """`dst[...] = src`, on several threads if it is large: one cannot fill a PCIe link."""
    threads = min(dst.nbytes // _BYTES_PER_THREAD, THREADS)
    if threads < 2:
        dst[...] = src
        return
    if dst.flags.c_contiguous and src.flags.c_contiguous:
        dst, src = dst.reshape(-1), src.reshape(-1)
    dim = next((d for d, size in enumerate(dst.shape) if size >= threads), 0)
    dst, src = dst.swapaxes(0, dim), src.swapaxes(0, dim)
    first, *rest = (
        slice(*e) for e in pairwise(len(dst) * k // threads for k in range(threads + 1))
    )
    jobs = [workers("copy").submit(dst.__setitem__, part, src[part]) for part in rest]
    try:
        dst[first] = src[first]
    finally:  # the other threads must be out of a mapping before it can go
        for job in jobs:
            job.result()


def whole_words(nbytes: int) -> int:
    """`nbytes` rounded up to what a GPU copy can move."""
    return nbytes + -nbytes % 4


def _region(texels: Array) -> tuple[dict[str, int], tuple[int, int, int]]:
    z, y, x, _ = texels.shape
    return {"bytes_per_row": 4 * x * texels.itemsize, "rows_per_image": y}, (x, y, z)


class Transfers:
    """Streams arrays of any size through a bounded amount of kept host memory."""

    def __init__(self, device: Device, queue: Queue) -> None:
        self._device, self._queue = device, queue
        self._chunks: dict[tuple[bool, int], HostBuffer] = {}
        self._small = HostBuffer(device, 4 * _SMALL_BYTES, write=True)
        self._small_used = self._unfinished_bytes = 0

    def upload(self, buffer: Buffer, data: Array) -> None:
        """Fills `buffer` from byte 0 with a contiguous array, after all earlier work."""
        raw = data.reshape(-1).view(np.uint8)
        with self._queue.lock:
            self._queue.release_held()  # which may submit, and so recycle the host buffers
            if 0 < raw.size <= _SMALL_BYTES:
                return self._upload_small(buffer, raw)
            for number, start in enumerate(range(0, raw.size, _CHUNK_BYTES)):
                part = raw[start : start + _CHUNK_BYTES]
                chunk = self._chunk(True, number, part.size)
                if chunk.is_mapped:  # what it holds may not have left yet
                    self._queue.flush()
                copy_array(chunk.mapped()[: part.size], part)
                self._queue.enqueue([BufferCopy(chunk, buffer, whole_words(part.size), 0, start)])
                if raw.size > _BYTES_PER_THREAD:  # less is not worth a submit of its own
                    self._queue.flush()

    def download(self, buffer: Buffer, data: Array) -> None:
        """Fills a contiguous array from byte 0 of `buffer`, after all earlier work."""
        raw = data.reshape(-1).view(np.uint8)

        def request(start: int) -> HostBuffer:
            nbytes = min(raw.size - start, _CHUNK_BYTES)
            chunk = self._chunk(False, start // _CHUNK_BYTES, nbytes)
            self._queue.enqueue([BufferCopy(buffer, chunk, whole_words(nbytes), start)])
            self._queue.flush()
            return chunk

        with self._queue.lock:
            chunk = request(0)
            for start in range(0, raw.size, _CHUNK_BYTES):
                self._queue.wait()
                arrived, part = chunk.mapped(), raw[start : start + _CHUNK_BYTES]
                if start + _CHUNK_BYTES < raw.size:
                    chunk = request(start + _CHUNK_BYTES)  # travels during the copy below
                copy_array(part, arrived[: part.size])

    def write_texture(self, texture: Texture, texels: Array) -> None:
        """Fills a texture, from its origin, with an array [z, y, x, 4]."""
        with self._queue.lock:
            self._queue.flush()
            self._device.queue.write_texture({"texture": texture}, texels, *_region(texels))
            self._device.queue.submit([])  # or wgpu keeps its copy of the data until the next one

    def read_texture(self, texture: Texture, texels: Array) -> None:
        """Fills an array [z, y, x, 4] from a texture's origin."""
        with self._queue.lock:
            self._queue.wait()
            data = self._device.queue.read_texture({"texture": texture}, *_region(texels))
        texels[...] = np.frombuffer(data, texels.dtype).reshape(texels.shape)

    def _upload_small(self, buffer: Buffer, raw: Array) -> None:
        """Never waits for the GPU, and rides in the next submit if it can."""
        start = self._small_used if self._small.is_mapped else 0
        end = start + whole_words(raw.size)
        if (self._small.is_mapped or self._queue.is_idle) and end <= self._small.buffer.size:
            self._small_used = end
            self._small.mapped()[start : start + raw.size] = raw
            self._queue.enqueue([BufferCopy(self._small, buffer, end - start, start)])
            return
        self._queue.write(buffer, 0, raw.tobytes() + bytes(-raw.size % 4))
        self._unfinished_bytes += _SMALL_BYTES  # wgpu keeps a copy until the next wait
        if self._unfinished_bytes > _CHUNK_BYTES:
            self._unfinished_bytes = 0
            self._queue.wait()

    def _chunk(self, write: bool, number: int, nbytes: int) -> HostBuffer:
        """One of two host buffers per direction, so that host and GPU can each work on one."""
        chunk = self._chunks.get((write, number % 2))
        if chunk is None or chunk.buffer.size < nbytes:
            size = max(1 << (nbytes - 1).bit_length(), _SMALL_BYTES)
            chunk = self._chunks[write, number % 2] = HostBuffer(self._device, size, write)
        return chunk
