import numpy as np
import pytest

from wgvk.accuracy import relative_error

LOGITS = np.random.default_rng(0).normal(0, 5, 1000)


@pytest.mark.parametrize("share", [0.001, 0.5, 0.99])
@pytest.mark.parametrize("mask", [-1e4, -1e9, 1e9, -3.4e38, -np.inf])
def test_a_mask_excuses_no_error_in_the_rest(mask, share):
    want = np.where(np.arange(1000) < 1000 * share, LOGITS + mask, LOGITS).astype("f")
    assert relative_error(want * np.float32(1 - 2e-7), want) < 1e-6
    got = want.copy()
    got[-1] += 0.05
    assert relative_error(got, want) > 1e-3


def test_one_wrong_element_among_many():
    want = np.tile(LOGITS, 1000)
    got = want.copy()
    got[7] += 0.1
    assert relative_error(got, want) > 1e-3


def test_a_long_tail_excuses_no_error_in_the_bulk():
    want = np.exp(LOGITS)
    assert relative_error(np.where(want < 100, 2 * want, want), want) > 0.1


@pytest.mark.parametrize("scale", [1e-20, 1, 1e3, 1e200])
def test_rounding_passes_where_terms_cancel(scale):
    want = np.append(LOGITS, [1e-7] if scale < 2 else []) * scale
    assert relative_error(want + 1e-6 * scale, want) < 1e-5


def test_what_is_not_finite_or_not_a_float_must_be_equal():
    want = np.float32([np.nan, np.inf, 1])
    assert relative_error(want, want) == relative_error(want[:0], want[:0]) == 0
    for got in ([0, np.inf, 1], [np.nan, -np.inf, 1], [np.nan, np.inf, np.nan]):
        assert relative_error(np.float32(got), want) == np.inf
    assert relative_error(np.int64([2**60]), np.int64([2**60 + 1])) == np.inf
    assert relative_error(np.float32([1e-9]), np.float32([0])) == np.inf
