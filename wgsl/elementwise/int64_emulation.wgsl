{# The checks of wgvk/codegen/int64_emulation.py. #}

{# x, whose true value is about `estimate`. #}
$$ block small
fn {{ name }}(x: vec4i, estimate: vec4f) -> vec4i {
    {{ too_large("any(bitcast<vec4u>(abs(estimate)) >= bitcast<vec4u>(vec4f(1073741824.0)))") }}
    return x;
}
$$ endblock

{# x, unless the load has marked it as one that did not fit. #}
$$ block loaded
fn {{ name }}(x: vec4i) -> vec4i {
    {{ too_large("any(x == vec4(-2147483647))") }}
    return x;
}
$$ endblock
