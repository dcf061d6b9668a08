"""`wgvk.compile`."""

from collections.abc import Mapping, Sequence
from typing import Any

from wgvk.compiler.model import Model
from wgvk.compiler.passes import optimise
from wgvk.compiler.program import Program
from wgvk.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from wgvk.gpu.context import Context, get_context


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
        precision: None for the model's own.
    """
    if precision not in (None, "fp32"):
        raise UnsupportedError(f"precision must be None or 'fp32', not {precision!r}")
    context = context or get_context()
    if isinstance(module, Program):
        if args or kwargs or dynamic_shapes:
            raise ArgumentError("a Program declares its own inputs; pass no examples with it")
        if not module.outputs:
            raise ArgumentError("the Program has no outputs; call its output()")
        program, rebuild = module, None
    elif any(cls.__module__.partition(".")[0] == "torch" for cls in type(module).__mro__):
        from wgvk.torch.export import import_module

        program, rebuild = import_module(module, args, kwargs or {}, dynamic_shapes)
    else:
        raise ArgumentTypeError(
            "wgvk.compile takes a torch.nn.Module, an ExportedProgram or a wgvk.Program, "
            f"not {type(module).__name__}"
        )
    return Model(optimise(program, context), context, rebuild)
