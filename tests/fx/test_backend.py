import copy
import ctypes
import gc
import warnings
import weakref
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn

from tests.support import Function, assert_matches, randn
from wgvk.fx import segments, weights

Built = namedtuple("Built", "inputs precision kernels compiled")


@pytest.fixture(autouse=True)
def models(monkeypatch):
    """Each segment that the backend builds."""
    torch.compiler.reset()
    built, make = [], segments.CompiledProgram

    def build(program, memory):
        compiled = make(program, memory)
        names = [x.name for x in compiled.variants[0].lowered.schedule.dispatches]
        built.append(Built(len(program.inputs), program.precision, names, weakref.ref(compiled)))
        return compiled

    monkeypatch.setattr(segments, "CompiledProgram", build)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "wgvk leaves")
        yield built


def small_cnn():
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
    ]
    return nn.Sequential(*layers, nn.Linear(16, 5)).eval()


@torch.no_grad()
def test_weights_go_up_once_and_again_when_they_change(models):
    module, x = small_cnn(), randn(2, 3, 8, 8)
    compiled = torch.compile(module, backend="wgvk")
    changes = [
        lambda: None,
        lambda: module[0].weight[1, 2, 0, 1].add_(3),
        lambda: module[5].weight.data.mul_(2),  # which PyTorch does not count as a change
        lambda: module[1].running_mean.add_(1),
        lambda: setattr(module[5], "bias", nn.Parameter(randn(5))),
    ]
    for count, change in enumerate(changes, 1):
        change()
        for _ in range(3):
            assert_matches(compiled(x), module(x))
        assert len(models) == count
    assert models[0].inputs == 1


@torch.no_grad()
def test_unsupported_operators_run_in_pytorch_with_one_warning(models):
    def function(x):
        spectrum = torch.fft.rfft(x.relu().T.contiguous().T * 2).cumprod(1).abs()
        values, order = spectrum.sort()
        return values.tanh() + torch.linalg.vector_norm(torch.i0(x)), order

    compiled = torch.compile(function, backend="wgvk")
    with pytest.warns(UserWarning, match="cumprod.*i0") as caught:
        for seed in range(3):
            assert_matches(compiled(randn(3, 8, seed=seed)), function(randn(3, 8, seed=seed)))
    assert len(caught) == 1 and len(models) >= 2


@torch.no_grad()
def test_dynamic_shapes(models):
    module = small_cnn()
    function = Function(lambda x: module(x) * x.shape[0] + torch.arange(x.shape[0])[:, None])
    compiled = torch.compile(function, backend="wgvk")
    for batch in (2, 3, 9, 4):
        assert_matches(compiled(randn(batch, 3, 8, 8)), function(randn(batch, 3, 8, 8)))
    assert len(models) == 2  # dynamo makes a size dynamic once it has changed


def test_gradients_are_right(models):
    module = small_cnn()
    reference, compiled = copy.deepcopy(module), torch.compile(module, backend="wgvk")
    for step in range(5):
        for net in (compiled, reference):
            net(randn(2, 3, 8, 8, seed=step)).square().sum().backward()
            torch.optim.SGD(net.parameters(), lr=0.05).step()
        assert_matches(
            [p.grad for p in module.parameters()], [p.grad for p in reference.parameters()]
        )
    assert len(models) <= 3  # weights that keep changing become inputs


def test_mutation_and_options(models):
    def function(x, y):
        y.add_(1)
        return x @ y

    x, y = randn(4, 4), randn(4, 4, seed=1)
    want = x @ (y + 1)
    assert_matches(
        torch.compile(function, backend="wgvk", options={"precision": "fp32"})(x, y), want
    )
    assert_matches(y, randn(4, 4, seed=1) + 1)
    assert models[0].precision == "fp32"


def test_gradients_through_attention_and_bags(models):
    torch.manual_seed(0)
    layer, bag = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), nn.EmbeddingBag(9, 8)
    parameters, x = [*layer.parameters(), bag.weight], randn(5, 3, 8)

    def loss(x):
        return (layer(x + bag(torch.tensor([[1, 2], [2, 8], [0, 0]]))) * x).sum()

    with warnings.catch_warnings(action="ignore"):
        got = torch.autograd.grad(torch.compile(loss, backend="wgvk")(x), parameters)
    assert_matches(got, torch.autograd.grad(loss(x), parameters), floor=1)
    assert any("attention" in model.kernels for model in models)


@pytest.mark.parametrize("shared", [False, True])
@torch.no_grad()
def test_changes_that_keep_a_sum_of_the_bits_are_seen(shared):
    layer, x = nn.Linear(512, 512, bias=False), randn(3, 512)
    compiled, _array = torch.compile(layer, backend="wgvk"), shared and layer.weight.numpy()
    for change in (torch.neg, lambda w: w * 4, lambda w: w.roll(1, 1), torch.neg):
        for _ in range(2):
            assert_matches(compiled(x), layer(x))
        layer.weight.data.copy_(change(layer.weight))


def through_pointer(tensor):
    floats = (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())
    return np.ctypeslib.as_array(floats).reshape(tensor.shape)


@pytest.mark.parametrize(
    "share", [torch.Tensor.numpy, np.from_dlpack, lambda w: np.from_dlpack(w.data), through_pointer]
)
@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("is_shared_first", [False, True])
@torch.no_grad()
def test_a_write_from_outside_pytorch_is_seen(is_shared_first, is_loaded, share, tmp_path):
    layer, x = nn.Linear(8, 4).requires_grad_(False), randn(3, 8)
    torch.save(layer, tmp_path / "layer.pt")
    layer = torch.load(tmp_path / "layer.pt", weights_only=False) if is_loaded else layer
    compiled, early = torch.compile(layer, backend="wgvk"), is_shared_first and share(layer.weight)
    compiled(x)
    array = early if is_shared_first else share(layer.weight)
    for step in range(3):
        array[1, 2] = step
        for _ in range(2):
            assert_matches(compiled(x), layer(x))


@torch.no_grad()
def test_frozen_weights_are_not_read_again(monkeypatch):
    layer, x = nn.Linear(8, 4), randn(3, 8)
    compiled = torch.compile(layer, backend="wgvk", options={"freeze": True})
    compiled(x)
    with monkeypatch.context() as patch:
        patch.delattr(weights, "xxh3_128_digest")
        assert_matches(compiled(x), layer(x))
    layer.weight = nn.Parameter(randn(4, 8))  # another tensor is still noticed
    assert_matches(compiled(x), layer(x))


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match="context, freeze and precision, not frozen"):
        torch.compile(torch.relu, backend="wgvk", options={"frozen": True})(randn(2))


@torch.no_grad()
def test_weights_are_shared_between_shapes_and_freed_with_the_module(models):
    layer = nn.Linear(64, 48)
    compiled = torch.compile(layer, backend="wgvk", dynamic=False)
    for rows in (40, 41, 42):
        assert_matches(compiled(randn(rows, 64)), layer(randn(rows, 64)))
    held = [set(x.compiled().variants[0].executable.weights.values()) for x in models]
    assert len(held) == 3 and held[0] == held[1] == held[2]
    memory = list(map(weakref.ref, held[0]))
    del layer, compiled, held
    gc.collect()
    assert not any(x() for x in memory) and not any(x.compiled() for x in models)


@torch.no_grad()
def test_results_keep_pytorchs_strides_and_aliasing():
    conv = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)

    def function(x):
        y = conv(x)
        row = y[1]
        torch._dynamo.graph_break()
        y.mul_(2)
        return y, row, y.transpose(1, 3).sin()

    x = randn(2, 3, 5, 6).contiguous(memory_format=torch.channels_last)
    with warnings.catch_warnings(action="ignore"):
        got, want = torch.compile(function, backend="wgvk")(x), function(x)
    assert_matches(got, want)
    assert [y.stride() for y in got] == [y.stride() for y in want]
    assert got[0].untyped_storage().data_ptr() == got[1].untyped_storage().data_ptr()


@pytest.mark.parametrize("kind", ["plain", "numpy", "inference"])
def test_a_change_to_one_element_is_seen(kind):
    with torch.inference_mode(kind == "inference"), torch.no_grad():
        table = nn.Embedding(1000, 16)
        if kind == "numpy":
            table.weight.data = torch.from_numpy(randn(1000, 16).numpy().copy())
        compiled = torch.compile(table, backend="wgvk", dynamic=False)
        for step in range(3):
            table.weight.data[7, 3] = step
            for ids in (torch.tensor([7]), torch.tensor([7, 8])) * 2:  # two graphs watch it
                assert_matches(compiled(ids), table(ids), floor=0)


@torch.inference_mode()
def test_a_cache_in_a_buffer_and_floats_of_sizes():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(1024, 16))

        def forward(self, x, position, gain):
            return self.rows.index_copy_(0, position, x).sum(0) * gain**0.5 / x.shape[0] ** 0.5

    compiled, reference = torch.compile(Cache(), backend="wgvk"), Cache()
    with warnings.catch_warnings(action="ignore"):
        for count in (2, 3, 5, 4):
            inputs = randn(count, 16), torch.arange(count) * count, count / 7
            assert_matches(compiled(*inputs), reference(*inputs))
