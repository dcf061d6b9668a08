{# Declares NAME_0, NAME_1, ...: the index at a row-major position. #}
$$ macro unflatten(name, position, sizes)
$$   for size in sizes
$$     set inner = product(sizes[loop.index:])
    let {{ name }}_{{ loop.index0 }} = {{ position }}{{ " / " ~ u(inner) if inner != 1 else "" }}{{ "" if loop.first else " % " ~ u(size) }};
$$   endfor
$$ endmacro

{# The same names as arguments, each with its comma. #}
{$ macro names(name, sizes) $}{$ for _ in sizes $}{{ name }}_{{ loop.index0 }}, {$ endfor $}{$ endmacro $}
