{# y[batch, n] = sum over k of a[batch, k] * b[batch, k, n], which is bound by reading b.

   `across` invocations each take four columns, `slices` times over. A slice takes `run` vectors
   of k at a time, so that many loads are in flight, and packed weights share theirs. #}
$$ from "macros.wgsl" import names, unflatten with context
$$ set V = "vec4<%s>" % T
$$ set batch = names("batch", batch_sizes)
$$ set teams = [slices, 8] | min
var<workgroup> partial: array<{{ V }}, {{ workgroup }}>;

fn run(group: u32, local: u32) {
    let slice = local / {{ across }}u;
    let own = group % {{ u(column_blocks) }} * {{ across }}u + local % {{ across }}u;
    let column = min(own, {{ u(N4 - 1) }});
{{ unflatten("batch", "group / " ~ u(column_blocks), batch_sizes) }}
    var sum = {{ V }}();
    for (var trip = slice; trip < {{ u(trips) }}; trip += {{ slices }}u) {
$$ for r in range(run)
        let a{{ r }} = a_load4({{ batch }}{{ run }}u * trip + {{ r }}u);
$$   for q in range(4)
        sum += a{{ r }}[{{ q }}] * b_load4({{ batch }}trip, {{ 4 * r + q }}u, column);
$$   endfor
$$ endfor
    }

    // The slices add up in two rounds, in a fixed order.
$$ for count, step in ((slices // teams, teams), (teams, 1)) if count > 1
    partial[local] = sum;
    workgroupBarrier();
    if slice < {{ step }}u {
$$   for other in range(1, count)
        sum += partial[local + {{ other * step * across }}u];
$$   endfor
    }
    workgroupBarrier();
$$ endfor
    if slice == 0u && own == column {
        y_store4({{ batch }}column, sum);
    }
}
