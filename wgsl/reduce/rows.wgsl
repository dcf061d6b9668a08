{# Reduces each row several times, and stores a row that depends on the results.

   The loads `termN`, `result` and `byproductN` read the earlier results from the variables `totalN`.
   `slices` invocations share a row. #}
$$ from "macros.wgsl" import names, sum_by_subgroups, unflatten with context
$$ set V = "vec4<%s>" % dtype.wgsl
$$ set row = names("at", counts)
$$ if slices > 1
var<workgroup> partial: array<{{ dtype.wgsl }}, {{ workgroup * (stages | length) }}>;
$$ endif

$$ for stage in stages
var<private> total{{ loop.index0 }}: {{ V }};
fn combine{{ loop.index0 }}(a: {{ V }}, b: {{ V }}) -> {{ V }} {
    return {{ apply(stage.code, dtype, "a", "b") }};
}
$$ endfor

fn run(group: u32, local: u32) {
    let slice = local % {{ slices }}u;
    let item = group * {{ workgroup // slices }}u + local / {{ slices }}u;
    let trips = select(0u, {{ u(trips) }}, item < {{ u(product(counts)) }});
{{ unflatten("at", "item", counts) }}
$$ for stage in stages
$$   set n = loop.index0
$$   set total = "total%d" % n
    {{ total }} = {{ V }}({{ literal(stage.identity, dtype) }});
    for (var k = slice; k < trips; k += {{ slices }}u) {
        {{ total }} = combine{{ n }}({{ total }}, term{{ n }}_load4({{ row }}k));
    }
    {{ total }} = combine{{ n }}({{ total }}, {{ total }}.zwxy);
    {{ total }} = combine{{ n }}({{ total }}, {{ total }}.yxwz).xxxx;
$$   if by_subgroups and stage.name == "sum"
    var sum{{ n }} = {{ total }}.x;
{{ sum_by_subgroups("sum%d" % n, n * workgroup) }}
    {{ total }} = {{ V }}(sum{{ n }});
$$   elif slices > 1
$$     set own = "%du + local" % (n * workgroup)
    partial[{{ own }}] = {{ total }}.x;
    workgroupBarrier();
$$     for level in range(slices.bit_length() - 1) | reverse
    if slice < {{ 2 ** level }}u {
        {{ total }} = combine{{ n }}({{ total }}, {{ V }}(partial[{{ own }} + {{ 2 ** level }}u]));
        partial[{{ own }}] = {{ total }}.x;
    }
    workgroupBarrier();
$$     endfor
    {{ total }} = {{ V }}(partial[{{ own }} - slice]);
$$   endif

$$ endfor
$$ for name in byproducts
    if slice == 0u && item < {{ u(product(counts)) }} {
        {{ name }}_store({{ row }}{{ name }}_load({{ row }}0u));
    }
$$ endfor
    for (var k = slice; k < trips; k += {{ slices }}u) {
        y_store4({{ row }}k, result_load4({{ row }}k));
    }
}
