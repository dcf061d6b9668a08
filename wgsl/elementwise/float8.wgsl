{# PyTorch's 8-bit floats, as their codes. e4m3fn has no infinity: it saturates, and its last
   code is NaN. #}
$$ block from_float8
fn {{ name }}(codes: vec4i, mantissa: u32) -> vec4f {
    let size = vec4u(codes) & vec4(127u);
    let bias = (64u >> mantissa) - 1u;
    let normal = (size << vec4(23u - mantissa)) + ((127u - bias) << 23u);
    let subnormal = bitcast<vec4u>(vec4f(size) * bitcast<f32>((128u - bias - mantissa) << 23u));
    var bits = select(normal, subnormal, size < vec4(1u << mantissa));
    bits = select(bits, vec4(0x7f800000u), (size == vec4(124u)) & vec4(mantissa == 2u));
    bits = select(bits, vec4(0x7fc00000u), size > vec4(select(126u, 124u, mantissa == 2u)));
    return bitcast<vec4f>(bits | ((vec4u(codes) >> vec4(7u)) << vec4(31u)));
}
$$ endblock

$$ block to_float8
fn {{ name }}(x: vec4f, mantissa: u32) -> vec4i {
    let bits = bitcast<vec4u>(x) & vec4(0x7fffffffu);
    let bias = (64u >> mantissa) - 1u;
    let dropped = vec4(23u - mantissa);
    let nearest = (bits + (0x3fffffu >> mantissa) + ((bits >> dropped) & vec4(1u))) >> dropped;
    let normal = min(nearest - ((127u - bias) << mantissa), vec4(select(126u, 124u, mantissa == 2u)));
    let subnormal = vec4u(round(abs(x) * bitcast<f32>((126u + bias + mantissa) << 23u)));
    let size = select(normal, subnormal, bits < vec4((128u - bias) << 23u));
    let sign = (bitcast<vec4u>(x) >> vec4(31u)) << vec4(7u);
    return vec4i(select(size, vec4(127u), bits > vec4(0x7f800000u)) | sign);
}
$$ endblock
