import gc
import weakref

import numpy as np
import pytest
import wgpu

import wgvk
from tests.contexts import BUFFER, CHANNELS, HEIGHT, PLACEMENTS, TEXTURE_3D, WIDTH
from tests.raw import read_words, run
from wgvk import ComputeGraph, GraphConfig, ScalarType, TmpTensor, TypeTag


def randn(*sizes, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(sizes, np.float32))


@pytest.fixture
def graph(context):
    return ComputeGraph(GraphConfig(), context=context)


def test_value_kinds(graph):
    values = {
        "int": (graph.add_scalar(np.int64(-(2**40))), -(2**40)),
        "double": (graph.add_scalar(0.1), 0.1),
        "bool": (graph.add_scalar(True), True),
        "int_list": (graph.add_scalar_list([1, 2]), [1, 2]),
        "double_list": (graph.add_scalar_list([1, 2.5]), [1.0, 2.5]),
        "bool_list": (graph.add_scalar_list([True, False]), [True, False]),
        "value_list": (graph.add_value_list([0, 1]), [0, 1]),
        "string": (graph.add_string("tanh"), "tanh"),
    }
    assert [ref for ref, _ in values.values()] == list(range(8))
    for kind, (ref, value) in values.items():
        assert getattr(graph, f"get_{kind}")(ref) == value
        assert [k for k in values if getattr(graph, f"val_is_{k}")(ref)] == [kind]
        with pytest.raises(TypeError, match="TENSOR is needed"):
            graph.get_tensor(ref)
    assert graph.val_is_none(graph.add_none()) and graph.val_is_none(wgvk.kDummyValueRef)
    assert graph.get_val_type(graph.add_symint(3)) is TypeTag.SYMINT
    assert (graph.extract_scalar(2, float), graph.extract_optional_scalar(-1)) == (1.0, None)
    assert graph.extract_string(7) == "tanh"
    with pytest.raises(IndexError, match="no value 99"):
        graph.get_int(99)


def test_questions_about_tensors(graph):
    x = graph.add_tensor([2, 5, 3, 6], "float16", HEIGHT)
    tref = graph.add_tensorref(np.zeros((4, 3), np.int32))
    assert (graph.sizes_of(tref), graph.dim_of(tref), graph.dtype_of(tref)) == (
        (4, 3),
        2,
        ScalarType.Int,
    )
    assert [graph.size_at(dim, tref) for dim in (-3, -1, 0, 2)] == [1, 3, 4, 1]
    assert (graph.numel_of(x), graph.strides_of(x)) == (180, (90, 18, 1, 3))
    assert (graph.dim_order_of(x), graph.logical_limits_of(x)) == ((0, 1, 3, 2), (6, 1, 10))
    assert (graph.packed_dim_of(x), graph.concat_dim_of(x), graph.hashed_layout_of(x)) == (
        1,
        2,
        0x12210,
    )
    assert (graph.storage_type_of(x), graph.estimate_memory_layout_of(x)) == (TEXTURE_3D, HEIGHT)
    like = graph.add_tensor_like(x, CHANNELS)
    assert (graph.storage_type_of(like), graph.packed_dim_of(like)) == (TEXTURE_3D, 2)
    with pytest.raises(TypeError, match="TENSOR is needed"):
        graph.add_tensor_like(tref, WIDTH)


def test_config_fills_in_only_what_is_left_out(context):
    config = GraphConfig()
    config.set_storage_type_override(BUFFER)
    graph = ComputeGraph(config, context=context)
    tensor = graph.get_tensor(graph.add_tensor([5, 3, 3], "float32"))
    assert (tensor.storage_type, tensor.packed_dim) == (BUFFER, WIDTH)
    assert not graph.is_buffer_storage(graph.add_tensor([5], "float32", TEXTURE_3D))
    graph = ComputeGraph(GraphConfig(enable_memory_layout_override=False), context=context)
    layouts = [
        graph.packed_dim_of(graph.add_tensor(s, "float32")) for s in ([5, 3, 3], [1, 3, 3], [3, 3])
    ]
    assert layouts == [CHANNELS, WIDTH, WIDTH]


@pytest.mark.parametrize(("storage", "layout"), PLACEMENTS)
def test_constants_profile_and_fresh_results(context, storage, layout, capsys):
    config = GraphConfig(enable_querypool=True)
    config.set_local_wg_size_override((4, 3, 2))
    graph = ComputeGraph(config, context=context)
    x = graph.add_input_tensor([7, 3, 5], "float32", storage, layout)
    w1, w2 = randn(7, 3, 1, seed=1), randn(seed=2)
    total, y = graph.add_tensor_like(x.value), graph.add_tensor_like(x.value)
    packed = wgvk.prepack_standard_like(graph, graph.add_tensorref(w1), x.value)
    graph.add_op("aten.add.Tensor", [x.value, packed, graph.add_scalar(1), total])
    graph.add_op("aten.mul.Tensor", [total, graph.add_tensorref(w2), y])
    out = graph.set_output_tensor(y)
    graph.prepare()
    graph.prepare_pipelines()
    graph.prepack()
    for seed in range(4):
        graph.copy_into_staging(x.staging, randn(7, 3, 5, seed=seed))
        graph.execute()
        np.testing.assert_array_equal(
            graph.copy_from_staging(out), (randn(7, 3, 5, seed=seed) + w1) * w2
        )

    pool = graph.querypool
    pool.extract_results()
    results = pool.get_shader_timestamp_data()
    assert [r.node_id for r in results] == [0, 1, 2, 3]
    assert (
        results[0].kernel_name
        == wgvk.get_nchw_to_tensor_shader(graph.get_tensor(x.value)).kernel_name
    )
    duration = results[1].end_time_ns - results[1].start_time_ns
    assert (
        pool.get_total_shader_ns("aten.add.Tensor")
        == pool.get_mean_shader_ns("aten.add.Tensor")
        == duration
    )
    assert duration >= 0 and pool.get_mean_shader_ns("unknown") == 0
    pool.print_results()
    assert "(24, 1, 1)" in capsys.readouterr().out


def test_a_disabled_query_pool_lists_nothing(graph):
    graph.add_input_tensor([3], "float32")
    run(graph)
    graph.querypool.extract_results()
    assert graph.querypool.get_shader_timestamp_data() == []


@pytest.mark.parametrize("storage", [BUFFER, TEXTURE_3D])
def test_empty_tensors(graph, storage):
    x, y = (
        graph.add_input_tensor([0, 5, 7], "float32", storage),
        graph.add_tensor([0, 5, 7], "float32"),
    )
    graph.add_op("aten.add.Tensor", [x.value, x.value, y])
    out = graph.set_output_tensor(y)
    run(graph, {x.staging: randn(0, 5, 7)})
    assert graph.copy_from_staging(out).shape == (0, 5, 7)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_nested_views_touch_only_their_own_elements(graph, dtype):
    base = graph.add_input_tensor([31], dtype, BUFFER)
    outer = graph.add_tensor_view(base.value, [17], [0], 5)
    inner = graph.add_tensor_view(outer, [7], [0], 3)
    graph.add_op("aten.neg", [inner, inner])
    assert graph.val_is_view_of(inner, base.value)
    assert len(graph.allocations) == 2  # the buffer and its staging
    data = np.arange(1, 32).astype(dtype)
    run(graph, {base.staging: data})
    data[8:15] *= -1
    np.testing.assert_array_equal(read_words(graph.get_tensor(base.value))[:31], data)
    with pytest.raises(ValueError, match="does not fit"):
        graph.add_tensor_view(outer, [7], [0], 11)


@pytest.mark.parametrize("storage", [BUFFER, TEXTURE_3D])
@pytest.mark.parametrize("constant", [False, True])
def test_matmul_through_a_transposed_view(graph, storage, constant):
    a, b = randn(31, 127), randn(23, 127, seed=1)
    x, w = (graph.add_input_tensor(m.shape, "float32", storage) for m in (a, b))
    view = graph.add_tensor_view(w.value)
    graph.get_tensor(view).virtual_transpose(0, 1)
    y = graph.add_tensor([31, 23], "float32", storage)
    graph.add_op("aten.mm", [x.value, graph.add_tensorref(b.T) if constant else view, y])
    out = graph.set_output_tensor(y)
    run(graph, {x.staging: a, w.staging: b})
    np.testing.assert_allclose(graph.copy_from_staging(out), a @ b.T, atol=1e-4)


@pytest.mark.parametrize("storage", [BUFFER, TEXTURE_3D])
def test_an_output_may_be_its_own_input(graph, storage):
    x = graph.add_input_tensor([9, 9], "float32", storage)
    graph.add_op("aten.permute_copy", [x.value, graph.add_scalar_list([1, 0]), x.value])
    graph.add_op("aten.mm", [x.value, x.value, x.value])
    out = graph.set_output_tensor(x.value)
    run(graph, {x.staging: randn(9, 9)})
    np.testing.assert_allclose(
        graph.copy_from_staging(out), randn(9, 9).T @ randn(9, 9).T, atol=1e-5
    )


@pytest.mark.parametrize(("storage", "layout"), PLACEMENTS)
def test_shared_objects_survive_resizing(graph, context, storage, layout):
    def add(index, sizes=(8, 12, 12)):
        return graph.add_tensor(sizes, "float32", storage, layout, index)

    a, b, c = add(2), add(4, (8, 1, 12)), add(6)
    inputs = [graph.set_input_tensor(a), graph.set_input_tensor(b)]
    graph.add_op("aten.add.Tensor", [a, b, c])
    d, e = add(2), add(4)
    inputs.append(graph.set_input_tensor(d))
    graph.add_op("aten.mul.Tensor", [c, d, e])
    out = graph.set_output_tensor(e)
    assert len({graph.get_tensor(ref).allocation for ref in (a, b, c, d, e)}) == 3
    graph.prepare()
    for step, (n, h, w) in enumerate(
        [(8, 12, 12), (4, 2, 4), (4, 3, 6), (8, 1, 1), (5, 11, 7), (8, 12, 12)]
    ):
        compiled, data = (
            context.compiled_shaders,
            [randn(n, h, w), randn(n, 1, w), randn(n, h, w, seed=1)],
        )
        for number, array in enumerate(data):
            graph.resize_input(number, array.shape)
            graph.copy_into_staging(inputs[number], array)
        graph.propagate_resize()
        graph.execute()
        np.testing.assert_array_equal(graph.copy_from_staging(out), (data[0] + data[1]) * data[2])
        assert step not in (2, 4, 5) or context.compiled_shaders == compiled


def test_a_wrong_resize_names_the_operator_and_can_be_undone(graph):
    x, y = graph.add_input_tensor([6, 5], "float32"), graph.add_tensor([6, 5], "float32")
    graph.add_op("aten.add.Tensor", [x.value, graph.add_tensorref(randn(6, 5)), y])
    out = graph.set_output_tensor(y)
    run(graph, {x.staging: randn(6, 5)})
    graph.resize_input(0, [4, 5])
    with pytest.raises(
        ValueError, match=r"aten.add.Tensor: sizes \[4, 5\] and \[6, 5\] do not broadcast"
    ):
        graph.propagate_resize()
    graph.resize_input(0, [6, 5])
    graph.propagate_resize()
    graph.execute()
    np.testing.assert_array_equal(graph.copy_from_staging(out), 2 * randn(6, 5))


def test_tmp_tensors_reuse_shared_objects(graph):
    x = graph.add_input_tensor([5, 7], "float32")
    total = graph.add_tensor_like(x.value)
    graph.add_op("aten.clone", [x.value, total])
    indices = []
    for _ in range(100):
        with (
            TmpTensor(graph, [5, 7], "float32") as a,
            TmpTensor(graph, [5, 7], "float32", BUFFER) as b,
        ):
            graph.add_op("aten.add.Tensor", [total, x.value, a])
            graph.add_op("aten.clone", [a, b])
            graph.add_op("aten.add.Tensor", [b, x.value, total])
            indices += [a.sobj_idx, b.sobj_idx]
    assert indices == [0, 1] * 100
    out = graph.set_output_tensor(total)
    for sizes in ([5, 7], [2, 3]):
        graph.resize_input(0, sizes)
        graph.propagate_resize()
        run(graph, {x.staging: np.ones(sizes, np.float32)})
        np.testing.assert_array_equal(graph.copy_from_staging(out), np.full(sizes, 201))


def test_a_symbolic_integer_changes_without_a_new_shader(graph, context):
    x, step = graph.add_input_tensor([10], "int32", BUFFER), graph.add_symint(0)
    shifted, part = graph.add_tensor_like(x.value), graph.add_tensor_like(x.value)
    graph.add_op("aten.add.Tensor", [x.value, step, shifted])
    graph.add_op("aten.slice_copy.Tensor", [shifted, graph.add_scalar(0), step, part])
    out, data = graph.set_output_tensor(part), np.arange(10, dtype=np.int32)
    run(graph, {x.staging: data})
    compiled = context.compiled_shaders
    for value in (3, -4, 12, 3):
        graph.set_symint(step, value)
        graph.execute()
        assert graph.read_symint(step) == value
        np.testing.assert_array_equal(graph.copy_from_staging(out), (data + value)[value:])
    assert context.compiled_shaders == compiled


def test_inputs_and_outputs_are_listed_in_order(graph):
    x, n = graph.add_tensor([3], "float32"), graph.add_symint(1)
    assert graph.set_input_tensor(x, use_staging=False) == x
    graph.set_val_as_input(n)
    staging = graph.set_output_tensor(x)
    graph.set_val_as_output(n)
    assert (graph.inputs(), graph.outputs()) == ([(x, -1), (n, -1)], [(x, staging), (n, -1)])
    graph.execute_nodes.append(wgvk.ExecuteNode(name="nothing"))
    wgvk.copy_(graph.get_tensor(x), randn(3))
    run(graph)
    np.testing.assert_array_equal(graph.copy_from_staging(staging), randn(3))


def test_existing_wgpu_resources(graph, context):
    device, pixels = context.device, randn(12, 16, 4)
    texture = device.create_texture(
        size=(16, 12, 1), format="rgba32float", usage="STORAGE_BINDING|COPY_SRC|COPY_DST"
    )
    device.queue.write_texture({"texture": texture}, pixels, {"bytes_per_row": 256}, texture.size)
    buffer = device.create_buffer_with_data(
        data=np.full(200, 7, "f"), usage="STORAGE|COPY_SRC|COPY_DST"
    )
    image = graph.add_tensor(texture)
    assert graph.sizes_of(image) == (4, 12, 16)
    part = graph.add_tensor(wgvk.wrap_resource(buffer, [3, 11], context=context))
    graph.add_op(lambda x: x.select(2, 5).narrow(0, 0, 3).narrow(1, 0, 11), [image, part])
    run(graph)
    graph.close()
    words = np.frombuffer(device.queue.read_buffer(buffer), "f")
    np.testing.assert_array_equal(words, [*pixels[:11, 5, :3].T.reshape(-1), *[7] * 167])

    for resource, message in [
        (device.create_buffer(size=16, usage=wgpu.BufferUsage.UNIFORM), "STORAGE"),
        (wgvk.Context().device.create_buffer(size=16, usage=buffer.usage), "another device"),
        (device.create_texture(size=(2, 2, 1), format="r32float", usage=texture.usage), "r32float"),
    ]:
        with pytest.raises(wgvk.Error, match=message):
            wgvk.wrap_resource(resource, context=context)


def test_calls_out_of_order_say_what_comes_first(graph):
    x = graph.add_input_tensor([4], "float32")
    y = graph.add_tensor_like(x.value)
    graph.add_op("aten.mul.Tensor", [x.value, graph.add_tensorref(randn(1)), y])
    out = graph.set_output_tensor(y)

    def expect(message, call, *args):
        with pytest.raises(wgvk.Error, match=message):
            call(*args)

    expect(r"prepare\(\) comes before execute", graph.execute)
    expect(r"prepare\(\) comes before prepack", graph.prepack)
    graph.prepare()
    expect(r"prepack\(\) comes before execute", graph.execute)
    expect(r"execute\(\) comes first", graph.copy_from_staging, out)
    expect("only before prepare", graph.add_tensor, [4], "float32", BUFFER, WIDTH, 0)
    graph.prepack()
    graph.execute()
    graph.resize_input(0, [2])
    expect(r"propagate_resize\(\) comes before execute", graph.execute)
    graph.propagate_resize()
    expect(r"execute\(\) comes first", graph.copy_from_staging, out)
    graph.add_op("aten.neg", [y, y])
    expect("call it again", graph.execute)
    graph.close()
    expect("closed", graph.execute)
    expect("closed", graph.get_tensor, y)


def test_wrong_operator_calls(graph):
    x, y = graph.add_input_tensor([4], "float32"), graph.add_tensor([5], "float32")
    for args, error, message in [
        (("aten.relux", [x.value, y]), NotImplementedError, "similar are aten.relu"),
        (("aten.relu", [x.value, y]), ValueError, r"sizes \[4\], and the output tensor \[5\]"),
        (("aten.relu", [x, y]), TypeError, r"pass its \.value"),
        (("aten.relu", [y]), TypeError, "missing a required argument"),
        (("aten.relu", [graph.add_scalar(1), y]), TypeError, "must be a tensor"),
        (("aten.relu", [y, graph.add_scalar(1)]), TypeError, "output tensor"),
    ]:
        with pytest.raises(error, match=message):
            graph.add_op(*args)
    assert len(graph.execute_nodes) == 1


def test_dropping_a_graph_frees_it_without_the_collector(context):
    gc.disable()
    try:
        graph = ComputeGraph(context=context)
        x = graph.add_input_tensor([4, 4], "float32")
        graph.add_op("aten.mm", [x.value, graph.add_tensorref(randn(4, 4)), x.value])
        run(graph, {x.staging: randn(4, 4)})
        memory = [weakref.ref(a) for a in (*graph.allocations, *graph.constants.values())]
        del graph
        assert [ref() for ref in memory] == [None] * len(memory)
    finally:
        gc.enable()


def test_staging_in_the_wrong_place_is_refused(context):
    for is_output, message in (
        (True, "before set_output_tensor"),
        (False, "set_input_tensor.. comes first"),
    ):
        graph = ComputeGraph(context=context)
        x, y = (graph.add_tensor([4], "float32") for _ in "xy")
        if is_output:
            graph.set_output_tensor(y)
        graph.add_op("aten.neg", [x, y])
        graph.set_input_tensor(x)
        with pytest.raises(wgvk.Error, match=message):
            graph.prepare()


def test_a_shrunken_view_leaves_the_rest_of_its_buffer_alone(graph):
    x = graph.add_input_tensor([8], "float32", BUFFER)
    view = graph.add_tensor_view(x.value)
    graph.get_tensor(view).virtual_resize([2])
    graph.add_op("aten.neg", [view, view])
    out = graph.set_output_tensor(x.value)
    run(graph, {x.staging: np.arange(1, 9, dtype=np.float32)})
    assert graph.copy_from_staging(out).tolist() == [-1, -2, 3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize("writer", ["neg", "resize", "_to_copy", "staging", "copy_", "transfer"])
@pytest.mark.parametrize("layout", [WIDTH, HEIGHT, CHANNELS])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_a_shrunken_view_leaves_the_rest_of_its_texture_alone(graph, dtype, layout, writer):
    expected = (np.arange(7 * 6 * 11).reshape(7, 6, 11) % 100 + 1).astype(dtype)
    part = -expected[:5, :1, :6]
    base = wgvk.vTensor(expected.shape, dtype, TEXTURE_3D, layout, context=graph.context)
    whole = graph.add_tensor(base)
    view, source = graph.add_tensor_view(whole), graph.add_tensor_like(whole)
    wgvk.copy_(base, expected)
    graph.get_tensor(source).virtual_resize(part.shape)
    wgvk.copy_(graph.get_tensor(source), part)
    if writer == "resize":  # the operator shrinks the view
        graph.get_tensor(source).virtual_resize(expected.shape)
        graph.add_op("aten.clone", [source, view])
        graph.get_tensor(source).virtual_resize(part.shape)
        graph.propagate_resize()
    else:
        graph.get_tensor(view).virtual_resize(part.shape)
    inputs = {}
    if writer == "neg":
        graph.add_op("aten.neg", [view, view])
    elif writer == "_to_copy":
        graph.add_op("aten._to_copy", [source, view])
    elif writer == "staging":
        inputs[graph.set_input_tensor(view)] = part
    elif writer == "copy_":
        wgvk.copy_(graph.get_tensor(view), part)
    elif writer == "transfer":
        wgvk.transfer_cpu_to_vulkan(part, graph.get_tensor(view))
    run(graph, inputs)
    expected[:5, :1, :6] = part
    np.testing.assert_array_equal(wgvk.from_vulkan(base), expected)


def test_prepacking_again_reads_all_constants_again(graph):
    weights, x = np.ones(3, np.float32), graph.add_input_tensor([3], "float32")
    tref, y = graph.add_tensorref(weights), graph.add_tensor_like(x.value)
    graph.add_op("aten.add.Tensor", [wgvk.prepack_standard_like(graph, tref, x.value), tref, y])
    out = graph.set_output_tensor(y)
    for value in (1, 5):
        weights[:] = value
        run(graph)
        assert graph.copy_from_staging(out).tolist() == [2 * value] * 3


def test_two_wraps_of_one_buffer_are_one_memory(graph, context):
    tensor = wgvk.to_vulkan(np.arange(8, dtype=np.float32), BUFFER, context=context)
    a, b = graph.add_tensor(tensor.buffer), graph.add_tensor(tensor.buffer)
    graph.add_op("aten.flip", [a, graph.add_scalar_list([0]), b])
    run(graph)
    assert wgvk.from_vulkan(tensor).tolist() == list(range(7, -1, -1))


def test_mistakes_that_would_lose_data_or_abort(graph, context):
    x = graph.add_input_tensor([2, 3], "float32", shared_object_idx=0)
    wgvk.copy_(graph.get_tensor(x.value), randn(2, 3))
    mapped = context.device.create_buffer(
        size=16, usage="STORAGE|COPY_SRC|COPY_DST", mapped_at_creation=True
    )
    for call, message in [
        (lambda: graph.copy_into_staging(x.staging, randn(3, 2)), r"sizes \[2, 3\], and the array"),
        (lambda: graph.add_tensor([9, 9], "float32", shared_object_idx=0), "cannot grow"),
        (lambda: graph.add_tensor(mapped), "unmap"),
        (lambda: graph.add_op("aten.view", [x.value, graph.add_scalar(6), x.value]), "size=6"),
        (lambda: graph.resize_input(x, [1, 1]), "no input number"),
        (lambda: wgvk.get_nchw_to_tensor_shader(x.value), "Vulkan tensor expected"),
    ]:
        with pytest.raises(wgvk.Error, match=message):
            call()
