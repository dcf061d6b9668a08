"""Fits the cost model of wgvk/ops/kernels/cost.py to this GPU: python -m benchmarks.fit_costs

It times each tiling on seeded random problems, with weights that no cache holds, and prints new
RATES, and how much slower than the best tiling the one is that the old and the new rates pick.
"""

import argparse
import random
from unittest import mock

import numpy as np
from scipy.optimize import least_squares

import wgvk
from wgvk.codegen.builder import Builder
from wgvk.codegen.operands import Stored
from wgvk.gpu.timestamps import Timestamps
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.meta import TensorMeta
from wgvk.layout.symbolic import Symbols, ceil_div, symbol
from wgvk.ops.kernels import attention_tiling, tiling
from wgvk.ops.kernels.attention import Attention, emit_attention
from wgvk.ops.kernels.cost import RATES, Columns, Rates, Work, microseconds
from wgvk.ops.kernels.gemm import emit_gemm
from wgvk.runtime.allocation import Allocation
from wgvk.runtime.executable import Executable

POOL = 1 << 26  # elements of each operand's memory
LAUNCHES = 4  # in a timing
WIDTHS = [16, 32, 64, 96, 128, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048, 3072]
HEADS = [32, 40, 64, 80, 128, 160, 256, 512]


def in_pool(slot, dtype, *sizes, start=0):
    pool = Stored(slot, TensorMeta((POOL,), dtype))
    return pool.narrow(0, start, np.prod(sizes)).reshape(*sizes)


class Gemms:
    """One kind of tiling. The sizes are dynamic, so that each compiles only once."""

    def __init__(self, kind):
        self.kind, self.dtype = kind, ScalarType.Half if kind == "halves" else ScalarType.Float

    def draw(self, rng):
        while True:
            batch, m = rng.choice([1, 1, 1, 1, 4, 36]), round(2 ** rng.uniform(5, 16))
            n, k = rng.choice(WIDTHS), rng.choice(WIDTHS)
            if 2e6 < batch * m * n * k < 1e10 and batch * max(m * n, m * k, 2 * n * k) < POOL:
                return tiling.Problem(batch, m, n, k)

    def schedules(self, problem, traits):
        return tiling.gpu_tilings(self.kind, 4, traits).schedules

    def work(self, problem, schedules):
        return tiling.work_of(Columns(schedules), *problem[:4])

    def variant(self, problem, t):
        return t

    def symbols(self, problem, t, start):
        batch, m, n, k = problem[:4]
        sizes = {"batch": batch, "m": m, "n": ceil_div(n, 4), "k": ceil_div(k, t.k_per_trip)}
        return Symbols(sizes | {"start": start % (POOL - 2 * batch * n * k) // 64})

    def emit(self, builder, problem, t):
        batch, m, n, k, start = (symbol(name, 1) for name in ("batch", "m", "n", "k", "start"))
        n, k = 4 * n, t.k_per_trip * k
        a = in_pool(1, self.dtype, batch, m, k)
        b = in_pool(2, self.dtype, batch, k, n, start=64 * start)
        y = Stored(0, TensorMeta((batch, m, n), ScalarType.Float))
        emit_gemm(builder, y, a, b, self.kind)


class Attentions:
    kind, dtype = "attention", ScalarType.Float

    def draw(self, rng):
        while True:
            heads, depth = round(2 ** rng.uniform(0, 8)), rng.choice(HEADS)
            queries = round(2 ** rng.uniform(5, 12))
            keys = rng.choice([queries, queries, 77, 1000])
            if 5e6 < heads * queries * keys * depth < 3e9:
                return attention_tiling.Problem(heads, queries, keys, depth, depth)

    def schedules(self, problem, traits):
        return attention_tiling.fitting_tiles(problem.depth, problem.width, traits).schedules

    def work(self, problem, schedules):
        return attention_tiling.work_of(Columns(schedules), problem, 1)

    def variant(self, problem, t):
        return t, problem.depth

    def symbols(self, problem, t, start):
        return Symbols(dict(zip(("heads", "queries", "keys"), problem, strict=False)))

    def emit(self, builder, problem, t):
        heads, queries, keys = (symbol(name, 1) for name in ("heads", "queries", "keys"))
        y, q, k, v = (
            Stored(slot, TensorMeta((heads, rows, problem.depth), self.dtype))
            for slot, rows in ((0, queries), (1, queries), (2, keys), (2, keys))
        )
        emit_attention(builder, y, Attention(q, k, v, None, None, 0.1, False, 0), 1024)


FAMILIES = {kind: Attentions() if kind == "attention" else Gemms(kind) for kind in RATES}


def shortlist(family, problem, traits, count):
    schedules = family.schedules(problem, traits)
    times = microseconds(family.work(problem, schedules), RATES[family.kind], traits)
    return [schedules[at] for at in np.argsort(times)[:count]]


def compile_all(family, trials, context):
    """An Executable for each variant that the trials, pairs of a problem and schedules, need."""
    written = {}
    for problem, schedules in trials:
        for t in schedules:
            if (variant := family.variant(problem, t)) not in written:
                ones = dict.fromkeys(family.symbols(problem, t, 0).values, 1)
                builder = Builder(context.traits, Symbols(ones), 3)
                with mock.patch.object(builder, "choose", return_value=t):
                    family.emit(builder, problem, t)
                (dispatch,) = builder.schedule.dispatches
                context.start_compiling(dispatch.shader, dispatch.name)
                written[variant] = builder.schedule
    return {variant: Executable(context, x, range(3)) for variant, x in written.items()}


def measure(family, trials, executables, context):
    """For each trial, its problem, its schedules and their microseconds."""
    memory = [Allocation(context, TensorMeta((POOL,), ScalarType.Float)) for _ in range(3)]
    values = np.resize(np.random.default_rng(0).normal(size=1_000_003), POOL)
    for allocation in memory[1:]:
        context.transfers.upload(allocation.buffer, values.astype(family.dtype.numpy))
    clock, start, samples = Timestamps(context), 0, []

    def launches(problem, t):
        nonlocal start
        for _ in range(LAUNCHES):
            start += 4_000_037
            symbols = family.symbols(problem, t, start)
            yield from executables[family.variant(problem, t)].record(memory, symbols).commands

    for problem, schedules in trials:
        stretches = [list(launches(problem, t)) for t in schedules]
        times = clock.time(stretches[:20] + stretches)[-len(schedules) :]  # the first warm it up
        samples.append((problem, schedules, np.array(times) / LAUNCHES))
    return samples


def fit(family, samples, traits):
    """Least squares on logarithms, mostly within a problem, and mostly for its fast schedules."""
    works = [np.broadcast_arrays(*family.work(*sample[:2])) for sample in samples]
    work = Work(*np.concatenate(works, axis=1))
    measured = np.concatenate([times for *_, times in samples])
    weights = np.concatenate([(times.min() / times) ** 3 for *_, times in samples])
    problem = np.repeat(range(len(samples)), [len(times) for *_, times in samples])
    first = RATES[family.kind]

    def rates_of(logarithms):
        groups = np.split(np.exp(logarithms), np.cumsum(list(map(len, first)))[:-1])
        return Rates(*(tuple(group.tolist()) for group in groups))

    def residuals(logarithms):
        errors = np.log(microseconds(work, rates_of(logarithms), traits) / measured)
        means = np.bincount(problem, errors * weights) / np.bincount(problem, weights)
        return weights * (errors - 0.6 * means[problem])

    start = np.log(np.concatenate(first))
    best = least_squares(residuals, start, bounds=(start - 3, start + 3), max_nfev=40)
    return Rates(*(tuple(float(f"{x:.3g}") for x in group) for group in rates_of(best.x)))


def regret(family, samples, rates, traits):
    """The mean share by which the schedule that the rates pick is slower than the best."""
    shares = [
        times[microseconds(family.work(problem, schedules), rates, traits).argmin()] / times.min()
        for problem, schedules, times in samples
    ]
    return np.mean(shares) - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=100, help="for each kind of tiling")
    parser.add_argument("--schedules", type=int, default=100, help="the most for each problem")
    arguments, context, rng = parser.parse_args(), wgvk.get_context(), random.Random(0)
    print(context.name)
    for kind, family in FAMILIES.items():
        problems = [family.draw(rng) for _ in range(arguments.problems)]
        trials = [(x, shortlist(family, x, context.traits, arguments.schedules)) for x in problems]
        samples = measure(family, trials, compile_all(family, trials, context), context)
        rates = fit(family, samples, context.traits)
        old, new = (regret(family, samples, x, context.traits) for x in (RATES[kind], rates))
        print(f'"{kind}": Rates{tuple(rates)},  # {old:.1%} -> {new:.1%}', flush=True)


if __name__ == "__main__":
    main()
