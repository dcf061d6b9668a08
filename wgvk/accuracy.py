"""Compares results with expected ones, element by element."""

import math

import numpy as np

from wgvk.layout.dtypes import Array

_GAP = 64  # a magnitude this many times the next lower one is of another kind, such as a mask


def error_scales(want: Array) -> Array:
    """For each element, the magnitude that rounding errors are relative to where terms cancel.

    That is the largest of its kind, so that a masked logit of -1e9 excuses no error in the others.
    """
    magnitudes = np.abs(np.nan_to_num(want.astype(np.float64), posinf=0, neginf=0))
    distinct = np.unique(magnitudes)
    if not distinct.size:
        return magnitudes
    kinds = np.split(distinct, 1 + np.flatnonzero(distinct[1:] / _GAP > distinct[:-1].clip(1)))
    # Nor does the far end of a long tail excuse one in the bulk.
    scales = [min(x[-1], max(_GAP * x[len(x) // 2], min(x[-1], 1) / _GAP)) for x in kinds]
    return np.asarray(np.take(scales, np.searchsorted([x[-1] for x in kinds], magnitudes)))


def differences(got: Array, want: Array) -> Array:
    """Each element's absolute error, which is infinite for a misplaced NaN or infinity."""
    with np.errstate(all="ignore"):
        is_same = (got == want) | ((got != got) & (want != want))
        errors = np.abs(got.astype(np.float64) - want)
    errors = np.where(np.isnan(errors), math.inf, errors)
    return np.asarray(np.where(is_same, 0, errors))


def relative_error(got: Array, want: Array) -> float:
    """The relative L2 error, or the worst element's if that is larger. Integers must be equal."""
    if got.shape != want.shape or want.dtype.kind != "f":
        return 0.0 if np.array_equal(got, want) else math.inf
    errors = differences(got, want)
    if not errors.any() or np.isinf(errors).any():
        return float(errors.max(initial=0))
    magnitudes = np.abs(np.nan_to_num(want.astype(np.float64), posinf=0, neginf=0))
    if not (unit := magnitudes.max()):
        return math.inf
    with np.errstate(all="ignore"):
        whole = math.sqrt(np.square(errors / unit).sum() / np.square(magnitudes / unit).sum())
        scales = magnitudes + error_scales(want)
        worst = np.nanmax(errors / np.where(scales, scales, min(unit, 1)))
    return max(whole, float(worst))
