"""Calls whose strides, or sizes of 1, make the module do something else than its trace."""

import contextlib

import pytest
import torch
from torch import nn
from torch.export import Dim

import wgvk
from tests.support import Function, assert_matches, randn


class OfOne(Function):
    def forward(self, x):
        return self.function(x)


def centred(x):
    return x - x.mean(0) if x.shape[0] > 1 else x * 1


def masked(x):
    """A branch that computes the same."""
    scores, length = x @ x.mT, x.shape[0]
    if length > 1:
        scores = scores + torch.full((length, length), -torch.inf).triu(1)
    return scores.softmax(-1) @ x


BOTH = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
SIZES = [(1, 1), (1, 2), (2, 1), (1, 5), (4, 1), (2, 2), (2, 5), (3, 3)]


@pytest.mark.parametrize(
    ("function", "refused"),
    [
        (centred, lambda a, b: a == 1),
        (lambda x: x + 1 if x.shape == (1, 1) else x * 1, lambda a, b: a == b == 1),
        (lambda x: x + 1 if x.numel() < 3 else x * 1, lambda a, b: a * b < 3),
        (lambda x: x + 1 if x[1:].shape[0] == 1 else x * 1, lambda a, b: a == 2),
        (lambda x: x + 1 if x.shape[1] // 2 == 1 else x * 1, lambda a, b: b in (2, 3)),
        (lambda x: x * 1 if x.shape[0] > 1 else x.clamp(max=50), lambda a, b: a == 1),
        (lambda x: (x[:, -8:] if x.shape[0] == 1 else x).mean(1), lambda a, b: a == 1),
        (lambda x: x / (x.abs() + (1e-6 if x.shape[0] > 1 else 1e-9)), lambda a, b: a == 1),
        (
            lambda x: x.clamp(max=50) * 2 if x.shape[0] > 1 else (x * 2).clamp(max=50),
            lambda a, b: a == 1,
        ),
        (lambda x: x[:2] / min(x.shape[0], 2), None),
        (lambda x: x[:2] / x[:2].shape[0], None),
        (masked, lambda a, b: False),
    ],
)
def test_sizes_of_one_are_right_or_refused(function, refused):
    model = wgvk.compile(OfOne(function), (torch.zeros(4, 6),), dynamic_shapes=BOTH)
    for sizes in SIZES:
        x = randn(*sizes) * 100
        if refused and refused(*sizes):
            with pytest.raises(ValueError, match=r"cannot be 1|traced for sizes"):
                model(x)
        else:
            with contextlib.nullcontext() if refused else contextlib.suppress(wgvk.Error):
                assert_matches(model(x), function(x))


def test_a_branch_that_only_integers_or_a_state_would_show():
    class Stepper(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("carried", torch.zeros(()))

        def forward(self, x):
            y = x + self.carried if x.shape[0] == 1 else x * 1
            self.carried.copy_(x[-1])
            return y

    doubler = OfOne(lambda x: x * 2 if x.shape[0] > 1 else x * 3)
    for module, example in ((Stepper(), torch.zeros(4)), (doubler, torch.zeros(4).long())):
        model = wgvk.compile(module, (example,), dynamic_shapes=({0: Dim.DYNAMIC},))
        with pytest.raises(ValueError, match="cannot be 1"):
            model(example[:1])


def test_other_ways_to_declare_dynamic_sizes():
    x, inputs, collection = (
        randn(4, 3),
        torch.export.AdditionalInputs(),
        torch.export.ShapesCollection(),
    )
    inputs.add((x,))
    inputs.add((randn(6, 3),))
    collection[x] = {0: Dim.DYNAMIC}
    models = [wgvk.compile(OfOne(centred), (x,), dynamic_shapes=s) for s in (inputs, collection)]
    for size in (Dim("batch", min=2), Dim.DYNAMIC):
        exported = torch.export.export(OfOne(centred), (x,), dynamic_shapes=({0: size},))
        models.append(wgvk.compile(exported))
    for model in models:
        assert_matches(model(randn(5, 3)), centred(randn(5, 3)))
        with pytest.raises(ValueError, match="cannot be 1"):
            model(randn(1, 3))
    exported = torch.export.export(OfOne(torch.relu), (x,), dynamic_shapes=({0: Dim("batch")},))
    assert_matches(wgvk.compile(exported)(x[:1]), x[:1].relu())


def doubled_through_a_reshape(x):
    x.reshape(-1).mul_(2)
    return x + 0


def doubled_if_contiguous(x):
    y = x + 1
    y.contiguous().mul_(2)
    return y


def clamped_if_contiguous(x):
    y = x * 1
    y.contiguous().clamp_(max=50)
    return y


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        doubled_through_a_reshape,
        doubled_if_contiguous,
        clamped_if_contiguous,
        lambda x: x * x.stride(0),
    ],
)
def test_results_that_depend_on_strides(function, transposed, exported, tmp_path):
    def make(transposed):
        return randn(4, 3).t() if transposed else randn(3, 4)

    if exported and function is not doubled_through_a_reshape:
        module = torch.export.export(OfOne(function), (make(transposed),))
        assert_matches(wgvk.compile(module)(make(transposed)), function(make(transposed)))
        return
    args = OfOne(function), (make(transposed),)
    compiled = wgvk.compile(*((torch.export.export(*args),) if exported else args))
    compiled.save(tmp_path / "model.wgvk")
    for model in (compiled, wgvk.load(tmp_path / "model.wgvk")):
        ours, theirs = make(transposed), make(transposed)
        assert_matches([model(ours.numpy()), ours], [function(theirs), theirs])
        with pytest.raises(ValueError, match="must have the strides"):
            model(make(not transposed))


def test_as_strided_follows_the_layout_or_is_refused():
    x = torch.arange(60.0).view(2, 3, 2, 5)
    last = x.contiguous(memory_format=torch.channels_last)
    module = OfOne(lambda x: torch.as_strided(x + 1, (4, 6), (5, 1)) * 1)
    model = wgvk.compile(module, (x,))
    assert_matches(model(x), module(x))
    shifted = torch.arange(61.0)[1:].view(x.shape)
    for call in (
        lambda: model(last),
        lambda: wgvk.verify(module, (shifted,)),
        lambda: wgvk.verify(module, (last,)),
    ):
        with pytest.raises(wgvk.Error, match="stride"):
            call()


def test_other_modules_take_any_strides():
    def function(x):
        x = x if x.is_contiguous() else x.contiguous()
        return (x * 2).reshape(-1).add_(1)

    for example in (randn(3, 4), randn(4, 3).t(), randn(3, 8)[:, ::2], randn(4).expand(3, 4)):
        model = wgvk.compile(OfOne(function), (example,))
        for x in (randn(3, 4), randn(4, 3).t(), example):
            assert_matches(model(x), function(x))


def test_sizes_that_must_be_equal_can_be_one_together():
    shapes = (({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}),)
    model = wgvk.compile(
        Function(lambda a, b: a + b[: a.shape[0]]), (randn(3), randn(5)), dynamic_shapes=shapes
    )
    for a, b in ((1, 1), (1, 4), (2, 3)):
        assert_matches(model(randn(a), randn(b)), randn(a) + randn(b)[:a])
