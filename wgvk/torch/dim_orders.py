"""The order in which a result's dims lie in memory. `view` depends on it being PyTorch's."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from wgvk.codegen.operands import Operand
from wgvk.torch.tensors import memory_order
from wgvk.trees import leaves, map_leaves

_CHANNELS_LAST = ((0, 2, 3, 1), (0, 2, 3, 4, 1))


def dim_orders(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Operand | None]
) -> list[Sequence[int]]:
    """For each result of a call, its dims from the slowest to the fastest."""
    tensors = list(leaves((args, kwargs), torch.Tensor))
    models: Sequence[Any] = [None] * len(results)
    if torch.Tag.pointwise in op.tags:
        models = [y and _elementwise_model(y, tensors) for y in results]
    elif any(memory_order(x.shape, x.stride()) in _CHANNELS_LAST for x in tensors):
        with suppress(RuntimeError), FakeTensorMode():  # the CPU may lack the operator
            fake_args, fake_kwargs = map_leaves(_without_data, (args, kwargs), torch.Tensor)
            returned = op(*fake_args, **fake_kwargs)
            models = returned if isinstance(returned, tuple | list) else [returned]
    return [_order(y, model) if y else [] for y, model in zip(results, models, strict=True)]


def _order(result: Operand, model: torch.Tensor | None) -> Sequence[int]:
    if model is None or model.shape != result.sizes:
        return range(result.rank)
    return memory_order(model.shape, model.stride()) or range(result.rank)


def _elementwise_model(result: Operand, inputs: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """Such a result follows its first input that is not broadcast."""
    first = next((x for x in inputs if x.shape == result.sizes and 0 not in x.stride()), None)
    return None if first is None else torch.empty_like(_without_data(first, "meta"))


def _without_data(x: torch.Tensor, device: str = "cpu") -> torch.Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
