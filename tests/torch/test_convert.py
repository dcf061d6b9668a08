"""ATen's Convert.h."""

import weakref

import numpy as np
import pytest
import torch

import wgvk
from tests.support import BUFFER, CHANNELS, PLACEMENTS, TEXTURE_2D, WIDTH, assert_matches, randn


@pytest.mark.parametrize(("storage", "layout"), [*PLACEMENTS, (TEXTURE_2D, CHANNELS)])
def test_a_vtensor_and_its_torch_tensor_share_memory(storage, layout, context):
    want = randn(1, 3, 5, 7)
    v = wgvk.copy_(wgvk.vTensor(want.shape, "float32", storage, layout, context=context), want)
    x = wgvk.torch.convert(v)
    assert wgvk.torch.convert(x) is v and (storage is not BUFFER or x.stride()[1:] == v.strides[1:])
    for tensor in (x, want):
        tensor.mul_(2)
        tensor[:, 1:, 2].add_(tensor[:, :2, 3])
    assert_matches(wgvk.from_vulkan(v), want)
    wgvk.copy_(v, -want)
    assert_matches([x.cpu(), x.flip(1).cpu()], [-want, -want.flip(1)])


def test_a_torch_tensor_and_its_vtensor_share_memory(either_class):
    torch.wgvk.set_context(either_class)
    x, want = randn(4, 6).to("wgvk") + 1, randn(4, 6) + 1
    for view in (lambda x: x.t(), lambda x: x, lambda x: x[1:3], lambda x: x.view(2, 12)):
        v = wgvk.torch.convert(view(x))
        for tensor in (x, want):
            tensor.sin_()
        assert_matches(wgvk.from_vulkan(v), view(want))
        wgvk.copy_(v, view(want).neg_())
        assert_matches(x.cpu(), want)
    with pytest.raises(ValueError, match="clone"):
        wgvk.torch.convert(x[:, ::2])
    del x, tensor
    torch.ones(4, 6, device="wgvk")  # which must not get the same memory
    assert_matches(wgvk.from_vulkan(v), view(want))


def test_views_of_other_dtypes_and_no_leak():
    x = torch.ones(4, device="wgvk") + 1
    assert [str(wgvk.torch.convert(v).dtype) for v in (x.view(torch.int32), x)] == [
        "int32",
        "float32",
    ]
    resource = weakref.ref(wgvk.torch.convert(x + 1).allocation.share().resource)
    torch.wgvk.synchronize()
    assert resource() is None


def test_a_quantized_vtensor(context):
    codes = np.int8([[-128, 5, 127]])
    v = wgvk.vTensor([1, 3], wgvk.ScalarType.QInt8, scale=0.5, zero_point=3, context=context)
    x = wgvk.torch.convert_quantized(wgvk.copy_(v, codes))
    assert not x.is_quantized and x.tolist() == codes.tolist()
    assert (wgvk.torch.convert(x).scale, wgvk.torch.convert(x).zero_point) == (0.5, 3)


def test_the_errors_of_the_original(context):
    with pytest.raises(ValueError, match="Not a Quantized Tensor"):
        wgvk.torch.convert_quantized(wgvk.vTensor([1], "float32", BUFFER, WIDTH, context=context))
    with pytest.raises(TypeError, match="Vulkan tensor expected!"):
        wgvk.torch.convert(torch.ones(1))
    with pytest.raises(TypeError, match="Not a supported Vulkan ScalarType!"):
        wgvk.torch.convert_dtype(torch.complex64)
    with pytest.raises(TypeError, match="Not a supported c10::ScalarType!"):
        wgvk.torch.convert_dtype(99)
    for dtype in wgvk.ScalarType:
        assert wgvk.torch.convert_dtype(wgvk.torch.convert_dtype(dtype)) is dtype


def test_a_product_that_is_held_back_reaches_its_vtensor():
    x = randn(5, 5)
    there = x.to("wgvk")
    assert_matches(wgvk.from_vulkan(wgvk.torch.convert(there @ there)), x @ x)
    assert_matches(wgvk.from_vulkan(wgvk.torch.convert((there @ there).relu())), (x @ x).relu())
