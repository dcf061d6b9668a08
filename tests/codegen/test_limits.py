"""Device limits are crossed, not hit. Lowered limits make that cheap to show."""

import math

import numpy as np
import pytest
import torch

import wgvk
from tests.ops.test_attention import qkv
from tests.ops.test_gradients_of_attention import check as check_gradients
from tests.ops.test_gradients_of_attention import mask_with_hidden_rows
from tests.support import (
    BUFFER,
    CHANNELS,
    SMALLEST_LIMITS,
    TEXTURE_3D,
    WIDTH,
    Function,
    assert_matches,
    check_op,
    check_op_everywhere,
    get_test_context,
    randn,
    smallest_context,
)


def four_bindings():
    """Vulkan's minimum."""
    return get_test_context("discrete", max_storage_buffers_per_shader_stage=4)


def small_bindings():
    count = wgvk.get_context().adapter.limits["max-storage-buffers-per-shader-stage"]
    return get_test_context(
        "discrete",
        max_storage_buffer_binding_size=4096,
        max_storage_buffers_per_shader_stage=min(count, 32),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int8, torch.int64], ids=str)
def test_a_tensor_spans_several_bindings(dtype):
    x = randn(3, 5, 600 // dtype.itemsize + 1, dtype=dtype)
    placements = [(BUFFER, WIDTH), (BUFFER, CHANNELS)]
    check_op_everywhere(
        "aten.add.Tensor", x, x[:1], placements=placements, context=small_bindings()
    )


def test_weights_span_several_bindings():
    check_op("aten.linear", randn(9, 70), randn(57, 70), context=small_bindings(), constants=[1])


def test_a_dynamic_tensor_grows_into_more_bindings():
    program = wgvk.Program()
    program.output(program.call("aten.neg", program.input("x", [program.symbol("n", 5)])))
    model = wgvk.compile(program, context=small_bindings())
    for n in (5, 3000, 7, 1025):
        assert_matches(model(randn(n)), -randn(n))
    count = model.context.traits.buffer_bindings
    with pytest.raises(NotImplementedError, match=f"{count} bindings of 4,096 bytes"):
        model(randn(40_000))
    assert_matches(model(randn(9)), -randn(9))


@pytest.mark.slow
def test_the_real_binding_limit():
    data = np.arange(34 << 20, dtype=np.int32)  # over lavapipe's 128 MiB
    program = wgvk.Program()
    program.output(program.call("aten.neg", program.input("x", data.shape, data.dtype)))
    assert np.array_equal(wgvk.compile(program)(data), -data)


@pytest.mark.slow
def test_the_real_limits_on_weights_and_workgroups():
    """GPT-2's embedding, tied to its last layer, within WebGPU's default limits."""
    table, ids = np.random.default_rng(0).random((50257, 768), "f"), np.int32([50256, 0, 44000])
    program = wgvk.Program()
    weight = program.constant(table)
    rows = program.call("aten.embedding", weight, program.input("ids", [3], "int32"))
    program.output(program.call("aten.linear", rows, weight))
    got = wgvk.compile(program, context=smallest_context())(ids)
    assert_matches(got, torch.from_numpy(table[ids] @ table.T))
    x = np.resize(np.int8([3, -7, 100]), 70_000_001)
    program = wgvk.Program()
    program.output(program.call("aten.neg", program.input("x", x.shape, x.dtype)))
    model = wgvk.compile(program, context=smallest_context())
    assert max(math.prod(getattr(c, "grid", ())) for c in model.graph.commands()) > 65_535
    assert np.array_equal(model(x), -x)


def test_a_tensor_past_the_largest_buffer_is_refused_before_any_work():
    program, context = wgvk.Program(), smallest_context()
    x = program.input("x", [program.symbol("n", 3), 1])
    program.output(program.call("aten.mul.Tensor", x, program.call("aten.t", x)))
    model = wgvk.compile(program, context=context)
    submits = context.queue.submits
    with pytest.raises(MemoryError, match=r"sizes \[9000, 9000\] needs .* holds 268,435,456"):
        model(randn(9000, 1))
    assert context.queue.submits == submits
    assert_matches(model(randn(5, 1)), randn(5, 1) * randn(5, 1).T)


@pytest.mark.parametrize("adapter_class", ["cpu", "discrete"])
def test_long_grids_fold(adapter_class):
    context = get_test_context(adapter_class, max_compute_workgroups_per_dimension=23)
    layers = [
        torch.nn.Conv2d(3, 9, 3),
        torch.nn.Conv2d(9, 9, 3, groups=9),
        torch.nn.MaxPool2d(2, 1),
    ]
    module, x = torch.nn.Sequential(*layers).eval(), randn(1, 3, 41, 43)
    model = wgvk.compile(module, (x,), context=context)
    assert any(getattr(command, "grid", (1, 1))[1] > 1 for command in model.graph.commands())
    assert_matches(model(x), module(x))


@pytest.mark.parametrize("adapter_class", ["cpu", "discrete"])
def test_more_inputs_than_bindings(adapter_class):
    def function(weight, *parts):
        parts = [part @ weight for part in parts]
        return sum(parts), torch.cat(parts, 1).relu(), torch.stack(parts).sum(0)

    inputs = (randn(5, 5), *(randn(3, 5, seed=k) for k in range(19)))
    context = get_test_context(adapter_class, **SMALLEST_LIMITS)
    assert_matches(
        wgvk.compile(Function(function), inputs, context=context)(*inputs), function(*inputs)
    )


@pytest.mark.slow
def test_attention_of_a_dynamic_length_in_four_bindings():
    attention = torch.nn.functional.scaled_dot_product_attention

    def inputs(length):
        sizes = (2, 3, length, 6)
        mask = randn(length, length, dtype=torch.bool) | torch.eye(length, dtype=torch.bool)
        return *(randn(*sizes, dtype=torch.half, seed=seed) for seed in range(3)), mask

    length = torch.export.Dim("length", min=2, max=99)
    shapes = (({2: length}, {2: length}, {2: length}, {0: length, 1: length}),)
    model = wgvk.compile(
        Function(attention), inputs(9), dynamic_shapes=shapes, context=four_bindings()
    )
    for size in (9, 37):
        assert_matches(model(*inputs(size)), attention(*inputs(size)))


@pytest.mark.slow
def test_gradients_of_attention_in_four_bindings():
    mask = mask_with_hidden_rows(21, 9)
    check_gradients(qkv(21, 9, 6, 7), mask=mask, p=0.5, context=four_bindings())


@pytest.mark.parametrize("count", [513, 700, 1000])
def test_a_result_that_takes_the_last_bindings_is_refused(count):
    limits = {"max_storage_buffer_binding_size": 1024, "max_storage_buffers_per_shader_stage": 8}
    context, inputs = get_test_context("discrete", **limits), (randn(count), randn(count))
    with pytest.raises(NotImplementedError, match="8 bindings of 1,024 bytes"):
        wgvk.compile(Function(torch.add), inputs, context=context)


def test_more_textures_than_bindings():
    context, parts = get_test_context(**SMALLEST_LIMITS), [randn(2, k, 3) for k in range(1, 12)]
    check_op_everywhere("aten.cat", parts, 1, placements=[(TEXTURE_3D, CHANNELS)], context=context)


def test_a_tensor_past_the_texture_extents_gets_a_buffer():
    module, x = (
        torch.nn.Sequential(*(torch.nn.Conv2d(8, 8, (1, 3)) for _ in "ab")),
        randn(1, 8, 2, 4200),
    )
    assert_matches(wgvk.compile(module, (x,), context=get_test_context("cpu"))(x), module(x))


def test_loops_far_past_the_budget(either_class):
    x = randn(2, 1_200_003).sign()  # sums of ±1 are exact in any order
    check_op("aten.sum.dim_IntList", x, [1], context=either_class, floor=0)
    check_op("aten.sum.dim_IntList", x.T.contiguous(), [0], context=either_class, floor=0)
    check_op("aten.mm", x, x.T.contiguous(), context=either_class, floor=0)
    assert_matches(
        wgvk.compile(Function(lambda x: x.softmax(1)), (x,), context=either_class)(x),
        x.double().softmax(1).float(),
    )
