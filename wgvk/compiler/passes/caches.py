"""Stops attention over a cache at the last key that its mask lets through."""

import math
from functools import partial

from wgvk.compiler.passes.patterns import Matcher, rewrite
from wgvk.compiler.program import Node, Program, Value
from wgvk.layout.dtypes import ScalarType


def skip_unwritten_keys(program: Program) -> Program:
    return rewrite(program, _replace)


def _replace(node: Node, match: Matcher, result: Program) -> Value | None:
    if node.builtin_name not in ("attention", "scaled_dot_product_attention"):
        return None
    query, key, value, mask, *options = node.args
    cache = match.beneath_views(key)
    if mask is None or not (cache in result.states or cache in result.updates.values()):
        return None
    call = partial(result.call, source=node.source)
    if node.builtin_name == "attention":
        scale, is_causal, zero_if_masked, counts = options
    else:
        (_, is_causal, scale, shares_heads), zero_if_masked, counts = options, True, None
        if scale is None and isinstance(query.sizes[-1], int):
            scale = max(query.sizes[-1], 1) ** -0.5
        if shares_heads:
            key, value = (call("wgvk.repeat_heads", x, query) for x in (key, value))
        if mask.dtype is ScalarType.Bool:
            mask = call("aten.where.self", mask, 0.0, -math.inf)
    if counts or scale is None or mask.sizes[-1:] != key.sizes[-2:-1]:
        return None
    counts = call("wgvk.visible_keys", mask)
    bounded: Value = call(
        "wgvk.attention", query, key, value, mask, scale, is_causal, zero_if_masked, counts
    )
    return bounded
