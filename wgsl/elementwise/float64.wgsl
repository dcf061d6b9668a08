{# The cores of the elementary functions in float64, which Vulkan lacks. They need no int64.

Each reduces its argument exactly, behind fences, and sums a Taylor series. #}

{# x * 2^k for whole k up to 1200 either way, rounded once. #}
$$ block scaled
fn {{ name }}(x: {{ V }}, k: vec4i) -> {{ V }} {
    var power = {{ V }}(bitcast<vec4f>(((k >> vec4(4u)) + 127) << vec4(23u)));
$$ for _ in range(3)
    power = {{ fn.basic.fence }}(power * power);
$$ endfor
    let partly = {{ fn.basic.fence }}(x * {{ V }}(vec4(1) << vec4u(k & vec4(15))));
    return {{ fn.basic.fence }}(partly * power) * power;
}
$$ endblock

{# exp(x) - 1 for |x| < 0.4. #}
$$ block small_expm1
fn {{ name }}(x: {{ V }}) -> {{ V }} {
    var sum = {{ V }}(1.0);
$$ for n in range(14, 1, -1)
    sum = 1.0 + sum * (x * {{ 1 / n }}lf);
$$ endfor
    return x * sum;
}
$$ endblock

{# exp(x) * 2^twos. #}
$$ block exp_times
fn {{ name }}(x: {{ V }}, twos: i32) -> {{ V }} {
    let bounded = clamp(x, {{ V }}(-800.0), {{ V }}(800.0));
    let k = {{ fn.basic.fence }}(floor(bounded * 1.4426950408889634lf + 0.5));
    let r = {{ fn.basic.fence }}(bounded - k * 0.6931471806019545lf) - k * -4.2009150726810846e-11lf;
    let near_one = 1.0 + {{ fn.float64.small_expm1 }}({{ fn.basic.fence }}(r));
    return select({{ fn.float64.scaled }}(near_one, vec4i(k) + twos), x, {{ fn.basic.is_nan }}(x));
}
$$ endblock

{# 2^(x + y), without rounding their sum. #}
$$ block exp2_of_sum
fn {{ name }}(x: {{ V }}, y: {{ V }}) -> {{ V }} {
    let rough = x + y;
    let k = {{ fn.basic.fence }}(floor(clamp(rough, {{ V }}(-1150.0), {{ V }}(1150.0)) + 0.5));
    let r = select({{ fn.basic.fence }}(x - k) + y, {{ V }}(), abs(rough) > {{ V }}(1150.0));
    let near_one = 1.0 + {{ fn.float64.small_expm1 }}({{ fn.basic.fence }}(r) * 0.6931471805599453lf);
    return select({{ fn.float64.scaled }}(near_one, vec4i(k)), rough, {{ fn.basic.is_nan }}(rough));
}
$$ endblock

{# For a finite x > 0, a whole k and the logarithm of x / 2^k, which is within log(2) / 2 of 0. #}
$$ block log_parts
fn {{ name }}(x: {{ V }}) -> array<{{ V }}, 2> {
    var rest = x;
    var twos = vec4i();
$$ for step in (512, 256, 128, 64)
    {
        let is_large = rest > {{ V }}({{ 2.0 ** step }}lf);
        let is_small = rest < {{ V }}({{ 0.5 ** step }}lf);
        let factor = select(select({{ V }}(1.0), {{ V }}({{ 2.0 ** step }}lf), is_small), {{ V }}({{ 0.5 ** step }}lf), is_large);
        rest = {{ fn.basic.fence }}(rest * factor);
        twos += {{ step }} * (vec4i(is_large) - vec4i(is_small));
    }
$$ endfor
    // A float32 now has the range to tell the remaining exponent.
    let more = (bitcast<vec4i>(vec4f(rest)) - 0x3f3504f3) >> vec4(23u);
    rest = {{ fn.basic.fence }}(rest * {{ V }}(bitcast<vec4f>((127 - more) << vec4(23u))));
    let ratio = {{ fn.division.divide }}({{ fn.basic.fence }}(rest - 1.0), rest + 1.0);
    return array({{ V }}(twos + more), {{ fn.basic.fence }}({{ fn.exponential.log_of_ratio }}(ratio)));
}
$$ endblock

{# x^y for x >= 0. The product of y and the exponent of x, which can be large, is kept exact. #}
$$ block positive_power
fn {{ name }}(x: {{ V }}, y: {{ V }}) -> {{ V }} {
    let parts = {{ fn.float64.log_parts }}(x);
    let bounded = {{ fn.basic.fence }}(clamp(y, {{ V }}(-1e30lf), {{ V }}(1e30lf)));
    let high = {{ fn.division.leading_half }}(bounded);
    let small = {{ fn.basic.fence }}(bounded - high) * parts[0] + bounded * (parts[1] * 1.4426950408889634lf);
    let power = {{ fn.float64.exp2_of_sum }}({{ fn.basic.fence }}(high * parts[0]), {{ fn.basic.fence }}(small));
    let limit = select({{ V }}(), {{ fn.basic.infinity }}(), (x > {{ V }}(1.0)) == (y > {{ V }}()));
    return select(limit, power, (x > {{ V }}()) & {{ fn.basic.is_finite }}(x));
}
$$ endblock

{# The sine and the cosine. The quarter turns and pi / 2 are cut into pieces of 26 bits, whose
   products are exact. That holds as far as a float64 can count the quarter turns. #}
$$ block circular
fn {{ name }}(x: {{ V }}) -> array<{{ V }}, 2> {
    let is_finite = {{ fn.basic.is_finite }}(x);
    if any(is_finite & (abs(x) > {{ V }}({{ 2.0 ** 48 }}lf))) {
        {{ fail(errors.UnsupportedError, "a float64 angle is beyond 2^48") }}
    }
    let k = {{ fn.basic.fence }}(floor(x * 0.6366197723675814lf + 0.5));
    let high = {{ fn.division.leading_half }}(k);
    let low = {{ fn.basic.fence }}(k - high);
    var r = x;
$$ for piece in (1.5707963407039642, -1.3909067675399456e-08, 6.123233932053594e-17, 6.368317178484799e-25, -1.497384905065873e-33, 2.0670320881522304e-43)
    r = {{ fn.basic.fence }}({{ fn.basic.fence }}(r - high * {{ piece }}lf) - low * {{ piece }}lf);
$$ endfor
    r = select(r, x, k == {{ V }}()); // which keeps the sign of a zero
    let s = r * r;
    var odd = {{ V }}(1.0);
    var even = {{ V }}(1.0);
$$ for n in range(18, 0, -2)
    odd = 1.0 - odd * (s * {{ 1 / (n * (n + 1)) }}lf);
    even = 1.0 - even * (s * {{ 1 / (n * (n - 1)) }}lf);
$$ endfor
    odd = {{ fn.basic.fence }}(odd) * r;
    let quarter = vec4i(k - 4.0 * floor(0.25 * k));
    let swaps = (quarter & vec4(1)) != vec4i();
    let sine = select(odd, even, swaps) * {{ V }}(1 - (quarter & vec4(2)));
    let cosine = select(even, odd, swaps) * {{ V }}(1 - ((quarter + 1) & vec4(2)));
    let nan = {{ fn.basic.nan }}();
    return array(select(nan, sine, is_finite), select(nan, cosine, is_finite));
}
$$ endblock

{# atan(t) for t in [0, 1]. Halving the angle twice makes the series short. #}
$$ block small_atan
fn {{ name }}(t: {{ V }}) -> {{ V }} {
    let half = t / (1.0 + sqrt(1.0 + t * t));
    let quarter = half / (1.0 + sqrt(1.0 + half * half));
    var sum = {{ V }}();
$$ for n in range(23, 0, -2)
    sum = {{ 1 / n }}lf - sum * (quarter * quarter);
$$ endfor
    return select(4.0 * quarter * sum, t, t < {{ V }}(1e-9lf));
}
$$ endblock
