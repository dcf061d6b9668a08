{# Functions on vectors of four whose WGSL built-ins differ from PyTorch's. #}

{# Compilers may assume that no NaN occurs, so only the bits can tell. #}
$$ block is_nan
fn {{ name }}(x: {{ V }}) -> vec4<bool> {
$$ if T in ("f32", "f64")
    return (bitcast<vec4u>(vec4f(x)) & vec4(0x7fffffffu)) > vec4(0x7f800000u);
$$ else
    return vec4(false);
$$ endif
}
$$ endblock

$$ block maximum
fn {{ name }}(a: {{ V }}, b: {{ V }}) -> {{ V }} {
$$ if T == "bool"
    return a | b;
$$ else
    return select(select(max(a, b), b, {{ fn.basic.is_nan }}(b)), a, {{ fn.basic.is_nan }}(a));
$$ endif
}
$$ endblock

$$ block minimum
fn {{ name }}(a: {{ V }}, b: {{ V }}) -> {{ V }} {
$$ if T == "bool"
    return a & b;
$$ else
    return select(select(min(a, b), b, {{ fn.basic.is_nan }}(b)), a, {{ fn.basic.is_nan }}(a));
$$ endif
}
$$ endblock

{# Some drivers build tanh from exp, which overflows for large x and cancels for small. #}
$$ block tanh
fn {{ name }}(x: {{ V }}) -> {{ V }} {
    let s = x * x;
    let series = x + x * s * (-1.0 / 3.0 + s * (2.0 / 15.0 + s * (-17.0 / 315.0 + s * (62.0 / 2835.0))));
    let far = sign(x) * (1.0 - 2.0 / (exp(2.0 * min(abs(x), {{ V }}(20.0))) + 1.0));
    return select(select(far, series, abs(x) < {{ V }}(0.25)), x, {{ fn.basic.is_nan }}(x));
}
$$ endblock

$$ block sigmoid
fn {{ name }}(x: {{ V }}) -> {{ V }} {
    let small = exp(-abs(x));
    let y = select({{ V }}(1.0), small, x < {{ V }}()) / (1.0 + small);
    return select(y, x, {{ fn.basic.is_nan }}(x));
}
$$ endblock
