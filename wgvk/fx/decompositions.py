"""How PyTorch is to spell out the operators that wgvk does not have."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from wgvk.fx.complex_calls import has_rule
from wgvk.ops import sized_by_data
from wgvk.ops.registry import has_operator

type _Rules = dict[Any, Callable[..., Any]]
aten: Any = torch.ops.aten
# Whether this returns a view depends on strides, so PyTorch must resolve it to undo mutations.
_ALWAYS_DECOMPOSED = {"aten.reshape.default"}


def decompositions(takes_all: bool) -> _Rules:
    """Those to Core ATen, and if PyTorch cannot run what is left, any other that it knows."""
    table = _beyond_core_aten() if takes_all else {}
    table |= torch.export.default_decompositions().materialize()
    if takes_all:
        table[aten.istft.default] = _istft
    return {op: rule for op, rule in (table | _RANDOM_FACTORIES).items() if not _is_known(str(op))}


def _is_known(name: str) -> bool:
    return (has_operator(name) or name in sized_by_data.RULES) and name not in _ALWAYS_DECOMPOSED


def _beyond_core_aten() -> _Rules:
    """They end in prims, each of which is an ATen call again: perhaps the very one."""
    from torch._decomp import decomposition_table

    prims = (
        getattr(torch.ops.prims, name).default
        for name in torch._prims.__all__
        if hasattr(torch.ops.prims, name)
    )
    rules = decomposition_table | {op: op.impl_aten for op in prims if hasattr(op, "impl_aten")}
    rules[torch.ops.prims.convert_element_type.default] = torch.Tensor.to  # its own is in place
    active = set[Any]()

    def once(op: Any, /, *args: Any, **kwargs: Any) -> Any:
        if op in active:
            return NotImplemented
        active.add(op)
        try:
            return rules[op](*args, **kwargs)
        finally:
            active.remove(op)

    return {
        op: partial(once, op)
        for op in rules
        if isinstance(op, torch._ops.OpOverload)
        and not op._schema.is_mutable
        and op is not aten.as_strided_scatter.default  # whose rule works in place
        and not has_rule(str(op))
        and torch.Tag.nondeterministic_seeded not in op.tags
    }


class _CheckingOverlap(TorchFunctionMode):
    """PyTorch's rule for `istft` divides by the windows' overlap, without its kernel's check."""

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call.__name__ in ("div", "__truediv__") and isinstance(args[1], torch.Tensor):
            message = "istft: the windows leave a sample uncovered; their squares must overlap"
            aten._assert_async.msg(~(args[1].abs() < 1e-11).any(), message)
        return call(*args, **kwargs or {})


def _istft(*args: Any, **kwargs: Any) -> Any:
    with _CheckingOverlap():
        return torch._refs.istft(*args, **kwargs)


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


_RANDOM_FACTORIES = {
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
