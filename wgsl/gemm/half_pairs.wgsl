{# Pairs of fp16 values, each in a u32. Pairs lie along k, so that a product needs no swizzle. #}
fn pair_within(low: vec4f, high: vec4f) -> vec4u {
    return pair_between(vec4(low.xz, high.xz), vec4(low.yw, high.yw));
}

fn pair_between(even: vec4f, odd: vec4f) -> vec4u {
    return vec4({$ for c in "xyzw" $}pack2x16float(vec2(even.{{ c }}, odd.{{ c }})), {$ endfor $});
}

// naga has no bitcast between types of different widths. Drivers drop these conversions.
fn as_halves(pair: u32) -> vec2h {
    return vec2h(unpack2x16float(pair));
}

fn add_products(a: u32, b: vec4u, sums: mat4x2h) -> mat4x2h {
    return mat4x2h(
$$ for c in range(4)
        fma(as_halves(a), as_halves(b[{{ c }}]), sums[{{ c }}]),
$$ endfor
    );
}

fn widen(sums: mat4x2h) -> vec4f {
    return vec4f({$ for c in range(4) $}f32(sums[{{ c }}].x + sums[{{ c }}].y), {$ endfor $});
}

// Whether the magnitudes of a row's sums add up to a finite number of at least 2^-8.
fn is_in_range(magnitudes: vec4f) -> bool {
    return (bitcast<u32>(dot(magnitudes, vec4(1.0))) & 0x7fffffffu) - 0x3b800000u < 0x44000000u;
}
