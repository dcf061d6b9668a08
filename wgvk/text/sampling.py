"""The settings by which tokens are drawn, and the part of a Program that draws them."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from wgvk.compiler.program import Program, Value
from wgvk.errors import ArgumentError
from wgvk.layout.dtypes import Array, ScalarType
from wgvk.trees import leaves

LAST_DRAWN = -1  # an id that stands for the token that the step before has drawn


def check_number(name: str, value: Any, low: float, high: float, kind: type = Real) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
        noun = "an integer" if kind is Integral else "a number"
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ArgumentError(f"{name} must be {noun} {span}, not {value!r}")


@dataclass(frozen=True)
class Sampling:
    """See `LanguageModel.generate`."""

    temperature: float = 0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0, 1e6)
        for name, *limits in (
            ("top_k", 0, math.inf, Integral),
            ("top_p", 0, 1, Real),
            ("min_p", 0, 1, Real),
            ("repetition_penalty", 1e-3, 1e3, Real),
            ("seed", 0, math.inf, Integral),
        ):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), *limits)  # type: ignore[arg-type]

    @property
    def penalty(self) -> float:
        return self.repetition_penalty or 1

    def settings(self, sequences: range, steps: int) -> Array:
        """For each step and each of a call's sequences, the `settings` of `with_sampling`."""
        top_k, top_p = min(self.top_k or 0, 1 << 24), 1 if self.top_p is None else self.top_p
        row = self.temperature, top_k, top_p, self.min_p or 0, 0, self.penalty
        table = np.tile(np.array(row, np.float32), (steps, len(sequences), 1))
        for column, number in enumerate(sequences):
            generator = np.random.default_rng(None if self.seed is None else [self.seed, number])
            table[:, column, 4] = generator.random(steps, np.float32)
        return table


def with_sampling(model: Program, seen: Array) -> Program:
    """A Program of ids and positions that also takes `settings`, and returns the next ids.

    It keeps those on the GPU, and reads them in place of `LAST_DRAWN`, so that a step can start
    before the host has seen the result of the last. `seen` becomes the state that says which
    tokens each sequence has had, [batch, vocabulary].
    """
    (batch, vocabulary), ids, program = seen.shape, model.inputs[0], model.rewritten([])
    call, program.updates, program.parameters = (
        program.call,
        dict(model.updates),
        dict(model.parameters),
    )
    settings = program.input("sampling settings", (batch, 6))
    drawn = program.state(np.zeros((batch, 1), ids.dtype.numpy))
    fed = call("aten.where.self", call("aten.eq.Tensor", ids, LAST_DRAWN), drawn, ids)
    program.nodes += model.rewritten(model.nodes, {ids: fed}).nodes

    rows = call("aten.view", next(leaves(model.result, Value)), (batch, -1, vocabulary))
    logits = call("aten._to_copy", call("aten.select.int", rows, 1, -1), ScalarType.Float)
    own, penalty = call("aten.split_with_sizes", settings, [5, 1], 1)
    has_seen = program.borrowed(seen, ScalarType.Bool, is_state=True)
    scaled = (call(op, logits, penalty) for op in ("aten.div.Tensor", "aten.mul.Tensor"))
    penalised = call("aten.where.self", call("aten.gt.Tensor", logits, 0), *scaled)
    tokens = call("wgvk.sample", call("aten.where.self", has_seen, penalised, logits), own)

    column = call("aten.view", tokens, (batch, 1))
    is_new = call("aten.eq.Tensor", call("aten.arange", vocabulary, ScalarType.Int), column)
    program.update(has_seen, call("aten.logical_or", has_seen, is_new))
    program.update(drawn, call("aten._to_copy", column, ids.dtype))
    program.output(tokens)
    return program
