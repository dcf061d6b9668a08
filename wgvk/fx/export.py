"""Runs torch.export on a module, and steps around its traps."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from wgvk.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from wgvk.fx.calls import bound_arguments, source_of
from wgvk.fx.decompositions import decompositions
from wgvk.fx.importer import Importer
from wgvk.fx.observer import Observer
from wgvk.fx.patches import mending_torch
from wgvk.fx.sandbox import sandboxed
from wgvk.fx.size_one import dynamic_dims, guard_sizes_of_one, may_be_zero, widened
from wgvk.fx.snapshots import Snapshot
from wgvk.fx.state import refuse_hidden_state
from wgvk.fx.strides import guard_strides
from wgvk.fx.trials import Trials
from wgvk.locks import Lock
from wgvk.model.complex_tensors import as_pairs, is_complex
from wgvk.runtime.host import as_host, to_torch

_tracing = Lock()  # export keeps its state in globals, and in the module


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
        with _tracing:
            return _import_exported(module, keeps_float64)
    if not isinstance(module, torch.nn.Module):
        raise ArgumentTypeError(f"expected a torch.nn.Module, not {type(module).__name__}")
    with borrowed(module):
        return _import_traced(module, args, kwargs, dynamic_shapes, keeps_float64)


def export_functional(module: Any, args: Any, kwargs: Any) -> ExportedProgram:
    """A graph to run in PyTorch, which wgvk need not be able to import."""
    if isinstance(module, ExportedProgram):
        with _tracing:
            return decompose(module)
    with borrowed(module):
        return decompose(_export(module, args, kwargs, None, Observer()))


@contextmanager
def borrowed(module: torch.nn.Module) -> Iterator[None]:
    """Lends a module to one thread's tracing, and gives it back as it was."""
    with _tracing, Snapshot(module):
        for part in module.modules():  # export cannot return a Hugging Face decoder's cache
            if getattr(config := getattr(part, "config", None), "use_cache", None) is True:
                config.use_cache = False  # type: ignore[union-attr]
        yield


def _import_exported(exported: ExportedProgram, keeps_float64: bool) -> Importer:
    importer = Importer(decompose(exported), keeps_float64)
    schemas = [getattr(node.target, "_schema", None) for node in exported.graph.nodes]
    if exported.example_inputs and any(x.is_mutable or "strided" in x.name for x in schemas if x):
        trials, observer = Trials(exported.module(), exported, importer), Observer()
        with sandboxed(trials.module), observer:
            trials.call(trials.inputs_at({}))
        if observer.may_depend_on_strides:
            guard_strides(trials, observer.writes_to_maybe_copies)
    return importer


def _import_traced(
    module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any, keeps_float64: bool
) -> Importer:
    dims: dict[int, dict[int, Any]] = {}
    _require_tuple(args)
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # a collection knows the caller's own tensors
        with _explained("dynamic_shapes does not suit the examples"):
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, tuple(args), dict(kwargs))
    args, kwargs = own_examples(args, kwargs)
    if dynamic_shapes is not None:
        with _explained("dynamic_shapes does not suit the examples"):
            dynamic_shapes, dims = dynamic_dims(module, args, kwargs, dynamic_shapes)
    declared = [dims.get(id(x), {}) for x in pytree.tree_leaves((args, kwargs))]
    args, kwargs = pytree.tree_map_only(
        torch.Tensor, lambda x: widened(x, dims.get(id(x), {})), (args, kwargs)
    )
    observer = Observer()
    trace = _export(module, args, kwargs, dynamic_shapes, observer)
    empty_dims = [[dim for dim, x in own.items() if may_be_zero(x)] for own in declared]
    importer = Importer(decompose(trace, not module.training), keeps_float64, True, empty_dims)
    for example, own in zip(importer.traced_inputs, declared, strict=True):
        for dim, declaration in own.items():
            importer.calls.size.keep_minimum(
                example.shape[dim], getattr(declaration, "min", 0) or 0
            )

    trials = Trials(module, trace, importer)
    if observer.changes_module:
        with _explained("the module changes itself, and cannot be called twice", UnsupportedError):
            refuse_hidden_state(trials)
    if observer.may_depend_on_strides:
        guard_strides(trials, observer.writes_to_maybe_copies)
    guard_sizes_of_one(trials, observer.conditions)
    return importer


def _require_tuple(args: Any) -> None:
    if not isinstance(args, tuple | list):
        hint = "kwargs=batch" if isinstance(args, Mapping) else "(x,)"
        raise ArgumentTypeError(f"the example inputs must be a tuple: wgvk.compile(module, {hint})")


def own_examples(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Copies as torch tensors, in the same order of dims.

    Export takes one tensor that is given twice for one input.
    """

    def own(example: Any) -> Any:
        if isinstance(example, np.ndarray):
            if is_complex(example):
                return torch.view_as_complex(own(as_pairs(example, "an example"))).clone()
            host = as_host(example)
            order = sorted(range(example.ndim), key=lambda dim: -abs(example.strides[dim]))
            order = list(range(example.ndim)) if example.flags.c_contiguous else order
            return to_torch(host.array.transpose(order), host.dtype).permute(
                [order.index(dim) for dim in range(example.ndim)]
            )
        return example.detach().clone() if isinstance(example, torch.Tensor) else example

    _require_tuple(args)
    # A tokenizer's output is a mapping of a class that export does not know.
    return pytree.tree_map(own, (tuple(args), dict(kwargs)))


def _export(
    module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any, observer: Observer
) -> ExportedProgram:
    with (
        _explained("torch.export could not trace the module"),
        Snapshot(module),
        torch.no_grad(),
        mending_torch(),
        warnings.catch_warnings(),
        observer.watching(module),
    ):
        warnings.filterwarnings("ignore", "The tensor attribute")  # state.py looks into these
        exported: ExportedProgram = torch.export.export(
            module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
        )
    return exported


@contextmanager
def _explained(problem: str, *clear: type[Exception]) -> Iterator[None]:
    """Makes any error but the `clear` ones an UnsupportedError, with advice if there is some."""
    try:
        yield
    except clear:
        raise
    except Exception as error:
        advice = next((text for clue, text in _ADVICE.items() if clue in str(error)), "")
        lines = (x for x in str(error).splitlines() if x and not x.startswith(_FOR_TORCHS_AUTHORS))
        raise UnsupportedError(f"{problem}: " + "\n".join(lines) + advice) from error


_FOR_TORCHS_AUTHORS = (
    *("consider using data-dep", "Caused by: (", "For more ", "For extended", "For C++"),
    *("If you suspect", "The error above occurred"),
)
_ADVICE = {
    "data-dependent": "\nIt branches on a tensor's values: use torch.cond or torch.where, or "
    'torch.compile(backend="wgvk").',
    "copy__default": "\nIt assigns to a buffer that is unset; give that its first contents.",
    "compiled_fn to be": "\nIt changes a tensor that is no buffer, or that is two buffers at once.",
    "expected sympy.Symbol": "\nA reloaded program cannot have derived dims; compile the module.",
    "Cache": "\nA model cannot return a cache object. Pass use_cache=False.",
    "decoder_input": "\nAn encoder-decoder model needs decoder_input_ids among the examples.",
    "Constraints violated": "\nApply the suggested fix, or let Dim.DYNAMIC find the range.",
}


def decompose(exported: ExportedProgram, means_dropout: bool = False) -> ExportedProgram:
    """The same program in functional operators, most of which wgvk has."""
    _refuse_training(exported, means_dropout)
    with (
        _explained("PyTorch could not decompose the module"),
        mending_torch(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", FutureWarning)  # about torch's own use of pytree
        decomposed: ExportedProgram = exported.run_decompositions(decompositions(takes_all=True))
    return decomposed


def _refuse_training(exported: ExportedProgram, means_dropout: bool) -> None:
    """Such a module exports without complaint, and then gives other answers than it should."""
    for module in exported.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            if not isinstance(node.target, torch._ops.OpOverload):
                continue
            name, arguments = str(node.target), bound_arguments(node)
            is_training = arguments.get("training") or arguments.get("train")
            learns = "batch_norm" in name and arguments.get("running_mean") is not None
            drops = "dropout" in name and arguments.get("p") and not means_dropout
            if is_training and (learns or drops):
                raise ArgumentError(
                    f"the module's {'batch norm' if learns else 'dropout'} is in training mode; "
                    f"call .eval() on the module first\n  at {source_of(node)}"
                )
