import numpy as np
import pytest

import wgvk
from tests.contexts import BUFFER, CHANNELS, TEXTURE_2D, TEXTURE_3D, WIDTH, get_test_context
from tests.raw import assert_same_bits, expected_texels, random_elements, read_texels, run
from wgvk import BlitNode, ComputeGraph, GraphConfig, ScalarType
from wgvk.gpu.commands import TextureCopy


def blit(context, data, sizes, dtype, storage=TEXTURE_3D, layout=CHANNELS):
    graph = ComputeGraph(GraphConfig(enable_querypool=True), context=context)
    src = graph.add_input_tensor(data.shape, data.dtype, TEXTURE_3D, CHANNELS)
    dst = graph.add_tensor(sizes, dtype, storage, layout)
    graph.execute_nodes.append(BlitNode(graph, src.value, dst))
    run(graph, {src.staging: data})
    graph.querypool.extract_results()
    name = graph.querypool.get_shader_timestamp_data()[-1].kernel_name
    return read_texels(graph.get_tensor(dst)), name, graph


def test_equal_textures_are_copied_without_a_kernel_or_repacking(context):
    data = random_elements([8, 3, 5], ScalarType.Int)
    texels, name, graph = blit(context, data, [2, 3, 20], "int32", layout=WIDTH)
    assert_same_bits(texels, expected_texels(data, CHANNELS))
    assert name == "Blit_Int_to_Int"
    assert any(isinstance(command, TextureCopy) for command in graph.commands())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Float", "Half"),
        ("Half", "Float"),
        ("Char", "Int"),
        ("Int", "Char"),
        ("Byte", "Float"),
        ("Char", "Bool"),
    ],
)
def test_conversion(context, old, new):
    data = random_elements([1, 7, 8, 9], ScalarType[old])
    texels, name, _ = blit(context, data, data.shape, ScalarType[new])
    with np.errstate(over="ignore"):
        assert_same_bits(texels, expected_texels(data.astype(ScalarType[new].numpy), CHANNELS))
    assert name == f"Blit_{old}_to_{new}"


@pytest.mark.parametrize(
    ("sizes", "storage"),
    [([20, 14, 3], TEXTURE_3D), ([4, 3, 22], TEXTURE_3D), ([4, 7, 9], TEXTURE_2D)],
)
def test_nearest_scaling(context, sizes, storage):
    data = random_elements([12, 7, 9], ScalarType.Float)
    texels, _, _ = blit(context, data, sizes, "float32", storage)
    source = expected_texels(data, CHANNELS)
    pairs = zip(source.shape[:3], texels.shape[:3], strict=True)
    nearest = [np.floor((np.arange(new) + 0.5) * old / new).astype(int) for old, new in pairs]
    assert_same_bits(texels, source[np.ix_(*nearest)])


@pytest.mark.parametrize("storages", [(BUFFER, TEXTURE_3D), (TEXTURE_3D, BUFFER)])
def test_buffers_are_refused(context, storages):
    graph = ComputeGraph(context=context)
    node = BlitNode(graph, *(graph.add_tensor([4], "float32", storage) for storage in storages))
    assert node.name == "Blit Node"
    graph.execute_nodes.append(node)
    for call in (lambda: run(graph), lambda: node.encode(graph)):
        with pytest.raises(
            wgvk.Error, match=r"BlitNode: Only texture backed tensors are supported\."
        ):
            call()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_resize_function(context, dtype):
    calls = []

    def resize(graph, args, resize_args):
        calls.append((args, resize_args))
        graph.get_tensor(resize_args[1]).virtual_resize(graph.sizes_of(resize_args[0]))

    graph = ComputeGraph(context=context)
    src, dst = graph.add_input_tensor([6, 9, 9], "float32"), graph.add_tensor([6, 9, 9], dtype)
    graph.execute_nodes.append(BlitNode(graph, src.value, dst, resize, [src.value, dst]))
    out = graph.set_output_tensor(dst)
    graph.prepare()
    for sizes in ([3, 2, 5], [5, 7, 2], [1, 1, 1], [6, 9, 9]):
        data = np.random.default_rng(0).standard_normal(sizes, np.float32)
        graph.resize_input(0, sizes)
        graph.propagate_resize()
        graph.copy_into_staging(src.staging, data)
        graph.execute()
        assert_same_bits(graph.copy_from_staging(out), data.astype(dtype))
    assert calls == [([], [src.value, dst])] * 4


@pytest.mark.parametrize(("layout", "blits"), [(CHANNELS, True), (WIDTH, False)])
def test_to_copy_blits_between_like_textures_and_resizes(context, layout, blits):
    graph = ComputeGraph(context=context)
    src = graph.add_input_tensor([5, 6, 7], "float32", CHANNELS)
    dst = graph.add_tensor([5, 6, 7], "float16", layout)
    graph.add_op("aten._to_copy.default", [src.value, *[graph.add_none()] * 6, dst])
    assert isinstance(graph.execute_nodes[-1], BlitNode) == blits
    out = graph.set_output_tensor(dst)
    graph.resize_input(0, [3, 6, 2])
    graph.propagate_resize()
    data = np.random.default_rng(0).standard_normal([3, 6, 2], np.float32)
    run(graph, {src.staging: data})
    assert_same_bits(graph.copy_from_staging(out), data.astype(np.float16))


def test_scaling_within_one_shared_texture(context):
    graph, data = ComputeGraph(context=context), random_elements([4, 2, 3], ScalarType.Float)
    src = graph.add_input_tensor([4, 2, 3], "float32", CHANNELS, shared_object_idx=0)
    dst = graph.add_tensor([4, 4, 6], "float32", CHANNELS, shared_object_idx=0)
    graph.execute_nodes.append(BlitNode(graph, src.value, dst))
    out = graph.set_output_tensor(dst)
    run(graph, {src.staging: data})
    assert_same_bits(graph.copy_from_staging(out), data.repeat(2, 1).repeat(2, 2))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_resize_does_not_turn_a_blit_into_scaling(context, dtype):
    graph, data = ComputeGraph(context=context), np.arange(8, dtype=np.float32).reshape(2, 4)
    src, dst = graph.add_input_tensor([4, 4], "float32"), graph.add_tensor([4, 4], dtype)
    graph.execute_nodes.append(BlitNode(graph, src.value, dst))
    out = graph.set_output_tensor(dst)
    graph.resize_input(0, [2, 4])
    graph.propagate_resize()
    run(graph, {src.staging: data})
    assert_same_bits(graph.copy_from_staging(out)[:2], data.astype(dtype))


def test_to_copy_follows_its_input_and_its_dtype(context):
    graph, data = ComputeGraph(context=context), np.arange(16, dtype=np.float32).reshape(4, 4) / 2
    x, rows, zero = (
        graph.add_input_tensor([4, 4], "float32"),
        graph.add_symint(4),
        graph.add_scalar(0),
    )
    top, view = graph.add_tensor_like(x.value), graph.add_tensor_view(x.value)
    graph.add_op("aten.slice.Tensor", [x.value, zero, zero, rows, top])
    outs = []
    for args in ([top], [view], [x.value, graph.add_scalar(ScalarType.Int)]):
        graph.add_op("aten._to_copy", [*args, y := graph.add_tensor_like(x.value)])
        outs.append(graph.set_output_tensor(y))
    run(graph, {x.staging: data})
    graph.set_symint(rows, 2)
    graph.get_tensor(view).virtual_transpose(0, 1)
    graph.execute()
    for out, want in zip(outs, (data[:2], data.T, np.trunc(data)), strict=True):
        assert_same_bits(graph.copy_from_staging(out), want)


def test_a_large_blit_on_a_gpu():
    data = random_elements([5, 400, 401], ScalarType.Char)
    texels, name, _ = blit(get_test_context("discrete"), data, data.shape, "int8")
    assert_same_bits(texels, expected_texels(data, CHANNELS))
    assert name == "Blit_Char_to_Char"
