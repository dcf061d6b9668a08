"""Branches and loops. Their bodies are Programs, which compiler/stages.py runs.

A body takes tensors, and gives a tuple of them. `results` holds the sizes and the dtype of each of
the operator's own; a size there that is a new symbol is whatever the body gives. `sizes` are the
dynamic sizes that the bodies use.
"""

from collections.abc import Sequence

from wgvk.codegen.operands import KernelResult, Operand
from wgvk.errors import UnsupportedError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.symbolic import Size
from wgvk.ops.registry import operator

type Results = Sequence[tuple[Sequence[Size], ScalarType]]
type Tensors = Sequence[Operand]


@operator("wgvk.cond", is_control=True)
def cond(
    results: Results,
    sizes: Sequence[Size],
    test: Operand | Size,
    then: object,
    otherwise: object,
    operands: Tensors,
) -> list[Operand]:
    """`then(*operands)` unless `test` is 0, else `otherwise(*operands)`."""
    return _opaque(results)


@operator("wgvk.while_loop", is_control=True)
def while_loop(
    results: Results,
    sizes: Sequence[Size],
    test: object,
    body: object,
    carried: Tensors,
    operands: Tensors,
) -> list[Operand]:
    """`carried = body(*carried, *operands)`, while `test(*carried, *operands)` is true."""
    return _opaque(results)


@operator("wgvk.scan", is_control=True)
def scan(
    results: Results,
    sizes: Sequence[Size],
    step: str,
    count: Size,
    body: object,
    carried: Tensors,
    operands: Tensors,
) -> list[Operand]:
    """`*carried, *ys = body(*carried, *operands)`, with the symbol `step` from 0 to `count - 1`.

    Its results are the last `carried`, and a stack of each of the `ys`, which have 32 or 64 bits.
    """
    return _opaque(results)


def _opaque(results: Results) -> list[Operand]:
    def refuse(*_: object) -> None:
        raise UnsupportedError("a branch or a loop is no fixed list of kernels")

    return [KernelResult(sizes, dtype, refuse) for sizes, dtype in results]
