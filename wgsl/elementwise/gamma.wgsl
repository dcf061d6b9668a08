{# The logarithm of the gamma function and its slope, in float32. #}

{# For x >= -1/2. Below 6.5, gamma(x) is gamma(2 + t) times or over a few factors, with t within
1/2 of 0, which keeps the relative accuracy at the zeros 1 and 2. Above, it is Stirling's series. #}
$$ block lgamma_right
fn {{ name }}(x: vec4f) -> vec4f {
    let n = {{ fn.basic.nearest }}(x);
    let t = {{ fn.basic.fence }}(x - n);
    var factors = select(vec4(1.0), abs(x) * select(vec4(1.0), 1.0 + x, n < vec4(1.0)), n < vec4(2.0));
$$ for k in range(2, 6)
    factors *= select(vec4(1.0), t + {{ k }}.0, n > vec4({{ k }}.0));
$$ endfor
    let is_large = n > vec4(6.0);
    let logarithm = {{ fn.exponential.log }}(select(factors, x, is_large));
    let tail = -0.00738617764 + t * (0.00287882691 + t * (-0.0011858377 + t * (0.000570346921 + t * -0.000253861839)));
    let near_two = t * (0.422784335 + t * (0.322467018 + t * (-0.0673522813 + t * (0.0205816306 + t * tail))));
    let r = 1.0 / x;
    let rest = 0.418938533205 + r * (1.0 / 12.0 + r * r * (-1.0 / 360.0 + r * r * (1.0 / 1260.0)));
    let stirling = (x - 0.5) * {{ fn.basic.fence }}(logarithm - 1.0) + rest;
    return select(near_two + select(logarithm, -logarithm, n < vec4(2.0)), stirling, is_large);
}
$$ endblock

{# The sine and cosine of pi times x's distance from the nearest integer, which is exact. #}
$$ block half_turns
fn {{ name }}(x: vec4f) -> array<vec4f, 2> {
    return {{ fn.trigonometric.sin_cos }}(3.14159265359 * {{ fn.basic.fence }}(x - {{ fn.basic.nearest }}(x)));
}
$$ endblock

{# gamma(x) gamma(-x) = -pi / (x sin(pi x)) #}
$$ block lgamma
fn {{ name }}(x: vec4f) -> vec4f {
    let is_left = x < vec4(-0.5);
    let right = {{ fn.gamma.lgamma_right }}(select(x, -x, is_left));
    let left = -{{ fn.exponential.log }}(abs(x * {{ fn.gamma.half_turns }}(x)[0]) / 3.14159265359) - right;
    let is_pole = (is_left & (x == floor(x))) | {{ fn.basic.is_infinite }}(x);
    let y = select(select(right, left, is_left), {{ fn.basic.infinity }}(), is_pole);
    return select(y, x, {{ fn.basic.is_nan }}(x));
}
$$ endblock

{# The asymptotic series at a + 6, less six steps. digamma(1 - x) - digamma(x) = pi cot(pi x). #}
$$ block digamma
fn {{ name }}(x: vec4f) -> vec4f {
    let is_left = x < vec4f();
    let a = select(x, 1.0 - x, is_left);
    let r = 1.0 / (a + 6.0);
    var steps = r * (0.5 + r * (1.0 / 12.0 + r * r * (-1.0 / 120.0 + r * r * (1.0 / 252.0))));
$$ for k in range(5, -1, -1)
    steps += 1.0 / (a + {{ k }}.0);
$$ endfor
    let right = {{ fn.exponential.log }}(a + 6.0) - steps;
    let both = {{ fn.gamma.half_turns }}(x);
    let y = select(right, right - 3.14159265359 * both[1] / both[0], is_left);
    let of_zero = {{ fn.basic.copy_sign }}({{ fn.basic.infinity }}(), bitcast<vec4f>(~bitcast<vec4u>(x)));
    let is_undefined = (is_left & (x == floor(x))) | {{ fn.basic.is_nan }}(x);
    return select(select(y, of_zero, x == vec4f()), {{ fn.basic.nan }}(), is_undefined);
}
$$ endblock
