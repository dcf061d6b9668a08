{# Between a half, held as a float32, and its 16 bits. The built-in conversions may flush a
subnormal, and change a NaN. #}

$$ block bits_of_half
fn {{ name }}(x: vec4f) -> vec4i {
    let bits = bitcast<vec4i>(x);
    let magnitude = bits & vec4(0x7fffffff);
    let finite = select((magnitude - 0x38000000) >> vec4(13u), vec4i(abs(x) * 16777216.0), magnitude < vec4(0x38800000));
    let special = (magnitude >> vec4(13u)) & vec4(0x7fff);
    return select(finite, special, magnitude >= vec4(0x7f800000)) | ((bits >> vec4(16u)) & vec4(0x8000));
}
$$ endblock

$$ block half_of_bits
fn {{ name }}(bits: vec4i) -> vec4f {
    let magnitude = bits & vec4(0x7fff);
    let bias = select(vec4(0x38000000), vec4(0x70000000), magnitude >= vec4(0x7c00));
    let subnormal = bitcast<vec4i>(vec4f(magnitude) * 5.9604644775390625e-8);
    let unsigned = select((magnitude << vec4(13u)) + bias, subnormal, magnitude < vec4(0x400));
    return bitcast<vec4f>(unsigned | ((bits >> vec4(15u)) << vec4(31u)));
}
$$ endblock

{# What to store as a half on SwiftShader, which makes NaN of infinity, and infinity of 65,520. #}
$$ block finite_half
fn {{ name }}(x: vec4f) -> vec4f {
    let rounded = round_to_float16(x);
    return select(rounded, sign(rounded) * 65520.0, abs(rounded) > vec4(65504.0));
}
$$ endblock
