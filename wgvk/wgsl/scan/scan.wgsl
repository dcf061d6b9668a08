{# y[row, k] = x[row, 0] combined with x[row, 1] and so on up to x[row, k].

   `slices` invocations share a row. Each totals its stretch, learns the total of the stretches
   before it, and goes over its own again. With `by_columns`, neighbours take different rows. #}
$$ set T = dtype.wgsl
$$ set rows_per_group = workgroup // slices
$$ set apart = rows_per_group if by_columns else 1
$$ if slices > 1
var<workgroup> totals: array<{{ T }}, {{ workgroup }}>;
$$ endif

fn join(before: {{ T }}, after: {{ T }}) -> {{ T }} {
    let a = vec4(before);
    let b = vec4(after);
    return ({{ apply(code, dtype, "a", "b") }}).x;
}

fn run(group: u32, local: u32) {
    let slice = local / {{ apart }}u % {{ slices }}u;
    let row = group * {{ rows_per_group }}u + local {{ "%" if by_columns else "/" }} {{ rows_per_group if by_columns else slices }}u;
    let start = slice * {{ u(stretch) }};
    let end = select(0u, min(start + {{ u(stretch) }}, {{ u(length) }}), row < {{ u(rows) }});
    let nothing = {{ literal(identity, dtype) }};
    var total = nothing;
$$ if slices > 1
    for (var k = start; k < end; k++) {
        total = join(total, x_load(row, k));
    }
    totals[local] = total;
    workgroupBarrier();
$$   for level in range(slices.bit_length() - 1)
    if slice >= {{ 2 ** level }}u {
        total = join(totals[local - {{ 2 ** level * apart }}u], total);
    }
    workgroupBarrier();
    totals[local] = total;
    workgroupBarrier();
$$   endfor
    total = nothing;
    if slice > 0u {
        total = totals[local - {{ apart }}u];
    }
$$ endif
    for (var k = start; k < end; k++) {
        total = join(total, x_load(row, k));
        y_store(row, k, total);
    }
}
