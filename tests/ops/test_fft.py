import numpy as np
import pytest
import torch

import wgvk
from tests.support import (
    assert_matches,
    check_op,
    launches,
    randn,
    relative_error,
    run_program,
    smallest_context,
    spoil_model,
)

ERROR = 1e-6  # relative, in the L2 norm; PyTorch's own is about 2e-7


def expected(x, dim, n, count, parts, inverse):
    z = x[0].double() + 1j * (x[1].double() if len(x) == 2 else 0)
    y = torch.fft.ifft(z, n, dim - 1, "forward") if inverse else torch.fft.fft(z, n, dim - 1)
    return torch.stack([y.real, y.imag])[:parts].narrow(dim, 0, count)


def check(context, x, *args):
    got = run_program("wgvk.fft", x, *args, context=context)
    assert relative_error(got, expected(x, *args)) < ERROR


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.mark.parametrize("n", [7, 90, *slow(1, 251, 2 * 257, 17**3)])
def test_any_length(n, either_class):
    check(either_class, randn(2, 3, n), 2, n, n, 2, n % 3 == 2)


@pytest.mark.slow
@pytest.mark.parametrize("n", [6, 263])
def test_halves_of_the_input_and_of_the_output(n, either_class):
    check(either_class, randn(1, 2, n, 3), 2, n, n // 2 + 1, 2, False)
    check(either_class, randn(2, n // 2 + 1), 1, n, n, 1, True)


@pytest.mark.slow
def test_a_prime_whose_square_overflows_32_bits(context):
    check(context, randn(2, 70001), 1, 70001, 70001, 2, False)


@pytest.mark.slow
def test_the_smallest_adapter():
    check(smallest_context(), randn(2, 5, 3 * 269), 2, 3 * 269, 3 * 269, 2, False)


def test_twiddles_are_right_to_the_last_bit_or_two(context):
    n = 251
    x = torch.eye(n)[None, 1:3]
    got = run_program("wgvk.fft", x, 2, n, n, 2, False, context=context)
    assert (got - expected(x, 2, n, n, 2, False)).abs().max() <= 2**-23


@pytest.mark.slow
def test_a_dynamic_length(either_class):
    program = wgvk.Program()
    rows, n = program.symbol("rows", 2), program.symbol("n", 10, min=1)
    program.output(program.call("wgvk.fft", program.input("x", [2, rows, n]), 2, n, n, 2, True, 1))
    model = wgvk.compile(program, context=either_class)
    for sizes in [(2, 10), (1, 1), (3, 256), (1, 257), (2, 512), (1, 513)]:
        x, length = randn(2, *sizes), sizes[1]
        want = expected(x, 2, length, length, 2, True) / length**0.5
        assert relative_error(model(x), want) < ERROR
    assert model(randn(2, 0, 9)).shape == (2, 0, 9)


def compiled(n, context, precision=None):
    program = wgvk.Program()
    program.output(program.call("wgvk.fft", program.input("x", [2, 1, n]), 2, n, n, 2, False))
    model = wgvk.compile(program, context=context, precision=precision)
    spoil_model(model)
    return model


@pytest.mark.slow
def test_a_long_transform_takes_few_steps(context):
    model, x = compiled(n := 1 << 18, context), randn(2, 1, 1 << 18)
    assert launches(model).count("matmul") == 3
    assert relative_error(model(x), expected(x, 2, n, n, 2, False)) < ERROR
    assert torch.equal(model(x), model(x))


def test_fp16_leaves_the_factors_in_float32(context):
    x = randn(2, 1, 30) * 1e6
    got = compiled(30, context, "fp16")(x)
    assert relative_error(got, expected(x, 2, 30, 30, 2, False)) < ERROR


def test_a_nan_stays_in_its_row(context):
    x = randn(2, 3, 7)
    x[0, 1, 2] = np.nan
    got = run_program("wgvk.fft", x, 2, 7, 7, 2, False, context=context)
    assert got[0, 1].isnan().all() and got[:, ::2].isfinite().all()


@pytest.mark.parametrize(
    ("x", "args", "message"),
    [
        (randn(2, 4).double(), (1, 4, 4, 2), "needs float32"),
        (randn(3, 4), (1, 4, 4, 2), "cannot transform"),
        (randn(2, 4), (0, 4, 4, 2), "cannot transform"),
        (randn(2, 4), (1, 3, 3, 2), "4 points are more"),
        (randn(2, 0), (1, 4, 4, 2), "at least one point"),
        (randn(2, 4), (1, 1 << 27, 4, 2), "at most 67,108,864"),
    ],
)
def test_refusals(x, args, message):
    with pytest.raises(wgvk.Error, match=message):
        run_program("wgvk.fft", x, *args, False)


@pytest.mark.parametrize("n", [1, 6, 7])
def test_frequencies(n):
    for name in ("fftfreq", "rfftfreq"):
        want = getattr(torch.fft, name)(n, 0.3)
        assert_matches(run_program(f"aten.fft_{name}", n, 0.3), want)


def test_hypot_and_angle_of_extreme_values(either_class):
    x = torch.tensor([0, -0.0, 1e-30, -3, 2e38, np.inf, -np.inf, np.nan])
    check_op("aten.hypot", x[:, None], x, context=either_class, floor=0)
    got = run_program("aten.angle", x, context=either_class)
    assert_matches(got, torch.from_numpy(np.angle(x.numpy())), floor=0)


@pytest.mark.parametrize(("size", "step"), [(5, 2), (2, 3)])
def test_overlap_add(size, step, either_class):
    frames = randn(2, 12, 3).unfold(1, size, step)
    check_op("aten.unfold_backward", frames, [2, 12, 3], 1, size, step, context=either_class)


@pytest.mark.parametrize("name", ["hann", "hamming", "blackman", "bartlett"])
def test_windows(name):
    for n in (0, 1, 7):
        check_op(f"aten.{name}_window", n)
    check_op(f"aten.{name}_window.periodic", 400, False)


def test_hamming_windows_of_other_weights():
    check_op("aten.hamming_window.periodic_alpha", 6, False, 0.6)
    check_op("aten.hamming_window.periodic_alpha_beta", 6, True, 0.6, 0.3)
