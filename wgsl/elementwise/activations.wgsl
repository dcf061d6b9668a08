{# Activation functions. #}

$$ block sigmoid
fn {{ name }}(x: {{ V }}) -> {{ V }} {
    return 1.0 / (1.0 + {{ fn.exponential.exp }}(-x));
}
$$ endblock

{# tanh(log(1 + e)) is n / (n + 2), with n = e * (e + 2). #}
$$ block mish
fn {{ name }}(x: {{ V }}) -> {{ V }} {
    let e = {{ fn.exponential.exp }}(min(x, {{ V }}(20.0)));
    let n = e * (e + 2.0);
    return x * (n / (n + 2.0));
}
$$ endblock

$$ block silu_slope
fn {{ name }}(x: vec4f) -> vec4f {
    let s = {{ fn.activations.sigmoid }}(x);
    return s * (1.0 + x * {{ fn.activations.sigmoid }}(-x)); // `1 - s` would cancel
}
$$ endblock
