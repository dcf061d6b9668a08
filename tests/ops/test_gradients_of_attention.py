import math

import pytest
import torch

import wgvk
from tests.ops.test_attention import SCHEDULES, qkv
from tests.support import (
    assert_matches,
    get_test_context,
    launches,
    lowered_of,
    randn,
    run_program,
    smallest_context,
)
from wgvk.ops.gradients import attention as gradients
from wgvk.ops.kernels import attention

FORWARD = "aten._scaled_dot_product_flash_attention_for_cpu"
WITH_DROPOUT = "wgvk.attention_with_dropout"
SEED = torch.tensor([7, -3, 11, 0], dtype=torch.int32)
slow = pytest.mark.slow


def reference(grad, inputs, is_causal, mask=None, scale=None, factors=1):
    """The result, the logsumexp and the gradients, computed in float64."""
    query, key, value = leaves = [x.double().requires_grad_() for x in inputs]
    key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5) + (0 if mask is None else mask)
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -math.inf)
    result = torch.ops.aten._safe_softmax(scores, -1) * factors @ value
    found = [x.to(grad.dtype) for x in torch.autograd.grad(result, leaves, grad.double())]
    return result.to(grad.dtype), scores.logsumexp(-1).nan_to_num(neginf=0).float(), found


def check(inputs, is_causal=False, mask=None, scale=None, p=0.0, context=None, floor=None):
    grad = randn(*inputs[0].shape[:-1], inputs[2].shape[-1], dtype=inputs[0].dtype, seed=5)
    name, options, factors = FORWARD, (p, is_causal, mask, scale), 1
    if p:
        name, options = WITH_DROPOUT, (SEED, *options)
        factors = dropout_factors((*grad.shape[:-1], inputs[1].shape[-2]), p)
    *results, found = reference(grad, inputs, is_causal, mask, scale, factors)
    assert_matches(run_program(name, *inputs, *options, context=context), results)
    results = (x.detach() for x in results)
    got = run_program(f"{name}_backward", grad, *inputs, *results, *options, context=context)
    assert_matches(got, found, floor)


def dropout_factors(sizes, p):
    program = wgvk.Program()
    x, seed = program.input("x", sizes), program.input("seed", [4], torch.int32)
    program.output(program.call("aten.native_dropout", x, p, True, (seed, 0))[0])
    return torch.as_tensor(wgvk.compile(program)(torch.ones(sizes), SEED))


def mask_with_hidden_rows(*sizes):
    mask = torch.where(randn(*sizes, seed=3) > 1, -math.inf, randn(*sizes))
    mask[..., 2, :] = mask[..., 3] = -math.inf
    return mask


@slow
def test_causal_attention_with_grouped_heads(either_class):
    query, (_, key, value) = randn(2, 4, 19, 6), qkv(19, 23, 6, 5, heads=(2, 2))
    check([query, key, value], True, context=either_class)


@slow
@pytest.mark.parametrize(
    "schedule, is_causal",
    [*zip([SCHEDULES[0], *SCHEDULES[-4:]], [True, False, True, True, False], strict=True)],
    ids=str,
)
def test_every_schedule(schedule, is_causal, monkeypatch):
    monkeypatch.setattr(gradients, "rank_gradient_schedules", lambda *_: [schedule])
    monkeypatch.setattr(attention, "rank_schedules", lambda *_: [schedule])
    query, key, value = qkv(*((150, 139), (75, 211))[schedule.parts > 1], 22, 18, heads=(2,))
    check([3 * query, key, value], is_causal)


def test_masks():
    check(qkv(9, 75, 4), mask=mask_with_hidden_rows(2, 1, 9, 75), scale=0.3)


@slow
@pytest.mark.parametrize("schedule", [SCHEDULES[i] for i in (0, 6, 8)], ids=str)
def test_dropout(schedule, monkeypatch):
    monkeypatch.setattr(attention, "rank_schedules", lambda *_: [schedule])
    context = get_test_context("cpu" if schedule == SCHEDULES[0] else "discrete")
    check(qkv(37, 50, 8, heads=(2,)), schedule.parts == 1, p=0.3, context=context)


@slow
@pytest.mark.parametrize("schedule", [SCHEDULES[i] for i in (0, 8, 9)], ids=str)
def test_blocks_that_a_mask_hides_are_skipped(schedule, monkeypatch):
    monkeypatch.setattr(gradients, "rank_gradient_schedules", lambda *_: [schedule])
    monkeypatch.setattr(attention, "rank_schedules", lambda *_: [schedule])
    monkeypatch.setattr(attention, "_FEWEST_TO_SKIP", 1)
    context = get_test_context("cpu" if schedule == SCHEDULES[0] else "discrete")
    seen = torch.ones(2, 1, 101, 150, dtype=torch.bool).tril(7).triu(-30)
    seen[1, :, 60:], seen[1, :, 2, 149] = False, True
    mask = torch.where(seen, randn(101, 150), -torch.inf)
    check(qkv(101, 150, 8, heads=(2, 4)), mask=mask, context=context)


@slow
def test_a_mask_and_dropout_on_the_smallest_gpu():
    check(qkv(21, 9, 6, 7), mask=mask_with_hidden_rows(21, 9), p=0.5, context=smallest_context())


@slow
def test_halves():
    check([x.bfloat16() for x in qkv(20, 33, 8)], True, context=get_test_context("discrete"))


@slow
@pytest.mark.parametrize("sizes", [(1, 5, 3), (5, 1, 1), (3, 0, 4), (5, 9, 300)], ids=str)
def test_odd_sizes(sizes):
    context = get_test_context("discrete" if sizes[0] == 1 else "cpu")
    check(qkv(*sizes, heads=(2,)), context=context, floor=1)


def training_model(program, sizes, context):
    grad, *inputs = (program.input(name, sizes) for name in "gqkv")
    results = program.call(FORWARD, *inputs, 0.0, True)
    program.output(program.call(f"{FORWARD}_backward", grad, *inputs, *results, 0.0, True))
    return wgvk.compile(program, context=context)


@slow
def test_training_takes_five_kernels_and_stores_no_scores():
    model = training_model(wgvk.Program(), (8, 12, 1024, 64), get_test_context("discrete"))
    names = [f"attention_{name}_gradient" for name in ("query", "key", "value")]
    assert launches(model) == ["attention", "reduce_sum", *names]
    assert max(x.numel for x in lowered_of(model).schedule.scratch.values()) == 8 * 12 * 1024 * 64


@slow
def test_a_dynamic_length(either_class):
    program = wgvk.Program()
    model = training_model(program, (2, program.symbol("length", 40, min=1), 8), either_class)
    for length in (1, 7, 130):
        grad, inputs = randn(2, length, 8, seed=5), qkv(length, length, 8, heads=(2,))
        assert_matches(model(grad, *inputs), reference(grad, inputs, True)[2], floor=1)


def test_bad_arguments_are_refused():
    inputs, out = qkv(3, 5, 4), randn(2, 3, 3, 4)
    with pytest.raises(wgvk.Error, match=r"needs a tensor of sizes \[2, 3, 3\]"):
        run_program(f"{FORWARD}_backward", out, *inputs, out, randn(2, 3, 5), 0.0, False)
    with pytest.raises(wgvk.Error, match="a probability must be from 0 to 1"):
        run_program(WITH_DROPOUT, *inputs, SEED, 1.5)
