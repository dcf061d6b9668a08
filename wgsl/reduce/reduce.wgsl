{# y[kept] = x[kept, 0] combined with x[kept, 1] and so on.

   `slices` invocations share each result. With `by_columns` the four lanes are four results,
   along the last kept dim; otherwise they are four terms of one. #}
$$ from "macros.wgsl" import names, sum_by_subgroups, unflatten with context
$$ set V = "vec4<%s>" % dtype.wgsl
$$ set results = workgroup // slices
$$ set apart = results if by_columns else 1
$$ if slices > 1
var<workgroup> partial: array<{{ V }}, {{ workgroup }}>;
$$ endif

fn combine(a: {{ V }}, b: {{ V }}) -> {{ V }} {
    return {{ apply(code, dtype, "a", "b") }};
}

fn run(group: u32, local: u32) {
    let slice = local / {{ apart }}u % {{ slices }}u;
    let item = group * {{ results }}u + local {{ "%" if by_columns else "/" }} {{ results if by_columns else slices }}u;
    let wanted = item < {{ u(product(counts)) }};
{{ unflatten("at", "item", counts) }}
    var total = {{ V }}({{ literal(identity, dtype) }});
    if wanted {
        for (var k = slice; k < {{ u(trips) }}; k += {{ slices }}u) {
            total = combine(total, x_load4({{ names("at", counts) }}k));
        }
    }
$$ if by_subgroups
{{ sum_by_subgroups("total") }}
$$ elif slices > 1
    partial[local] = total;
$$   for level in range(slices.bit_length() - 1) | reverse
    workgroupBarrier();
    if slice < {{ 2 ** level }}u {
        total = combine(total, partial[local + {{ 2 ** level * apart }}u]);
        partial[local] = total;
    }
$$   endfor
$$ endif
    if wanted && slice == 0u {
$$ if by_columns
        y_store4({{ names("at", counts) }}total);
$$ else
        total = combine(total, total.zwxy);
        y_store({{ names("at", counts) }}combine(total, total.yxwz).x);
$$ endif
    }
}
