import numpy as np
import pytest

import wgvk
from tests.contexts import BUFFER, CHANNELS, HEIGHT, TEXTURE_2D, TEXTURE_3D, WIDTH
from wgvk import ScalarType, vTensor


@pytest.mark.parametrize(
    ("sizes", "layout", "index", "padded", "extents", "texel", "order", "strides", "offset"),
    [
        ([10], WIDTH, [9], (1, 1, 1, 12), (3, 1, 1), ((2, 0, 0), 1), (0,), (1,), 9),
        ([5, 7], HEIGHT, [4, 5], (1, 1, 8, 7), (7, 2, 1), ((5, 1, 0), 0), (1, 0), (1, 5), 29),
        (
            [6, 2, 3],
            CHANNELS,
            [5, 1, 1],
            (1, 8, 2, 3),
            (3, 2, 2),
            ((1, 1, 1), 1),
            (1, 2, 0),
            (1, 18, 6),
            29,
        ),
        (
            [2, 5, 3, 6],
            WIDTH,
            [1, 4, 1, 5],
            (2, 5, 3, 8),
            (2, 3, 10),
            ((1, 1, 9), 1),
            (0, 1, 2, 3),
            (90, 18, 6, 1),
            173,
        ),
        (
            [2, 5, 3, 6],
            HEIGHT,
            [1, 4, 1, 5],
            (2, 5, 4, 6),
            (6, 1, 10),
            ((5, 0, 9), 1),
            (0, 1, 3, 2),
            (90, 18, 1, 3),
            178,
        ),
        (
            [2, 5, 3, 6],
            CHANNELS,
            [1, 4, 1, 5],
            (2, 8, 3, 6),
            (6, 3, 4),
            ((5, 1, 3), 0),
            (0, 2, 3, 1),
            (90, 1, 30, 5),
            149,
        ),
        ([], CHANNELS, [], (1, 4, 1, 1), (1, 1, 1), ((0, 0, 0), 0), (0,), (1,), 0),
    ],
)
def test_worked_examples(sizes, layout, index, padded, extents, texel, order, strides, offset):
    texture, buffer = (vTensor(sizes, "float32", s, layout) for s in (TEXTURE_3D, BUFFER))
    assert (texture.padded_sizes, texture.extents) == (padded, extents)
    assert texture.meta.texel(index) == texel
    assert (buffer.dim_order, buffer.strides, buffer.meta.address(index)) == (
        order,
        strides,
        offset,
    )


def test_an_empty_dim_counts_as_one_in_strides():
    tensor = vTensor([18, 0, 5], "float32", BUFFER, WIDTH)
    assert (tensor.numel, tensor.strides, tensor.unsqueezed_strides) == (0, (5, 5, 1), (0, 5, 5, 1))


def test_transposing_a_texture():
    steps = [
        ((2, 3), (7, 9, 13, 11), (1, 0, 2, 2), 1),
        ((2, 1), (7, 11, 9, 13), (0, 2, 1, 1), 0),
        ((1, 3), (7, 13, 11, 9), (2, 1, 0, 0), 2),
    ]
    for dims, sizes, axis_map, packed_dim in steps:
        tensor = vTensor([7, 9, 11, 13], "float32", TEXTURE_3D, WIDTH)
        tensor.virtual_transpose(*dims)
        assert (tensor.sizes, tensor.axis_map, tensor.packed_dim) == (sizes, axis_map, packed_dim)
        assert tensor.extents == (4, 11, 63)
    assert (tensor.logical_limits, tensor.hashed_layout) == ((63, 11, 4), 0x20012)
    with pytest.raises(ValueError, match="batch dim"):
        tensor.virtual_transpose(0, 1)


def test_reconfiguring_a_buffer():
    tensor = vTensor([24], "float32", BUFFER, WIDTH)
    tensor.virtual_reconfigure([2, 3, 4], [1, 2, 0])
    assert (tensor.sizes, tensor.strides, tensor.packed_dim) == ((2, 3, 4), (1, 8, 2), 2)
    with pytest.raises(ValueError, match="not a dim order"):
        tensor.virtual_reconfigure([2, 3], [0, 0])
    with pytest.raises(ValueError, match="do not fit"):
        tensor.virtual_reconfigure([5, 6], [0, 1])
    with pytest.raises(ValueError, match="only a buffer"):
        vTensor([4]).virtual_reconfigure([2, 2], [0, 1])


@pytest.mark.parametrize("storage", [BUFFER, TEXTURE_3D])
def test_a_resize_must_fit_and_keep_the_rank(storage):
    tensor = vTensor([8, 12, 12], "float32", storage)
    for sizes in ([8, 13, 12], [8, 12]):
        with pytest.raises(ValueError, match=r"fit|rank"):
            tensor.virtual_resize(sizes)
    assert tensor.sizes == (8, 12, 12)
    vTensor([], "float32", storage).virtual_resize([])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([1] * 5, "float32", TEXTURE_3D), ValueError, "ndim <= 4"),
        (([1] * 9, "float32", BUFFER), ValueError, "ndim <= 8"),
        (([5, 2, 2], "float32", TEXTURE_2D), ValueError, "one texel deep"),
        (([2], "int64", TEXTURE_3D), TypeError, "use a buffer"),
        (([2], "complex64", BUFFER), TypeError, "Not a supported Vulkan ScalarType"),
        (([-1],), ValueError, "negative"),
        (([1.5],), TypeError, "integers"),
        (([2], "float32", 3), TypeError, "StorageType"),
        (([2], "float32", CHANNELS), TypeError, "StorageType"),
        (([1 << 20], "float32", TEXTURE_3D), MemoryError, "extents"),
        (([1 << 20, 1 << 20], "uint8", BUFFER), MemoryError, "elements"),
    ],
)
def test_impossible_tensors_are_refused(arguments, error, message):
    with pytest.raises(error, match=message) as caught:
        vTensor(*arguments)
    assert isinstance(caught.value, wgvk.Error)


def test_torchs_dtypes(torch):
    assert wgvk.convert_dtype(torch.float16) is ScalarType.Half
    assert wgvk.convert_dtype(torch.quint8) is ScalarType.QUInt8
    assert wgvk.convert_dtype(torch.bfloat16) is ScalarType.BFloat16


def test_dtypes():
    assert [dtype.name for dtype in ScalarType][:9] == [
        *("Byte", "Char", "Int", "Bool", "Half", "Float", "QInt8", "QUInt8", "QInt32")
    ]
    assert {d.name for d in ScalarType if wgvk.is_bitw8(d)} == {"Byte", "Char", "QInt8", "QUInt8"}
    for spelling in (np.float16, np.dtype(">f2"), "float16", ScalarType.Half):
        assert wgvk.convert_dtype(spelling) is ScalarType.Half
    for unknown in (None, np.uint64, "text", object):
        with pytest.raises(TypeError, match="Not a supported"):
            wgvk.convert_dtype(unknown)
