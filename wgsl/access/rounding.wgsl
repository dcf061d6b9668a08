// Both round to nearest even, as PyTorch does, where a texture store and AMD's
// pack2x16float would truncate.
// They work on the bits because NVIDIA's compiler drops a conversion to half and back.
fn round_to_float16(v: vec4f) -> vec4f {
    let bits = bitcast<vec4u>(v) & vec4(0x7fffffffu);
    let normal = (bits + vec4(0xfffu) + ((bits >> vec4(13u)) & vec4(1u))) & vec4(0xffffe000u);
    let subnormal = bitcast<vec4u>(round(abs(v) * 16777216.0) * 5.9604644775390625e-8);
    let finite = select(normal, subnormal, bits < vec4(0x38800000u));
    let rounded = select(finite, max(bits, vec4(0x7f800000u)), bits >= vec4(0x477ff000u));
    return bitcast<vec4f>(rounded | (bitcast<vec4u>(v) & vec4(0x80000000u)));
}
fn round_to_bfloat16(v: vec4f) -> vec4f {
    let bits = bitcast<vec4u>(v);
    let rounded = bits + vec4(0x7fffu) + ((bits >> vec4(16u)) & vec4(1u));
    let is_nan = (bits & vec4(0x7fffffffu)) > vec4(0x7f800000u);
    let quiet = select(bits | vec4(0x400000u), bits, (bits & vec4(0x7f0000u)) != vec4(0u));
    return bitcast<vec4f>(select(rounded, quiet, is_nan) & vec4(0xffff0000u));
}
