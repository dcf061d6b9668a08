{# y[batch, row, n] = sum over k of a[batch, row, k] * b[batch, k, n], for so few rows that it is
   bound by reading b.

   `across` invocations each take four columns of `rows` rows, `slices` times over. A slice takes
   `run` vectors of k at a time, so that many loads are in flight, and packed weights share theirs.
   With `stages`, a slice computes each vector of a only once, and shares it in workgroup memory.
   With `eps`, a row of y is divided by the root mean square of that of x. #}
$$ from "macros.wgsl" import names, unflatten with context
$$ set V = "vec4<%s>" % dtype.wgsl
$$ set normed = eps is not none
$$ set batch = names("batch", batch_sizes)
$$ set rows = range(t.rows)
$$ set teams = [t.slices, 8] | min
var<workgroup> partial: array<{{ V }}, {{ t.rows * t.slices * [t.across, t.run * t.stages] | max }}>;
$$ if normed
var<workgroup> partial_squares: array<f32, {{ t.rows * workgroup }}>;

fn take(sum: ptr<function, f32>, x: vec4f, a: vec4f) -> vec4f {
    *sum += dot(x, x);
    return a;
}
$$ endif

$$ macro take(i, r)
$$   set index = "%srow%d, %du * trip + %s" % (batch, i, t.run, r)
{{ "take(&squares%d, x_load4(%s), a_load4(%s))" % (i, index, index) if normed else "a_load4(%s)" % index -}}
$$ endmacro

$$ macro multiply()
$$   for r in range(t.run)
$$     for q in range(4)
        let b{{ r }}_{{ q }} = b_load4({{ batch }}trip, {{ 4 * r + q }}u, column);
$$     endfor
$$     for i in rows
        let a{{ r }}_{{ i }} = {{ "partial[%du + slice]" % ((i * t.run + r) * t.slices) if t.stages else take(i, "%du" % r) }};
$$       for q in range(4)
        sum{{ i }} += a{{ r }}_{{ i }}[{{ q }}] * b{{ r }}_{{ q }};
$$       endfor
$$     endfor
$$   endfor
$$ endmacro

fn run(group: u32, local: u32) {
    let slice = {{ "local / %du" % t.across if t.slices > 1 else "0u" }}; // a CPU loads uniform values once
    let first_row = group % {{ u(row_blocks) }} * {{ t.rows }}u;
    let own = group / {{ u(row_blocks) }} % {{ u(column_blocks) }} * {{ t.across }}u + local % {{ t.across }}u;
    let column = min(own, {{ u(N4 - 1) }});
{{ unflatten("batch", "group / " ~ u(row_blocks * column_blocks), batch_sizes) }}
$$ for i in rows
    let row{{ i }} = min(first_row + {{ i }}u, {{ u(M - 1) }});
    var sum{{ i }} = {{ V }}();
    var squares{{ i }} = 0.0;
$$ endfor
$$ if t.stages
    for (var first = 0u; first < {{ u(trips) }}; first += {{ t.slices }}u) {
        let trip = first + slice;
$$   for part in range(-(-t.run // t.across))
        let vector{{ part }} = local % {{ t.across }}u + {{ part * t.across }}u;
        if trip < {{ u(trips) }} && vector{{ part }} < {{ t.run }}u {
$$     for i in rows
            partial[({{ i * t.run }}u + vector{{ part }}) * {{ t.slices }}u + slice] = {{ take(i, "vector%d" % part) }};
$$     endfor
        }
$$   endfor
        workgroupBarrier();
        if trip < {{ u(trips) }} {
{{ multiply() }}
        }
        workgroupBarrier();
    }
$$ else
    for (var trip = slice; trip < {{ u(trips) }}; trip += {{ t.slices }}u) {
{{ multiply() }}
    }
$$ endif

$$ if normed and t.stages
$$   for i in rows
    partial_squares[{{ i * workgroup }}u + local] = squares{{ i }};
$$   endfor
    workgroupBarrier();
$$   for i in rows
    squares{{ i }} = {$ for other in range(t.across) $}partial_squares[{{ i * workgroup + other }}u + slice * {{ t.across }}u]{{ " + " if not loop.last }}{$ endfor $};
$$   endfor
    workgroupBarrier();
$$ endif

    // The slices add up in two rounds, in a fixed order.
$$ for count, step in ((t.slices // teams, teams), (teams, 1)) if count > 1
$$   for i in rows
    partial[{{ i * workgroup }}u + local] = sum{{ i }};
$$     if normed
    partial_squares[{{ i * workgroup }}u + local] = squares{{ i }};
$$     endif
$$   endfor
    workgroupBarrier();
    if slice < {{ step }}u {
$$   for i in rows
$$     for other in range(1, count)
        sum{{ i }} += partial[local + {{ i * workgroup + other * step * t.across }}u];
$$       if normed
        squares{{ i }} += partial_squares[local + {{ i * workgroup + other * step * t.across }}u];
$$       endif
$$     endfor
$$   endfor
    }
    workgroupBarrier();
$$ endfor
$$ for i in rows
    if slice == 0u && own == column && row{{ i }} == first_row + {{ i }}u {
$$   if normed
        sum{{ i }} *= inverseSqrt(squares{{ i }} / f32({{ u(K) }}) + {{ literal(eps, dtype) }});
$$   endif
        y_store4({{ batch }}row{{ i }}, column, sum{{ i }});
    }
$$ endfor
}
