"""Recognises attention that is spelled out as two products with a softmax between them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from wgvk.compiler.passes.patterns import RESHAPES, Matcher, is_number, rewrite
from wgvk.compiler.program import Node, Program, Value
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.symbolic import Sizes

_MATMULS = ("matmul", "bmm")
_MOST_STEPS = 32  # between a softmax and its matmul, or between that and a scale
_LARGEST_MOVED_SCALE = 2.0**12  # a larger one may be what keeps the scores from overflowing


class _Scores(NamedTuple):
    """`query @ key.mT * scale + bias`."""

    query: Value
    key: Value
    scale: float = 1.0
    bias: Value | None = None


def fuse_attention(program: Program) -> Program:
    return rewrite(program, _replace)


def _replace(node: Node, match: Matcher, result: Program) -> Value | None:
    if node.builtin_name not in _MATMULS:
        return None
    weights, value = node.args
    if value.dtype.wgsl != "f32" or len(value.sizes) < 2:
        return None
    # The kernel computes in float32. Any other cast on the way rounds, and must stay.
    dtypes = {value.dtype, ScalarType.Float}
    source = _before_casts_and_reshapes(weights, match, dtypes)
    source, is_safe = _before_masked_row_check(source, match)
    softmax = match.args(source, "_softmax", "_safe_softmax")
    if not softmax or softmax[1] not in (-1, len(source.sizes) - 1):
        return None
    call = partial(result.call, source=node.source)
    scores = _parse(softmax[0], match, call, dtypes, _MOST_STEPS)
    if not scores or {scores.query.dtype, scores.key.dtype, weights.dtype} != {value.dtype}:
        return None
    query, key, scale, bias = _regrouped(scores, source.sizes, weights.sizes, call)
    is_safe |= bool(match.args(source, "_safe_softmax"))
    fused: Value = call("wgvk.attention", query, key, value, bias, scale, False, is_safe)
    return fused


def _before_casts_and_reshapes(value: Value, match: Matcher, dtypes: set[ScalarType]) -> Value:
    while match.uses[value] == 1 and (args := match.args(value, "_to_copy", *RESHAPES)):
        if args[0].sizes[-2:] != value.sizes[-2:] or args[0].dtype not in dtypes:
            break
        value = args[0]
    return value


def _before_masked_row_check(value: Value, match: Matcher) -> tuple[Value, bool]:
    """PyTorch's own attention decomposes into `where(all(scores == -inf), 0, softmax(scores))`."""
    if (
        (choice := match.args(value, "where"))
        and (zeros := match.args(choice[1], "full_like"))
        and (softmax := match.args(choice[2], "_softmax"))
        and (none := match.args(choice[0], "logical_not"))
        and (some := match.args(none[0], "any"))
        and (unmasked := match.args(some[0], "logical_not"))
        and (zeros[1], *some[1:]) == (0, -1, True)
        and match.args(unmasked[0], "eq") == (softmax[0], -math.inf)
    ):
        return choice[2], True
    return value, False


def _parse(
    value: Any, match: Matcher, call: Callable[..., Any], dtypes: set[ScalarType], steps: int
) -> _Scores | None:
    """The scores that `value` is, found within `steps` operators. Calls added in vain are dead."""
    if not steps or not isinstance(value, Value) or value.dtype not in dtypes:
        return None
    if product := match.args(value, *_MATMULS):
        if min(len(x.sizes) for x in product) < 2:
            return None
        (query, a), (key, b) = (_unscaled(x, match, call, _MOST_STEPS) for x in product)
        return _Scores(query, call("aten.transpose.int", key, -1, -2), a * b)
    args = match.args(value, "_to_copy", "mul", "div", "add", "masked_fill", *RESHAPES)
    if not args or not isinstance(args[0], Value) or args[0].sizes[-2:] != value.sizes[-2:]:
        return None
    scores = _parse(args[0], match, call, dtypes, steps - 1)
    if not scores or match.args(value, "_to_copy"):
        return scores
    if match.args(value, *RESHAPES):
        return _regrouped(scores, args[0].sizes, value.sizes, call)
    if args[0].sizes != value.sizes:
        return None
    if match.args(value, "mul", "div"):
        if len(args) != 2 or not _is_movable(args[1]) or scores.bias:
            return None
        scale = scores.scale * args[1] ** (1 if match.args(value, "mul") else -1)
        return scores._replace(scale=scale) if _is_movable(scale) else None
    if match.args(value, "masked_fill") and args[2] == -math.inf:
        bias = scores.bias or call("aten.zeros", (), ScalarType.Float)
        return scores._replace(bias=call("aten.where.self", args[1], -math.inf, bias))
    if not (match.args(value, "add") and isinstance(args[1], Value) and args[2] == 1):
        return None
    bias = (
        args[1]
        if args[1].dtype is ScalarType.Float
        else call("aten._to_copy", args[1], value.dtype)
    )
    if scores.bias:
        bias = call("aten.add.Tensor", call("aten._to_copy", scores.bias, ScalarType.Float), bias)
    return scores._replace(bias=bias)


def _is_movable(scale: Any) -> bool:
    return is_number(scale) and 1 / _LARGEST_MOVED_SCALE <= abs(scale) <= _LARGEST_MOVED_SCALE


def _unscaled(
    value: Value, match: Matcher, call: Callable[..., Any], steps: int
) -> tuple[Value, float]:
    if steps and (view := match.view_of(value)):
        source, scale = _unscaled(view.args[0], match, call, steps - 1)
        return (value if scale == 1 else call(view.op, source, *view.args[1:])), scale
    args = match.args(value, "mul")
    if args and _is_movable(args[1]) and getattr(args[0], "dtype", None) is value.dtype:
        return args[0], args[1]
    return value, 1.0


def _regrouped(scores: _Scores, old: Sizes, new: Sizes, call: Callable[..., Any]) -> _Scores:
    """The same scores with the dims before the last two reshaped."""

    def regroup(x: Value, last: Sizes) -> Value:
        whole = call("aten.expand", x, (*old[:-2], *last))
        regrouped: Value = call("aten.view", whole, (*new[:-2], *last))
        return regrouped

    if old == new:
        return scores
    query, key = (regroup(x, x.sizes[-2:]) for x in scores[:2])
    return _Scores(query, key, scores.scale, scores.bias and regroup(scores.bias, old[-2:]))
