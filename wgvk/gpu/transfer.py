"""Moves arrays of any size between the host and the GPU, through a bounded amount of staging."""

from collections.abc import Collection
from itertools import product

import numpy as np

from wgvk.errors import OutOfMemoryError
from wgvk.gpu import native
from wgvk.gpu.queue import Queue
from wgvk.gpu.resources import Buffer, Device, Texture
from wgvk.gpu.staging import Transfer
from wgvk.gpu.tickets import Ticket
from wgvk.layout.dtypes import Array

_CHUNK_BYTES = 16 << 20
_SMALL_BYTES = 64 << 10  # not worth a submit of their own


class Transfers:
    """Copies that come after all earlier work. A read raises the faults of `tickets` first."""

    def __init__(self, device: Device, queue: Queue) -> None:
        self._device, self._queue = device, queue

    def upload(self, buffer: Buffer, data: Array) -> None:
        """Fills `buffer` from byte 0 with a contiguous array, without waiting."""
        raw, queue = data.reshape(-1).view(np.uint8), self._queue
        for start in range(0, raw.size, _CHUNK_BYTES):
            queue.enqueue_transfer(
                queue.staging.send(raw[start : start + _CHUNK_BYTES]).to(buffer, start)
            )
            if raw.size > _SMALL_BYTES:
                queue.flush()

    def download(self, buffer: Buffer, data: Array, tickets: Collection[Ticket] = ()) -> None:
        """Fills a contiguous array from byte 0 of `buffer`."""
        raw, queue = data.reshape(-1).view(np.uint8), self._queue

        def request(start: int) -> Transfer:
            transfer = queue.staging.fetch(buffer, min(raw.size - start, _CHUNK_BYTES), start)
            queue.enqueue_transfer(transfer)
            queue.flush(with_status=True)
            return transfer

        travelling = request(0)
        queue.raise_faults(tickets)
        for start in range(0, raw.size, _CHUNK_BYTES):
            arrived = travelling
            if start + _CHUNK_BYTES < raw.size:
                travelling = request(start + _CHUNK_BYTES)
            arrived.read(raw[start : start + _CHUNK_BYTES])

    def write_texture(self, texture: Texture, texels: Array) -> None:
        """Fills a texture, from its origin, with an array [z, y, x, 4]."""
        depth, height = texels.shape[:2]
        rows = max(_CHUNK_BYTES // texels[0, 0].nbytes, 1)
        slices = max(rows // height, 1)
        with self._queue.lock, native.explained(OutOfMemoryError, "a texture could not be filled"):
            self._queue.flush()
            # In parts, since wgpu loses the device if it cannot allocate its copy of the data.
            for z, y in product(range(0, depth, slices), range(0, height, rows)):
                part, place = texels[z : z + slices, y : y + rows], (0, y, z)
                where = {"texture": texture, "origin": place}
                self._device.queue.write_texture(where, part, *_region(part))
                self._device.queue.submit([])  # or wgpu keeps that copy until the next one
                if part.size < texels.size:
                    native.wait(self._device)

    def read_texture(self, texture: Texture, texels: Array, tickets: Collection[Ticket]) -> None:
        """Fills an array [z, y, x, 4] from a texture's origin."""
        with self._queue.lock:
            self._queue.flush()
            self._queue.raise_faults(tickets)
            data = self._device.queue.read_texture({"texture": texture}, *_region(texels))
        texels[...] = np.frombuffer(data, texels.dtype).reshape(texels.shape)


def _region(texels: Array) -> tuple[dict[str, int], tuple[int, int, int]]:
    z, y, x, _ = texels.shape
    return {"bytes_per_row": 4 * x * texels.itemsize, "rows_per_image": y}, (x, y, z)
