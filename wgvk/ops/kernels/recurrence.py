"""The kernel that takes a recurrent layer, or its gradient, through one time step."""

from collections.abc import Callable, Sequence

from wgvk.codegen.builder import Builder, KernelArgument
from wgvk.codegen.operands import KernelResult, Operand, Variable
from wgvk.layout.meta import TensorMeta
from wgvk.layout.symbolic import Size
from wgvk.ops.kernels.gemv import choose_split, dispatch_gemv

# From a unit's products and its fields, each [steps, directions, batch, units], its next fields.
type Step = Callable[[Sequence[Operand], Sequence[Operand]], Sequence[Operand]]


def recur(steps: Size, first: Sequence[Operand], matrix: Operand, step: Step) -> list[Operand]:
    """Each field of a state before each step and after the last, given what it is at `first`.

    A field is [directions, batch, units]. In a step, the leading ones together multiply `matrix`,
    which is [directions, their length, units, 1 or 4].
    """
    (directions, batch, units), dtype, count = first[0].sizes, first[0].dtype, len(first)
    _, length, _, width = matrix.sizes
    sizes = (steps, directions, batch, units)

    def emit(builder: Builder, target: Operand) -> None:
        state = builder.scratch(TensorMeta((steps + 1, directions, batch, count * units), dtype))
        by_field = state.reshape(*target.sizes)
        for field, value in enumerate(first):
            builder.assign(by_field.select(3, field).select(0, 0), value)
        products = [Variable(sizes, dtype, f"product{n}") for n in range(int(width))]
        fields = step(products, [Variable(sizes, dtype, f"field{n}") for n in range(count)])
        b = builder.vectorised(matrix.reshape(directions, length, units * width), 2)
        typical = (batch, directions * units * width // 4, length)
        rows, vectors, k = (max(builder.typical(size), 1) for size in typical)
        dispatch_gemv(
            builder,
            "gemm/recurrence.wgsl",
            "recurrence",
            choose_split(rows, vectors, k, dtype.itemsize, builder.traits),
            batch,
            b,
            {f"next{n}": KernelArgument(x.expand(*sizes)) for n, x in enumerate(fields)},
            writes={},
            updates={"state": state},
            turns=steps,
            units=units,
            fields=count,
            columns_per_unit=width,
            eps=None,
        )
        builder.assign(target, by_field)

    states = KernelResult((steps + 1, directions, batch, count, units), dtype, emit, lanes=4)
    return [states.select(3, field) for field in range(count)]
