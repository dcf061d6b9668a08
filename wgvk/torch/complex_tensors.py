"""complex64 tensors on the device. Their memory holds pairs of float32, as kernels see it."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

from wgvk.codegen.operands import Operand
from wgvk.compiler.program import Program, Value
from wgvk.fx.calls import default_of
from wgvk.fx.complex_calls import ComplexCalls, Rule, find_rule
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.meta import TensorMeta
from wgvk.model.complex_tensors import require_complex64
from wgvk.torch.plans import Kernel
from wgvk.torch.registered import Unlisted, call_kernel
from wgvk.torch.tensors import plain_meta
from wgvk.trees import leaves, map_leaves

Tensor = torch.Tensor


def pairs_meta(sizes: Sequence[int], dtype: torch.dtype) -> TensorMeta:
    """That of the memory for a complex tensor."""
    require_complex64(dtype)
    return plain_meta([*sizes, 2], ScalarType.Float)


def is_complex_call(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call takes or makes complex numbers."""
    name = op._schema.name
    return name in ("aten::complex", "aten::polar", "aten::_fft_r2c") or any(
        x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex) or x is torch.complex64
        for x in pytree.tree_leaves((args, kwargs))
    )


def has_complex_form(op: Any) -> bool:
    return not op._schema.is_mutable and find_rule(str(op)) is not None


def run_complex(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """As one plan, by the rule that `wgvk.compile` has for the operator."""
    on_meta = pytree.tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs))
    examples = [x for x in pytree.tree_leaves(op(*on_meta[0], **on_meta[1])) if x.is_complex()]
    for example in examples:
        require_complex64(example.dtype)
    rest = (kwargs.get(x.name, default_of(x)) for x in op._schema.arguments[len(args) :])
    given = [torch.float32 if x is torch.complex64 else x for x in (*args, *rest)]
    are_pairs = [int(x.is_complex()) for x in leaves(given, Tensor)]
    given = map_leaves(lambda x: _pairs(x.resolve_conj()) if x.is_complex() else x, given, Tensor)
    result = call_kernel(_kernel_of(op), bool(examples), are_pairs, *given)
    return map_leaves(torch.view_as_complex, result, Tensor) if examples else result


def copy_complex(dst: Tensor, src: Tensor) -> None:
    """For any two devices, where either tensor is complex."""
    if not dst.is_complex():
        dst.copy_(_pairs(src).any(-1) if dst.dtype is torch.bool else _pairs(src)[..., 0])
    elif not src.is_complex():
        _pairs(dst)[..., 0].copy_(src)
        _pairs(dst)[..., 1].zero_()
    else:
        _pairs(dst).copy_(_pairs(src.resolve_neg()))
        if dst.is_conj() != src.is_conj():
            _pairs(dst)[..., 1].neg_()


def _pairs(z: Tensor) -> Tensor:
    """A view of the memory, which for a lazy conjugate has the other sign."""
    return torch.view_as_real(z.conj() if z.is_conj() else z)


@cache
def _kernel_of(op: Any) -> Kernel:
    rule = find_rule(str(op))
    assert rule
    return Kernel(Unlisted(op._schema.name.partition("::")[2]), partial(_trace, op, rule))


def _trace(op: Any, rule: Rule, is_complex: bool, are_pairs: Sequence[int], *args: Any) -> Any:
    program, operands, flags = Program(), dict[Value, Operand](), iter(are_pairs)
    calls = ComplexCalls(program)

    def declare(x: Operand) -> Any:
        operands[value := program.value(x.sizes, x.dtype)] = x
        return calls.parts(value) if next(flags) else value

    names = (parameter.name for parameter in op._schema.arguments)
    named = dict(zip(names, map_leaves(declare, args, Operand), strict=True))
    result = calls.add(rule, str(op), named, is_complex, "")
    for node in program.nodes:
        operands.update(zip(node.outputs, node.trace(operands), strict=True))
    return map_leaves(operands.__getitem__, result, Value)
