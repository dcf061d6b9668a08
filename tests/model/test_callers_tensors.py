"""What a call does to the caller's torch tensors, and to autograd."""

import pytest
import torch

import wgvk
from tests.support import Function, assert_matches, randn


@pytest.fixture(scope="module")
def doubler():
    return wgvk.compile(Function(lambda x: x * 2), (torch.ones(3),))


def test_tensors_can_still_be_resized(doubler):
    x, out, layer = randn(3), torch.empty(3), torch.nn.Linear(3, 2)
    results = [doubler(x), doubler(x, out=out), *doubler.map([x]), wgvk.compile(layer, (x,))(x)]
    results.append(torch.compile(lambda x: x * 2, backend="wgvk")(x))
    wgvk.copy_(out, wgvk.to_vulkan(x))
    for tensor in (x, *results, layer.weight.data):
        assert tensor.resize_(100).shape == (100,)


def test_a_backward_pass_through_a_model_raises(doubler):
    x = randn(3).requires_grad_()
    for y in (doubler(x), *doubler.map([x])):
        assert_matches(y.detach(), x * 2)
        with pytest.raises(wgvk.Error, match="has no gradient"):
            (y.sum() + x.sum()).backward()
    with torch.no_grad():
        assert not doubler(x).requires_grad
    for given, out in ((x, torch.empty(3)), (randn(3), x * 1)):
        with pytest.raises(wgvk.Error, match="has no gradient"):
            doubler(given, out=out)


@pytest.mark.parametrize("way", ["out", "in place", "copy_"])
def test_autograd_notices_a_write(way, doubler):
    y, weight = torch.ones(3), torch.ones(3, requires_grad=True)
    loss = (weight * y).sum()
    if way == "out":
        doubler(randn(3), out=y)
    elif way == "in place":
        wgvk.compile(Function(lambda x: x.add_(1) * 1), (y,))(y)
    else:
        wgvk.copy_(y, wgvk.to_vulkan(randn(3)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_tangent_is_refused(doubler):
    with torch.autograd.forward_ad.dual_level(), pytest.raises(wgvk.Error, match="no gradient"):
        doubler(torch.autograd.forward_ad.make_dual(randn(3), randn(3)))
