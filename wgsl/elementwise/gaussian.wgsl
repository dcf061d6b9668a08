{# The error function and its relatives, in float32. The coefficients are minimax fits, or nearly. #}

{# erfc(a) for a >= 0, to an absolute error of 1e-7. The fit ends at 4.2, and keeps falling. #}
$$ block coarse_erfc
fn {{ name }}(a: vec4f) -> vec4f {
    let tail = -0.00139126397 + a * (-0.00110101328 + a * (0.000323114541 + a * -3.02477998e-05));
    return exp2(a * (-1.62791135 + a * (-0.918372712 + a * (-0.148704942 + a * (0.0287716028 + a * tail)))));
}
$$ endblock

$$ block erf
fn {{ name }}(x: vec4f) -> vec4f {
    let s = x * x;
    let tail = -1.0 / 42.0 + s * (1.0 / 216.0 + s * (-1.0 / 1320.0));
    let series = x * (1.12837916710 * (1.0 + s * (-1.0 / 3.0 + s * (0.1 + s * tail))));
    let far = {{ fn.basic.copy_sign }}(1.0 - {{ fn.gaussian.coarse_erfc }}(abs(x)), x);
    return select(series, far, s >= vec4(0.25)); // NaN takes the series
}
$$ endblock

{# Accurate relative to its value, until that underflows. #}
$$ block erfc
fn {{ name }}(x: vec4f) -> vec4f {
    let t = 1.0 / (1.0 + 0.5 * abs(x));
    let tail = -0.0268584694 + t * (0.27840398 + t * (-0.487493408 + t * (0.284716309 + t * -0.0590978526)));
    let y = exp(-x * x) * t * (0.282086219 + t * (0.282378772 + t * (0.243078676 + t * (0.202785731 + t * tail))));
    return select(y, 2.0 - y, x < vec4f());
}
$$ endblock

$$ block gelu
fn {{ name }}(x: vec4f) -> vec4f {
    let below = 0.5 * {{ fn.gaussian.coarse_erfc }}(0.70710678119 * abs(x));
    return x * select(1.0 - below, below, x < vec4f());
}
$$ endblock

{# (1 + tanh(u)) / 2 is sigmoid(2 u), which is cheaper and does not cancel. #}
$$ block gelu_by_tanh
fn {{ name }}(x: vec4f) -> vec4f {
    const slope = -2.0 * sqrt(2.0 / 3.14159265359) / log(2.0);
    return x / (1.0 + exp2(x * (slope + 0.044715 * slope * x * x)));
}
$$ endblock

$$ block gelu_slope
fn {{ name }}(x: vec4f) -> vec4f {
    let below = 0.5 * {{ fn.gaussian.coarse_erfc }}(0.70710678119 * abs(x));
    return select(1.0 - below, below, x < vec4f()) + x * 0.39894228040 * exp(-0.5 * x * x);
}
$$ endblock

$$ block gelu_by_tanh_slope
fn {{ name }}(x: vec4f) -> vec4f {
    const slope = 2.0 * sqrt(2.0 / 3.14159265359);
    let u = x * (slope + 0.044715 * slope * x * x);
    let s = {{ fn.activations.sigmoid }}(u);
    return s + s * {{ fn.activations.sigmoid }}(-u) * x * (slope + 3.0 * 0.044715 * slope * x * x);
}
$$ endblock

{# erfinv(x) / x is smooth in w = -log(1 - x * x), and further out in its root. #}
$$ block erfinv
fn {{ name }}(x: vec4f) -> vec4f {
    let w = -{{ fn.exponential.log }}({{ fn.basic.fence }}(1.0 - x) * {{ fn.basic.fence }}(1.0 + x));
    let is_near = w < vec4(4.0);
    let t = select(sqrt(abs(w)) - 3.0, w - 2.0, is_near);
    var y = vec4f();
$$ for near, far in [
    (-9.99032577e-09, 0.000126523074), (6.53717232e-08, -0.000321433881),
    (3.05748646e-07, -6.65282545e-05), (-4.86038813e-06, 0.0014966066),
    (7.60076967e-06, -0.00359532431), (0.000215916899, 0.00568404281),
    (-0.00169216194, -0.00763724608), (-0.00196813288, 0.00944541709),
    (0.249768072, 1.00167495), (1.37721521, 2.8329768),
]
    y = y * t + select(vec4({{ far }}), vec4({{ near }}), is_near);
$$ endfor
    let at_ends = {{ fn.basic.copy_sign }}({{ fn.basic.infinity }}(), x);
    let is_undefined = (abs(x) > vec4(1.0)) | {{ fn.basic.is_nan }}(x);
    return select(select(x * y, at_ends, abs(x) == vec4(1.0)), {{ fn.basic.nan }}(), is_undefined);
}
$$ endblock
