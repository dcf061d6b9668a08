"""Optimizers and the `_foreach_` operators on the device, against the CPU."""

import math

import pytest
import torch
from torch import nn

from tests.support import assert_matches, randn
from wgvk.gpu.commands import Launch
from wgvk.gpu.queue import Queue

SHAPES = [(5, 7), (1,), (), (3, 2, 3, 3), (1031,), (0, 2)]


def parameters(device, shapes=SHAPES, dtype=torch.float32):
    return [nn.Parameter(randn(*x, seed=at).to(device, dtype)) for at, x in enumerate(shapes)]


def set_gradients(params, step, scale=1):
    for x in params:
        x.grad = (randn(*x.shape, seed=100 + step) * scale).to(x)


def train(device, kind, shapes=SHAPES, steps=4, **options):
    params = parameters(device, shapes)
    optimizer = kind(params, lr=0.05, **options)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for step in range(steps):
        set_gradients(params, step)
        optimizer.step()
        schedule.step()
    state = [x for own in optimizer.state.values() for x in own.values() if torch.is_tensor(x)]
    return [x.detach().cpu() for x in params + state]


@pytest.fixture
def launched(monkeypatch):
    names, encode = [], Queue._encode

    def note(queue, commands):
        names.extend(x.name for x in commands if isinstance(x, Launch))
        return encode(queue, commands)

    monkeypatch.setattr(Queue, "_encode", note)
    return names


@pytest.mark.parametrize("form", ["foreach", "fused"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (torch.optim.AdamW, {}),
        pytest.param(
            torch.optim.SGD,
            {"momentum": 0.5, "dampening": 0.2, "maximize": True},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            torch.optim.Adam,
            {"amsgrad": True, "weight_decay": 0.1, "betas": (0.0, 0.9)},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_an_optimizer_follows_the_cpus(kind, options, form):
    got = train("wgvk", kind, SHAPES[:-1], **options, **{form: True})
    assert_matches(got, train("cpu", kind, SHAPES[:-1], **options))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["RMSprop", "Adagrad", "Adamax", "NAdam", "RAdam", "Adadelta", "ASGD"]
)
def test_the_other_optimizers_follow_the_cpus(name):
    kind = getattr(torch.optim, name)
    assert_matches(train("wgvk", kind, SHAPES[:-1]), train("cpu", kind, SHAPES[:-1]))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["foreach", "fused"])
def test_views_empty_tensors_and_other_orders_take_the_same_steps(form):
    def run(device, **options):
        whole = randn(40).to(device)
        params = [
            *parameters(device),
            nn.Parameter(whole[3:9]),
            nn.Parameter(randn(4, 3).to(device).t()),
        ]
        optimizer = torch.optim.AdamW(params, **options)
        for step in range(2):
            set_gradients(params, step)
            optimizer.step()
        return [x.detach().cpu() for x in (*params, whole)]

    assert_matches(run("wgvk", **{form: True}), run("cpu"))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_a_step_takes_a_few_kernels_and_new_numbers_compile_none(options, launched, monkeypatch):
    params = parameters("wgvk", [(n,) for n in range(1, 61)])
    optimizer = torch.optim.AdamW(params, **options)
    for step in range(3):
        set_gradients(params, step)
        torch.wgvk.synchronize()
        launched.clear()
        if step == 2:
            monkeypatch.delattr("wgvk.torch.list_programs._compile")
            monkeypatch.delattr("wgvk.torch.runtime.Runtime._trace")
        optimizer.param_groups[0]["lr"] *= 0.9
        optimizer.step()
        torch.wgvk.synchronize()
    most = 15 if torch.wgvk.tensors.context.traits.buffer_bindings == 32 else 150
    assert set(launched) == {"foreach"} and len(launched) <= most


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lists_that_overlap_or_are_partly_kept_keep_their_order(dtype):
    def run(device):
        a, b, c = (randn(9, seed=k).to(device, dtype) for k in range(3))
        torch._foreach_add_([a, b], [b, c], alpha=2)  # the second reads what the first has read
        torch._foreach_mul_([a, a], 3)
        kept = torch._foreach_neg([a, b])[1]
        torch._foreach_add_([a, b], [0.5, 1.5])
        torch._foreach_lerp_([b, c], [a, a], 0.25)
        factor = torch.tensor(2.0).to(device)
        torch._foreach_mul_([a, b], factor)
        torch._foreach_add_([factor], 1)
        return [x.cpu() for x in (a, b, c, kept, factor, a + 1)]

    assert_matches(run("wgvk"), run("cpu"))


def test_a_written_weight_is_packed_again_and_autograd_sees_the_write():
    layer, x = nn.Linear(8, 8).to("wgvk"), randn(3, 8).to("wgvk").requires_grad_()
    y = layer(x)
    with torch.no_grad():
        before = layer(x).cpu()
        torch._foreach_mul_(list(layer.parameters()), 2)
        assert_matches(layer(x).cpu(), 2 * before)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


@pytest.mark.parametrize("order", [2, math.inf])
def test_clipping_follows_the_cpus(order):
    def run(device):
        params = parameters(device, [(5, 7), (7, 5), (3,), (35,)])
        set_gradients(params, 0)
        total = nn.utils.clip_grad_norm_(params, 0.5, order)
        return [x.cpu() for x in (total, *(x.grad for x in params))]

    assert_matches(run("wgvk"), run("cpu"))


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_skips_a_step_that_overflows(fused):
    def run(device):
        params = parameters(device, SHAPES[:2])
        optimizer = torch.optim.SGD(params, lr=0.1, momentum=0.5, fused=fused)
        scaler, scales = torch.amp.GradScaler(device, 4.0, growth_interval=2), []
        for step in range(5):
            optimizer.zero_grad()
            loss = sum(x.square().sum() for x in params) * (math.inf if step == 1 else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [4, 2, 2, 4, 4]
        return [x.detach().cpu() for x in params]

    assert_matches(run("wgvk"), run("cpu"))


@pytest.mark.slow
def test_an_average_of_a_model_follows_the_cpus():
    def run(device):
        torch.manual_seed(0)
        model, swa = nn.Linear(5, 3).to(device), torch.optim.swa_utils
        average = swa.AveragedModel(model, multi_avg_fn=swa.get_ema_multi_avg_fn(0.9))
        for _ in range(3):
            with torch.no_grad():
                model.weight += 1
            average.update_parameters(model)
        return average.module.weight.detach().cpu()

    assert_matches(run("wgvk"), run("cpu"))
