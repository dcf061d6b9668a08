"""The patches of PyTorch that hold while wgvk traces a module."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._library.fake_impl import FakeImplCtx


@contextmanager
def mending_torch() -> Iterator[None]:
    rules: Any = torch._decomp.decompositions
    with (
        patch.object(rules, "one_layer_lstm", partial(_lstm, rules.one_layer_lstm)),
        # torchvision's nms calls the old name, which promises a size of at least 2.
        patch.object(FakeImplCtx, "create_unbacked_symint", FakeImplCtx.new_dynamic_size),
        # A failure would print the whole graph so far.
        patch("torch.export._trace.print", lambda *_, **__: None, create=True),
    ):
        yield


def _lstm(original: Any, x: Any, hidden: Any, *args: Any, **kwargs: Any) -> Any:
    """The oldest releases trace an LSTM's last states with a dim too many."""
    y, last = original(x, hidden, *args, **kwargs)
    return y, tuple(end.reshape(first.shape) for end, first in zip(last, hidden, strict=True))
