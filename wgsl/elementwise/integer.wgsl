{# Integer functions that WGSL lacks, or defines otherwise than PyTorch. #}

{# WGSL takes a count modulo the width. In PyTorch, one that is out of range shifts all bits out. #}
$$ block shift_left
fn {{ name }}(x: {{ V }}, count: {{ V }}) -> {{ V }} {
    let fits = (count >= {{ V }}()) & (count < {{ V }}({{ T[1:] }}));
    return select({{ V }}(), x << vec4u(count), fits);
}
$$ endblock

$$ block shift_right
fn {{ name }}(x: {{ V }}, count: {{ V }}) -> {{ V }} {
    let fits = (count >= {{ V }}()) & (count < {{ V }}({{ T[1:] }}));
    return x >> select(vec4({{ T[1:] }}u - 1u), vec4u(count), fits);
}
$$ endblock

{# Wraps on overflow. A negative power truncates to 0, unless x is 1 or -1. #}
$$ block power
fn {{ name }}(x: {{ V }}, y: {{ V }}) -> {{ V }} {
    let one = {{ V }}(1);
    var square = x;
    var product = one;
$$ for bit in range(T[1:] | int - 1)
    product *= select(one, square, ((y >> vec4({{ bit }}u)) & one) == one);
    square *= square;
$$ endfor
    return select(product, {{ V }}(), (y < {{ V }}()) & (abs(x) != one));
}
$$ endblock
