{# Joins the parts of an attention whose keys were split among workgroups. #}
$$ import "attention/common.wgsl" as common with context
$$ from "macros.wgsl" import names, unflatten with context
$$ set row = names("at", counts[:-1])
fn run(group: u32, local: u32) {
    let item = group * {{ workgroup }}u + local;
    if item >= {{ u(product(counts)) }} {
        return;
    }
{{ unflatten("at", "item", counts) }}
    let column = at_{{ counts | length - 1 }};
    var peak = {{ common.lowest }}.x;
$$ for part in range(parts)
    let weighing{{ part }} = x_load4({{ part }}u, {{ row }}{{ counts[-1] }}u).xy;
    peak = max(peak, weighing{{ part }}.x);
$$ endfor
    var total = 0.0;
    var sum = vec4f();
$$ for part in range(parts)
    let decay{{ part }} = exp(weighing{{ part }}.x - peak);
    total += decay{{ part }} * weighing{{ part }}.y;
    sum += decay{{ part }} * x_load4({{ part }}u, {{ row }}column);
$$ endfor
    y_store4({{ row }}column, sum * inverse(total));
{{ common.store_logsumexp(row, "column", "peak", "total") }}
}

{{ common.functions() }}
