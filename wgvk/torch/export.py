"""Runs torch.export on a module, and steps around its traps."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from wgvk.compiler.program import Program
from wgvk.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from wgvk.graph.registry import has_operator
from wgvk.tensor.host import as_host, dense, to_torch
from wgvk.torch.calls import bound_arguments, source_of
from wgvk.torch.importer import Importer

# Whether this returns a view depends on strides, so PyTorch must resolve it to undo mutations.
_ALWAYS_DECOMPOSED = {"aten.reshape.default"}


def import_module(
    module: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> tuple[Program, Callable[[Any], Any] | None]:
    """The Program for a module, and what puts its results back into the module's own classes."""
    if not isinstance(module, ExportedProgram):
        module = export(module, args, kwargs, dynamic_shapes)
    elif args or kwargs or dynamic_shapes:
        raise ArgumentError("an ExportedProgram has its inputs already; pass no examples")
    importer = Importer(decompose(module))
    return importer.program, importer.rebuild


def own_examples(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Copies as torch tensors. Export takes one tensor that is given twice for one input."""

    def own(example: Any) -> Any:
        if isinstance(example, np.ndarray):
            host = as_host(example)
            return to_torch(dense(host).copy(), host.dtype)
        if isinstance(example, torch.Tensor):
            return example.detach().clone(memory_format=torch.contiguous_format)
        return example

    if not isinstance(args, tuple | list):
        hint = "kwargs=batch" if isinstance(args, Mapping) else "(x,)"
        raise ArgumentTypeError(f"the example inputs must be a tuple: wgvk.compile(module, {hint})")
    # A tokenizer's output is a mapping of a class that export does not know.
    return pytree.tree_map(own, (tuple(args), dict(kwargs)))


def export(
    module: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any = None
) -> ExportedProgram:
    """`torch.export.export`, for examples as users have them."""
    if not isinstance(module, torch.nn.Module):
        raise ArgumentTypeError(f"expected a torch.nn.Module, not {type(module).__name__}")
    args, kwargs = own_examples(args, kwargs)
    if isinstance(dynamic_shapes, Mapping | tuple | list):
        args, kwargs, dynamic_shapes = _widen_examples(module, args, kwargs, dynamic_shapes)
    try:
        with torch.no_grad(), _without_cache(module):
            exported: ExportedProgram = torch.export.export(
                module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
            )
        return exported
    except Exception as error:
        advice = next((text for clue, text in _ADVICE.items() if clue in str(error)), "")
        raise UnsupportedError(
            f"torch.export could not trace the module: {error}{advice}"
        ) from error


_ADVICE = {
    "Cache": "\nA model cannot return a cache object. Pass use_cache=False.",
    "decoder_input": "\nAn encoder-decoder model needs decoder_input_ids among the examples.",
    "Constraints violated": "\nApply the suggested fix, or let Dim.DYNAMIC find the range.",
}


def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's decompositions to Core ATen, for only those operators that wgvk does not have."""
    table = torch.export.default_decompositions().materialize()
    return {
        op: rule
        for op, rule in table.items()
        if not has_operator(str(op)) or str(op) in _ALWAYS_DECOMPOSED
    }


def decompose(exported: ExportedProgram) -> ExportedProgram:
    """The same program in functional operators, most of which wgvk has."""
    _refuse_training(exported)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # about torch's own use of pytree
            return exported.run_decompositions(decompositions())
    except Exception as error:
        raise UnsupportedError(f"PyTorch could not decompose the module: {error}") from error


@contextmanager
def _without_cache(module: torch.nn.Module) -> Iterator[None]:
    """Hugging Face decoders return a cache object by default, which export cannot."""
    configs = {id(c): c for part in module.modules() if (c := getattr(part, "config", None))}
    caching = [config for config in configs.values() if getattr(config, "use_cache", None) is True]
    try:
        for config in caching:
            config.use_cache = False
        yield
    finally:
        for config in caching:
            config.use_cache = True


def _widen_examples(
    module: torch.nn.Module, args: Any, kwargs: Any, shapes: Any
) -> tuple[Any, Any, Any]:
    """Export makes a size of 1 static, so an example is repeated along such a dynamic dim."""
    if not isinstance(shapes, Mapping):
        by_position = [*shapes, *[None] * (len(args) + len(kwargs))]
    else:
        names = [*list(inspect.signature(module.forward).parameters)[: len(args)], *kwargs]
        by_position = [shapes.get(name) for name in names]
        if len(names) == len(args) + len(kwargs):  # export wants an entry for every input
            shapes = {**dict.fromkeys(names), **shapes}
    widened = [
        _widened(x, spec) for x, spec in zip([*args, *kwargs.values()], by_position, strict=False)
    ]
    if len(widened) < len(args) + len(kwargs):
        return args, kwargs, shapes
    return tuple(widened[: len(args)]), dict(zip(kwargs, widened[len(args) :], strict=True)), shapes


def _widened(example: Any, spec: Any) -> Any:
    entries = dict(enumerate(spec)) if isinstance(spec, tuple | list) else spec
    if not isinstance(entries, Mapping):
        return example
    if isinstance(example, torch.Tensor):
        for dim, size in entries.items():
            is_dynamic = size is not None and size != Dim.STATIC and not isinstance(size, int)
            if is_dynamic and dim in range(example.ndim) and example.shape[dim] == 1:
                example = torch.cat([example, example], dim)
    elif type(example) is dict:
        return {key: _widened(child, entries.get(key)) for key, child in example.items()}
    elif type(example) in (tuple, list):
        return type(example)(_widened(child, entries.get(at)) for at, child in enumerate(example))
    return example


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
