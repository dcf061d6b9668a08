// As functions, these two take values that WGSL refuses in a constant expression.
fn float_from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn signed(bits: u32) -> i32 { return bitcast<i32>(bits); }

$$ include "access/rounding.wgsl"
