import numpy as np
import pytest

import wgvk
from tests.contexts import BUFFER, CHANNELS, HEIGHT, PLACEMENTS, TEXTURE_3D, WIDTH
from tests.raw import assert_holds, put_raw, random_elements, run
from wgvk import ComputeGraph, ScalarType


@pytest.mark.parametrize(("storage", "layout"), PLACEMENTS)
@pytest.mark.parametrize("dtype", [ScalarType.Half, ScalarType.QInt8, ScalarType.Int])
def test_prepack_standard(context, dtype, storage, layout):
    graph, data = ComputeGraph(context=context), random_elements([2, 5, 3, 7], dtype)
    packed = wgvk.prepack_standard(
        graph, graph.add_tensorref(data.shape, dtype, data), storage, layout
    )
    run(graph)
    assert graph.dtype_of(packed) is dtype
    assert_holds(graph.get_tensor(packed), data, layout)


def test_like_and_passthrough(context):
    graph, data = ComputeGraph(context=context), random_elements([5, 6], ScalarType.Float)
    model, tref = graph.add_tensor([1], "int32", BUFFER, HEIGHT), graph.add_tensorref(data)
    packed = wgvk.prepack_standard_like(graph, tref, model)
    assert wgvk.prepack_standard(graph, model, TEXTURE_3D, WIDTH, passthrough=True) == model
    assert wgvk.prepack_standard_like(graph, packed, model, passthrough=True) == packed
    for call in (
        lambda: wgvk.prepack_standard(graph, model, BUFFER, WIDTH),
        lambda: wgvk.prepack_standard_like(graph, packed, tref, passthrough=True),
        lambda: wgvk.prepack_direct_copy_buffer(graph, model),
    ):
        with pytest.raises(TypeError, match="is of kind"):
            call()
    run(graph)
    assert len(graph.prepack_nodes) == 1
    assert_holds(graph.get_tensor(packed), data, HEIGHT)


def test_direct_copy_reads_the_data_at_prepack(context):
    graph, data = ComputeGraph(context=context), np.zeros((7, 3), np.uint8)
    packed = wgvk.prepack_direct_copy_buffer(graph, graph.add_tensorref(data))
    data[...] = random_elements([7, 3], ScalarType.Byte)
    run(graph)
    assert graph.is_buffer_storage(packed)
    assert_holds(graph.get_tensor(packed), data, WIDTH)


def test_the_prepack_operator(context):
    graph, data = ComputeGraph(context=context), random_elements([5, 2, 3], ScalarType.Float)
    filled, zeroed = (graph.add_tensor(data.shape, "float32", CHANNELS) for _ in range(2))
    put_raw(graph.get_tensor(zeroed), data, CHANNELS)
    graph.add_op("et_vk.prepack.default", [graph.add_tensorref(data), filled])
    graph.add_op("et_vk.prepack.default", [graph.add_none(), zeroed])
    run(graph)
    assert not graph.execute_nodes
    assert_holds(graph.get_tensor(filled), data, CHANNELS)
    assert_holds(graph.get_tensor(zeroed), np.zeros_like(data), CHANNELS)
    with pytest.raises(ValueError, match="cannot prepack"):
        graph.add_op("et_vk.prepack", [graph.add_tensorref(data[1:]), filled])


def test_weights_larger_than_the_staging_memory(context):
    graph = ComputeGraph(context=context)
    weights = [np.arange(n, dtype=np.int32).reshape(5, -1, 1001) for n in (10_010_000, 5_005_000)]
    packed = [
        wgvk.prepack_standard(graph, graph.add_tensorref(w), TEXTURE_3D, CHANNELS) for w in weights
    ]
    run(graph)
    for ref, data in zip(packed, weights, strict=True):
        assert_holds(graph.get_tensor(ref), data, CHANNELS)
