"""What XNNPACK computes that ATen's operators could say only in several kernels."""

from collections.abc import Sequence

from wgvk.codegen.operands import Operand
from wgvk.layout.dtypes import ScalarType
from wgvk.ops.kernels.rows import OverRow, rowwise
from wgvk.ops.pointwise import add, clamp, maximum, minimum, mul, sub, true_divide
from wgvk.ops.promotion import require_floats
from wgvk.ops.reduction import reduced_dims
from wgvk.ops.registry import operator
from wgvk.ops.rounding import round_half_to_even

_STEPS = 255
_LEAST_SPAN = 2.0**-100  # keeps the steps per unit finite in a row of zeros


@operator("wgvk.round_to_int8_range")
def round_to_int8_range(x: Operand, dims: Sequence[int]) -> Operand:
    """Dynamic quantization and its inverse, in float32. A row is all of `dims`.

    Each row is rounded to 256 even levels that cover its elements, one of which is zero.
    """

    def function(row: Operand, over_row: OverRow) -> Operand:
        least, most = minimum(over_row(row, "min"), 0), maximum(over_row(row, "max"), 0)
        span = maximum(sub(most, least), _LEAST_SPAN)
        per_unit = true_divide(_STEPS, span)
        lowest, level = (round_half_to_even(mul(y, per_unit)) for y in (least, row))
        return mul(clamp(level, lowest, add(lowest, _STEPS)), true_divide(span, _STEPS))

    require_floats(x)
    return rowwise(x.to(ScalarType.Float), reduced_dims(x, dims), function, "quantize_rows")
