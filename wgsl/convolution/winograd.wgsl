{# Y = M X M^T for each item, where X and Y are small square tiles, and M is `matrix`.

   `source(i, j)` and `dest(a, b)` give an element's index. One past `limits` is not stored. #}
$$ from "macros.wgsl" import unflatten with context
$$ set inputs, outputs = range(matrix[0] | length), range(matrix | length)
{$ macro arguments(index) $}{$ for position in index $}{{ u(position) }}, {$ endfor $}{$ endmacro $}
{$ macro combination(factors, name) $}{$ for n in inputs if factors[n] $}{{ " + " if not loop.first }}{{ factors[n] }} * {{ name % n }}{$ endfor $}{$ endmacro $}
fn run(group: u32, local: u32) {
    let item = group * {{ workgroup }}u + local;
    if item >= {{ u(product(counts)) }} {
        return;
    }
{{ unflatten("at", "item", counts) }}
$$ for j in inputs
$$   for i in inputs
    let x{{ i }}_{{ j }} = x_load{{ lanes }}({{ arguments(source(i, j)) }});
$$   endfor
$$   for a in outputs
    let half{{ a }}_{{ j }} = {{ combination(matrix[a], "x%d_" ~ j) }};
$$   endfor
$$ endfor
$$ for a in outputs
$$   for b in outputs
$$     set index = dest(a, b)
    if true{$ for dim, limit in limits.items() $} && {{ u(index[dim]) }} < {{ u(limit) }}{$ endfor $} {
        y_store{{ lanes }}({{ arguments(index) }}{{ combination(matrix[b], "half" ~ a ~ "_%d") }});
    }
$$   endfor
$$ endfor
}
