import math

import pytest
import torch

import wgvk
from tests.support import (
    assert_matches,
    check_op,
    check_op_everywhere,
    get_test_context,
    launches,
    randn,
    run_program,
    smallest_context,
)
from wgvk.ops.kernels import attention
from wgvk.ops.kernels.attention_tiling import Team, Tile

SDPA = "aten.scaled_dot_product_attention"
sdpa = torch.nn.functional.scaled_dot_product_attention


def qkv(queries, keys, depth=16, width=None, heads=(2, 3)):
    shapes = [(queries, depth), (keys, depth), (keys, width or depth)]
    return [randn(*heads, *shape, seed=seed) for seed, shape in enumerate(shapes)]


TEAMS = [(1, 1, 8), (8, 1, 3), (8, 4, 2), (16, 1, 8), (16, 2, 4), (16, 8, 1), (16, 2, 1, 3)]
TILES = [(4, 18, 2, 1, 1), (8, 9, 4, 2, 2), (16, 6, 6, 3, 4, 2), (4, 10, 2, 2, 5, 16)]
SCHEDULES = [Team(*team) for team in TEAMS] + [Tile(*tile) for tile in TILES]


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
@pytest.mark.parametrize("is_causal", [False, True])
def test_every_schedule(schedule, is_causal, monkeypatch):
    monkeypatch.setattr(attention, "rank_schedules", lambda *_: [schedule])
    query, key, value = qkv(139, 550, 6 if isinstance(schedule, Team) else 22, 70, heads=(2,))
    check_op(SDPA, 5 * query, key, value, None, 0.0, is_causal)


@pytest.mark.parametrize("depth", [1, 32, 40, 80, 129, 512])
def test_tiles_for_heads_of_any_size(depth):
    check_op(SDPA, *qkv(37, 150, depth, heads=(1,)), context=get_test_context("discrete"))


@pytest.mark.parametrize("schedule", [SCHEDULES[6], *SCHEDULES[-3:]], ids=str)
def test_hidden_keys_in_tiles_and_parts(schedule, monkeypatch):
    monkeypatch.setattr(attention, "rank_schedules", lambda *_: [schedule])
    query, key, value = qkv(40, 300, heads=(2,))
    counts, bias = (randn(2, 40).abs() * 80).int().clamp(max=280), randn(40, 300)
    counts[0, 3], bias[5], bias[6], bias[7, :200] = 0, -math.inf, -1e30, -math.inf
    hidden = torch.where(torch.arange(300) < counts[..., None], bias, -math.inf)
    want = sdpa(query, key, value, hidden, scale=0.3)
    key[:, 280:] = value[:, 280:] = math.nan  # as in a cache's unwritten rows
    got = run_program("wgvk.attention", query, key, value, bias, 0.3, False, True, counts)
    assert_matches(got, want)


def test_masks(either_class):
    inputs, mask = qkv(9, 75), randn(2, 1, 9, 75, dtype=torch.bool)
    mask[0, :, :, :70] = mask[1, :, 4] = False  # the first blocks of a row, and a whole row
    lowest = torch.finfo(torch.float32).min
    for given in (
        mask,
        torch.where(mask, 0, -math.inf),
        torch.where(mask, 0, lowest),
        randn(75)[None],
    ):
        check_op(SDPA, *inputs, given, context=either_class)


def test_nan_stays_in_its_own_row(either_class):
    query, key, value = qkv(6, 40)
    query[1, 2, 3, 0] = math.nan
    program = wgvk.Program()
    program.output(program.call(SDPA, program.input("q", query.shape), key, value))
    got = wgvk.compile(program, context=either_class)(query)
    assert_matches(got, (query @ key.mT / 4).softmax(-1) @ value)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_every_storage_and_layout(dtype):
    check_op_everywhere(SDPA, *(x.to(dtype) for x in qkv(5, 7, 6)))


def test_grouped_heads_and_dynamic_lengths_take_one_kernel(either_class):
    program = wgvk.Program()
    queries, keys = program.symbol("queries", 8), program.symbol("keys", 64, min=1)
    shapes = {"q": (6, queries), "k": (2, keys), "v": (2, keys)}
    inputs = [program.input(name, (1, *shape, 16)) for name, shape in shapes.items()]
    program.output(program.call(SDPA, *inputs, scale=0.3, enable_gqa=True))
    model = wgvk.compile(program, context=either_class)
    compiled = either_class.compiled_shaders
    for m, n in ((1, 1), (1, 333), (70, 9)):
        query, (_, key, value) = randn(1, 6, m, 16), qkv(m, n, heads=(1, 2))
        assert_matches(
            model(query, key, value), sdpa(query, key, value, scale=0.3, enable_gqa=True)
        )
    assert (launches(model), either_class.compiled_shaders) == (["attention"], compiled)


def test_long_keys_wide_heads_and_the_smallest_gpu():
    check_op(SDPA, *qkv(2, 300_000, 4, heads=()), context=get_test_context("cpu"), floor=1)
    check_op(SDPA, *qkv(5, 9, 300), None, 0.0, True)
    check_op(SDPA, *qkv(33, 200, 128, heads=(1,)), context=smallest_context())
