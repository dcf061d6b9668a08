import numpy as np
import pytest
import torch

import wgvk
from tests.raw import run
from tests.support import (
    BUFFER,
    PLACEMENTS,
    TEXTURE_3D,
    Function,
    assert_matches,
    launches,
    randn,
    run_graph,
)
from wgvk import ComputeGraph, ShaderNode

DIFFERENCES = """fn run(group: u32, local: u32) {
    let at = group * 64u + local;
    if at >= out_numel() { return; }
    let row = at / out_size(1u);
    let column = at % out_size(1u);
    // {{ braces }} and {$ dollars $} are just text.
    out_store(row, column, gain_load() * (x_load(row, column + 1u) - x_load(row, column)));
}"""


@wgvk.operator("tests.differences")
def differences(x, gain=1.0, source=DIFFERENCES):
    rows, columns = x.sizes
    return wgvk.kernel(
        source, {"x": x, "gain": gain}, [rows, columns - 1], x.dtype, name="differences"
    )


@pytest.mark.parametrize(("storage", "layout"), PLACEMENTS)
def test_a_kernel_works_on_every_storage_and_layout(storage, layout):
    x = randn(13, 10).half()
    want = (x.float().diff() * 0.5).half()
    assert_matches(
        run_graph("tests.differences", x, 0.5, like=want, storage=storage, layout=layout), want
    )


def test_a_registered_kernel_fuses_and_takes_dynamic_sizes(context):
    program = wgvk.Program()
    x = program.input("x", [program.symbol("n", 3), program.symbol("m", 4, min=1)])
    y = program.call("tests.differences", program.call("aten.t", x), gain=2.0)
    program.output(program.call("aten.relu", y))
    model = wgvk.compile(program, context=context)
    for sizes in ([3, 4], [70, 9]):
        assert_matches(model(randn(*sizes)), (2 * randn(*sizes).T.diff()).relu())
    assert launches(model) == ["differences"]


def test_four_at_a_time():
    source = """fn run(group: u32, local: u32) {
        if local < 2u { out_store4(local, group, x_load4(local, group).yxwz); }
    }"""

    def swap_pairs(x):
        return wgvk.kernel(source, {"x": x}, x.sizes, x.dtype, lanes={"x": 0, "out": 0}, groups=5)

    x = randn(6, 5)
    want = x.view(3, 2, 5).flip(1).view(6, 5)
    assert_matches(
        run_graph(swap_pairs, x, like=want, storage=TEXTURE_3D, layout=wgvk.GPUMemoryLayout(1)),
        want,
    )


def run_source(source):
    x = randn(3, 4)
    run_graph(
        "tests.differences",
        x,
        1.0,
        source,
        like=x.diff(),
        storage=BUFFER,
        layout=PLACEMENTS[0][1],
        context=wgvk.get_context(),
    )


def test_a_shader_error_shows_the_line():
    with pytest.raises(
        wgvk.Error,
        match=r"(?s)'differences' does not compile.*wgsl:4:.*let row = at / out_sise\(1u\)",
    ):
        run_source(DIFFERENCES.replace("/ out_size", "/ out_sise"))


def test_a_stray_index_raises():
    with pytest.raises(IndexError, match="outside its operand x"):
        run_source(DIFFERENCES.replace("column + 1u", "column + 2u"))
    run_source(DIFFERENCES)


def test_names_are_checked():
    with pytest.raises(wgvk.Error, match="registered already"):
        wgvk.operator("aten.relu")(differences)
    with pytest.raises(wgvk.Error, match="identifier"):
        wgvk.kernel("", {"x() {}": 1}, [], "float32")


DOUBLE = """@group(0) @binding(0) var<storage, read_write> y: array<i32>;
@group(0) @binding(1) var<storage> x: array<i32>;
// @group(0) @binding(9) var<storage> unused: array<i32>;
@binding(2) @group(0) var<uniform> count: i32;
@compute @workgroup_size(8) fn main(@builtin(global_invocation_id) id: vec3u) {
    if i32(id.x) < count { y[id.x] = 2 * x[id.x]; }
}"""


def test_a_whole_shader_as_a_node(context):
    graph = ComputeGraph(context=context)
    x, y = graph.add_input_tensor([21], "int32", BUFFER), graph.add_tensor([21], "int32", BUFFER)
    graph.execute_nodes.append(ShaderNode(graph, DOUBLE, [y, x.value, wgvk.numel_ubo(y)], [21]))
    out = graph.set_output_tensor(y)
    run(graph, {x.staging: np.arange(21, dtype=np.int32)})
    assert graph.copy_from_staging(out).tolist() == list(range(0, 42, 2))


@pytest.mark.parametrize(
    ("source", "args", "size", "message"),
    [
        (DOUBLE, [0, 1], 4, "no argument for binding 2"),
        (DOUBLE, [0, 0, b"1234"], 4, "cannot be the same memory"),
        (DOUBLE, [0, 2, b"1234"], 4, "binding 1 must be a buffer"),
        (DOUBLE, [0, 1, np.array([4])], 4, "32 bits wide"),
        (DOUBLE, [0, 1, b"1234"], 1 << 30, "workgroups"),
        (
            DOUBLE.replace("count: i32", "big: array<vec4i, 9>").replace("< count", "< big[8].x"),
            [0, 1, b"1"],
            4,
            "size",
        ),
        (DOUBLE.replace("2 * x", "2.0 * x"), [0, 1, b"1234"], 4, r"2\.0 \* x"),
        (DOUBLE.replace("@group(0) var<uniform>", "@group(1) var<uniform>"), [], 4, "group"),
    ],
)
def test_a_wrong_shader_node_is_an_error(context, source, args, size, message):
    graph = ComputeGraph(context=context)
    for storage in (BUFFER, BUFFER, TEXTURE_3D):
        graph.add_tensor([4], "int32", storage)
    with pytest.raises(wgvk.Error, match=message):
        graph.execute_nodes.append(ShaderNode(graph, source, args, [size]))
        run(graph)


def test_a_registered_kernel_stands_in_for_a_torch_custom_operator():
    @torch.library.custom_op("tests::differences", mutates_args=())
    def in_torch(x: torch.Tensor, gain: float) -> torch.Tensor:
        return gain * x.diff()

    in_torch.register_fake(lambda x, gain: x.new_empty(x.shape[0], x.shape[1] - 1))
    model = wgvk.compile(Function(lambda x: in_torch(x, 3.0) + 1), (randn(4, 6),))
    assert_matches(model(randn(4, 6)), 3 * randn(4, 6).diff() + 1)
    assert launches(model) == ["differences"]


COUNTING = "var sum = 0.0; for (var k = 0; k < i32({count}); k++) {{ sum = sum * 0.5 + f32(k); }}"


@pytest.mark.parametrize("whole", [False, True])
def test_a_long_loop_finishes_or_raises(whole):
    graph = ComputeGraph()
    x = graph.add_input_tensor([1], "float32", BUFFER)
    y = graph.add_tensor_like(x.value)
    if whole:
        source = f"""@group(0) @binding(0) var<storage, read_write> y: array<f32>;
            @group(0) @binding(2) var<storage, read> x: array<f32>;
            @workgroup_size(1) /* @compute */ @compute
            fn main(@builtin(global_invocation_id) id: vec3<u32>) {{
                {COUNTING.format(count="x[id.x]")} y[0] = sum;
            }}"""
        graph.execute_nodes.append(ShaderNode(graph, source, {0: y, 2: x.value}, [1]))
    else:
        body = COUNTING.format(count="x_load(0u)")
        source = f"fn run(group: u32, local: u32) {{ {body} out_store(0u, sum); }}"
        graph.add_op(
            lambda x: wgvk.kernel(source, {"x": x}, [1], x.dtype, workgroup=1), [x.value, y]
        )
    out = graph.set_output_tensor(y)
    graph.prepare()
    for count in (100_000, 60_000):
        graph.copy_into_staging(x.staging, np.float32([count]))
        try:
            graph.execute()
        except wgvk.Error as error:
            assert count > 65_535 and "cut the loops" in str(error)
        else:
            assert graph.copy_from_staging(out)[0] == 2 * (count - 2)
