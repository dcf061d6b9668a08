// As functions, these two take values that WGSL refuses in a constant expression.
fn float_from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn signed(bits: u32) -> i32 { return bitcast<i32>(bits); }

// Only `.x` is ever used, because lavapipe folds the `.y` of a constant to 0.
fn half_value(bits: u32) -> f32 { return unpack2x16float(bits).x; }

// Both round to nearest even, as PyTorch does. A texture store alone may truncate.
fn round_to_float16(v: vec4f) -> vec4f {
    let low = pack2x16float(v.xy);
    let high = pack2x16float(v.zw);
    return vec4f(half_value(low), half_value(low >> 16u), half_value(high), half_value(high >> 16u));
}
fn round_to_bfloat16(v: vec4f) -> vec4f {
    let bits = bitcast<vec4u>(v);
    let rounded = bits + vec4(0x7fffu) + ((bits >> vec4(16u)) & vec4(1u));
    let is_nan = (bits & vec4(0x7fffffffu)) > vec4(0x7f800000u);
    let quiet = select(bits | vec4(0x400000u), bits, (bits & vec4(0x7f0000u)) != vec4(0u));
    return bitcast<vec4f>(select(rounded, quiet, is_nan) & vec4(0xffff0000u));
}
