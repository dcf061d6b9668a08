"""Undoes what ExecuTorch's lowering does to a module, so that the passes know its forms."""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

from wgvk.compiler.passes.composites import expand_composites
from wgvk.compiler.passes.patterns import Matcher, rewrite
from wgvk.compiler.program import Node, Program, Value
from wgvk.layout.dtypes import ScalarType
from wgvk.trees import map_leaves

# Which argument of these holds indices, whose width does not matter.
_INDICES = {
    **dict.fromkeys(["embedding", "index", "index_put"], 1),
    **dict.fromkeys(["gather", "index_copy", "index_select"], 2),
}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}


def restore_idioms(program: Program) -> Program:
    """Like a pass, it leaves its Program as it is."""
    program = rewrite(expand_composites(program), _skip_idle_view)
    program = rewrite(program, partial(_restore_linear, program.fixed_values()))
    return rewrite(program, _skip_index_casts)


def _skip_idle_view(node: Node, match: Matcher, result: Program) -> Value | None:
    value = node.outputs[0] if len(node.outputs) == 1 else None
    source = value
    while source and (args := match.args(source, "view", "expand")) and args[0].meta == source.meta:
        source = args[0]
    return None if source is value else source


def _restore_linear(
    weights: Container[Value], node: Node, match: Matcher, result: Program
) -> Value | None:
    """A linear layer arrives as a product with its transposed weight, expanded to any batch."""
    bias = None
    if node.op in ("aten.mm.default", "aten.bmm.default"):
        x, other = node.args
    elif node.op == "aten.addmm.default" and node.args[3:] == (1, 1):
        bias, x, other = node.args[:3]
    else:
        return None
    matrix = other
    while args := match.args(matrix, "clone", "expand", "unsqueeze", "view"):
        if args[0].sizes[-2:] != other.sizes[-2:]:
            return None
        matrix = args[0]
    args = match.args(matrix, "t", "permute")
    if not args or args[1:] not in ((), ((1, 0),)) or (bias and bias.sizes != other.sizes[-1:]):
        return None
    if args[0] not in weights:
        return None
    layer: Value = result.call("aten.linear", x, args[0], bias, source=node.source)
    return layer


def _skip_index_casts(node: Node, match: Matcher, result: Program) -> Value | None:
    """A delegate narrows int64 and widens it again, which takes kernels. Most readers take both."""
    call, args = partial(result.call, source=node.source), list(node.args)
    if node.base_name in _INDICES:
        places, is_cast = [_INDICES[node.base_name]], _is_resized
    elif node.base_name in _COMPARISONS or (node.base_name == "_to_copy" and args[1] is not None):
        places, is_cast = [0, 1], _is_narrowed
    else:
        return None
    for at in places:
        args[at] = map_leaves(partial(_uncast, is_cast, match, call), args[at], Value)
    if tuple(args) == tuple(node.args):
        return None
    value: Value = call(node.op, *args)
    return value


def _is_narrowed(node: Node) -> bool:
    return node.base_name == "to_int32" and node.args[0].dtype is ScalarType.Long


def _is_resized(node: Node) -> bool:
    dtypes = [value.dtype for value in (*node.inputs, *node.outputs)]
    is_widened = node.base_name == "_to_copy" and dtypes == [ScalarType.Int, ScalarType.Long]
    return is_widened or _is_narrowed(node)


def _uncast(
    is_cast: Callable[[Node], bool], match: Matcher, call: Callable[..., Any], value: Value
) -> Value:
    """The same views of what a cast has read, or else `value`."""
    node = match.producer(value)
    if node and (is_cast(node) or match.view_of(value)):
        source = _uncast(is_cast, match, call, node.args[0])
        if is_cast(node):
            return source
        if source is not node.args[0]:
            value = call(node.op, source, *node.args[1:])
    return value
