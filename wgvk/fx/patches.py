"""The patches of PyTorch that hold while wgvk traces a module."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._library.fake_impl import FakeImplCtx
from torch._subclasses import FakeTensor, fake_impls
from torch.fx.experimental.proxy_tensor import get_proxy_mode


@contextmanager
def mending_torch() -> Iterator[None]:
    rules: Any = torch._decomp.decompositions
    branches: Any = importlib.import_module("torch._higher_order_ops.cond")
    with (
        patch.object(branches, "_merge_output", partial(_merged, branches._merge_output)),
        patch.object(fake_impls, "_unique", partial(_unique, fake_impls._unique)),
        _tracing_batched_nms(),
        patch.object(rules, "_rnn_helper", partial(_rnn, rules._rnn_helper)),
        # torchvision's nms calls the old name, which promises a size of at least 2.
        patch.object(FakeImplCtx, "create_unbacked_symint", FakeImplCtx.new_dynamic_size),
        # A failure would print the whole graph so far.
        patch("torch.export._trace.print", lambda *_, **__: None, create=True),
    ):
        yield


def _rnn(original: Any, x: Any, *args: Any) -> Any:
    """PyTorch finds the sizes of an RNN's results step by step, which fixes its length."""

    def layer(x: Any, hidden: Any, *_: Any, **__: Any) -> Any:
        width = (hidden[0] if isinstance(hidden, tuple) else hidden).shape[-1]
        return x.new_empty(*x.shape[:2], width), hidden

    wants_sizes = isinstance(x, FakeTensor) and x.ndim == 3 and get_proxy_mode() is None
    return original(x, *args[:-1], layer if wants_sizes else args[-1])


def _unique(original: Any, *args: Any, **kwargs: Any) -> Any:
    """The oldest releases trace the inverse and the counts in the dtype of the values."""
    values, *others = original(*args, **kwargs)
    return values, *(x.new_empty(x.shape, dtype=torch.int64) for x in others)


def _merged(original: Any, a: Any, b: Any, mode: Any) -> Any:
    """A size in which two branches differ would be at least 2, as export takes dynamic ones for."""
    if not any(isinstance(n, torch.SymInt) for x in (a, b) for n in getattr(x, "shape", ())):
        return original(a, b, mode)
    constrain = mode.shape_env.constrain_symbol_range

    def from_one(symbol: Any, low: Any, high: Any) -> None:
        constrain(symbol, 1 if low == 2 else low, high)

    with patch.object(mode.shape_env, "constrain_symbol_range", from_one):
        return original(a, b, mode)


@contextmanager
def _tracing_batched_nms() -> Iterator[None]:
    """torchvision's branches on the number of boxes. Its code is swapped, as modules import it."""
    function = getattr(sys.modules.get("torchvision.ops.boxes"), "batched_nms", _batched_nms)
    code, function.__code__ = function.__code__, _batched_nms.__code__
    try:
        yield
    finally:
        function.__code__ = code


def _batched_nms(boxes: Any, scores: Any, idxs: Any, iou_threshold: float) -> Any:
    """Moves each class's boxes apart from the others'. Its only global is `torch`."""
    ends = torch.cat([boxes.flatten(), boxes.new_full([1], -torch.inf)])
    offsets = idxs.to(boxes) * (ends.max() + 1)
    return torch.ops.torchvision.nms(boxes + offsets[:, None], scores, iou_threshold)
