import torch
from torch import nn

import wgvk
from tests.support import Function, randn
from wgvk.ops import registry
from wgvk.ops.pointwise import mul


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(6, 8), nn.LayerNorm(8)

    def forward(self, x, *, mask):
        x = self.norm(self.linear(x))
        x = torch.tanh(x)
        return x.masked_fill(mask, -torch.inf).softmax(-1), x.argmax(-1)


EXAMPLES = (randn(3, 6),), {"mask": randn(3, 8) > 1}


def test_a_model_that_matches():
    verdict = wgvk.verify(Net(), *EXAMPLES)
    assert verdict and verdict.operator is None and 0 < verdict.error < 1e-5
    assert str(verdict).startswith("wgvk matches PyTorch")
    assert 1e-5 < wgvk.verify(Net(), *EXAMPLES, precision="fp16").error < 1e-2


def test_the_first_wrong_operator_is_named(monkeypatch):
    right = wgvk.get_operator("aten.tanh")
    wrong = registry.Operator(right.name, lambda x: mul(right(x), 1.01))
    monkeypatch.setitem(registry._OPERATORS, right.name, wrong)
    verdict = wgvk.verify(Net(), *EXAMPLES)
    assert not verdict and verdict.operator == "aten.tanh.default"
    assert abs(verdict.error - 0.01) < 1e-4
    assert __file__ in verdict.source and "x = torch.tanh(x)" in str(verdict)


def test_an_exported_program():
    class Difference(nn.Module):
        def forward(self, a, b):
            return a - b

    exported = torch.export.export(Difference(), (), {"a": randn(3), "b": randn(3, seed=1)})
    assert wgvk.verify(exported)
    assert wgvk.verify(exported, kwargs={"b": randn(3), "a": randn(3, seed=2)})


def test_a_masked_logit_hides_nothing(monkeypatch):
    right = wgvk.get_operator("aten.tanh")
    wrong = registry.Operator(right.name, lambda x: mul(right(x), 1.01))
    monkeypatch.setitem(registry._OPERATORS, right.name, wrong)
    module = Function(lambda x: x.tanh().masked_fill(x > 1, -1e9))
    assert wgvk.verify(module, (randn(40),)).operator == "aten.tanh.default"


def test_the_module_is_the_reference_and_not_its_trace():
    module = Function(lambda x: x + 1 if torch.compiler.is_exporting() else x + 2)
    verdict = wgvk.verify(module, (randn(4),))
    assert not verdict and verdict.operator == "torch.export"
