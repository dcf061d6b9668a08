"""Seeded random GLSL expressions, translated and run, against NumPy."""

import operator
import random

import numpy as np
import pytest

import wgvk
from tests.raw import run
from tests.support import BUFFER

pytestmark = pytest.mark.usefixtures("shader_tools")

COUNT, EXPRESSIONS = 256, 24
INTEGERS = {
    "int": "i4",
    "uint": "u4",
    "int8_t": "i1",
    "uint8_t": "u1",
    "int16_t": "i2",
    "uint16_t": "u2",
}
VECTORS = {"int": "ivec4", "uint": "uvec4", "int8_t": "i8vec4", "uint8_t": "u8vec4"}
VECTORS |= {"int16_t": "i16vec4", "uint16_t": "u16vec4", "float": "vec4", "float16_t": "f16vec4"}
HEADER = """#version 450
#extension GL_EXT_shader_explicit_arithmetic_types : require
#extension GL_EXT_integer_dot_product : require
layout(local_size_x = 64) in;
"""


def run_glsl(context, source, inputs, dtype, count, invocations=COUNT):
    """Binding 0 is the result. The others are the inputs' bytes."""
    graph = wgvk.ComputeGraph(context=context)
    y = graph.add_tensor([count * np.dtype(dtype).itemsize], "uint8", BUFFER)
    wgsl = wgvk.translate_glsl(HEADER + source)
    arguments = [y, *(x.tobytes() for x in inputs)]
    graph.execute_nodes.append(wgvk.ShaderNode(graph, wgsl, arguments, [invocations]))
    out = graph.set_output_tensor(y)
    run(graph, {})
    return graph.copy_from_staging(out).view(dtype)


def check(context, kind, dtype, inputs, expressions, is_vector, compare):
    """Each expression is its text in the variables a, b and c, and its value."""
    type, count = (VECTORS[kind], COUNT // 4) if is_vector else (kind, COUNT)
    stores = "\n".join(f"y[{k * count} + i] = {text};" for k, (text, _) in enumerate(expressions))
    source = f"""#define T {type}
        layout(binding = 0, std430) writeonly buffer Y {{ T y[]; }};
        layout(binding = 1, std430) readonly buffer X {{ T x[]; }};
        void main() {{
          uint i = gl_GlobalInvocationID.x;
          T a = x[i], b = x[{count} + i], c = x[{2 * count} + i];
          {stores}
        }}"""
    got = run_glsl(context, source, [inputs], dtype, COUNT * len(expressions), count)
    for row, (text, want) in zip(got.reshape(-1, COUNT), expressions, strict=True):
        compare(row, want, err_msg=text)


def integer_expression(rng, kind, variables, is_vector, depth, leaves="abc"):
    """No operator takes only constants, which glslang 12 folds wrongly for the small types."""
    dtype = variables["a"].dtype
    info, bits = np.iinfo(dtype), 8 * dtype.itemsize
    if not depth:
        name = rng.choice(leaves)
        number = rng.choice([0, 1, 7, info.max, info.min + 1])
        return (
            (f"T({number}{'u' * (number > 2**31)})", np.full(COUNT, number, dtype))
            if name == "#"
            else (name, variables[name])
        )
    (x, a), (y, b) = (
        integer_expression(rng, kind, variables, is_vector, depth - 1, x) for x in ("abc", "abc#")
    )
    shift, divisor = rng.randrange(bits), rng.choice([3, 7, 100, 1000, 12345]) % info.max or 5
    positive = f"({y} & T({info.max >> 1})) + T(1)", (b & (info.max >> 1)) + dtype.type(1)
    other = rng.choice(list(INTEGERS))
    cast = VECTORS[other] if is_vector else other
    less = f"lessThan({x}, {y})" if is_vector else f"{x} < {y}"

    def quotient(a, b):
        return (np.sign(a.astype("i8")) * (abs(a.astype("i8")) // b)).astype(dtype)

    forms = [
        *(
            (f"{x} {symbol} {y}", getattr(operator, name)(a, b))
            for symbol, name in zip(
                "+-*&|^", ["add", "sub", "mul", "and_", "or_", "xor"], strict=True
            )
        ),
        (f"{x} / ({positive[0]})", quotient(a, positive[1])),
        (f"{x} % ({positive[0]})", a % positive[1]),
        (f"{x} / {kind}({divisor})", quotient(a, divisor)),
        (f"{x} % {kind}({divisor})", a % dtype.type(divisor)),
        (f"{x} << {shift}", a << dtype.type(shift)),
        (f"{x} >> {shift}", a >> dtype.type(shift)),
        (f"~{x}", ~a),
        (f"-{x}", dtype.type(0) - a),
        (f"min({x}, {y})", np.minimum(a, b)),
        (f"max({x}, {y})", np.maximum(a, b)),
        (f"mix({x}, {y} + T(1), {less})", np.where(a < b, b + dtype.type(1), a)),
        (f"T({cast}({x}) >> 1)", (a.astype(INTEGERS[other]) >> 1).astype(dtype)),
    ]
    if bits == 32:
        unsigned = a.view("u4").tolist()
        forms += [
            (f"bitCount({x})", np.array([n.bit_count() for n in unsigned], dtype)),
            (
                f"findLSB({x})",
                np.array([(n & -n).bit_length() - 1 for n in unsigned]).astype(dtype),
            ),
            (
                f"findMSB({x})",
                np.array([max(n, ~n).bit_length() - 1 for n in a.tolist()]).astype(dtype),
            ),
            (f"bitfieldExtract({x}, 3, 9)", a << dtype.type(20) >> dtype.type(23)),
        ]
    text, value = rng.choice(forms)
    return f"T({text})", value


@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize("kind", INTEGERS)
def test_integer_expressions(context, kind, is_vector):
    rng, dtype = random.Random(f"{kind}{is_vector}"), np.dtype(INTEGERS[kind])
    info = np.iinfo(dtype)
    inputs = np.random.default_rng(1).integers(info.min, info.max, (3, COUNT), dtype, endpoint=True)
    inputs[:, :5] = [info.min, info.max, 0, 1, min(20_000_999, info.max - 1)]
    variables = dict(zip("abc", inputs, strict=True))
    with np.errstate(all="ignore"):
        expressions = [
            integer_expression(rng, kind, variables, is_vector, 1 + k % 3)
            for k in range(3 * EXPRESSIONS)
        ]
    check(context, kind, dtype, inputs, expressions, is_vector, np.testing.assert_array_equal)


def float_expression(rng, variables, is_vector, depth):
    """The data are small multiples of a quarter, so that any order of operations is exact."""
    if not depth:
        return (name := rng.choice("abc")), variables[name]
    (x, a), (y, b) = (float_expression(rng, variables, is_vector, depth - 1) for _ in "xy")
    differs = f"notEqual({x}, {y})" if is_vector else f"{x} != {y}"
    forms = [
        (f"{x} + {y}", a + b),
        (f"{x} - {y}", a - b),
        (f"{x} * trunc(clamp({y}, T(-2), T(2)))", a * np.trunc(b.clip(-2, 2))),
        (f"mod({x}, T(2))", a % 2),
        (f"floor({x})", np.floor(a)),
        (f"ceil({x})", np.ceil(a)),
        (f"roundEven({x})", np.round(a)),
        (f"fract({x})", a - np.floor(a)),
        (f"sign({x}) - abs({y})", np.sign(a) - abs(b)),
        (f"step({x}, {y})", a <= b),
        (f"max({x}, T(-1.0 / 0.0))", a),
        (f"min(T(1.0 / 0.0), {y})", b),
        (f"mix({x}, T(3), {differs})", np.where(a != b, 3, a)),
        (f"T({'ivec4' if is_vector else 'int'}({x}) % 3)", np.trunc(a) % 3),
    ]
    text, value = rng.choice(forms)
    return f"T({text})", value.astype(a.dtype)


@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize(("kind", "dtype"), [("float", "f4"), ("float16_t", "f2")])
def test_float_expressions(context, kind, dtype, is_vector):
    if dtype == "f2" and "shader-f16" not in context.traits.features:
        pytest.skip("float16_t needs shader-f16")
    rng = random.Random(f"{kind}{is_vector}")
    inputs = (np.random.default_rng(2).integers(-40, 40, (3, COUNT)) / 4).astype(dtype)
    variables = dict(zip("abc", inputs, strict=True))
    expressions = [
        float_expression(rng, variables, is_vector, 1 + k % 3) for k in range(2 * EXPRESSIONS)
    ]
    check(context, kind, dtype, inputs, expressions, is_vector, np.testing.assert_array_equal)


def test_infinity_and_nan(context):
    inputs = np.resize(np.float32([np.nan, np.inf, -np.inf, 1, 0, -2, 3e38]), (3, COUNT))
    a, b, _ = inputs
    expressions = [
        ("T(isnan(a)) + 2 * T(isinf(a))", np.isnan(a) + 2 * np.isinf(a)),
        ("T(a != b)", a != b),
        ("a > 0 ? 1.0 / 0.0 : 0.0 / 0.0", np.where(a > 0, np.inf, np.nan)),
        ("vec3(2, -1.0 / 0.0, 1.0 / 0.0)[i % 3]", np.resize([2, -np.inf, np.inf], COUNT)),
        ("i > 999 ? T(int(i) / 0 + (1 << int(i)) + (int(i) << 40)) : 1", np.ones(COUNT)),
    ]
    check(context, "float", "f4", inputs, expressions, False, np.testing.assert_array_equal)


def test_dot_products_packing_and_double_words(context):
    inputs = np.random.default_rng(3).integers(-(2**31), 2**31, (3, COUNT)).astype("i4")
    inputs[2, :8] = [2**31 - 1, -(2**31)] * 4
    a, b, c = inputs.astype("i8")
    (sa, sb), (ua, ub) = (
        inputs[:2].view(kind).reshape(2, -1, 4).astype("i8") for kind in ("i1", "u1")
    )
    wide = (a % 2**32).astype("u8") * (b % 2**32).astype("u8")
    expressions = [
        ("dotPacked4x8EXT(a, b)", (sa * sb).sum(1)),
        ("dotPacked4x8EXT(uint(a), b)", (ua * sb).sum(1)),
        ("T(dotPacked4x8EXT(uint(a), uint(b)))", (ua * ub).sum(1)),
        ("dotPacked4x8AccSatEXT(a, b, c)", ((sa * sb).sum(1) + c).clip(-(2**31), 2**31 - 1)),
        ("dotEXT(unpack8(a), unpack8(b))", (sa * sb).sum(1)),
        ("pack32(unpack8(a).wzyx)", inputs[0].byteswap()),
        ("T(unpack16(a).y)", a >> 16),
        (
            "0; { uint carry; uaddCarry(a, b, carry); y[7 * 256 + i] = T(carry); }",
            (a % 2**32 + b % 2**32) >> 32,
        ),
        (
            "0; { uint high, low; umulExtended(a, b, high, low); y[8 * 256 + i] = T(high); }",
            wide >> np.uint64(32),
        ),
        (
            "0; { int high, low; imulExtended(a, b, high, low); y[9 * 256 + i] = high; }",
            a * b >> 32,
        ),
    ]
    expressions = [(text, value.astype("i4")) for text, value in expressions]
    check(context, "int", "i4", inputs, expressions, False, np.testing.assert_array_equal)


def test_blocks_of_mixed_small_types(context):
    fields = [("flag", "u1"), ("short", "i2"), ("gain", "f4"), ("bytes", "i1", 3)]
    rows = np.zeros(COUNT, np.dtype(fields, align=True))
    rows.view("u1")[:] = np.random.default_rng(4).integers(0, 256, rows.nbytes)
    rows["gain"] = np.arange(COUNT) / 2
    source = """struct Row { uint8_t flag; int16_t short_; float gain; int8_t bytes[3]; };
        layout(binding = 0, std430) buffer Y { Row y[]; };
        layout(binding = 1, std430) readonly buffer X { Row x[]; };
        layout(binding = 2) uniform U { u16vec3 steps; };
        void main() {
          uint i = gl_GlobalInvocationID.x;
          y[i] = x[i ^ 1];
          y[i].bytes[i % 3] += int8_t(steps.z);
          y[i].gain *= float(y.length() >= 256);
        }"""
    got = run_glsl(context, source, [rows, np.uint16([1, 2, 300, 0])], rows.dtype, COUNT)
    want = rows[np.arange(COUNT) ^ 1]
    want["bytes"][np.arange(COUNT), np.arange(COUNT) % 3] += np.int8(44)
    for name, *_ in fields:
        np.testing.assert_array_equal(got[name], want[name])
