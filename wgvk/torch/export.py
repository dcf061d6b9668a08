"""Runs torch.export on a module, and steps around its traps."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from wgvk.compiler.program import Program
from wgvk.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from wgvk.graph.registry import has_operator
from wgvk.tensor.host import as_host, dense, to_torch
from wgvk.torch.importer import Importer, bound_arguments, source_of


def import_module(
    module: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> tuple[Program, Callable[[Any], Any] | None]:
    """The Program for a module, and what puts its results back into the module's own classes."""
    if isinstance(module, ExportedProgram):
        if args or kwargs or dynamic_shapes:
            raise ArgumentError("an ExportedProgram has its inputs already; pass no examples")
        exported = module
    else:
        exported = export(module, args, kwargs, dynamic_shapes)
    _refuse_training(exported)
    importer = Importer(decompose(exported))
    return importer.program, importer.rebuild


def export(
    module: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    """`torch.export.export`, for examples that may be NumPy arrays."""
    if not isinstance(module, torch.nn.Module):
        raise ArgumentTypeError(f"expected a torch.nn.Module, not {type(module).__name__}")
    if not isinstance(args, tuple | list):
        raise ArgumentTypeError("the example inputs must be a tuple: wgvk.compile(module, (x,))")
    # A tokenizer's output is a mapping of a class that export does not know.
    examples = pytree.tree_map(_own_tensor, (tuple(args), dict(kwargs)))
    try:
        with torch.no_grad():
            return torch.export.export(
                module, *examples, dynamic_shapes=dynamic_shapes, strict=False
            )
    except Exception as error:
        raise UnsupportedError(
            f"torch.export could not trace the module: {error}{_advice(error)}"
        ) from error


def decompose(exported: ExportedProgram) -> ExportedProgram:
    """Breaks up only those operators that wgvk does not have."""
    table = torch.export.default_decompositions()
    for op in list(table.keys()):
        if has_operator(str(op)) and str(op) not in _ALIASING:
            del table[op]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # about torch's own use of pytree
            return exported.run_decompositions(table)
    except Exception as error:
        raise UnsupportedError(f"PyTorch could not decompose the module: {error}") from error


# Whether these return a view depends on strides, so PyTorch must resolve them to undo mutations.
_ALIASING = {"aten.reshape.default"}


def _own_tensor(example: Any) -> Any:
    """A copy, since export takes one tensor that is given twice for one input."""
    if isinstance(example, np.ndarray):
        host = as_host(example)
        return to_torch(dense(host).copy(), host.dtype)
    if isinstance(example, torch.Tensor):
        return example.detach().clone(memory_format=torch.contiguous_format)
    return example


def _advice(error: Exception) -> str:
    if "Cache" in str(error):
        return "\nPass use_cache=False among the kwargs, so that the module returns no cache."
    return ""


def _refuse_training(exported: ExportedProgram) -> None:
    """Such a module exports without complaint, and then gives other answers than it should."""
    for module in exported.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            if not isinstance(node.target, torch._ops.OpOverload):
                continue
            name, arguments = str(node.target), bound_arguments(node)
            is_training = arguments.get("training") or arguments.get("train")
            learns = "batch_norm" in name and arguments.get("running_mean") is not None
            if is_training and (learns or ("dropout" in name and arguments.get("p"))):
                raise ArgumentError(
                    f"the module's {'batch norm' if learns else 'dropout'} is in training mode; "
                    f"call .eval() on the module first\n  at {source_of(node)}"
                )
