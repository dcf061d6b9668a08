{# y[batch, row, n] = sum over k of a[batch, row, k] * b[batch, k, n], for so few rows that it is
   bound by reading b.

   `across` invocations each take four columns of `rows` rows, `slices` times over. A slice takes
   `run` vectors of k at a time, so that many loads are in flight, and packed weights share theirs.
   With `stages`, a slice computes each vector of a only once, and shares it in workgroup memory.
   With `eps`, a row of y is divided by the root mean square of that of x.
   With `block`, b holds levels, and each such number of vectors has one `scale` and `offset`. #}
$$ from "macros.wgsl" import names, unflatten with context
$$ set V = "vec4<%s>" % dtype.wgsl
$$ set normed = eps is not none
$$ set batch = names("batch", batch_sizes)
$$ set rows = range(t.rows)
$$ set teams = [t.slices // t.rows, 8] | min
$$ set teams = teams if 1 < teams < t.slices else t.slices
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
$$       set name = "%d_%d" % (r // block, i) if block else i
$$       if block and r % block == 0
        var sum{{ name }} = {{ V }}();
        var total{{ name }} = {{ V }}();
$$       endif
        let a{{ r }}_{{ i }} = {{ "partial[%du + slice]" % ((i * t.run + r) * t.slices) if t.stages else take(i, "%du" % r) }};
$$       for q in range(4)
        sum{{ name }} += a{{ r }}_{{ i }}[{{ q }}] * b{{ r }}_{{ q }};
$$       endfor
$$       if block
        total{{ name }} += a{{ r }}_{{ i }};
$$         if r % block == block - 1
$$           set place = "%strip, %du, column" % (batch, 4 * r)
        sum{{ i }} += sum{{ name }} * scale_load4({{ place }}) + dot(total{{ name }}, vec4(1.0)) * offset_load4({{ place }});
$$         endif
$$       endif
$$     endfor
$$   endfor
$$ endmacro

{# Declares `sum` and `squares`: of row `i`, over the slices from `first` on, `step` apart. #}
$$ macro add_up(i, first, step, end, are_squares_spread)
        let at = {{ i }} * {{ workgroup }}u + {{ first }} * {{ t.across }}u;
        let own_at = at + local % {{ t.across }}u;
        var sum = {{ V }}();
        var squares = 0.0;
$$   for other in range(0, end, step)
$$     set guard = "if %s < %du " % (first, end - other) if other + step > end else ""
        {{ guard }}{
            sum += partial[own_at + {{ other * t.across }}u];
$$     for member in range([t.across, t.run] | min if are_squares_spread else 1) if normed
            squares += partial_squares[{{ "at" if are_squares_spread else "own_at" }} + {{ other * t.across + member }}u];
$$     endfor
        }
$$   endfor
$$ endmacro

$$ macro store(i, sum, squares)
        if own == column && first_row + {{ i }} < {{ u(M) }} {
$$   if normed
            {{ sum }} *= inverseSqrt({{ squares }} / f32({{ u(K) }}) + {{ literal(eps, dtype) }});
$$   endif
            y_store4({{ batch }}first_row + {{ i }}, column, {{ sum }});
        }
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

$$ if t.slices == 1 and not t.stages
$$   for i in rows
{{ store("%du" % i, "sum%d" % i, "squares%d" % i) }}
$$   endfor
$$ else
    // The slices add up in a fixed order: `teams` of them for each row, and then one.
$$   for i in rows
    partial[{{ i * workgroup }}u + local] = sum{{ i }};
$$     if normed
    partial_squares[{{ i * workgroup }}u + local] = squares{{ i }};
$$     endif
$$   endfor
    workgroupBarrier();
$$   set has_teams = teams < t.slices
$$   if has_teams
    let team = slice % {{ teams }}u;
    let is_in_team = slice < {{ t.rows * teams }}u;
    var team_squares = 0.0;
    if is_in_team {
{{ add_up("slice / %du" % teams, "team", teams, t.slices, t.stages) }}
        partial[own_at] = sum;
        team_squares = squares;
    }
$$     if normed
{{ "    workgroupBarrier();" if t.stages }}
    if is_in_team {
        partial_squares[slice / {{ teams }}u * {{ workgroup }}u + local % {{ teams * t.across }}u] = team_squares;
    }
$$     endif
    workgroupBarrier();
$$   endif
    for (var i = slice; i < {{ t.rows }}u; i += {{ t.slices }}u) {
{{ add_up("i", "0u", 1, teams, t.stages and not has_teams) }}
{{ store("i", "sum", "squares") }}
    }
$$ endif
}
