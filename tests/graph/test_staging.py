import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wgvk
from tests.contexts import BUFFER, CHANNELS, TEXTURE_2D, TEXTURE_3D, WIDTH, get_test_context
from tests.raw import (
    TEXEL_TYPES,
    assert_holds,
    assert_same_bits,
    put_raw,
    random_elements,
    run,
)
from wgvk import ComputeGraph, GPUMemoryLayout, ScalarType, StorageType, vTensor


def check_placement(sizes, dtype, storage, layout):
    graph = ComputeGraph(context=get_test_context())
    x = graph.add_input_tensor(sizes, dtype, storage, layout)
    y = graph.add_tensor(sizes, dtype, storage, layout)
    out = graph.set_output_tensor(y)
    up, down = random_elements(sizes, dtype, 1), random_elements(sizes, dtype, 2)
    put_raw(graph.get_tensor(y), down, layout)
    run(graph, {x.staging: up})
    assert_holds(graph.get_tensor(x.value), up, layout)
    assert_same_bits(graph.copy_from_staging(out), down)


@pytest.mark.parametrize("layout", GPUMemoryLayout, ids=lambda x: x.name)
@pytest.mark.parametrize("storage", StorageType, ids=lambda x: x.name)
@pytest.mark.parametrize("dtype", TEXEL_TYPES, ids=lambda x: x.name)
def test_every_dtype_storage_and_layout(dtype, storage, layout):
    flat = [3, 7, 5] if layout is CHANNELS else [7, 13]
    check_placement(flat if storage is TEXTURE_2D else [2, 5, 3, 7], dtype, storage, layout)


@pytest.mark.parametrize("dtype", [ScalarType.Long, ScalarType.Short, ScalarType.Double])
def test_buffer_only_dtypes(dtype):
    check_placement([2, 5, 3, 7], dtype, BUFFER, CHANNELS)


@settings(max_examples=80)
@given(
    st.lists(st.sampled_from([0, 1, 1, 2, 3, 4, 5, 8, 9, 17]), max_size=4),
    st.sampled_from(TEXEL_TYPES),
    st.sampled_from([BUFFER, TEXTURE_3D]),
    st.sampled_from(GPUMemoryLayout),
)
def test_any_shape(sizes, dtype, storage, layout):
    check_placement(sizes, dtype, storage, layout)


@pytest.mark.parametrize("sizes", [[], [0], [1, 0, 0], [11, 9, 9, 1], [2, 1, 3, 2, 1, 3, 2, 5]])
@pytest.mark.parametrize("layout", GPUMemoryLayout, ids=lambda x: x.name)
def test_extreme_ranks_and_sizes(sizes, layout):
    for storage in [BUFFER, TEXTURE_3D][: 1 + (len(sizes) <= 4)]:
        check_placement(sizes, ScalarType.Char, storage, layout)


@pytest.mark.parametrize("dtype", [ScalarType.Float, ScalarType.Byte], ids=lambda x: x.name)
@pytest.mark.parametrize("storage", [BUFFER, TEXTURE_3D], ids=lambda x: x.name)
@pytest.mark.parametrize("layout", GPUMemoryLayout, ids=lambda x: x.name)
def test_transposed_views(context, dtype, storage, layout):
    data = random_elements([3, 5, 17, 19], dtype)
    seen = data.swapaxes(1, 2).swapaxes(2, 3)
    graph = ComputeGraph(context=context)
    base = graph.add_tensor(data.shape, dtype, storage, layout)
    view = graph.add_tensor_view(base)
    graph.get_tensor(view).virtual_transpose(1, 2)
    graph.get_tensor(view).virtual_transpose(2, 3)
    assert graph.sizes_of(view) == (3, 17, 19, 5)
    staging, out = graph.set_input_tensor(view), graph.set_output_tensor(view)
    run(graph, {staging: seen})
    assert_holds(graph.get_tensor(base), data, layout)
    assert_same_bits(graph.copy_from_staging(out), seen)


@pytest.mark.parametrize(
    ("dtype", "storage", "int8_buffers", "upload", "download"),
    [
        (
            "float32",
            TEXTURE_3D,
            True,
            "nchw_to_image_texture3d_float",
            "image_to_nchw_texture3d_float",
        ),
        (
            "float16",
            TEXTURE_2D,
            False,
            "nchw_to_image_texture2d_half",
            "image_to_nchw_texture2d_half",
        ),
        ("int32", BUFFER, True, "nchw_to_buffer_int", "buffer_to_nchw_int"),
        ("int8", BUFFER, False, "nchw_to_buffer_int8", "buffer_to_nchw_int8"),
        ("int8", TEXTURE_3D, True, "nchw_to_image_texture3d_int8", "image_to_nchw_texture3d_int8"),
        ("bool", TEXTURE_3D, False, "nchw_to_image_texture3d_bool", "image_to_nchw_texture3d_bool"),
        (
            "quint8",
            TEXTURE_2D,
            False,
            "nchw_to_bitw8_image_nobitw8buffer_texture2d_uint8",
            "bitw8_image_to_nchw_nobitw8buffer_texture2d_uint8",
        ),
    ],
)
def test_kernel_names(dtype, storage, int8_buffers, upload, download):
    tensor = vTensor([3, 5], dtype, storage)
    assert wgvk.get_nchw_to_tensor_shader(tensor, int8_buffers).kernel_name == upload
    shader = wgvk.get_tensor_to_nchw_shader(tensor, int8_buffers)
    assert shader.kernel_name == download
    tensor.context.device.create_shader_module(code=shader.source)


def test_a_staging_node_converts_the_dtype(context):
    graph = ComputeGraph(context=context)
    staging, tensor = graph.add_staging("float32", 20), graph.add_tensor([3, 5], "float16")
    wgvk.add_staging_to_tensor_node(graph, staging, tensor)
    data = np.linspace(-7e4, 7e4, 15, dtype=np.float32).reshape(3, 5)
    run(graph, {staging: data})
    with np.errstate(over="ignore"):
        assert_holds(graph.get_tensor(tensor), data.astype(np.float16), WIDTH)


def test_staging_nodes_check_their_arguments(context):
    graph = ComputeGraph(context=context)
    staging, tensor = graph.add_staging("float32", 14), graph.add_tensor([3, 5], "float32")
    with pytest.raises(TypeError, match="kind TENSOR, and STAGING is needed"):
        wgvk.add_staging_to_tensor_node(graph, tensor, staging)
    with pytest.raises(ValueError, match="too small"):
        wgvk.add_tensor_to_staging_node(graph, tensor, staging)
    assert not graph.execute_nodes


def test_a_staging_buffer_keeps_what_is_not_overwritten(context):
    graph = ComputeGraph(context=context)
    staging = graph.add_staging("uint8", 11)
    graph.copy_into_staging(staging, np.arange(11, dtype=np.uint8))
    graph.copy_into_staging(staging, np.full(9, 99, np.uint8), 5)
    assert graph.copy_from_staging(staging).tolist() == [99] * 5 + [5, 6, 7, 8, 9, 10]
    into = np.zeros(4, np.uint8)
    assert graph.copy_from_staging(staging, into, 2).tolist() == [99, 99, 0, 0]
    with pytest.raises(ValueError, match="do not fit"):
        graph.copy_into_staging(staging, np.zeros(12, np.uint8))
    with pytest.raises(TypeError, match="holds uint8, not float64"):
        graph.copy_into_staging(staging, np.zeros(1))
