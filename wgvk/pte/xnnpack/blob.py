"""Finds the graph and the constants in an XNNPACK delegate's bytes."""

from collections.abc import Sequence

from wgvk.errors import FileError
from wgvk.layout.dtypes import Array, ScalarType
from wgvk.pte.container import Container
from wgvk.pte.schema import Delegate
from wgvk.pte.tables import item, part, unpack
from wgvk.pte.versions import require_format
from wgvk.pte.xnnpack.schema import Graph

XNNPACK = "XnnpackBackend"


class Blob:
    """An XNNPACK delegate."""

    def __init__(self, container: Container, delegate: Delegate) -> None:
        raw = container.delegate_bytes(delegate)
        self._container, self._data = container, raw[:0]
        if _format_of(raw).startswith("XH"):  # the header is optional
            require_format(_format_of(raw), "XH00", 0)
            start, size, data_start, data_size = unpack("IIIQ", raw, 10, "a delegate")
            if data_size:
                self._data = part(raw, data_start, data_size, "a delegate's data")
            raw = part(raw, start, size, "a delegate's graph")
        if _format_of(raw) != "XN00":  # which differs only in the fields that it uses
            require_format(_format_of(raw), "XN01", 0)
        self.graph = Graph.root(raw)

    def constant(self, index: int, sizes: Sequence[int], dtype: ScalarType) -> Array:
        """A view of the graph, of the bytes after it, or of named data in the .pte or a .ptd."""
        if not self.graph.constants:
            raw = item(self.graph.inline_constants, index, "constant").data
        elif (entry := item(self.graph.constants, index, "constant")).key:
            raw = self._container.find(entry.key)
        else:
            raw = part(self._data, entry.offset, entry.size, "a constant")
        return self._container.array(raw, sizes, range(len(sizes)), dtype)


def _format_of(raw: Array) -> str:
    name = part(raw, 4, 4, "a delegate").tobytes().decode(errors="replace")
    if not name.startswith(("XH", "XN")):
        raise FileError("it is damaged: an XNNPACK delegate has no header")
    return name
