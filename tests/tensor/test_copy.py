import gc
import warnings

import numpy as np
import pytest
import torch

import wgvk
from tests.raw import TEXEL_TYPES, assert_holds, assert_same_bits, put_raw, random_elements
from tests.support import (
    BUFFER,
    CHANNELS,
    PLACEMENTS,
    TEXTURE_2D,
    TEXTURE_3D,
    WIDTH,
    smallest_context,
)
from wgvk import GPUMemoryLayout, MemoryFormat, MemoryMap, ScalarType, StagingBuffer, vTensor

PLAIN_TYPES = [d for d in ScalarType if not d.is_quantized and d is not ScalarType.BFloat16]


@pytest.mark.parametrize("dtype", PLAIN_TYPES, ids=str)
@pytest.mark.parametrize(
    "sizes", [[7, 17, 13, 21], [13, 1, 3, 5], [229, 213], [1902], [], [18, 0, 5]], ids=str
)
def test_to_and_from_vulkan(dtype, sizes):
    data = random_elements(sizes, dtype)
    for storage, layout in [(BUFFER, WIDTH), (TEXTURE_3D, CHANNELS)][
        : 1 + bool(dtype.texel_format)
    ]:
        tensor = wgvk.to_vulkan(data, storage)
        assert_holds(tensor, data, layout)
        assert_same_bits(wgvk.from_vulkan(tensor), data)


def test_nan_and_every_half_survive():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(4, 128, 128)
    for storage in (BUFFER, TEXTURE_3D, TEXTURE_2D):
        np.testing.assert_array_equal(wgvk.from_vulkan(wgvk.to_vulkan(halves, storage)), halves)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


UNUSUAL = {
    "channels last": lambda a: np.ascontiguousarray(a.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2),
    "strided": lambda a: np.repeat(a, 2, axis=2)[:, :, ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "big endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "unaligned": lambda a: np.frombuffer(bytearray(b"x" + a.tobytes()), a.dtype, offset=1).reshape(
        a.shape
    ),
    "torch": lambda a: torch.tensor(a).contiguous(memory_format=torch.channels_last),
    "parameter": lambda a: torch.nn.Parameter(torch.tensor(a)),
    "read only": read_only,
}


@pytest.mark.parametrize("kind", UNUSUAL)
@pytest.mark.parametrize("storage", [BUFFER, TEXTURE_3D], ids=lambda x: x.name)
def test_unusual_arrays_give_the_same_values(kind, storage):
    data = random_elements([2, 5, 3, 7], ScalarType.Float)
    tensor = wgvk.to_vulkan(UNUSUAL[kind](data), storage)
    is_channels_last = kind in ("channels last", "torch")
    assert_holds(tensor, data, CHANNELS if is_channels_last or storage is TEXTURE_3D else WIDTH)
    dst = UNUSUAL[kind](np.zeros_like(data))
    if kind == "read only":
        with pytest.raises(TypeError, match="read-only"):
            wgvk.copy_(dst, tensor)
    else:
        assert wgvk.copy_(dst, tensor) is dst
        np.testing.assert_array_equal(dst.detach() if torch.is_tensor(dst) else dst, data)


@pytest.mark.parametrize("old", PLACEMENTS)
@pytest.mark.parametrize("new", PLACEMENTS)
def test_copy_within_the_gpu(old, new):
    data = random_elements([2, 5, 3, 7], ScalarType.Half)
    src, dst = vTensor(data.shape, "float16", *old), vTensor(data.shape, "float32", *new)
    put_raw(src, data, old[1])
    assert wgvk.copy_(dst, src) is dst
    assert_holds(dst, data.astype(np.float32), new[1])
    assert_holds(wgvk.copy_(src, src), data, old[1])


def test_copy_converts_as_pytorch_does():
    data = torch.tensor([0.0, -0.5, 1.7, -2.7, 127.9, 1 + 2**-8, 1 + 3 * 2**-8, float("nan")])
    for dtype in (
        torch.bfloat16,
        torch.float16,
        torch.float64,
        torch.bool,
        torch.int8,
        torch.int64,
    ):
        values = data if dtype.is_floating_point or dtype is torch.bool else data[:-1]
        up = wgvk.copy_(vTensor(values.shape, dtype, BUFFER), values)
        down = wgvk.copy_(torch.empty(values.shape, dtype=dtype), wgvk.to_vulkan(values))
        for got in (torch.tensor(wgvk.from_vulkan(up)).to(dtype), down):
            torch.testing.assert_close(got, values.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [ScalarType.Long, ScalarType.Double], ids=str)
def test_64_bits_are_copied_exactly_on_an_adapter_without_them(dtype):
    data = random_elements([3, 5, 7], dtype)
    tensor = vTensor(data.shape, dtype, BUFFER, CHANNELS, context=smallest_context())
    assert_holds(wgvk.copy_(tensor, data), data, CHANNELS)
    assert_same_bits(wgvk.from_vulkan(tensor), data)
    with pytest.raises(NotImplementedError, match=r"not compute on them|shader-int64"):
        wgvk.copy_(tensor, np.full(data.shape, 2**31, "f"))
        wgvk.from_vulkan(tensor)


def test_an_upload_is_not_affected_by_later_changes():
    data = np.arange(5 << 20, dtype=np.float32)
    tensors = []
    for _ in range(3):
        tensors += [wgvk.to_vulkan(data, BUFFER), wgvk.to_vulkan(data[:9])]
        data += 1
    for step, (large, small) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        np.testing.assert_array_equal(wgvk.from_vulkan(large), data - 3 + step)
        np.testing.assert_array_equal(wgvk.from_vulkan(small), data[:9] - 3 + step)


@pytest.mark.parametrize("dtype", [torch.quint8, torch.qint8, torch.qint32], ids=str)
@pytest.mark.parametrize("storage", [BUFFER, TEXTURE_3D], ids=lambda x: x.name)
def test_quantized_tensors(dtype, storage):
    with warnings.catch_warnings(action="ignore"):
        quantized, other, empty = (
            torch.quantize_per_tensor(torch.linspace(-9, 9, 105).view(3, 5, 7) * k, scale, 3, dtype)
            for k, scale in ((1, 0.125), (1, 0.5), (0, 0.125))
        )
    tensor = wgvk.to_vulkan(quantized, storage)
    assert (tensor.is_quantized, tensor.scale, tensor.zero_point) == (True, 0.125, 3)
    assert_same_bits(wgvk.from_vulkan(tensor), quantized.int_repr().numpy())
    assert torch.equal(wgvk.copy_(empty, tensor).dequantize(), quantized.dequantize())
    assert wgvk.copy_(vTensor(tensor.sizes, dtype), tensor).scale == 0.125
    with pytest.raises(ValueError, match="another scale"):
        wgvk.copy_(other, tensor)
    with pytest.raises(TypeError, match="codes"):
        wgvk.copy_(np.zeros(tensor.sizes, np.float32), tensor)


@pytest.mark.parametrize("layout", GPUMemoryLayout, ids=lambda x: x.name)
@pytest.mark.parametrize("dtype", TEXEL_TYPES, ids=str)
def test_transfers_use_no_kernel(dtype, layout):
    for sizes in ([2, 5, 3, 7], [6], [], [0, 3]):
        data, tensor = random_elements(sizes, dtype), vTensor(sizes, dtype, TEXTURE_3D, layout)
        compiled = tensor.context.compiled_shaders
        wgvk.transfer_cpu_to_vulkan(data, tensor)
        assert_holds(tensor, data, layout)
        wgvk.transfer_vulkan_to_cpu(tensor, back := np.zeros_like(data))
        assert_same_bits(back, data)
        assert tensor.context.compiled_shaders == compiled


@pytest.mark.parametrize("dims", [(1, 2), (1, 3), (2, 3)])
def test_transfers_follow_the_axis_map(dims):
    data, tensor = random_elements([2, 5, 3, 7], ScalarType.Float), vTensor([2, 5, 3, 7])
    tensor.virtual_transpose(*dims)
    wgvk.transfer_cpu_to_vulkan(data.swapaxes(*dims), tensor)
    assert_holds(tensor, data, CHANNELS)


def test_the_layout_for_a_memory_format():
    assert wgvk.get_gpu_memory_layout(BUFFER, MemoryFormat.Contiguous) is WIDTH
    assert wgvk.get_gpu_memory_layout(BUFFER, torch.channels_last) is CHANNELS
    assert wgvk.get_gpu_memory_layout(TEXTURE_2D, torch.preserve_format) is CHANNELS
    with pytest.raises(ValueError, match="Invalid memory format used to create vTensor!"):
        wgvk.get_gpu_memory_layout(BUFFER, MemoryFormat.Preserve)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda v: wgvk.copy_(v, np.zeros((1, 3), "f")), "Tensor sizes are mismatched!"),
        (lambda v: wgvk.pack_vulkan_to_cpu(v, np.zeros(4, "f")), "Tensor sizes are mismatched!"),
        (lambda v: wgvk.copy_(np.zeros(3), np.zeros(3)), "neither"),
        (lambda v: wgvk.copy_(v, vTensor([3], context=smallest_context())), "different contexts"),
        (lambda v: wgvk.to_vulkan(v), "input tensor must be a CPU tensor!"),
        (lambda v: wgvk.to_vulkan(torch.zeros(3, device="meta")), "must be a CPU tensor!"),
        (lambda v: wgvk.to_vulkan(np.ma.masked_all(3)), "masked"),
        (lambda v: wgvk.from_vulkan(np.zeros(3)), "Vulkan tensor expected!"),
        (lambda v: wgvk.pack_cpu_to_vulkan(np.array(["a"] * 3), v), "Not a supported"),
        (lambda v: wgvk.transfer_cpu_to_vulkan(np.zeros(3), vTensor([3], "f", BUFFER)), "texture"),
        (lambda v: wgvk.copy_(np.broadcast_to(np.float32(0), 3), v), "read-only"),
        (lambda v: wgvk.copy_(torch.zeros(1).expand(3), v), "overlap"),
    ],
)
def test_wrong_calls(call, message):
    with pytest.raises(wgvk.Error, match=message):
        call(vTensor([3]))


def test_memory_maps_copy_as_far_as_both_reach():
    staging = StagingBuffer(ScalarType.Float, 6)
    with MemoryMap(staging, wgvk.MemoryAccessType.WRITE) as mapping:
        wgvk.memcpy_to_mapping(np.arange(9, dtype=">f4"), mapping)
        wgvk.memcpy_to_mapping(np.float32([[7, 9], [8, 10]]).T, mapping)
    with MemoryMap(staging, wgvk.MemoryAccessType.READ) as mapping:
        assert (mapping.nbytes, mapping.data().tolist()) == (24, [7, 8, 9, 10, 4, 5])
        wgvk.memcpy_from_mapping(mapping, longer := torch.full((2, 4), -1.0).T)
        with pytest.raises(wgvk.Error, match="reading only"):
            wgvk.memcpy_to_mapping(longer, mapping)
    assert longer.reshape(-1).tolist() == [7, 8, 9, 10, 4, 5, -1, -1]
    with pytest.raises(wgvk.Error, match="only inside"):
        mapping.data()


def test_bool_mappings_hold_zeros_and_ones():
    with MemoryMap(StagingBuffer(ScalarType.Byte, 4)) as mapping:
        wgvk.memcpy_to_mapping_uint8(np.uint8([0, 2, 255]).view(bool), mapping)
        assert mapping.data().tolist() == [0, 1, 1, 0]
        mapping.data()[0] = 77
        wgvk.memcpy_from_mapping_bool(mapping, flags := np.zeros(4, bool))
        assert flags.view(np.uint8).tolist() == [1, 1, 1, 0]
        with pytest.raises(TypeError, match="Invalid Data Type"):
            wgvk.memcpy_to_mapping_uint8(np.zeros(2, np.uint8), mapping)


@pytest.mark.parametrize("storage", list(wgvk.StorageType))
def test_memory_that_was_in_a_reference_cycle_can_be_used_again(storage, context):
    x = np.arange(6, dtype="f").reshape(2, 3)
    for _ in range(3):
        cycle = [wgvk.to_vulkan(x, storage, context=context)]
        assert (wgvk.from_vulkan(cycle[0]) == x).all()
        cycle.append(cycle)
        context.allocator.trim()
        del cycle
        gc.collect()


def test_uploads_in_a_row_do_not_overwrite_each_other(either_class):
    arrays = [
        np.full(size, k, "f") for k, size in enumerate([30_000, 30_000, 9, 400_000, 20_000] * 2)
    ]
    tensors = [wgvk.to_vulkan(x, wgvk.StorageType.BUFFER, context=either_class) for x in arrays]
    assert all((wgvk.from_vulkan(t) == x).all() for t, x in zip(tensors, arrays, strict=True))
