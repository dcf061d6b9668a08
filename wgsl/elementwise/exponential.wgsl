{# Logarithms, powers and hyperbolic functions, accurate relative to their value.

Vulkan bounds only the absolute error of log near 1, and builds the others from log and exp. #}

$$ block exp
fn {{ name }}(x: {{ V }}) -> {{ V }} {
    return {{ fn.float64.exp_times ~ "(x, 0)" if T == "f64" else fn.basic.keeping_nan ~ "(x, exp(x))" }};
}
$$ endblock

$$ block exp2
fn {{ name }}(x: {{ V }}) -> {{ V }} {
    return {{ fn.float64.exp2_of_sum ~ "(x, %s())" % V if T == "f64" else fn.basic.keeping_nan ~ "(x, exp2(x))" }};
}
$$ endblock

{# log((1 + s) / (1 - s)) for |s| < 0.18, by its Taylor series. #}
$$ block log_of_ratio
fn {{ name }}(s: {{ V }}) -> {{ V }} {
$$ if T == "f64"
    var sum = {{ V }}();
$$   for n in range(23, 0, -2)
    sum = {{ 2 / n }}lf + sum * (s * s);
$$   endfor
    return s * {{ fn.basic.fence }}(sum);
$$ else
    let q = s * s;
    return s * (2.0 + q * (2.0 / 3.0 + q * (2.0 / 5.0 + q * (2.0 / 7.0 + q * (2.0 / 9.0)))));
$$ endif
}
$$ endblock

{# The logarithm in the base in which 2 and e have these logarithms. #}
$$ block log_in_base
fn {{ name }}(x: {{ V }}, of_two: {{ T }}, of_e: {{ T }}) -> {{ V }} {
$$ if T == "f64"
    let parts = {{ fn.float64.log_parts }}(x);
    let y = parts[0] * of_two + parts[1] * of_e;
$$ else
    let magnitude = bitcast<vec4i>(x) & vec4(0x7fffffff);
    // Arithmetic may flush a subnormal, but its bits count multiples of 2^-149.
    let is_subnormal = magnitude < vec4(0x800000);
    let bits = select(magnitude, bitcast<vec4i>(vec4f(magnitude)), is_subnormal);
    let twos = (bits - 0x3f3504f3) >> vec4(23u);
    let rest = bitcast<vec4f>(bits - (twos << vec4(23u))); // from sqrt(1/2) to sqrt(2)
    let y = vec4f(select(twos, twos - 149, is_subnormal)) * of_two
        + {{ fn.exponential.log_of_ratio }}((rest - 1.0) / (rest + 1.0)) * of_e;
$$ endif
    let of_positive = select(x, y, {{ fn.basic.is_finite }}(x));
    let of_nonzero = select(of_positive, {{ fn.basic.nan }}(), {{ fn.basic.sign_bit }}(x));
    return select(of_nonzero, -{{ fn.basic.infinity }}(), {{ "x == %s()" % V if T == "f64" else "magnitude == vec4(0)" }});
}
$$ endblock

$$ block log
fn {{ name }}(x: {{ V }}) -> {{ V }} {
    return {{ fn.exponential.log_in_base }}(x, 0.6931471805599453, 1.0);
}
$$ endblock

$$ block log2
fn {{ name }}(x: {{ V }}) -> {{ V }} {
    return {{ fn.exponential.log_in_base }}(x, 1.0, 1.4426950408889634);
}
$$ endblock

{# Counting digits takes the floor of this, so powers of ten give whole numbers. #}
$$ block log10
fn {{ name }}(x: {{ V }}) -> {{ V }} {
    let y = {{ fn.exponential.log_in_base }}(x, 0.3010299956639812, 0.4342944819032518);
    let whole = {{ fn.basic.nearest }}(y);
    return select(y, whole, abs(y - whole) < abs(y) * {{ 2.5e-16 if T == "f64" else 1.3e-7 }});
}
$$ endblock

$$ block log1p
fn {{ name }}(x: {{ V }}) -> {{ V }} {
    let near = select({{ fn.exponential.log_of_ratio }}(x / (2.0 + x)), x, abs(x) < {{ V }}({{ 1e-17 if T == "f64" else 1e-8 }}));
    return select({{ fn.exponential.log }}(1.0 + x), near, abs(x) < {{ V }}(0.3));
}
$$ endblock

$$ block expm1
fn {{ name }}(x: {{ V }}) -> {{ V }} {
$$ if T == "f64"
    return select({{ fn.exponential.exp }}(x) - 1.0, {{ fn.float64.small_expm1 }}(x), abs(x) < {{ V }}(0.4));
$$ else
    let tail = 1.0 / 24.0 + x * (1.0 / 120.0 + x * (1.0 / 720.0 + x * (1.0 / 5040.0)));
    let series = x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x * tail)));
    return select({{ fn.exponential.exp }}(x) - 1.0, series, abs(x) < vec4(0.35));
$$ endif
}
$$ endblock

{# As C's pow. Small whole powers are products, so that 3 ** 2 is exactly 9. #}
$$ block pow
fn {{ name }}(x: {{ V }}, y: {{ V }}) -> {{ V }} {
    let one = {{ V }}(1.0);
    let count = vec4i(min(abs(y), {{ V }}(32.0)));
    var square = abs(x);
    var product = one;
$$ for bit in range(5)
    product *= select(one, square, (count & vec4({{ 2 ** bit }})) != vec4(0));
    square *= square;
$$ endfor
    let is_whole = y == floor(y);
    let of_magnitude = select(
$$ if T == "f64"
        {{ fn.float64.positive_power }}(abs(x), y),
$$ else
        exp2(y * {{ fn.exponential.log2 }}(abs(x))),
$$ endif
        select(product, 1.0 / product, y < {{ V }}()),
        is_whole & (count < vec4(32)),
    );
    let magnitude = select(of_magnitude, one, abs(x) == one);
    let is_odd = is_whole & (floor(0.5 * y) < 0.5 * y);
    let power = select(magnitude, {{ fn.basic.copy_sign }}(magnitude, x), is_odd);
    let is_complex = (x < {{ V }}()) & {{ fn.basic.is_finite }}(x) & !is_whole;
    let has_nan = {{ fn.basic.is_nan }}(x) | {{ fn.basic.is_nan }}(y);
    let is_one = (x == one) | (y == {{ V }}());
    return select(select(power, {{ fn.basic.nan }}(), is_complex | has_nan), one, is_one);
}
$$ endblock

{# exp(|x|) / 2, which is finite for a little longer than exp(|x|). #}
$$ block half_exp
fn {{ name }}(x: {{ V }}) -> {{ V }} {
$$ if T == "f64"
    return {{ fn.float64.exp_times }}(abs(x), -1);
$$ else
    return {{ fn.exponential.exp2 }}(abs(x) * 1.44269504089 - 1.0);
$$ endif
}
$$ endblock

$$ block cosh
fn {{ name }}(x: {{ V }}) -> {{ V }} {
    let rising = {{ fn.exponential.half_exp }}(x);
    return rising + 0.25 / rising;
}
$$ endblock

$$ block sinh
fn {{ name }}(x: {{ V }}) -> {{ V }} {
$$ if T == "f64"
    let rising = {{ fn.exponential.half_exp }}(x);
    let e = {{ fn.exponential.expm1 }}(abs(x));
    return {{ fn.basic.copy_sign }}(select(rising - 0.25 / rising, 0.5 * (e + e / (e + 1.0)), abs(x) < {{ V }}(1.0)), x);
$$ else
    let s = x * x;
    let series = x * (1.0 + s * (1.0 / 6.0 + s * (1.0 / 120.0 + s * (1.0 / 5040.0))));
    let rising = {{ fn.exponential.half_exp }}(x);
    return select({{ fn.basic.copy_sign }}(rising - 0.25 / rising, x), series, s < vec4(0.25));
$$ endif
}
$$ endblock

$$ block tanh
fn {{ name }}(x: {{ V }}) -> {{ V }} {
$$ if T == "f64"
    let e = {{ fn.exponential.expm1 }}(2.0 * min(abs(x), {{ V }}(20.0)));
    return select({{ fn.basic.copy_sign }}(e / (e + 2.0), x), x, {{ fn.basic.is_nan }}(x));
$$ else
    let s = x * x;
    let series = x * (1.0 + s * (-1.0 / 3.0 + s * (2.0 / 15.0 + s * (-17.0 / 315.0 + s * (62.0 / 2835.0)))));
    let far = 1.0 - 2.0 / (exp2(2.88539008178 * min(abs(x), vec4(20.0))) + 1.0);
    return select(series, {{ fn.basic.copy_sign }}(far, x), s >= vec4(0.0625)); // NaN takes the series
$$ endif
}
$$ endblock

{# For a huge x, x * x + 1 is x * x, which may overflow, and this and acosh are log(2 x). #}
$$ block asinh
fn {{ name }}(x: {{ V }}) -> {{ V }} {
    let a = abs(x);
    let is_huge = a > {{ V }}({{ 1e8 if T == "f64" else 4096.0 }});
    let y = {{ fn.exponential.log1p }}(select(a + a * a / (1.0 + sqrt(1.0 + a * a)), a - 1.0, is_huge));
    return {{ fn.basic.copy_sign }}(select(y, y + 0.6931471805599453, is_huge), x);
}
$$ endblock

$$ block acosh
fn {{ name }}(x: {{ V }}) -> {{ V }} {
    let t = x - 1.0;
    let is_huge = x > {{ V }}({{ 1e8 if T == "f64" else 4096.0 }});
    let y = {{ fn.exponential.log1p }}(select(t + sqrt(t * (x + 1.0)), t, is_huge));
    return select({{ fn.basic.nan }}(), select(y, y + 0.6931471805599453, is_huge), x >= {{ V }}(1.0));
}
$$ endblock

$$ block atanh
fn {{ name }}(x: {{ V }}) -> {{ V }} {
    let a = abs(x);
    let y = 0.5 * {{ fn.exponential.log1p }}(2.0 * a / (1.0 - a));
    return select({{ fn.basic.nan }}(), {{ fn.basic.copy_sign }}(y, x), a <= {{ V }}(1.0));
}
$$ endblock
