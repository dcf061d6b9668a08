"""Non-maximum suppression, with results of a fixed size."""

import numpy as np

from wgvk.codegen.builder import Builder, KernelArgument
from wgvk.codegen.operands import Fill, KernelResult, Operand
from wgvk.errors import ArgumentError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_equal
from wgvk.layout.meta import TensorMeta
from wgvk.layout.symbolic import ceil_div
from wgvk.ops.indexing import ramp, take
from wgvk.ops.promotion import require_floats, widened
from wgvk.ops.reduction import sum_all
from wgvk.ops.registry import operator
from wgvk.ops.scan import scan
from wgvk.ops.sort import count_below, ordering

Int, Long = ScalarType.Int, ScalarType.Long

_BLOCK = 128  # a vec4u has a bit for each box of a block


@operator("wgvk.nms")
def nms(boxes: Operand, scores: Operand, iou_threshold: float) -> tuple[Operand, Operand]:
    """What `torchvision.ops.nms` returns, followed by a 0 for each dropped box, and its length."""
    require_floats(boxes, scores)
    message = f"needs boxes of sizes [count, 4] and a score for each, not {boxes} and {scores}"
    if (boxes.rank, scores.rank) != (2, 1):
        raise ArgumentError(message)
    count, dtype = boxes.sizes[0], widened(boxes.dtype)
    require_equal(boxes.sizes[1], 4, message)
    require_equal(scores.numel, count, message)
    if count == 0:
        return Fill([0], Long, 0), Fill((), Long, 0)
    order = ordering(scores, 0, descending=True)

    def emit(builder: Builder, target: Operand) -> None:
        corners = builder.copy_of(take(boxes.to(dtype), 0, order.unsqueeze(1)), 0)
        flags, blocks = builder.scratch(TensorMeta((count,), Int)), ceil_div(count, _BLOCK)
        builder.assign(flags, Fill([count], Int, 1))
        builder.dispatch(
            "detection/nms.wgsl",
            "nms",
            reads={"corners": KernelArgument(corners, 0)},
            writes={},
            updates={"kept": flags},
            groups=blocks,
            workgroup=_BLOCK,
            turns=2 * blocks,
            count=count,
            threshold=_rounded_down(iou_threshold, dtype),
            dtype=dtype,
        )
        builder.assign(target, flags)

    kept = KernelResult([count], Int, emit)
    places = count_below(scan(kept, 0, "sum"), 0, ramp([count], 0, 1))
    return take(order.pad(0, 0, 1), 0, places).to(Long), sum_all(kept, Int).to(Long)


def _rounded_down(threshold: float, dtype: ScalarType) -> float:
    """torchvision compares in float64, and the same numbers of `dtype` exceed this one."""
    with np.errstate(over="ignore"):
        nearest = dtype.numpy.type(threshold)
    return float(np.nextafter(nearest, -np.inf) if float(nearest) > threshold else nearest)
