"""wgvk.verify finds where a lowered file departs from its module."""

import copy

import pytest
import torch
from torch import nn

import wgvk
from tests.pte import lowering, xnnpack
from tests.support import randn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)
        self.inner, self.head = nn.Conv2d(8, 8, 3, padding=1), nn.Linear(8, 5)
        self.gain = 2.0

    def forward(self, image):
        x = self.norm(self.stem(image)).relu()
        x = x + self.inner(x)
        pooled = x.mean((2, 3))
        scaled = pooled * self.gain
        return self.head(scaled.tanh()), pooled


@pytest.fixture(scope="module", params=[lowering, xnnpack], ids=["vulkan", "xnnpack"])
def case(request, tmp_path_factory):
    torch.manual_seed(0)
    module, args = Net().eval(), (randn(2, 3, 9, 11),)
    module.norm.running_var.uniform_(0.3, 3)
    return module, args, request.param.write_pte(tmp_path_factory.mktemp("pte"), module, args)


def test_a_faithful_file_passes(case):
    module, args, path = case
    assert wgvk.verify(module, args, file=path)
    assert wgvk.verify(torch.export.export(module, args), file=path)


@pytest.mark.parametrize(
    ("spoil", "operator", "line"),
    [
        (lambda m: m.stem.bias.data.add_(0.1), "conv", "self.stem(image)"),
        (lambda m: m.inner.weight.data[3].mul_(1.02), "conv", "self.inner(x)"),
        (lambda m: setattr(m, "gain", 2.02), "mul", "pooled * self.gain"),
        (lambda m: m.head.bias.data[4].add_(0.01), "linear", "self.head("),
    ],
)
def test_the_first_departure_is_named(case, spoil, operator, line):
    module, args, path = case
    spoil(module := copy.deepcopy(module))
    verdict = wgvk.verify(module, args, file=path)
    assert not verdict
    assert operator in verdict.operator
    assert line in verdict.source
    assert verdict.error < 0.5


def test_another_model_or_method_is_called_that(case):
    _, args, path = case
    with pytest.raises(wgvk.Error, match=r"returns sizes \[\[2, 5\], \[2, 8\]\], and the module"):
        wgvk.verify(nn.ReLU(), args, file=path)
    with pytest.raises(wgvk.Error, match="forward"):
        wgvk.verify(nn.ReLU(), args, file=path, method="encode")


class Accumulator(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain, self.total = gain, nn.Buffer(torch.zeros(5))

    def forward(self, a, b):
        result = a - b + self.total
        self.total.add_(a * self.gain)
        return result


def test_keywords_go_by_name_and_a_wrong_update_is_found(tmp_path):
    a, b = randn(5), randn(5, seed=1)
    path = lowering.write_pte(tmp_path, Accumulator(2.0), (), {"a": a, "b": b}, delegate=False)
    assert wgvk.verify(Accumulator(2.0), (), {"b": b, "a": a}, file=path)
    assert "a * self.gain" in wgvk.verify(Accumulator(5.0), (), {"b": b, "a": a}, file=path).source
