"""Finds the first operator whose result departs from PyTorch's."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from wgvk.compiler.program import Program, Value
from wgvk.fx.calls import name_of, source_of
from wgvk.fx.export import borrowed, import_module, own_examples
from wgvk.fx.reference import error_of, flat_inputs, run_graph
from wgvk.fx.sandbox import sandboxed
from wgvk.model.model import Model
from wgvk.model.signature import Signature

_NARROW = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Verdict:
    """What `wgvk.verify` found. It is true if the outputs agree.

    Attributes:
        error: That of the operator's result, or else of the worst output: the relative L2 error,
            or the worst element's if that is larger.
        operator: The first operator whose result is off by more than `tolerance`.
        source: The line of the module that it comes from.
    """

    error: float
    tolerance: float
    operator: str | None = None
    source: str | None = None

    def __bool__(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        numbers = f"relative error {self.error:.1e}, tolerance {self.tolerance:.0e}"
        if self:
            return f"wgvk matches PyTorch ({numbers})"
        if self.operator:
            finding = f"{self.operator} is the first to depart from PyTorch"
            return f"{finding} ({numbers})\n  at {self.source}"
        return (
            f"the outputs depart from PyTorch's ({numbers}), but not with each operator run alone"
        )


def blame(node: Node, error: float, tolerance: float) -> Verdict:
    """The verdict against the operator that has computed `node`."""
    call = node.args[0] if name_of(node) == "getitem" else node
    assert isinstance(call, Node)
    return Verdict(error, tolerance, name_of(call), source_of(call))


def default_tolerance(tensors: Iterable[torch.Tensor], precision: str | None) -> float:
    is_narrow = precision == "fp16" or any(tensor.dtype in _NARROW for tensor in tensors)
    return 2e-2 if is_narrow else 1e-4


def compare(
    module: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    build: Callable[[Program], Model],
    tolerance: float | None,
    precision: str | None,
) -> Verdict:
    """`wgvk.verify`."""
    is_exported = isinstance(module, ExportedProgram)
    if is_exported and not args and not kwargs and module.example_inputs:
        args, kwargs = module.example_inputs
    importer = import_module(module, *(((), {}) if is_exported else (args, kwargs)), None, False)
    program, signature = importer.program, Signature(importer.program)
    signature.check(signature.flatten(args, kwargs))  # their copies may have other strides
    args, kwargs = own_examples(args, kwargs)
    inputs = flat_inputs(importer.exported, args, kwargs)
    traced = run_graph(importer.exported, inputs, keep=True)
    expected = traced.values
    # A node with several results is followed by one that picks each result in use.
    wanted = {
        value: node
        for node, value in importer.calls.values.items()
        if isinstance(value, Value) and node.op == "call_function"
    }
    if tolerance is None:
        tolerance = default_tolerance((expected[node] for node in wanted.values()), precision)

    def errors(values: list[Value]) -> list[float]:
        part = copy.copy(program)
        part.result, part.updates = values, {}
        with build(part) as model:
            results = model(*args, **kwargs)
        return [error_of(y, expected[wanted[x]]) for x, y in zip(values, results, strict=True)]

    outputs = [value for value in program.outputs if value in wanted]
    worst = max(errors(outputs)) if outputs else 0.0
    if worst > tolerance:
        for node, error in zip(wanted.values(), errors(list(wanted)), strict=True):
            if error > tolerance:
                return blame(node, error, tolerance)
    elif not is_exported:
        with borrowed(module), sandboxed(module):
            results = pytree.tree_leaves(module(*args, **kwargs))
            pairs = zip(traced.results, results, strict=True)
            gaps = [error_of(*pair) for pair in pairs if isinstance(pair[1], torch.Tensor)]
        if max(gaps, default=0) > tolerance:
            return Verdict(max(gaps), tolerance, "torch.export", "the module's forward")
    return Verdict(worst, tolerance)
