{# y[batch, n] = sum over k of a[batch, k] * b[batch, k, n], which is bound by reading b.

   `across` invocations each take four columns, `slices` times over. A slice takes `run` vectors
   of k at a time, so that many loads are in flight, and packed weights share theirs.
   With `eps`, y is divided by the root mean square of x. #}
$$ from "macros.wgsl" import names, unflatten with context
$$ set V = "vec4<%s>" % dtype.wgsl
$$ set normed = eps is not none
$$ set batch = names("batch", batch_sizes)
$$ set teams = [slices, 8] | min
var<workgroup> partial: array<{{ V }}, {{ workgroup }}>;
$$ if normed
var<workgroup> partial_squares: array<f32, {{ workgroup }}>;
$$ endif

fn run(group: u32, local: u32) {
    let slice = local / {{ across }}u;
    let own = group % {{ u(column_blocks) }} * {{ across }}u + local % {{ across }}u;
    let column = min(own, {{ u(N4 - 1) }});
{{ unflatten("batch", "group / " ~ u(column_blocks), batch_sizes) }}
    var sum = {{ V }}();
    var squares = 0.0;
    for (var trip = slice; trip < {{ u(trips) }}; trip += {{ slices }}u) {
$$ for r in range(run)
        let a{{ r }} = a_load4({{ batch }}{{ run }}u * trip + {{ r }}u);
$$   if normed
        let x{{ r }} = x_load4({{ batch }}{{ run }}u * trip + {{ r }}u);
        squares += dot(x{{ r }}, x{{ r }});
$$   endif
$$   for q in range(4)
        sum += a{{ r }}[{{ q }}] * b_load4({{ batch }}trip, {{ 4 * r + q }}u, column);
$$   endfor
$$ endfor
    }

    // The slices add up in two rounds, in a fixed order.
$$ for count, step in ((slices // teams, teams), (teams, 1)) if count > 1
    partial[local] = sum;
$$   if normed
    partial_squares[local] = squares;
$$   endif
    workgroupBarrier();
    if slice < {{ step }}u {
$$   for other in range(1, count)
        sum += partial[local + {{ other * step * across }}u];
$$     if normed
        squares += partial_squares[local + {{ other * step * across }}u];
$$     endif
$$   endfor
    }
    workgroupBarrier();
$$ endfor
    if slice == 0u && own == column {
$$ if normed
        sum *= inverseSqrt(squares / f32({{ u(K) }}) + {{ literal(eps, dtype) }});
$$ endif
        y_store4({{ batch }}column, sum);
    }
}
