import numpy as np
import pytest
import torch
from torch import nn

import wgvk
from tests.support import Function, assert_matches, launches, randn


def with_statistics(module):
    torch.manual_seed(0)
    for norm in module.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            for tensor in (norm.weight, norm.bias, norm.running_mean):
                nn.init.normal_(tensor)
            nn.init.uniform_(norm.running_var, 0.5, 2)
    return module.eval()


def compiled(module, *inputs, context=None):
    model = wgvk.compile(module, inputs, context=context)
    assert_matches(model(*inputs), module(*inputs))
    return model


def ops(model):
    return [node.op.split(".")[1] for node in model.program.nodes]


def test_batch_norm_folds_into_convolution_and_linear():
    layers = [
        nn.Conv2d(3, 5, 3, bias=False),
        nn.BatchNorm2d(5),
        nn.Flatten(),
        nn.Linear(20, 7),
        nn.BatchNorm1d(7),
    ]
    model = compiled(with_statistics(nn.Sequential(*layers)), randn(2, 3, 4, 4))
    # A shift is not merged with a bias, which would round differently. It runs in the same kernel.
    assert ops(model) == ["conv2d", "view", "linear", "add"]
    assert not any("add" in name for name in launches(model))


def test_a_result_that_is_used_twice_or_a_shared_weight_is_not_rescaled():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)

        def forward(self, x):
            y = self.conv(x)
            return self.norm(y), self.norm(self.conv(y)), y * 2

    compiled(with_statistics(Twice()), randn(1, 4, 3, 4))


def test_only_per_channel_constants_are_folded():
    weight, by_width, by_channel = randn(4, 4, 1, 1), randn(4), randn(4, 1, 1)
    assert "mul" in ops(
        compiled(Function(lambda x: torch.conv2d(x, weight) * by_width), randn(1, 4, 4, 4))
    )
    assert "mul" not in ops(
        compiled(Function(lambda x: torch.conv2d(x, weight) * by_channel), randn(1, 4, 4, 4))
    )


def test_constants_are_folded_and_dead_code_goes():
    weight = randn(5, 5)

    def function(x):
        x.exp()
        return x + (weight @ weight).softmax(0).T * 3

    model = compiled(Function(function), randn(5, 5))
    assert (ops(model), len(model.program.constants)) == (["add"], 1)


def test_repeated_calls_merge_but_not_across_scalar_types():
    model = compiled(
        Function(lambda x: ((x * 2).abs(), (x * 2).neg(), x * 2.0)), randn(5, dtype=torch.int32)
    )
    assert ops(model).count("mul") == 2


def test_bias_residual_and_activation_run_in_the_convolution(either_class):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv2d(3, 6, 3), nn.Conv2d(6, 6, 3, padding=1, groups=6)

        def forward(self, x):
            x = nn.functional.silu(self.first(x))
            return nn.functional.hardswish(self.second(x) + x)

    model = compiled(Block(), randn(2, 3, 9, 7), context=either_class)
    assert launches(model) == ["copy", "convolution", "depthwise_convolution"]
    is_texture = [not graph_tensor.declared.is_buffer for graph_tensor in model.graph._tensors]
    assert any(is_texture) == either_class.traits.is_cpu


def test_views_cost_no_kernel(either_class):
    def function(x):
        windows = x.view(1, 2, 4, 2, 4, 3).permute(0, 1, 3, 2, 4, 5).reshape(1, 8, 8, 3)
        return (windows.permute(0, 3, 1, 2)[..., 0:8, 0:8] + 1).relu()

    assert len(launches(compiled(Function(function), randn(1, 8, 8, 3), context=either_class))) == 1


def test_memory_is_reused(either_class):
    module = nn.Sequential(*(nn.Conv2d(8, 8, 3, padding=1) for _ in range(12)))
    assert len(compiled(module, randn(1, 8, 9, 9), context=either_class).graph.shared_objects) == 2


def test_an_alias_keeps_its_source_alive(either_class):
    weight = randn(5, 5)

    def function(x):
        y = x @ weight + 1
        alias = y.clone().T
        z = (x * 2) @ weight @ weight
        return alias @ z, y.clone(), x * 2, y * 3, x, y, y, weight

    compiled(Function(function), randn(3, 5), context=either_class)


@pytest.mark.parametrize("op", ["aten.neg", "aten.t"])
def test_a_long_chain_compiles(op):
    program = wgvk.Program()
    x = program.input("x", [3, 5])
    for _ in range(1000):
        x = program.call(op, x)
    program.output(x)
    data = np.arange(15, dtype=np.float32).reshape(3, 5)
    np.testing.assert_array_equal(wgvk.compile(program)(data), data)


def test_elementwise_results_that_build_on_each_other_share_a_kernel(either_class):
    def cell(gates, c):
        enter, keep, new, leave = gates.chunk(4, 1)
        c = keep.sigmoid() * c + enter.sigmoid() * new.tanh()
        h = leave.sigmoid() * c.tanh()
        return h, c, h > 0, c.sum()

    inputs = randn(3, 28), randn(3, 7)
    model = wgvk.compile(Function(cell), inputs, context=either_class)
    assert_matches(model(*inputs), cell(*inputs))
    assert len(launches(model)) == 2


def test_projections_merge_though_one_has_no_bias(either_class):
    key, value = nn.Linear(6, 8, bias=False), nn.Linear(6, 4)
    module, x = Function(lambda x: key(x).mT @ value(x)), randn(1, 20, 6)
    module.layers = nn.ModuleList([key, value])
    model = wgvk.compile(module, (x,), context=either_class)
    assert_matches(model(x), module(x))
    assert [node.base_name for node in model.program.nodes].count("linear") == 1
