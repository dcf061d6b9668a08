{# Quotients and remainders. GPUs divide floats to 2.5 ULP, and `%` inherits that error. #}

{# q, an estimate of a / b, corrected by the exact residual of the mantissas. #}
$$ block refine_quotient
fn {{ name }}(q: vec4f, a: vec4f, b: vec4f) -> vec4f {
$$ for x in ("q", "a", "b")
    let m{{ x }} = {{ fn.basic.mantissa }}({{ x }});
    let e{{ x }} = {{ fn.basic.exponent }}({{ x }});
$$ endfor
    // Both terms overflow, and their difference is small.
    let residual = (ma << vec4u(ea - eb - eq + 150)) - mq * mb;
    let refined = q + q * (vec4f(residual) / (vec4f(mq) * vec4f(mb)));
    let are_normal = (min(min(ea, eb), eq) > vec4(0)) & (eq < vec4(255));
    return select(q, refined, are_normal);
}
$$ endblock

{# The first 26 bits of a float64, by Veltkamp's splitting. #}
$$ block leading_half
fn {{ name }}(x: {{ V }}) -> {{ V }} {
    let scaled = {{ fn.basic.fence }}(x * 134217729.0);
    return {{ fn.basic.fence }}(scaled - {{ fn.basic.fence }}(scaled - x));
}
$$ endblock

{# a - q * b in float64. Products of halves are exact, whether or not the driver fuses them. #}
$$ block wide_residual
fn {{ name }}(q: {{ V }}, a: {{ V }}, b: {{ V }}) -> {{ V }} {
$$ for x in "qb"
    let {{ x }}_high = {{ fn.division.leading_half }}({{ x }});
    let {{ x }}_low = {{ fn.basic.fence }}({{ x }} - {{ x }}_high);
$$ endfor
    var residual = a;
$$ for of_q, of_b in (("high", "high"), ("high", "low"), ("low", "high"), ("low", "low"))
    residual = {{ fn.basic.fence }}(residual - q_{{ of_q }} * b_{{ of_b }});
$$ endfor
    return residual;
}
$$ endblock

{# refine_quotient for float64. #}
$$ block refine_wide_quotient
fn {{ name }}(estimate: {{ V }}, a: {{ V }}, b: {{ V }}) -> {{ V }} {
    let q = {{ fn.basic.fence }}(estimate);
    let residual = {{ fn.division.wide_residual }}(q, a, b);
    let is_in_range = {{ fn.basic.is_finite }}(residual) & (min(abs(a), abs(q)) > {{ V }}(1e-290lf));
    return select(q, q + residual / b, is_in_range);
}
$$ endblock

{# a / b, exact whenever a float can hold it: what follows may be a floor or a comparison. #}
$$ block divide
fn {{ name }}(a: {{ V }}, b: {{ V }}) -> {{ V }} {
$$ if T == "f32"
    let scale = select(vec4(1.0), vec4(0.25), abs(b) > vec4(8e37)); // GPUs divide by less than 2^126
    let q = {{ fn.basic.fence }}(a * scale) / {{ fn.basic.fence }}(b * scale);
    return {{ "q" if traits.is_cpu else fn.division.refine_quotient ~ "(q, a, b)" }};
$$ elif T == "f64" and not traits.is_cpu
    return {{ fn.division.refine_wide_quotient }}(a / b, a, b);
$$ else
    return a / b;
$$ endif
}
$$ endblock

{# One step of long division: r * 2^bits less the nearest multiple of m, for up to 19 bits. #}
$$ block shift_modulo
fn {{ name }}(r: vec4i, bits: vec4i, m: vec4i) -> vec4i {
    let scale = vec4(1) << vec4u(clamp(bits, vec4(0), vec4(19)));
    return r * scale - vec4i(round(vec4f(r) * vec4f(scale) / vec4f(m))) * m;
}
$$ endblock

{# The exact remainder with the sign of a. #}
$$ block fmod
fn {{ name }}(a: {{ V }}, b: {{ V }}) -> {{ V }} {
$$ if T == "f32"
    let m = {{ fn.basic.mantissa }}(b);
    let bits = {{ fn.basic.exponent }}(a) - {{ fn.basic.exponent }}(b);
    var r = {{ fn.division.shift_modulo }}({{ fn.basic.mantissa }}(a), bits, m);
    if any(bits > vec4(19)) {
$$   for done in range(19, 254, 19)
        r = {{ fn.division.shift_modulo }}(r, bits - {{ done }}, m);
$$   endfor
    }
    let fraction = vec4f(select(r, r + m, r < vec4(0))) / 8388608.0;
    let power = bitcast<vec4f>(bitcast<vec4u>(b) & vec4(0x7f800000u));
    let y = select({{ fn.basic.copy_sign }}(fraction * power, a), a, bits < vec4(0));
    let is_defined = {{ fn.basic.is_finite }}(a) & (power > vec4f()) & !{{ fn.basic.is_nan }}(b);
    return select({{ fn.basic.nan }}(), y, is_defined);
$$ elif T == "f64"
    let is_defined = {{ fn.basic.is_finite }}(a) & (abs(b) > {{ V }}()) & !{{ fn.basic.is_nan }}(b);
    let divides = is_defined & (abs(a) >= abs(b));
    let q = {{ fn.basic.fence }}(floor(abs(a / b) + 0.5));
    if any(divides & ((q > {{ V }}({{ 2.0 ** 48 }}lf)) | (abs(a) > {{ V }}(1e290lf)) | (abs(b) < {{ V }}(1e-290lf)))) {
        {{ fail(errors.UnsupportedError, "a float64 remainder needs a quotient below 2^48, and magnitudes from 1e-290 to 1e290") }}
    }
    let r = {{ fn.division.wide_residual }}(q, abs(a), abs(b));
    let y = {{ fn.basic.copy_sign }}(select(r, r + abs(b), r < {{ V }}()), a);
    return select({{ fn.basic.nan }}(), select(a, y, divides), is_defined);
$$ else
    return a - a / b * b; // Vulkan leaves `%` of negative integers undefined
$$ endif
}
$$ endblock

{# Whether flooring gives one less than truncating, which left the remainder r. #}
$$ block floor_differs
fn {{ name }}(r: {{ V }}, b: {{ V }}) -> vec4<bool> {
    return select((r > {{ V }}()), (r < {{ V }}()), (b > {{ V }}()));
}
$$ endblock

{# The remainder with the sign of b. #}
$$ block remainder
fn {{ name }}(a: {{ V }}, b: {{ V }}) -> {{ V }} {
    let r = {{ fn.division.fmod }}(a, b);
    return select(r, r + b, {{ fn.division.floor_differs }}(r, b));
}
$$ endblock

{# As Python's //: the floor of the exact quotient, so 1 // 0.1 is 9. #}
$$ block floor_divide
fn {{ name }}(a: {{ V }}, b: {{ V }}) -> {{ V }} {
    let r = {{ fn.division.fmod }}(a, b);
    let excess = {{ V }}({{ fn.division.floor_differs }}(r, b));
$$ if T in ("f32", "f64")
    let q = {{ fn.division.divide }}(a - r, b);
    // The excess comes last: Mesa would move it across the floor, and round otherwise.
    let whole = floor(q) + {{ V }}(q - floor(q) > {{ V }}(0.5)) - excess;
    return select({{ fn.basic.copy_sign }}(whole, a / b), a / b, b == {{ V }}());
$$ else
    return a / b - excess;
$$ endif
}
$$ endblock
