{# Solves a[batch] @ x[batch] = b[batch] for a lower triangular a, four columns to an invocation. #}
$$ from "macros.wgsl" import unflatten with context
$$ set V = "vec4<%s>" % dtype.wgsl

fn run(group: u32, local: u32) {
    let item = group * {{ workgroup }}u + local;
    if item >= {{ u(product(places)) }} {
        return;
    }
{{ unflatten("at", "item", places) }}
    var known: array<{{ V }}, {{ most }}>;
    for (var row = 0u; row < {{ u(n) }}; row++) {
        var rest = b_load4(at_0, row, at_1);
        for (var column = 0u; column < row; column++) {
            rest -= a_load(at_0, row, column) * known[column];
        }
$$ if not has_unit_diagonal
        rest = {{ apply("{fn.division.divide}({0}, {1})", dtype, "rest", V ~ "(a_load(at_0, row, row))") }};
$$ endif
        known[row] = rest;
        x_store4(at_0, row, at_1, rest);
    }
}
