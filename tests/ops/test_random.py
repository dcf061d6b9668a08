"""Random operators, against Threefry's published answers and the distributions' own formulas."""

import math

import numpy as np
import pytest
import torch

import wgvk
from tests.support import Function, get_test_context, run_program

N = 200_003


def threefry(key, count):
    keys = [np.uint32(key[0]), np.uint32(key[1]), np.uint32(key[0] ^ key[1] ^ 0x1BD11BDA)]
    x, y = (np.array(c, np.uint32, ndmin=1) + k for c, k in zip(count, keys, strict=False))
    x, y = np.broadcast_arrays(x, y)
    for at, turn in enumerate(([13, 15, 26, 6, 17, 29, 16, 24] * 3)[:20], 1):
        x = x + y
        y = (y << turn | y >> 32 - turn) ^ x
        if at % 4 == 0:
            x, y = x + keys[at // 4 % 3], y + keys[(at // 4 + 1) % 3] + np.uint32(at // 4)
    return x, y


def draw(name, *args, seed=(1, 2, 3, 0), number=0, context=None):
    bound = wgvk.get_operator(name).bind(args)[:-1]
    own = torch.tensor(seed, dtype=torch.int32), number
    return run_program(name, *bound, own, context=context)


def test_the_numbers_are_threefrys(either_class):
    known = threefry((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3))
    assert [int(x[0]) for x in known] == [0xC4923A9C, 0x483DF7A0]
    got = draw(
        "aten.uniform", torch.empty(3, 5, 7), seed=(9, 8, 7, 0), number=2, context=either_class
    )
    assert np.array_equal(got.ravel(), (threefry((9, 8), (np.arange(105), 9))[0] >> 8) / 2**24)


@pytest.mark.parametrize(
    ("name", "args", "law"),
    [
        ("aten.uniform", (-3.0, 5.0), torch.distributions.Uniform(-3, 5)),
        ("aten.normal_functional", (2.0, 0.5), torch.distributions.Normal(2, 0.5)),
        ("aten.exponential", (4.0,), torch.distributions.Exponential(4)),
        ("aten.log_normal", (0.5, 1.5), torch.distributions.LogNormal(0.5, 1.5)),
        ("aten.cauchy", (1.0, 2.0), torch.distributions.Cauchy(1, 2)),
    ],
)
def test_a_distribution_passes_kolmogorovs_test(name, args, law):
    ranks = law.cdf(draw(name, torch.empty(N), *args).sort().values)
    assert (ranks - torch.arange(N) / N).abs().max() < 1.95 / math.sqrt(N)  # the level of 0.1%


def test_gaussians_have_their_moments_and_draws_are_independent():
    seeds = [((1, 2, 3, 0), 0), ((1, 2, 3, 0), 1), ((2, 2, 3, 0), 0), ((1, 2, 3, 1), 0)]
    rows = torch.stack(
        [draw("aten.normal_functional", torch.empty(N), seed=s, number=n) for s, n in seeds]
    )
    for power, moment, variance in ((1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)):
        assert ((rows.double() ** power).mean(1) - moment).abs().max() < 4 * math.sqrt(variance / N)
    rows = torch.cat([rows, rows[:1].roll(1), rows[:1].roll(4)])
    for values in (rows, rows.square()):
        assert (values.corrcoef() - torch.eye(6)).abs().max() < 4 / math.sqrt(N)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_rounding_never_reaches_the_end_of_a_range(dtype):
    for low, high in ((0.0, 1.0), (1.0, 3.0)):
        x = draw("aten.uniform", torch.empty(N, dtype=dtype), low, high)
        assert x.dtype is dtype and x.min() >= low and x.max() < high
        assert abs(x.double().mean() - (low + high) / 2) < 0.015


def assert_shares(values, shares):
    counts, want = torch.bincount(values.long(), minlength=len(shares)), shares * len(values)
    assert ((counts - want).abs() <= 4.5 * want.sqrt()).all()


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        (torch.int8, -128, None),
        (torch.int32, -3, 13),
        (torch.int64, -(2**40), 2**41),
        (torch.int64, -(2**63), None),
    ],
)
def test_integers_fill_their_range(dtype, low, high):
    x = draw("aten.random.from", torch.empty(N, dtype=dtype), low, high)
    high = high or torch.iinfo(dtype).max + 1
    assert low <= int(x.min()) and int(x.max()) < high
    assert_shares((x.double() - low) * 16 // float(high - low), torch.full([16], 1 / 16))
    assert_shares(x.long() & 3, torch.full([4], 1 / 4))


def test_choices_follow_their_weights():
    weights = torch.tensor([0, 3, 1, 0, 4.0, 0])
    assert_shares(draw("aten.multinomial", weights, N, True), weights / 8)
    rows = draw("aten.multinomial", weights.repeat(5001, 1), 3)
    assert_shares(rows[:, 0], weights / 8)
    assert (rows.sort().values == torch.tensor([1, 2, 4])).all()
    assert_shares(draw("aten.bernoulli", torch.full([N], 0.25)), torch.tensor([0.75, 0.25]))
    trials = draw("aten.geometric", torch.empty(N), 0.5).clamp(max=3)
    assert_shares(trials, torch.tensor([0, 0.5, 0.25, 0.25]))
    order = draw("aten.randperm", 1001)
    assert sorted(order.tolist()) == list(range(1001)) != order.tolist()


@pytest.mark.parametrize("weights", [[0.0, 0.0], [1.0, -1.0], [1.0, math.nan], [1.0, math.inf]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(wgvk.Error, match="weights"):
        draw("aten.multinomial", torch.tensor(weights), 1)


@pytest.mark.parametrize("p", [0.1, 1.0])
def test_dropout_scales_what_it_keeps(p):
    y, is_kept = draw("aten.native_dropout", x := torch.randn(N), p, True)
    assert_shares(is_kept, torch.tensor([p, 1 - p]))
    torch.testing.assert_close(y, torch.where(is_kept, x / (1 - p), 0))


def test_a_model_follows_the_generator_of_its_callers_library(tmp_path):
    def noisy(x):
        dropped = torch.nn.functional.dropout(x, 0.5, training=True)
        return torch.randn_like(x), torch.randn(x.shape), torch.randint(5, 9, x.shape), dropped

    x, size = torch.ones(3, 50), {0: torch.export.Dim.DYNAMIC}
    model = wgvk.compile(
        Function(noisy).eval(), (x,), dynamic_shapes=((size,),), context=get_test_context()
    )
    model.save(tmp_path / "noisy.wgvk")
    for call, given, seed in (
        (model, x, torch.manual_seed),
        (wgvk.load(tmp_path / "noisy.wgvk"), x[:2].numpy(), np.random.seed),
    ):
        seed(5)
        first, second = call(given), call(given)
        seed(5)
        assert all(map(np.array_equal, first, call(given)))
        assert not any(map(np.array_equal, first, second))
        assert not np.array_equal(first[0], first[1])
        assert set(np.unique(first[2])) == {5, 6, 7, 8} and set(np.unique(first[3])) == {0, 2}
