{# NaN, infinity and signs, which WGSL leaves to the driver.

No block in this folder loops: it may be fused into a kernel that has spent its loop budget. #}

{# x, of which the compiler knows nothing: not how it was computed, nor what it cannot be. #}
$$ block fence
fn {{ name }}(x: {{ V }}) -> {{ V }} {
$$ if T == "f64"
    return select(x, {{ V }}(f64(wgvk_zero)) - x, wgvk_zero != 0u);
$$ else
    return bitcast<vec4f>(bitcast<vec4u>(x) + wgvk_zero);
$$ endif
}
$$ endblock

{# Compilers may assume that no NaN occurs, so only the bits can tell. #}
$$ block is_nan
fn {{ name }}(x: {{ V }}) -> vec4<bool> {
$$ if T in ("f32", "f64")
    return (bitcast<vec4u>(vec4f(x)) & vec4(0x7fffffffu)) > vec4(0x7f800000u);
$$ else
    return vec4(false);
$$ endif
}
$$ endblock

$$ block is_infinite
fn {{ name }}(x: {{ V }}) -> vec4<bool> {
$$ if T == "f32"
    return (bitcast<vec4u>(x) & vec4(0x7fffffffu)) == vec4(0x7f800000u);
$$ elif T == "f64"
    return abs(x) > {{ V }}(1.7976931348623157e308lf);
$$ else
    return vec4(false);
$$ endif
}
$$ endblock

$$ block is_finite
fn {{ name }}(x: {{ V }}) -> vec4<bool> {
$$ if T == "f32"
    return (bitcast<vec4u>(x) & vec4(0x7fffffffu)) < vec4(0x7f800000u);
$$ else
    return !({{ fn.basic.is_nan }}(x) | {{ fn.basic.is_infinite }}(x));
$$ endif
}
$$ endblock

$$ block nan
fn {{ name }}() -> {{ V }} {
    return {{ V }}({{ T }}(float_from_bits(0x7fc00000u)));
}
$$ endblock

$$ block infinity
fn {{ name }}() -> {{ V }} {
    return {{ V }}({{ T }}(float_from_bits(0x7f800000u)));
}
$$ endblock

{# Unlike x < 0, this is true of -0.0. #}
$$ block sign_bit
fn {{ name }}(x: {{ V }}) -> vec4<bool> {
    return bitcast<vec4i>(vec4f(x)) < vec4(0);
}
$$ endblock

$$ block copy_sign
fn {{ name }}(magnitude: {{ V }}, sign: {{ V }}) -> {{ V }} {
$$ if T == "f64"
    return select(magnitude, -magnitude, {{ fn.basic.sign_bit }}(magnitude) != {{ fn.basic.sign_bit }}(sign));
$$ else
    return bitcast<vec4f>(
        (bitcast<vec4u>(magnitude) & vec4(0x7fffffffu)) | (bitcast<vec4u>(sign) & vec4(0x80000000u))
    );
$$ endif
}
$$ endblock

{# In float64, Mesa 26's `trunc` keeps fractions and its `round` takes ties away from zero. #}
$$ block truncate
fn {{ name }}(x: {{ V }}) -> {{ V }} {
$$ if T == "f64"
    return select(floor(x), ceil(x), x < {{ V }}());
$$ else
    return trunc(x);
$$ endif
}
$$ endblock

$$ block nearest
fn {{ name }}(x: {{ V }}) -> {{ V }} {
$$ if T == "f64"
    let below = floor(x);
    let is_odd = floor(0.5 * below) < 0.5 * below;
    let half = {{ V }}(0.5);
    return select(below, ceil(x), (x - below > half) | ((x - below == half) & is_odd));
$$ else
    return round(x);
$$ endif
}
$$ endblock

{# A normal |x| is mantissa(x) * 2^(exponent(x) - 150). #}
$$ block mantissa
fn {{ name }}(x: vec4f) -> vec4i {
    return (bitcast<vec4i>(x) & vec4(0x7fffff)) | vec4(0x800000);
}
$$ endblock

$$ block exponent
fn {{ name }}(x: vec4f) -> vec4i {
    return (bitcast<vec4i>(x) >> vec4(23u)) & vec4(255);
}
$$ endblock

$$ block maximum
fn {{ name }}(a: {{ V }}, b: {{ V }}) -> {{ V }} {
$$ if T == "bool"
    return a | b;
$$ else
    return select(select(max(a, b), b, {{ fn.basic.is_nan }}(b)), a, {{ fn.basic.is_nan }}(a));
$$ endif
}
$$ endblock

$$ block minimum
fn {{ name }}(a: {{ V }}, b: {{ V }}) -> {{ V }} {
$$ if T == "bool"
    return a & b;
$$ else
    return select(select(min(a, b), b, {{ fn.basic.is_nan }}(b)), a, {{ fn.basic.is_nan }}(a));
$$ endif
}
$$ endblock

$$ block within_half_range
fn {{ name }}(x: vec4f) -> vec4f {
    let bits = bitcast<vec4u>(x) & vec4(0x7fffffffu);
    let is_beyond = any((bits >= vec4(0x477ff000u)) & (bits < vec4(0x7f800000u)));
    {{ fail(errors.HalfOverflowError, "a value is beyond 65,504, the largest half; compile without precision='fp16'", "is_beyond") }}
    return x;
}
$$ endblock

$$ block within_int32
fn {{ name }}(x: {{ V }}) -> {{ V }} {
    let high = vec4i(((x >> vec4(31u)) + {{ V }}(1)) >> vec4(1u));
    let is_beyond = any(high != vec4i());
    {{ fail(errors.OutOfRangeError, "an int64 value does not fit the int32 in which the model computes it", "is_beyond") }}
    return x;
}
$$ endblock

{# y, or x where that is NaN. SwiftShader's exp makes infinity of a NaN, as Vulkan lets it. #}
$$ block keeping_nan
fn {{ name }}(x: {{ V }}, y: {{ V }}) -> {{ V }} {
    return select(y, x, {{ fn.basic.is_nan }}(x));
}
$$ endblock
