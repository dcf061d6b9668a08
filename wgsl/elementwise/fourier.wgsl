{# Integer arithmetic for the angles of a Fourier transform. #}

{# j * j % n, for 0 <= j < n <= 2^27, by hexadecimal digits so that nothing overflows. #}
$$ block square_modulo
fn {{ name }}(j: vec4i, n: vec4i) -> vec4i {
    var rest = vec4u();
$$ for shift in range(24, -1, -4)
    rest = (16u * rest + vec4u(j) * ((vec4u(j) >> vec4({{ shift }}u)) & vec4(15u))) % vec4u(n);
$$ endfor
    return vec4i(rest);
}
$$ endblock
