"""Runs torch.export on a module, and steps around its traps."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from wgvk.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from wgvk.fx.calls import bound_arguments, source_of
from wgvk.fx.importer import Importer
from wgvk.fx.size_one import dynamic_dims, symbols_wrong_at_one, widened
from wgvk.ops.registry import has_operator
from wgvk.tensor.host import as_host, dense, to_torch

# Whether this returns a view depends on strides, so PyTorch must resolve it to undo mutations.
_ALWAYS_DECOMPOSED = {"aten.reshape.default"}


def import_module(
    module: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any,
    keeps_float64: bool,
) -> Importer:
    """The Program for a module, and what puts its results back into the module's own classes."""
    if isinstance(module, ExportedProgram):
        if args or kwargs or dynamic_shapes:
            raise ArgumentError("an ExportedProgram has its inputs already; pass no examples")
        return Importer(decompose(module), keeps_float64)
    args, kwargs = own_examples(args, kwargs)
    if not isinstance(dynamic_shapes, Mapping | tuple | list):
        return Importer(decompose(export(module, args, kwargs, dynamic_shapes)), keeps_float64)

    with _explained("dynamic_shapes does not suit the examples"):
        dynamic_shapes, dims = dynamic_dims(module, args, kwargs, dynamic_shapes)
    declared = [dims.get(id(x), {}) for x in pytree.tree_leaves((args, kwargs))]
    args, kwargs = pytree.tree_map_only(
        torch.Tensor, lambda x: widened(x, dims.get(id(x), {})), (args, kwargs)
    )
    exported = decompose(export(module, args, kwargs, dynamic_shapes))
    importer = Importer(exported, keeps_float64)
    with _without_cache(module):
        importer.calls.size.rule_out_one(symbols_wrong_at_one(module, exported, declared))
    return importer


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


def export(module: Any, args: Any, kwargs: Any, dynamic_shapes: Any = None) -> ExportedProgram:
    """`torch.export.export`, for examples from `own_examples`."""
    if not isinstance(module, torch.nn.Module):
        raise ArgumentTypeError(f"expected a torch.nn.Module, not {type(module).__name__}")
    with (
        _explained("torch.export could not trace the module"),
        _without_cache(module),
        torch.no_grad(),
        warnings.catch_warnings(record=True) as notes,
    ):
        warnings.filterwarnings("always", _ASSIGNED)
        exported = torch.export.export(
            module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
        )
    assert isinstance(exported, ExportedProgram)
    for note in notes:
        if re.match(_ASSIGNED, str(note.message)):
            _refuse_state_in_attributes(exported, re.findall(r"self\.([\w.]+)", str(note.message)))
        else:
            warnings.warn_explicit(note.message, note.category, note.filename, note.lineno)
    return exported


def _refuse_state_in_attributes(exported: ExportedProgram, assigned: list[str]) -> None:
    """Export freezes a plain attribute, so one that is both read and assigned would go stale."""
    placeholders = exported.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
        if spec.target in assigned and node.users:
            raise UnsupportedError(
                f"the module keeps state in the attribute {spec.target}; make it a buffer, "
                "with register_buffer"
            )


@contextmanager
def _explained(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        advice = next((text for clue, text in _ADVICE.items() if clue in str(error)), "")
        raise UnsupportedError(f"{problem}: {error}{advice}") from error


_ASSIGNED = "The tensor attribute"
_ADVICE = {
    "compiled_fn to be": "\nIt changes a tensor that is no buffer, or that is two buffers at once.",
    "expected sympy.Symbol": "\nA reloaded program cannot have derived dims; compile the module.",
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
    with _explained("PyTorch could not decompose the module"), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # about torch's own use of pytree
        decomposed: ExportedProgram = exported.run_decompositions(decompositions())
    return decomposed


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
