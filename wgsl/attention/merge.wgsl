{# Joins the parts of an attention whose keys were split among workgroups.
   `slices` neighbouring invocations share the parts of a vector of the result. #}
$$ import "attention/common.wgsl" as common with context
$$ from "macros.wgsl" import names, unflatten with context
$$ set row = names("at", counts[:-1])
$$ if slices > 1
var<workgroup> weighings: array<vec2f, {{ workgroup }}>;
var<workgroup> sums: array<vec4f, {{ workgroup }}>;
$$ endif

{# Declares `peak`, `total` and `sum`: those of `count` parts together. #}
$$ macro join(count)
    var peak = {{ common.lowest }}.x;
$$   for part in range(count)
{{ caller(part) -}}
    peak = max(peak, weighing{{ part }}.x);
$$   endfor
    var total = 0.0;
    var sum = vec4f();
$$   for part in range(count)
    let decay{{ part }} = exp(weighing{{ part }}.x - peak);
    total += decay{{ part }} * weighing{{ part }}.y;
    sum += decay{{ part }} * sum{{ part }};
$$   endfor
$$ endmacro

fn run(group: u32, local: u32) {
    let wanted = group * {{ workgroup // slices }}u + local / {{ slices }}u;
    let item = min(wanted, {{ u(product(counts) - 1) }});
    let slice = local % {{ slices }}u;
{{ unflatten("at", "item", counts) }}
    let column = at_{{ counts | length - 1 }};
$$ call(part) join(parts // slices)
    let weighing{{ part }} = x_load4({{ part * slices }}u + slice, {{ row }}{{ counts[-1] }}u).xy;
    let sum{{ part }} = x_load4({{ part * slices }}u + slice, {{ row }}column);
$$ endcall
$$ if slices > 1
    weighings[local] = vec2(peak, total);
    sums[local] = sum;
    workgroupBarrier();
$$ endif
    if item == wanted && slice == 0u {
$$ if slices > 1
$$   call(other) join(slices)
    let weighing{{ other }} = weighings[local + {{ other }}u];
    let sum{{ other }} = sums[local + {{ other }}u];
$$   endcall
$$ endif
        y_store4({{ row }}column, sum * inverse(total));
{{ common.store_logsumexp(row, "column", "peak", "total") }}
    }
}

{{ common.functions() }}
