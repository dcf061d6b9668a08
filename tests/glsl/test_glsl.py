import shutil
from pathlib import Path

import numpy as np
import pytest

import wgvk
from tests.raw import assert_same_bits, random_elements, read_texels, run
from tests.support import BUFFER, CHANNELS, TEXTURE_3D
from wgvk import ComputeGraph, ScalarType, ShaderNode
from wgvk.cli.main import main

pytestmark = pytest.mark.usefixtures("shader_tools")

STAGING = Path(__file__).parent / "glsl" / "staging.glsl"
FLOATS = {"FORMAT": "rgba32f", "IMAGE": "image3D", "SCALAR": "float", "VECTOR": "vec4"}
INTS = {"FORMAT": "rgba32i", "IMAGE": "iimage3D", "SCALAR": "int", "VECTOR": "ivec4"}

SCALE = """/* A comment may come before the version. #version 330 */
#version 450
#extension GL_EXT_control_flow_attributes : require
layout(binding = 2) uniform highp sampler3D t_in;
layout(binding = 5) buffer restrict writeonly Sums { float sums[]; };
layout(binding = 6) uniform Shift { int shift; };
layout(push_constant) uniform Block { float weights[4]; } block;
layout(local_size_x = 8, local_size_x_id = 0) in;
layout(constant_id = 3) const bool doubles = false;
layout(constant_id = 4)
const float scale = 1.0;
shared float partial[gl_WorkGroupSize.x];

float weigh(vec4 texel) {
  float sum = 0;
  [[unroll]] for (int i = 0; i < 4; ++i) {
    sum += isnan(texel[i]) || any(isinf(texel)) ? 0 : texel[i] * block.weights[i];
  }
  return sum;
}

void main() {
  const uint x = gl_LocalInvocationID.x;
  partial[x] = weigh(texelFetch(t_in, ivec3(x, 0, 0), 0));
  memoryBarrierShared();
  barrier();
  sums[x] = partial[gl_WorkGroupSize.x - 1 - x] * (doubles ? 2 * scale : scale) + shift;
}
"""


@pytest.mark.parametrize(("dtype", "defines"), [(ScalarType.Float, FLOATS), (ScalarType.Int, INTS)])
def test_a_translated_staging_shader_gives_the_built_in_kernels_bits(context, dtype, defines):
    wgsl = wgvk.translate_glsl(STAGING, defines=defines, constants={3: 2}, local_size=(4, 2, 2))
    graph = ComputeGraph(context=context)
    built_in = graph.add_input_tensor([3, 10, 9, 11], dtype, TEXTURE_3D, CHANNELS)
    ours = graph.add_tensor_like(built_in.value)
    args = {0: ours, 1: built_in.staging, 3: wgvk.sizes_ubo(ours), 4: wgvk.logical_limits_ubo(ours)}

    def resize(graph, args, resize_args):
        graph.get_tensor(ours).virtual_resize(graph.sizes_of(built_in.value))

    graph.execute_nodes.append(
        ShaderNode(graph, wgsl, args, lambda g: g.logical_limits_of(ours), resize)
    )
    graph.prepare()
    for sizes in ([3, 10, 9, 11], [2, 5, 3, 7], [3, 7, 2, 2]):
        graph.resize_input(0, sizes)
        graph.propagate_resize()
        graph.copy_into_staging(built_in.staging, random_elements(sizes, dtype))
        graph.execute()
        assert_same_bits(*(read_texels(graph.get_tensor(ref)) for ref in (ours, built_in.value)))


def test_samplers_constants_and_push_constants(context):
    wgsl = wgvk.translate_glsl(SCALE, constants={"doubles": True, 4: 0.25, 0: 16})
    graph, weights = ComputeGraph(context=context), np.float32([1, 2, 3, 4])
    x = graph.add_input_tensor([4, 1, 16], "float32", TEXTURE_3D, CHANNELS)
    y, shift = graph.add_tensor([16], "float32", BUFFER), graph.add_symint(0)
    graph.execute_nodes.append(
        ShaderNode(graph, wgsl, {2: x.value, 5: y, 6: shift, 7: weights}, [16])
    )
    out, data = graph.set_output_tensor(y), np.arange(64, dtype=np.float32).reshape(4, 1, 16)
    for value in (0, -7):
        graph.set_symint(shift, value)
        run(graph, {x.staging: data})
        np.testing.assert_array_equal(
            graph.copy_from_staging(out), (weights @ data[:, 0])[::-1] / 2 + value
        )
    assert "@workgroup_size(8, 1, 1)" in wgvk.translate_glsl(SCALE)


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        ("? 0 : texel[i]", "? 0 : texle[i]", ValueError, r"<shader>:17: 'texle'.*\n.*texle"),
        (
            "texelFetch(t_in, ivec3(x, 0, 0), 0)",
            "texture(t_in, vec3(0))",
            NotImplementedError,
            ":24: .*samplers",
        ),
        (
            "  return sum;",
            "  sum = float(packDouble2x32(uvec2(sum)));\n  return sum;",
            NotImplementedError,
            ":19: WGSL cannot",
        ),
        (
            "+ shift;",
            "+ shift;\n  sums[0] = float(unpackDouble2x32(double(shift)).x);\n  sums[1] = 0;",
            NotImplementedError,
            ":28: WGSL cannot.*\n.*unpackDouble",
        ),
        (
            "layout(binding = 6)",
            "layout(binding = 9) uniform textureBuffer texels;\nlayout(binding = 6)",
            NotImplementedError,
            ":6: WGSL cannot.*\n.*textureBuffer",
        ),
        (
            "#extension GL_EXT_control_flow_attributes",
            "#extension GL_NONE_such",
            NotImplementedError,
            "<shader>:3: .*GL_NONE_such",
        ),
        ("#version 450", "", ValueError, "no #version"),
        ("shared float", '#include "absent.h"\nshared float', ValueError, "<shader>:12.*absent.h"),
    ],
)
def test_a_refusal_gives_the_line(old, new, error, message):
    with pytest.raises(error, match=message) as caught:
        wgvk.translate_glsl(SCALE.replace(old, new))
    assert isinstance(caught.value, wgvk.Error)


def test_an_error_in_an_included_file_names_that_file(tmp_path):
    (tmp_path / "broken.h").write_text("\n\nint f() { return nothing; }\n")
    with pytest.raises(wgvk.Error, match=r"broken\.h:3: 'nothing'"):
        wgvk.translate_glsl(
            '#version 450\n#include "broken.h"\nvoid main() {}', include_dirs=[tmp_path]
        )


def test_wrong_options():
    with pytest.raises(wgvk.Error, match="no specialization constant 9"):
        wgvk.translate_glsl(SCALE, constants={9: 1})
    with pytest.raises(wgvk.Error, match="finite number"):
        wgvk.translate_glsl(SCALE, constants={4: "1); int x = (2"})


def test_the_command_takes_files_as_windows_saves_them(tmp_path, capsys):
    folder = tmp_path / "my shäders"
    folder.mkdir()
    for source in STAGING.parent.iterdir():
        (folder / source.name).write_text(source.read_text(), "utf-8-sig", newline="\r\n")
    options = [*(f"-D{key}={value}" for key, value in FLOATS.items()), "-c", "packed_dim=2"]
    assert (
        main(["translate", str(folder / STAGING.name), "-o", str(folder / "k.wgsl"), *options]) == 0
    )
    want = wgvk.translate_glsl(STAGING, defines=FLOATS, constants={3: 2})
    assert (folder / "k.wgsl").read_text() == want
    assert main(["translate", str(folder / "absent.glsl")]) == 1
    assert "absent.glsl" in capsys.readouterr().err


def test_a_missing_tool_is_named_with_its_install_command(tmp_path, monkeypatch):
    glslang = shutil.which("glslangValidator")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(wgvk.Error, match="apt install glslang-tools"):
        wgvk.translate_glsl(SCALE)
    (tmp_path / "glslangValidator").symlink_to(glslang)
    with pytest.raises(wgvk.Error, match="cargo install naga-cli"):
        wgvk.translate_glsl(SCALE)


def reading(block, expression):
    return f"""#version 450
layout(binding = 0) writeonly buffer Y {{ float y[]; }};
{block};
layout(local_size_x = 1) in;
void main() {{
  y[0] = {expression};
}}"""


@pytest.mark.parametrize(
    ("block", "expression", "word"),
    [
        ("layout(push_constant) uniform U { layout(offset = 16) float b; }", "b", 4),
        ("layout(binding = 1) uniform U { float a; layout(offset = 20) float b; }", "b", 5),
        ("layout(std140, binding = 1) buffer U { float b[]; }", "b[1]", 4),
        ("layout(binding = 1) uniform U { float a; float b[3]; }", "b[2]", 12),
        ("layout(row_major, binding = 1) uniform U { mat4 b; }", "b[0][1]", 4),
        ("layout(row_major, binding = 1) uniform U { mat2x3 b[2]; }", "transpose(b[1])[2].y", 21),
    ],
)
def test_a_layout_that_wgsl_lacks_is_kept(context, block, expression, word):
    graph = ComputeGraph(context=context)
    y, wgsl = (
        graph.add_tensor([1], "float32", BUFFER),
        wgvk.translate_glsl(reading(block, expression)),
    )
    graph.execute_nodes.append(ShaderNode(graph, wgsl, [y, np.arange(32, dtype="f")], [1]))
    out = graph.set_output_tensor(y)
    run(graph, {})
    assert graph.copy_from_staging(out).item() == word


def test_layouts_and_read_only_blocks_are_kept(context):
    blocks = """layout(binding = 1) readonly buffer A { float a; vec3 b; float c; vec2 d[]; };
layout(binding = 2) uniform B { int e; vec4 f[2]; }"""
    wgsl = wgvk.translate_glsl(reading(blocks, "b.y + 100 * c + 10000 * d[1].x + 1000000 * f[0].z"))
    graph = ComputeGraph(context=context)
    x, y = (graph.add_tensor([n], "float32", BUFFER) for n in (12, 1))
    staging = graph.set_input_tensor(x)
    graph.execute_nodes.append(ShaderNode(graph, wgsl, [y, x, x], [1]))
    out = graph.set_output_tensor(y)
    run(graph, {staging: np.arange(12, dtype=np.float32)})
    assert graph.copy_from_staging(out).item() == 6_10_07_05


def test_a_version_in_a_comment_is_none():
    source = "/*\n#version 330\n*/\n#version 450\nlayout(local_size_x = 3) in;\nvoid main() {}"
    assert "@workgroup_size(3, 1, 1)" in wgvk.translate_glsl(source)


@pytest.mark.parametrize("layout", list(wgvk.GPUMemoryLayout))
def test_metadata_and_layout_constants_locate_each_element(context, layout):
    """The shader packs a strided buffer into an fp16 texture, which must round."""
    source = """#version 450
        layout(binding = 0, rgba16f) uniform writeonly image3D image;
        layout(binding = 1) readonly buffer X { float x[]; };
        layout(binding = 2) uniform To { ivec4 sizes; ivec3 limits; ivec4 axes; int packed_dim; };
        layout(binding = 3) uniform From { uvec4 extents[2], order[2], strides[2]; uvec2 totals; };
        layout(constant_id = 3) const int from_layout = 0;
        layout(constant_id = 4) const int to_layout = 0;
        layout(local_size_x = 1) in;
        void main() {
          ivec3 texel = ivec3(gl_GlobalInvocationID);
          int depth = limits.z / sizes.w, block = to_layout >> 24 & 15;
          ivec4 index = ivec4(texel.xy, texel.z % depth, texel.z / depth);
          index[packed_dim] *= block;
          vec4 value = vec4(0);
          bool is_sound = totals.x == 4 && order[0].x == (from_layout & 15) && extents[1].x == 1;
          for (int k = 0; is_sound && k < block && index[packed_dim] < sizes[packed_dim]; k++) {
            uvec4 steps = uvec4(index) * strides[0];
            value[k] = x[steps.x + steps.y + steps.z + steps.w];
            index[packed_dim]++;
          }
          imageStore(image, texel, value);
        }"""
    graph, data = ComputeGraph(context=context), random_elements([2, 5, 3, 7], ScalarType.Float)
    x = graph.add_input_tensor(data.shape, "float32", BUFFER, layout)
    y = graph.add_tensor(data.shape, "float16", TEXTURE_3D, layout)
    constants = {
        3 + at: graph.get_tensor(ref).layout_constant for at, ref in enumerate([x.value, y])
    }
    args = [y, x.value, wgvk.meta_ubo(y), wgvk.meta_ubo(x.value)]
    wgsl = wgvk.translate_glsl(source, constants=constants)
    graph.execute_nodes.append(ShaderNode(graph, wgsl, args, graph.logical_limits_of(y)))
    out, data = graph.set_output_tensor(y), np.nan_to_num(data).clip(-9, 9) / np.float32(3)
    run(graph, {x.staging: data})
    np.testing.assert_array_equal(graph.copy_from_staging(out), data.astype(np.float16))


def test_the_command_translates_a_folder_and_lists_what_failed(tmp_path, capsys):
    (tmp_path / "in" / "sub").mkdir(parents=True)
    for name, text in {
        "a.glsl": SCALE,
        "sub/b.comp": SCALE,
        "bad.glsl": SCALE + "?",
        "c.h": "?",
    }.items():
        (tmp_path / "in" / name).write_text(text)
    assert main(["translate", str(tmp_path / "in"), "-o", str(tmp_path / "out")]) == 1
    printed = capsys.readouterr()
    assert "Translated 2 of 3" in printed.out and "bad.glsl:29" in printed.err
    for name in ("a.wgsl", "sub/b.wgsl"):
        assert (tmp_path / "out" / name).read_text() == wgvk.translate_glsl(SCALE)
    for arguments, complaint in ((["in"], "needs -o"), (["out", "-o", "in"], "no .glsl")):
        assert main(["translate", *(x if x == "-o" else str(tmp_path / x) for x in arguments)]) == 1
        assert complaint in capsys.readouterr().err
