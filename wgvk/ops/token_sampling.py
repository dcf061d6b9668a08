"""Draws a language model's next token."""

import math

from wgvk.codegen.builder import Builder, KernelArgument
from wgvk.codegen.operands import KernelResult, Operand
from wgvk.errors import ArgumentError, UnsupportedError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_at_most
from wgvk.layout.symbolic import ceil_div
from wgvk.ops.registry import operator
from wgvk.ops.views import require_sizes

_LARGEST_VOCABULARY = 1 << 20


@operator("wgvk.sample")
def sample(logits: Operand, settings: Operand) -> Operand:
    """An int32 index for each row of `logits`.

    A row of `settings` is the temperature, top-k, top-p, min-p and a uniform random number below
    1. A temperature of 0 takes the first of the largest, and a top-k of 0 sets no limit.
    """
    if logits.rank != 2:
        raise ArgumentError(f"needs rows of logits, not {logits}")
    rows, count = logits.sizes
    require_sizes(settings, (rows, 5))
    require_at_most(1, count, "there is nothing to choose from")
    message = f"a vocabulary can have {_LARGEST_VOCABULARY:,} tokens"
    require_at_most(count, _LARGEST_VOCABULARY, message, UnsupportedError)

    def emit(builder: Builder, target: Operand) -> None:
        x, traits = builder.vectorised(logits.to(ScalarType.Float), 1), builder.traits
        builder.dispatch(
            "reduce/sample.wgsl",
            "sample",
            reads={
                "x": KernelArgument(x.pad(1, 0, -count % 4, -math.inf), 1),
                "setting": KernelArgument(settings.to(ScalarType.Float)),
            },
            writes={"y": KernelArgument(target)},
            groups=rows,
            workgroup=1
            << min(256 if traits.is_cpu else 1024, traits.workgroup_size).bit_length() - 1,
            vectors=ceil_div(count, 4),
        )

    return KernelResult((rows,), ScalarType.Int, emit)
