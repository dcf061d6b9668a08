// As functions, these two take values that WGSL refuses in a constant expression.
fn float_from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn signed(bits: u32) -> i32 { return bitcast<i32>(bits); }

// Both round to nearest even, as PyTorch does. A texture store alone may truncate.
fn round_to_float16(v: vec4f) -> vec4f {
    return vec4f(unpack2x16float(pack2x16float(v.xy)), unpack2x16float(pack2x16float(v.zw)));
}
fn round_to_bfloat16(v: vec4f) -> vec4f {
    let bits = bitcast<vec4u>(v);
    let rounded = bits + vec4(0x7fffu) + ((bits >> vec4(16u)) & vec4(1u));
    let is_nan = (bits & vec4(0x7fffffffu)) > vec4(0x7f800000u);
    let quiet = select(bits | vec4(0x400000u), bits, (bits & vec4(0x7f0000u)) != vec4(0u));
    return bitcast<vec4f>(select(rounded, quiet, is_nan) & vec4(0xffff0000u));
}
