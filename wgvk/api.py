"""The entry points that may need torch, and import it only then."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from wgvk.compiler.passes import optimise
from wgvk.compiler.passes.precision import check_precision
from wgvk.compiler.program import Program
from wgvk.errors import ArgumentError, ArgumentTypeError
from wgvk.gpu.context import Context, context_or_default
from wgvk.model.model import Model

if TYPE_CHECKING:
    from wgvk.fx.verify import Verdict


def compile(
    module: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    precision: str | None = None,
    *,
    context: Context | None = None,
) -> Model:
    """Compiles a model for the GPU. It takes a copy of the weights.

    Args:
        module: A `torch.nn.Module` in eval mode, an `ExportedProgram` or a `wgvk.Program`.
        args: A module's example inputs, as torch tensors or NumPy arrays.
        kwargs: Its example keyword inputs.
        dynamic_shapes: The sizes that may change between calls, as for `torch.export.export`.
        precision: None for the model's own. "fp32" computes all floats in float32. "fp16" does
            too, and stores weights and most activations as halves. Neither changes the dtypes of
            the inputs and outputs.
    """
    check_precision(precision)
    context = context_or_default(context)
    if isinstance(module, Program):
        if args or kwargs or dynamic_shapes:
            raise ArgumentError("a Program declares its own inputs; pass no examples with it")
        if not module.outputs:
            raise ArgumentError("the Program has no outputs; call its output()")
        program, rebuild = module, None
    elif any(cls.__module__.partition(".")[0] == "torch" for cls in type(module).__mro__):
        from wgvk.fx.export import import_module

        importer = import_module(module, args, kwargs or {}, dynamic_shapes, precision is None)
        program, rebuild = importer.program, importer.rebuild
    else:
        raise ArgumentTypeError(
            "wgvk.compile takes a torch.nn.Module, an ExportedProgram or a wgvk.Program, "
            f"not {type(module).__name__}"
        )
    return Model.of(optimise(program, context, precision), context, rebuild)


def verify(
    module: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    precision: str | None = None,
    tolerance: float | None = None,
    context: Context | None = None,
) -> "Verdict":
    """Runs a module in wgvk and in PyTorch, and finds the first operator where they part.

    Args:
        tolerance: The largest relative error that passes, of a tensor or of one element. By
            default 1e-4, or 2e-2 where 16-bit floats are involved.

    Returns:
        A Verdict, which is true if the outputs agree, and prints as a report.
    """
    from wgvk.fx.verify import compare

    def build(program: Program) -> Model:
        return compile(program, precision=precision, context=context)

    return compare(module, args, kwargs or {}, build, tolerance, precision == "fp16")
