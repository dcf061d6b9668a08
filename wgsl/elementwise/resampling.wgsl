{# Filters and coordinate arithmetic for resizing and grid sampling. #}

$$ block triangle
fn {{ name }}(distance: {{ V }}) -> {{ V }} {
    return select(1.0 - abs(distance), {{ V }}(), abs(distance) > {{ V }}(1.0));
}
$$ endblock

{# Keys' cubic, whose slope at a distance of 1 is `a`. Factored, so that nothing cancels. #}
$$ block cubic
fn {{ name }}(distance: {{ V }}, a: {{ T }}) -> {{ V }} {
    let x = abs(distance);
    let near = (x - 1.0) * (((a + 2.0) * x - 1.0) * x - 1.0);
    let far = (x - 1.0) * (x - 2.0) * (x - 2.0) * a;
    return select(select(near, far, x > {{ V }}(1.0)), {{ V }}(), x > {{ V }}(2.0));
}
$$ endblock

{# The float nearest to a / b, by long division, since a GPU's `/` may be 2.5 ULP off.
   Both are whole numbers, and b is positive. #}
$$ block nearest_ratio
fn {{ name }}(a: {{ V }}, b: {{ V }}) -> {{ V }} {
$$ if T == "f64"
    return {{ fn.division.divide }}(a, b);
$$ else
    let top = frexp(a);
    let bottom = frexp(b);
    let divisor = vec4u(bottom.fract * 16777216.0);
    let is_below_one = top.fract < bottom.fract;
    var rest = vec4u(top.fract * 16777216.0) << vec4u(is_below_one);
    var bits = vec4u();
    for (var bit = 0; bit < 25; bit++) {
        let digit = vec4u(rest >= divisor);
        bits = 2u * bits + digit;
        rest = 2u * (rest - digit * divisor);
    }
    // A quotient of 24-bit numbers is never half way between two, so the 25th bit decides.
    return ldexp(vec4f((bits + 1u) / 2u), top.exp - bottom.exp - vec4i(is_below_one) - 23);
$$ endif
}
$$ endblock

{# Folds x into [0, span] between two mirrors. A quotient that is one off changes nothing. #}
$$ block fold
fn {{ name }}(x: {{ V }}, span: {{ V }}) -> {{ V }} {
    let period = 2.0 * span;
    let rest = abs(abs(x) - floor(abs(x) / max(period, {{ V }}(1.0))) * period);
    return min(rest, abs(period - rest));
}
$$ endblock

{# Clamps x to [0, last], and takes NaN for 0. #}
$$ block clip
fn {{ name }}(x: {{ V }}, last: {{ V }}) -> {{ V }} {
    return select(clamp(x, {{ V }}(), last), {{ V }}(), {{ fn.basic.is_nan }}(x));
}
$$ endblock

$$ block cubic_slope
fn {{ name }}(distance: {{ V }}, a: {{ T }}) -> {{ V }} {
    let x = abs(distance);
    let near = (3.0 * (a + 2.0) * x - 2.0 * (a + 3.0)) * x;
    let far = (x - 2.0) * (3.0 * x - 4.0) * a;
    return sign(distance) * select(near, far, x > {{ V }}(1.0));
}
$$ endblock

{# 1 or -1, as `fold` keeps a direction or reverses it. #}
$$ block fold_slope
fn {{ name }}(x: {{ V }}, span: {{ V }}) -> {{ V }} {
    let flips = floor({{ fn.division.divide }}(abs(x), max(span, {{ V }}(1.0))));
    let slope = 1.0 - 2.0 * (flips - 2.0 * floor(0.5 * flips));
    return select(slope, -slope, x < {{ V }}());
}
$$ endblock
