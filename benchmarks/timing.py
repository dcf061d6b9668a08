"""How everything here is timed."""

import statistics
import time

import numpy as np


def median_ms(call, seconds=1.0, at_least=7):
    """The median wall time of a warm call."""

    def repeat(seconds, count):
        times, end = [], time.perf_counter() + seconds
        while len(times) < count or time.perf_counter() < end:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return times

    repeat(0.3 * seconds, 2)
    return 1e3 * statistics.median(repeat(seconds, at_least))


def relative_error(got, want):
    want = np.asarray(want, np.float64)  # BLAS would leave threads spinning beside the next timing
    return float(
        np.sqrt(np.square(np.reshape(got, want.shape) - want).sum() / np.square(want).sum())
    )
