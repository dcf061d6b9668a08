"""Compares a module with its trace, in PyTorch, on other inputs than the examples."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from wgvk.compiler.program import symbol_names
from wgvk.errors import UnsupportedError
from wgvk.fx.formulas import is_inexact
from wgvk.fx.importer import Importer
from wgvk.fx.reference import error_of, flat_inputs, run_graph
from wgvk.fx.sandbox import sandboxed
from wgvk.layout.symbolic import Symbols

Point = Mapping[str, int]  # a value for some of the dynamic sizes; the others are the examples'
Draw = Callable[[torch.Tensor], torch.Tensor]


class Trial(NamedTuple):
    """One call of both. `formulas` are those of the module's results and of its inputs after it."""

    agrees: bool
    formulas: Hashable


def random_floats(x: torch.Tensor) -> torch.Tensor:
    """Other data for a float tensor. An integer may be an index, and stays."""
    return torch.randn_like(x) if is_inexact(x) else x


def random_positives(x: torch.Tensor) -> torch.Tensor:
    """Other data for any tensor, of which a logarithm or a root can be taken."""
    draw = torch.rand(x.shape, device=x.device)
    return (draw + 0.5 if is_inexact(x) else draw * 4 - 0.9).to(x.dtype)


class Trials:
    """A module, and the Program that has been made of its trace."""

    def __init__(self, module: torch.nn.Module, trace: ExportedProgram, importer: Importer) -> None:
        self._trace = trace  # before its operators were decomposed
        self.module, self.program, self.size = module, importer.program, importer.calls.size
        self._exported = exported = importer.exported
        self._late = self.program.late_symbols
        self._examples = flat_inputs(exported, *exported.example_inputs)

    def symbols_at(self, point: Point) -> Symbols:
        symbols = Symbols()
        symbols.update({**self.program.examples, **point})
        return symbols

    def accepts(self, point: Point) -> bool:
        """Whether the Program's guards let a call of these sizes through."""
        symbols = self.symbols_at(point)
        return all(symbols.evaluate(guard.slack) >= 0 for guard in self.program.early_guards)

    def inputs_at(self, point: Point) -> list[Any]:
        """The leaves of the examples, cut down or repeated to other sizes."""
        symbols, values = self.symbols_at(point), iter(self.program.inputs)

        def resized(x: torch.Tensor) -> torch.Tensor:
            sizes = list(map(symbols.evaluate, next(values).sizes[: x.ndim]))
            whole = x
            for dim, size in enumerate(sizes):
                if size > whole.shape[dim]:
                    whole = torch.cat([whole] * -(-size // whole.shape[dim]), dim)
                whole = whole.narrow(dim, 0, size)
            return whole.clone()

        return [resized(x) if isinstance(x, torch.Tensor) else x for x in self._examples]

    def call(self, inputs: Sequence[Any]) -> Any:
        """What the module returns for the leaves of its arguments."""
        args, kwargs = pytree.tree_unflatten(list(inputs), self._exported.call_spec.in_spec)
        return self.module(*args, **kwargs)

    def run(self, point: Point, draw: Draw, lay_out: Draw = lambda x: x) -> Trial | None:
        """Compares the results, the inputs afterwards and the states. None if the module raises.

        Args:
            draw: Gives the data of the inputs and of the states.
            lay_out: Gives the module's inputs other strides than those that the trace gets.
        """
        signature, symbols = self._exported.graph_signature, self.symbols_at(point)
        with sandboxed(self.module) as sandbox:
            torch.default_generator.manual_seed(0)
            states = {
                name: self.module.get_buffer(name) for name in signature.buffers_to_mutate.values()
            }
            for state in states.values():
                state.copy_(draw(state))
            before = {name: state.clone() for name, state in states.items()}
            inputs = pytree.tree_map_only(torch.Tensor, draw, self.inputs_at(point))
            own = sandbox.inputs(pytree.tree_map_only(torch.Tensor, lay_out, inputs), "inputs")
            try:
                torch.default_generator.manual_seed(1)  # the two may draw numbers of their own
                results = pytree.tree_leaves(self.call(own))
            except Exception:
                return None
            formulas = sandbox.formulas.of([*results, *own])
            try:
                torch.default_generator.manual_seed(1)
                traced = run_graph(self._exported, inputs, before, partial(self._value, symbols))
            except Exception:
                return Trial(False, formulas)
            pairs = [
                *itertools.zip_longest(traced.results, results),
                *zip(traced.inputs, own, strict=True),
                *((traced.states[name], self.module.get_buffer(name)) for name in states),
            ]
            return Trial(all(itertools.starmap(_are_close, pairs)), formulas)

    def _value(self, symbols: Symbols, size: torch.SymInt) -> int:
        if self._late & symbol_names([own := self.size(size)]):
            raise UnsupportedError("a size depends on a tensor's values")
        return symbols.evaluate(own)

    def has_traced_formulas(self, point: Point) -> bool:
        """Whether the module computes its results as the trace does."""

        def formulas(call: Callable[[Sequence[Any]], Any]) -> Hashable:
            with sandboxed(self.module) as sandbox:
                inputs = sandbox.inputs(self.inputs_at(point), "inputs")
                return sandbox.formulas.of([*pytree.tree_leaves(call(inputs)), *inputs])

        try:
            return formulas(self.call) == formulas(lambda x: run_graph(self._trace, x).results)
        except Exception:
            return False


def _are_close(got: Any, want: Any) -> bool:
    if not (isinstance(want, torch.Tensor) and isinstance(got, torch.Tensor)):
        return not isinstance(want, torch.Tensor) and bool(got == want)
    tolerance = max(1e-4, 8 * torch.finfo(want.dtype).eps) if is_inexact(want) else 0
    return got.dtype is want.dtype and error_of(got, want) <= tolerance
