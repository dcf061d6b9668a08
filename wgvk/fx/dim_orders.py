"""The order in which a tensor's dims lie in memory, from the slowest to the fastest."""

from collections.abc import Sequence
from typing import Any

import torch

type Order = Sequence[int] | None  # None for a contiguous tensor's


def dim_order(tensor: torch.Tensor) -> Order:
    """That of a real or a fake tensor. A dim that is broadcast counts as the slowest."""
    strides, sizes = _hints(tensor.stride()), _hints(tensor.shape)
    places = [dim for dim, size in enumerate(sizes) if size != 1]
    by_stride = sorted(places, key=lambda dim: -(strides[dim] or 1 << 62))
    if by_stride == places:
        return None
    return sorted(range(len(sizes)), key=lambda dim: (-(strides[dim] or 1 << 62), sizes[dim] == 1))


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


def in_order(tensor: torch.Tensor, order: Order) -> torch.Tensor:
    """The tensor, or a copy if its dims lie otherwise."""
    if dim_order(tensor) == order:
        return tensor
    return (
        tensor.permute(*order).contiguous().permute(inverse(order))
        if order
        else tensor.contiguous()
    )


def _hints(sizes: Sequence[Any]) -> list[Any]:
    return [(x.node.hint or 2) if isinstance(x, torch.SymInt) else x for x in sizes]
