"""The table of functions that turn each kind of XNNPACK node into calls."""

from collections.abc import Callable
from typing import Any, NamedTuple

from wgvk.pte.xnnpack.tensors import Tensor
from wgvk.pte.xnnpack.values import Values

KEEP_DIMS = 0x40  # the exporter also sets it on pooling nodes, where it means nothing


class Translation(NamedTuple):
    """`function(values, fields)` gives the node's result. It honours the bits in `flags`."""

    function: Callable[[Values, Any], Tensor]
    flags: int


TRANSLATIONS: dict[str, Translation] = {}


def translates[Function: Callable[..., Tensor]](
    kind: str, flags: int = 0
) -> Callable[[Function], Function]:
    """Registers the decorated function for a kind of node."""

    def register(function: Function) -> Function:
        TRANSLATIONS[kind] = Translation(function, flags)
        return function

    return register
