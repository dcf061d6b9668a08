"""Norms, losses, embeddings and activations."""

import math

import pytest
import torch

import wgvk
from tests.support import (
    assert_matches,
    aten_op,
    check_op,
    check_op_everywhere,
    get_test_context,
    launches,
    randn,
    run_program,
    smallest_context,
)

aten, slow = torch.ops.aten, pytest.mark.slow
ALL = [True] * 3


def layer_norm(*sizes, dims=1):
    x, shape = 3 * randn(*sizes) + 5, list(sizes[-dims:])
    weight, bias = randn(*shape), randn(*shape, seed=1)
    _, *statistics = aten.native_layer_norm(x, shape, weight, bias, 1e-5)
    args = randn(*sizes, seed=2), x, shape, *statistics, weight, bias, ALL
    return "aten.native_layer_norm_backward", *args


def group_norm(*sizes):
    x, weight, counts = (
        3 * randn(*sizes) + 5,
        randn(sizes[1]),
        (*sizes[:2], math.prod(sizes[2:]), 3),
    )
    _, *statistics = aten.native_group_norm(x, weight, weight, *counts, 1e-5)
    args = randn(*sizes, seed=2), x, *statistics, weight, *counts, ALL
    return "aten.native_group_norm_backward", *args


def batch_norm(*sizes, training=True):
    weight, bias, mean, variance = (randn(sizes[1], seed=seed) for seed in range(4))
    args = 3 * randn(*sizes) + 5, weight, bias, mean, variance.abs(), training, 0.3, 1e-5
    return "aten._native_batch_norm_legit_functional", *args


def batch_norm_backward(*sizes, training=True):
    name, x, weight, *others = batch_norm(*sizes, training=training)
    saved = aten_op(name)(x, weight, *others)[1:3]
    args = randn(*sizes, seed=2), x, weight, *others[1:3], *saved, training, 1e-5, ALL
    return "aten.native_batch_norm_backward", *args


def softmax(name, *sizes, dim=-1):
    x = 5 * randn(*sizes)
    x[..., 1, 1] = -math.inf
    y = aten_op(f"aten.{name}")(x, dim, False)
    return f"aten.{name}_backward_data", randn(*sizes, seed=2), y, dim, torch.float32


def kernels(name, *args, context):
    program = wgvk.Program()
    inputs = [
        program.input(f"x{at}", x.shape, x.dtype) if torch.is_tensor(x) else x
        for at, x in enumerate(args)
    ]
    program.output(program.call(name, *inputs))
    return launches(wgvk.compile(program, context=context))


def test_layer_norm(either_class):
    check_op(*layer_norm(3, 5, 37), context=either_class)


def test_batch_norm(either_class):
    check_op(*batch_norm(3, 5, 7, 9), context=either_class)
    check_op(*batch_norm_backward(3, 5, 7, 9), context=either_class)


NORMS = {
    "layer_norm_of_everything": lambda: layer_norm(5, 6, dims=2),
    "layer_norm_of_long_rows": lambda: layer_norm(2, 70_001),
    "group_norm": lambda: group_norm(2, 6, 5, 3),
    "batch_norm_of_vectors": lambda: batch_norm(9, 5),
    "batch_norm_of_long_rows": lambda: batch_norm(3, 2, 25_001),
    "batch_norm_in_inference": lambda: batch_norm(3, 2, 5, training=False),
    "batch_norm_backward_of_long_rows": lambda: batch_norm_backward(3, 2, 25_001),
    "batch_norm_backward_in_inference": lambda: batch_norm_backward(3, 5, 6, training=False),
    "softmax": lambda: softmax("_softmax", 3, 5, 301),
    "log_softmax": lambda: softmax("_log_softmax", 3, 301),
    "log_softmax_of_columns": lambda: softmax("_log_softmax", 3, 5, 7, dim=1),
}


@slow
@pytest.mark.parametrize("case", NORMS)
def test_norms(case, either_class):
    check_op(*NORMS[case](), context=either_class)


@slow
def test_statistics_on_every_placement_and_the_smallest_gpu():
    check_op_everywhere(*batch_norm(2, 5, 3, 6))
    check_op(*batch_norm(2, 5, 3, 6), context=smallest_context())


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_rms_norm(dtype, either_class):
    grad, x, weight = randn(3, 5, 9, seed=1).to(dtype), (300 * randn(3, 5, 9)).to(dtype), randn(9)
    leaves = [x.double().requires_grad_(), weight.double().requires_grad_()]
    y = torch.rms_norm(leaves[0], [9], leaves[1], 1e-5)
    rstd = (x.double().square().mean(-1, keepdim=True) + 1e-5).rsqrt().float()
    got = run_program("aten._fused_rms_norm", x, [9], weight, 1e-5, context=either_class)
    assert_matches(got[0], y.to(dtype))
    assert_matches(got[1], rstd)
    args = grad, x, [9], rstd, weight, [True] * 2
    for_x, for_weight = torch.autograd.grad(y, leaves, grad.double())
    got = run_program("aten._fused_rms_norm_backward", *args, context=either_class)
    assert_matches(got, (for_x.to(dtype), for_weight.float()))


@slow
def test_statistics_take_no_kernels_of_their_own():
    context = get_test_context("discrete")
    args = "aten.native_layer_norm", randn(64, 96), [96], randn(96), randn(96), 1e-5
    assert kernels(*args, context=context) == ["layer_norm"]
    assert kernels(*batch_norm(8, 16, 8, 8), context=context) == ["batch_norm"]
    assert kernels(*batch_norm_backward(8, 16, 8, 8), context=context) == ["batch_norm_backward"]
    names = ["layer_norm_backward", "reduce_sum", "totals"]
    assert kernels(*layer_norm(64, 96), context=context) == names
    names = ["reduce_sum", "reduce_sum", "_native_batch_norm_legit_functional", "totals"]
    assert kernels(*batch_norm(64, 96), context=context) == names


@slow
@pytest.mark.parametrize("reduction", range(3))
@pytest.mark.parametrize("sizes", [(7,), (33, 7), (2, 7, 3, 5)], ids=str)
def test_nll_loss(sizes, reduction):
    name, x = f"aten.nll_loss{'2d' * (len(sizes) == 4)}", randn(*sizes)
    target = randn(*x.sum(min(x.ndim - 1, 1)).shape, dtype=torch.int64) % 7
    if x.ndim > 1:
        target[0], x[0] = -100, -math.inf
    args = x, target, None if reduction == 2 else randn(7).abs(), reduction, -100
    loss, total = aten_op(f"{name}_forward")(*args)
    context = get_test_context(["cpu", "discrete"][(reduction + x.ndim) % 2])
    check_op(f"{name}_forward", *args, context=context)
    check_op(f"{name}_backward", randn(*loss.shape), *args, total, context=context)


@slow
def test_a_mean_over_no_targets():
    args = randn(2, 3), torch.tensor([1, 1]), None, 1, 1
    check_op("aten.nll_loss_forward", *args)
    check_op("aten.nll_loss_backward", torch.ones(()), *args, torch.zeros(()))


@slow
@pytest.mark.parametrize("bad", [-1, 3, 2**32 + 1])
def test_a_bad_target_raises(bad):
    args, one = (randn(2, 3), torch.tensor([0, bad]), None, 1, -100), torch.ones(())
    for call in (("aten.nll_loss_forward", *args), ("aten.nll_loss_backward", one, *args, one)):
        with pytest.raises(IndexError, match="a target is out of range for 3 classes"):
            run_program(*call)


@slow
@pytest.mark.parametrize("reduction", range(3))
def test_mse_loss(reduction):
    args = randn(3, 5), randn(3, 5, seed=1), reduction
    check_op("aten.mse_loss", *args)
    check_op("aten.mse_loss_backward", randn(*aten.mse_loss(*args).shape), *args)


@slow
@pytest.mark.parametrize("tokens, rows, by_frequency", [(5, 3, True), (1100, 2001, False)])
def test_embedding(tokens, rows, by_frequency, either_class):
    indices = (randn(2, tokens) * 3).pow(4).long() % rows  # some are frequent
    args = randn(2, tokens, 6), indices, rows, 1, by_frequency
    check_op("aten.embedding_dense_backward", *args, context=either_class)


@slow
def test_renorm_shortens_only_long_rows_that_are_chosen():
    weight = randn(9, 5) * torch.arange(9)[:, None]
    check_op("aten.embedding_renorm", weight, torch.tensor([[0, 7], [7, -1], [1, 3]]), 4.0, 3.0)


@slow
@pytest.mark.parametrize("make", [layer_norm, batch_norm, batch_norm_backward])
def test_a_dynamic_batch(make, either_class):
    program, (name, *args) = wgvk.Program(), make(4, 3, 6)
    batch = program.symbol("batch", 4, min=1)
    inputs = [
        program.input(f"x{at}", [batch if n == 4 else n for n in x.shape])
        if torch.is_tensor(x)
        else x
        for at, x in enumerate(args)
    ]
    program.output(program.call(name, *inputs))
    model = wgvk.compile(program, context=either_class)
    for size in (1, 301):
        _, *args = make(size, 3, 6)
        assert_matches(model(*filter(torch.is_tensor, args)), aten_op(name)(*args))


ACTIVATIONS = [
    ("threshold", 0.5),
    ("hardtanh", -3, 0.5),
    ("hardshrink", 0.5),
    ("leaky_relu", 0.1, False),
    ("hardswish",),
    ("sigmoid",),
    ("tanh",),
    ("silu",),
    ("gelu", "none"),
    ("gelu", "tanh"),
]


@pytest.mark.parametrize("case", ACTIVATIONS, ids=str)
def test_activations(case):
    name, *options = case
    edges = torch.tensor([0, 0.5, -0.5, 3, -3, 100, -100, 1e4, -1e4])
    x = torch.cat([edges, torch.linspace(-12, 12, 100)])
    grad, op = randn(len(x)), aten_op(f"aten.{name}_backward")
    want = op(grad, x, approximate=options[0]) if name == "gelu" else op(grad, x, *options)
    assert_matches(run_program(f"aten.{name}_backward", grad, x, *options), want, floor=0.1)


def test_dropout_and_slices():
    grad = randn(3, 5)
    check_op("aten.native_dropout_backward", grad, randn(3, 5, dtype=torch.bool), 1.25)
    check_op("aten.slice_backward", grad, [3, 11], -1, -10, 2**63 - 1, 2)
    check_op("aten.select_backward", grad, [3, 4, 5], 1, -2)
