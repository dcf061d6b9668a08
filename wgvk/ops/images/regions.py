"""torchvision's RoIAlign: the means of bilinear samples in a grid of bins over each region."""

from wgvk.codegen.builder import Builder, KernelArgument
from wgvk.codegen.operands import KernelResult, Operand
from wgvk.codegen.placement import buffer_for
from wgvk.errors import ArgumentError
from wgvk.gpu.adapter import LOOP_BUDGET
from wgvk.layout.guards import require_at_most, require_equal
from wgvk.layout.symbolic import Size, ceil_div, minimum, product
from wgvk.ops.images.spatial import first_spatial_dim
from wgvk.ops.pointwise import maximum, mul, sub, true_divide
from wgvk.ops.promotion import as_operand, require_floats, require_one_dtype, widened
from wgvk.ops.registry import operator
from wgvk.ops.rounding import ceil
from wgvk.ops.views import cat

_WORKGROUP = 64
_MARGIN = 6  # adaptive samples are about a pixel apart, so an image has at most so many more


@operator("torchvision.roi_align")
def roi_align(
    x: Operand,
    rois: Operand,
    spatial_scale: float,
    pooled_height: Size,
    pooled_width: Size,
    sampling_ratio: int,
    aligned: bool,
) -> Operand:
    """A region is (image, x1, y1, x2, y2). Without a ratio, a bin has about a sample per pixel."""
    require_floats(x, rois)
    require_one_dtype(x, rois)
    message = f"needs a batch of images and regions of sizes [count, 5], not {x} and {rois}"
    if first_spatial_dim(x, 2) != 2 or rois.rank != 2:
        raise ArgumentError(message)
    require_equal(rois.sizes[1], 5, message)
    require_at_most(minimum(rois.sizes[0], 1), x.sizes[0], message)
    require_at_most(1, minimum(pooled_height, pooled_width), "needs at least one bin each way")
    dtype, sizes = widened(x.dtype), (rois.sizes[0], x.sizes[1], pooled_height, pooled_width)

    corners = sub(mul(rois.to(dtype), spatial_scale), 0.5 * aligned)
    starts = corners.narrow(1, 1, 2)
    extents = sub(corners.narrow(1, 3, 2), starts)
    grid = cat([as_operand(n, dtype, (1, 1)) for n in (pooled_width, pooled_height)], 1)
    bins = true_divide(extents if aligned else maximum(extents, 1), grid)
    counts, most = maximum(ceil(bins), 0), [n + _MARGIN for n in (x.sizes[3], x.sizes[2])]
    if sampling_ratio > 0:
        counts, most = as_operand(sampling_ratio, dtype, bins.sizes), [sampling_ratio] * 2

    def emit(builder: Builder, target: Operand) -> None:
        # One launch takes a bounded share of a bin's samples. Later ones add theirs, if it has any.
        turns = ceil_div(product(most), LOOP_BUDGET)
        total = None if turns == 1 else builder.scratch(buffer_for(sizes, dtype, 1))
        places = (sizes[0], *sizes[2:], ceil_div(sizes[1], 4))
        geometry = {"image": rois.select(1, 0), "start": starts, "bin": bins, "count": counts}
        builder.dispatch(
            "detection/roi_align.wgsl",
            "roi_align",
            reads={
                "x": KernelArgument(builder.vectorised(x, 1), 1),
                **{name: KernelArgument(operand) for name, operand in geometry.items()},
            },
            writes={} if total else {"y": KernelArgument(target, 1)},
            updates={"total": total} if total else {},
            groups=ceil_div(product(places), _WORKGROUP),
            workgroup=_WORKGROUP,
            turns=turns,
            takes_turns=total is not None,
            places=places,
            sizes=x.sizes,
            most=most,
            share=LOOP_BUDGET,
            is_adaptive=sampling_ratio <= 0,
            dtype=dtype,
        )
        if total:
            builder.assign(target, total)

    return KernelResult(sizes, x.dtype, emit, lanes=1)
