"""The entry points that may need torch, and import it only then."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from wgvk.compiler.passes import optimise
from wgvk.compiler.passes.precision import check_precision
from wgvk.compiler.program import Program
from wgvk.errors import ArgumentError, ArgumentTypeError
from wgvk.files import FilePath
from wgvk.gpu.context import Context, context_or_default
from wgvk.loading import ModelFile
from wgvk.model.bundle import check_method
from wgvk.model.model import Model
from wgvk.pte.idioms import restore_idioms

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
    file: FilePath | None = None,
    method: str = "forward",
    data: FilePath | Sequence[FilePath] | None = None,
    precision: str | None = None,
    tolerance: float | None = None,
    context: Context | None = None,
) -> "Verdict":
    """Runs a module in wgvk and in PyTorch, and finds the first operator where they part.

    Args:
        file: A .pte file that was lowered from the module, to run in its place.
        method: The file's method.
        data: The .ptd file or files that hold its weights.
        tolerance: The largest relative error that passes, of a tensor or of one element. By
            default 1e-4, or 2e-2 where 16-bit floats are involved, or 5e-2 for a quantized
            module and its file.

    Returns:
        A Verdict, which is true if the outputs agree, and prints as a report.
    """
    from wgvk.fx.verify import compare
    from wgvk.fx.verify_file import compare_file

    def build(program: Program) -> Model:
        if program.next_draw():
            raise ArgumentError("the module draws random numbers, and wgvk's are not PyTorch's")
        return compile(program, precision=precision or program.precision, context=context)

    if file is None:
        return compare(module, args, kwargs or {}, build, tolerance, precision)
    if precision:
        raise ArgumentError("a file has its own precision")
    lowered = ModelFile(file, data, as_exported=False)
    if not lowered.container:
        raise ArgumentError(f"{lowered.name!r} is no .pte file; verify its module without file=")
    with lowered.blame():
        check_method(method, lowered.builders)
        program = restore_idioms(lowered.builders[method]())
    return compare_file(module, args, kwargs or {}, program, build, tolerance)
