"""Times the schedules of a model's products on this adapter, and keeps the fastest."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from wgvk.accuracy import relative_error
from wgvk.compiler.program import Program
from wgvk.compiler.weights_and_state import WeightsAndState
from wgvk.errors import ArgumentError, ArgumentTypeError
from wgvk.gpu.tunings import write_tunings
from wgvk.model.model import Model
from wgvk.model.profile import profile
from wgvk.model.runner import Runner
from wgvk.model.signature import made_up_arguments
from wgvk.progress import tracked
from wgvk.trees import leaves

_LEAST_GAIN = 0.97  # a smaller one may be noise


class Tuned(NamedTuple):
    """A call's time with the default schedules and with those that were kept."""

    default_ms: float
    tuned_ms: float
    problems: int
    improved: int


class _Trial(NamedTuple):
    wall_ms: float
    results: list[Any]
    microseconds: dict[str, float]  # for each problem
    choices: dict[str, Any]


def tune(model: Model, candidates: int = 12) -> Tuned:
    """Tries this many schedules for each product. Models that are loaded later use the winners.

    A round runs the whole model with the next candidate for each product, and counts only if its
    results are those of the default schedules.
    """
    if not isinstance(model, Model):
        raise ArgumentTypeError(f"tune takes a wgvk.Model, not {type(model).__name__}")
    if not isinstance(candidates, int) or candidates < 1:
        raise ArgumentError(f"there must be at least one candidate, not {candidates!r}")
    program, context = model.program, model.context
    in_use, memory = context.traits.tunings, WeightsAndState(context)
    before = dict(in_use)
    try:
        default = _try(program, memory, {})
        best = {
            key: (default.microseconds.get(key, 0) * _LEAST_GAIN, x[0])
            for key, x in default.choices.items()
        }
        rounds = range(1, min(candidates, max(map(len, default.choices.values()), default=0)))
        for rank in tracked(rounds, "Timing schedules"):
            chosen = {key: x[rank] for key, x in default.choices.items() if rank < len(x)}
            trial = _try(program, memory, chosen)
            if _agree(trial.results, default.results, program):
                for key in chosen.keys() & trial.microseconds.keys():
                    best[key] = min(best[key], (trial.microseconds[key], chosen[key]))
        winners = {key: tuple(schedule) for key, (_, schedule) in best.items()}
        final = _try(program, memory, winners)
        if final.wall_ms >= default.wall_ms or not _agree(final.results, default.results, program):
            final, winners = default, {key: tuple(x[0]) for key, x in default.choices.items()}
        before |= winners
    finally:
        in_use.clear()
        in_use.update(before)
    write_tunings(context.adapter, winners)
    improved = sum(winners[key] != x[0] for key, x in default.choices.items())
    return Tuned(default.wall_ms, (final if improved else default).wall_ms, len(winners), improved)


def _try(
    program: Program, memory: WeightsAndState, tunings: Mapping[str, tuple[int, ...]]
) -> _Trial:
    memory.context.traits.tunings.clear()
    memory.context.traits.tunings.update(tunings)
    memory.reset()
    runner = Runner(program, memory)
    results = list(leaves(runner.start((), made_up_arguments(program))(), np.ndarray))
    timed = profile(runner, (), made_up_arguments(program))
    lowered = runner.compiled.variants[0].lowered
    problems = [step.problems[:1] for step in lowered.steps if not lowered.is_prepack(step)]
    microseconds = defaultdict[str, float](float)
    for kernel in timed.kernels:
        for problem in problems[kernel.node]:
            microseconds[problem] += kernel.microseconds
    choices = {problem: lowered.schedule.choices[problem] for own in problems for problem in own}
    return _Trial(timed.wall_ms, results, microseconds, choices)


def _agree(results: list[Any], expected: list[Any], program: Program) -> bool:
    """Schedules differ only in the order of their sums."""
    for got, want in zip(results, expected, strict=True):
        is_narrow = program.precision == "fp16" or want.dtype == np.float16
        if relative_error(got, want) > (1e-2 if is_narrow else 1e-4):
            return False
    return True
