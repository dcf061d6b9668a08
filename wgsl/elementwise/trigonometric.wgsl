{# Circular functions. Vulkan promises only 2^-11 for sin and cos, and that on [-pi, pi]. #}

{# The upper word of m * word, for m below 2^24. #}
$$ block carry_of_product
fn {{ name }}(m: vec4u, word: vec4u) -> vec4u {
    let mask = vec4(0xffffu);
    let half = vec4(16u);
    let low = (m & mask) * (word & mask);
    let middle = (m & mask) * (word >> half) + (low >> half);
    let crossed = (m >> half) * (word & mask) + (middle & mask);
    return (m >> half) * (word >> half) + (middle >> half) + (crossed >> half);
}
$$ endblock

{# The sine and the cosine of any float.

The argument is reduced in integers, because a compiler may regroup the float sums that would do
it. Of the bits of 1 / 2pi, those that give whole turns are skipped, and the next 96 are enough. #}
$$ block sin_cos
$$ set bits = [0, 0x28be60db, 0x9391054a, 0x7f09d5f4, 0x7d4d3770, 0x36d8a566, 0x4f10e410, 0x7f9458ea]
fn {{ name }}(x: {{ V }}) -> array<{{ V }}, 2> {
$$ if T == "f64"
    return {{ fn.float64.circular }}(x);
$$ else
    let skipped = vec4u(max({{ fn.basic.exponent }}(x) - 118, vec4(0)));
$$ for k in range(4)
    var word{{ k }} = vec4({{ bits[k] }}u);
$$   for words in range(1, 5)
    word{{ k }} = select(word{{ k }}, vec4({{ bits[k + words] }}u), skipped >= vec4({{ 32 * words }}u));
$$   endfor
$$ endfor
    let shift = skipped & vec4(31u);
$$ for k in range(3)
    let window{{ k }} = (word{{ k }} << shift) | ((word{{ k + 1 }} >> vec4(1u)) >> (31u - shift));
$$ endfor

    // The fraction of a turn, in two words.
    let m = vec4u({{ fn.basic.mantissa }}(x));
    let low = m * window1 + {{ fn.trigonometric.carry_of_product }}(m, window2);
    let high = m * window0 + {{ fn.trigonometric.carry_of_product }}(m, window1) + vec4u(low < m * window1);

    // |x| is r past the nearest quarter turn. Both words are signed, so that they cannot cancel.
    let is_small = abs(x) < vec4(0.78);
    let quarter = select((high + 0x20000000u) >> vec4(30u), vec4(0u), is_small);
    let coarse = bitcast<vec4i>(high - (quarter << vec4(30u)) + (low >> vec4(31u)));
    let fine = vec4f(bitcast<vec4i>(low)) / 4294967296.0;
    let r = select((vec4f(coarse) + fine) * (6.28318530718 / 4294967296.0), abs(x), is_small);

    let s = r * r;
    let odd = r * (1.0 + s * (-1.0 / 6.0 + s * (1.0 / 120.0 + s * (-1.0 / 5040.0 + s * (1.0 / 362880.0)))));
    let even = 1.0 + s * (-0.5 + s * (1.0 / 24.0 + s * (-1.0 / 720.0 + s * (1.0 / 40320.0))));
    let swaps = (quarter & vec4(1u)) == vec4(1u);
    let sign = vec4(0x80000000u);
    let sine = bitcast<vec4u>(select(odd, even, swaps)) ^ (((quarter << vec4(30u)) ^ bitcast<vec4u>(x)) & sign);
    let cosine = bitcast<vec4u>(select(even, odd, swaps)) ^ (((quarter + 1u) << vec4(30u)) & sign);
    let is_finite = {{ fn.basic.is_finite }}(x);
    let nan = {{ fn.basic.nan }}();
    return array(select(nan, bitcast<vec4f>(sine), is_finite), select(nan, bitcast<vec4f>(cosine), is_finite));
$$ endif
}
$$ endblock

$$ block tan
fn {{ name }}(x: {{ V }}) -> {{ V }} {
    let both = {{ fn.trigonometric.sin_cos }}(x);
    return both[0] / both[1];
}
$$ endblock

{# The float32 polynomial is a minimax fit on [0, 1], to a relative error of 2e-8. #}
$$ block atan2
fn {{ name }}(y: {{ V }}, x: {{ V }}) -> {{ V }} {
    let near = min(abs(x), abs(y));
    let far = max(abs(x), abs(y));
    let scale = select({{ V }}(1.0), {{ V }}(0.25), far > {{ V }}(1e37)); // GPUs divide by less than 2^126
    let t = select(select((near * scale) / (far * scale), {{ V }}(1.0), near == far), {{ V }}(), far == {{ V }}());
$$ if T == "f64"
    var angle = {{ fn.float64.small_atan }}(t);
$$ else
    let s = t * t;
    let tail = -0.075521835 + s * (0.0432114605 + s * (-0.0163676597 + s * 0.00292061975));
    var angle = t + t * s * (-0.333331527 + s * (0.199937725 + s * (-0.142110524 + s * (0.106659917 + s * tail))));
$$ endif
    angle = select(angle, 1.5707963267948966 - angle, abs(y) > abs(x));
    angle = select(angle, 3.141592653589793 - angle, {{ fn.basic.sign_bit }}(x));
    let has_nan = {{ fn.basic.is_nan }}(x) | {{ fn.basic.is_nan }}(y);
    return select({{ fn.basic.copy_sign }}(angle, y), {{ fn.basic.nan }}(), has_nan);
}
$$ endblock

{# sqrt(1 - x * x), without its cancellation near 1. #}
$$ block other_leg
fn {{ name }}(x: {{ V }}) -> {{ V }} {
    return select({{ fn.basic.nan }}(), sqrt((1.0 - x) * (1.0 + x)), abs(x) <= {{ V }}(1.0));
}
$$ endblock
