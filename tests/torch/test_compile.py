"""`torch.compile` of modules that are on the device."""

import copy
import gc
import warnings

import pytest
import torch
from torch import nn

import wgvk
from tests.fx.test_backend import models, small_cnn  # noqa: F401
from tests.support import assert_matches, randn
from wgvk.gpu.resources import Fence
from wgvk.gpu.staging import Staging, Transfer
from wgvk.torch.runtime import Runtime


def on_device(module):
    return torch.compile(copy.deepcopy(module).to("wgvk"), backend="wgvk")


@torch.no_grad()
def test_a_call_neither_copies_nor_waits_nor_runs_an_operator_alone(monkeypatch):
    module, x = small_cnn(), randn(2, 3, 8, 8)
    compiled, moved = on_device(module), x.to("wgvk")
    compiled(moved)
    with monkeypatch.context() as patch:
        for owner, name in (Staging, "send"), (Transfer, "read"), (Fence, "wait"), (Runtime, "run"):
            patch.delattr(owner, name)
        results = [compiled(moved) for _ in range(3)]
    assert_matches([y.cpu() for y in results], [module(x)] * 3)


@torch.no_grad()
def test_a_graph_break_stays_on_the_device(monkeypatch, models):  # noqa: F811
    def function(x):
        y = (x @ x.T).relu()
        corner = y[:2, 1:]
        torch._dynamo.graph_break()
        return y.add_(1).softmax(0), corner

    compiled, x = torch.compile(function, backend="wgvk"), randn(5, 7).to("wgvk")
    with warnings.catch_warnings(action="ignore"):
        compiled(x)
        with monkeypatch.context() as patch:
            patch.delattr(Transfer, "read")
            got = compiled(x)
    assert_matches([y.cpu() for y in got], function(x.cpu()))
    assert len(models) >= 2


@torch.no_grad()
def test_changed_weights_are_seen():
    module, x = small_cnn(), randn(2, 3, 8, 8)
    compiled = on_device(module)
    for change in (
        lambda m: m[0].weight[1, 2].add_(3),
        lambda m: m[5].weight.data.mul_(2),
        lambda m: m[1].running_var.copy_(randn(4).abs()),
        lambda m: m.load_state_dict(small_cnn().state_dict()),
    ):
        for _ in range(3):
            assert_matches(compiled(x.to("wgvk")).cpu(), module(x))
        change(module), change(compiled._orig_mod)
    assert_matches(compiled(x.to("wgvk")).cpu(), module(x))


def test_training_steps():
    module = small_cnn().train()
    compiled = on_device(module)
    warnings.filterwarnings("ignore", "wgvk leaves.*batch_norm")
    for net, device in (compiled, "wgvk"), (module, "cpu"):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.02)
        for step in range(4):
            optimizer.zero_grad()
            net(randn(3, 3, 8, 8, seed=step).to(device)).square().mean().backward()
            optimizer.step()
    got = [x.cpu() for x in compiled.state_dict().values()]
    assert_matches(got, list(module.state_dict().values()), floor=1)


@torch.no_grad()
def test_a_bad_index_is_raised_by_the_read_of_its_result():
    table = nn.Embedding(5, 4)
    compiled = on_device(table)
    with pytest.raises(IndexError):
        compiled(torch.tensor([1, 5]).to("wgvk")).cpu()
    assert_matches(compiled(torch.tensor([1, 4]).to("wgvk")).cpu(), table(torch.tensor([1, 4])))


@torch.no_grad()
def test_memory_goes_with_the_module(models):  # noqa: F811
    gc.collect()
    before = torch.wgvk.memory_allocated()
    compiled = on_device(nn.Linear(256, 256))
    compiled(randn(40, 256).to("wgvk")).cpu()
    del compiled
    gc.collect()
    assert torch.wgvk.memory_allocated() == before and not models[0].compiled()


@torch.no_grad()
def test_a_product_that_is_added_to_a_weight_is_seen():
    layer, x = nn.Linear(4, 4).to("wgvk"), randn(2, 4).to("wgvk")
    compiled = torch.compile(layer, backend="wgvk")
    compiled(x)
    layer.weight += x.T @ x
    assert_matches(compiled(x).cpu(), layer(x).cpu())


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(4, 6, 3),
        lambda: nn.ConvTranspose2d(4, 6, 2, groups=2),
        lambda: nn.BatchNorm2d(4),
        lambda: nn.GroupNorm(2, 4),
        lambda: nn.MaxPool2d(2),
        lambda: nn.AvgPool2d(2),
        lambda: nn.AdaptiveAvgPool2d(3),
        lambda: nn.Upsample(scale_factor=2),
        lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
        lambda: nn.ReflectionPad2d(1),
        lambda: nn.ZeroPad2d(1),
        lambda: nn.Sequential(nn.Conv2d(4, 8, 1), nn.PixelShuffle(2)),
    ],
)
@torch.no_grad()
def test_channels_last_results_have_the_strides_of_eager_ones(make):
    torch.compiler.reset()
    layer = make().eval().to("wgvk")
    x = randn(2, 4, 8, 8).to("wgvk", memory_format=torch.channels_last)
    got, want = torch.compile(lambda x: layer(x), backend="wgvk")(x), layer(x)
    assert got.stride() == want.stride()
    assert_matches(got.cpu(), want.cpu())


def test_an_earlier_fault_leaves_a_models_state_alone():
    program = wgvk.Program()
    total = program.state(torch.zeros(1))
    program.update(total, new := program.call("aten.add.Tensor", total, program.input("x", [1])))
    program.output(new)
    model, index = (
        wgvk.compile(program, context=torch.wgvk.tensors.context),
        torch.tensor([9], device="wgvk"),
    )
    with pytest.raises(IndexError):
        model(torch.full([5], 7.0, device="wgvk")[index]).cpu()
    assert model(torch.ones(1)).item() == 1
