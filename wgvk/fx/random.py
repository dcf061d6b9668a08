"""Decompositions of PyTorch's factories of random tensors into the fills that wgvk has."""

from collections.abc import Callable
from typing import Any

import torch

aten: Any = torch.ops.aten


def _new(fill: Any, at: int, **defaults: Any) -> Callable[..., Any]:
    """For a factory whose argument `at` is the sizes, after those of `fill`."""

    def rule(*args: Any, generator: Any = None, **options: Any) -> Any:
        given = {name: x for name, x in options.items() if x is not None}
        return fill(torch.empty(args[at], **defaults | given), *args[:at], generator=generator)

    return rule


def _like(fill: Any) -> Callable[..., Any]:
    def rule(x: Any, *args: Any, **options: Any) -> Any:
        return fill(torch.empty_like(x, **options), *args)

    return rule


def _between(x: Any, low: int, high: int, generator: Any = None) -> Any:
    """A graph cannot hold `aten.random.from`, whose name is a keyword."""
    return (aten.random.to(x.long(), high - low, generator=generator) + low).to(x.dtype)


RULES = {
    aten.rand.default: _new(aten.uniform.default, 0),
    aten.randn.default: _new(aten.normal_functional.default, 0),
    aten.normal.float_float: _new(aten.normal_functional.default, 2),
    aten.randint.default: _new(aten.random.to, 1, dtype=torch.int64),
    aten.randint.low: _new(_between, 2, dtype=torch.int64),
    aten.rand_like.default: _like(aten.uniform.default),
    aten.randn_like.default: _like(aten.normal_functional.default),
    aten.randint_like.default: _like(aten.random.to),
    aten.randint_like.low_dtype: _like(_between),
}
