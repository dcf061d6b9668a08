"""Runs the cases, and times a copy and a GEMM."""

import time
from typing import Any, NamedTuple

import numpy as np

from wgvk.accuracy import relative_error
from wgvk.api import compile
from wgvk.compiler.program import Program
from wgvk.errors import Error, UnsupportedError
from wgvk.gpu.context import Context
from wgvk.layout.meta import StorageType
from wgvk.model.model import Model
from wgvk.self_test.cases import Case
from wgvk.tensor.copy import to_vulkan

_SECONDS = 0.3  # of a measurement


class Outcome(NamedTuple):
    """`verdict` is "passed", "failed", or "skipped" where the adapter lacks a feature."""

    name: str
    verdict: str
    detail: str


def run_case(case: Case, context: Context) -> Outcome:
    try:
        got = _model_of(case, context)(*case.inputs)
    except Error as error:
        is_missing = isinstance(error, UnsupportedError) and "this adapter" in str(error)
        return Outcome(case.name, "skipped" if is_missing else "failed", str(error))
    with np.errstate(all="ignore"):
        want = case.expect(*(x.astype(float) if x.dtype.kind == "f" else x for x in case.inputs))
    error_found = relative_error(got, want)
    verdict = "passed" if error_found <= case.tolerance else "failed"
    return Outcome(case.name, verdict, f"relative error {error_found:.1e}")


def gigabytes_per_second(context: Context) -> float:
    """That an elementwise kernel reads and writes."""
    x = np.ones(1 << 24, np.float32)
    case = Case("", [x], lambda call, x: call("aten.neg", x), np.negative)
    return 2 * x.nbytes / _seconds(case, context) / 1e9


def gigaflops(context: Context) -> float:
    """Of a float32 GEMM."""
    side = 512 if context.traits.is_cpu else 4096 if context.traits.cores > 16 else 1024
    x = np.ones((side, side), np.float32)
    case = Case("", [x], lambda call, y: call("aten.mm", y, x), np.square)
    return 2 * side**3 / _seconds(case, context) / 1e9


def _model_of(case: Case, context: Context) -> Model:
    program = Program()
    values = [program.input(f"x{at}", x.shape, x.dtype) for at, x in enumerate(case.inputs)]
    program.output(case.compute(program.call, *values))
    return compile(program, precision=case.precision, context=context)


def _seconds(case: Case, context: Context) -> float:
    """Of one call on GPU memory, among enough that the host's share is hidden."""
    model, count = _model_of(case, context), 1
    given: Any = to_vulkan(case.inputs[0], storage_type=StorageType.BUFFER, context=context)
    model(given)
    while True:
        context.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            model(given)
        context.synchronize()
        if (seconds := time.perf_counter() - start) > _SECONDS / 2:
            return seconds / count
        count *= 2
