{# y[batch, row, n] = sum over k of a[batch, row, k] * b[batch, k, n].

   `batch` and `row` each stand for several dims. An invocation keeps `rows` x `vectors` groups
   of four results in registers. A workgroup is `across` x `down` such tiles, `slices` times
   over; each slice takes a share of k. With `steps`, operands pass through workgroup memory.

   With `halves`, each 32-bit element there is a pair of fp16 neighbours along k. A trip sums their
   products in fp16, two to an instruction, and adds the result to the fp32 sums. #}
$$ from "macros.wgsl" import names, place_in_tile, unflatten with context
$$ set V = "vec4<%s>" % T
$$ set rows, vectors = range(t.rows), range(t.vectors)
$$ set tiles = t.across * t.down
$$ set depth = t.steps * t.slices
$$ set packing = 2 if t.halves else 1
$$ set batch_index = names("batch", batch_sizes)
{{ "enable f16;" if t.halves }}

{# Adds the products of four elements along k, once `a_i` and `b_q_j` are loaded. #}
$$ macro multiply(in_halves=false)
$$   for q in range(4)
$$     for i in rows
$$       for j in vectors
$$         if in_halves
        part_{{ i }}_{{ j }} = add_products(a_{{ i }}[{{ q }}], b_{{ q }}_{{ j }}, part_{{ i }}_{{ j }});
$$         elif T in ("f32", "f64")
        sum_{{ i }}_{{ j }} = fma({{ V }}(a_{{ i }}[{{ q }}]), b_{{ q }}_{{ j }}, sum_{{ i }}_{{ j }});
$$         else
        sum_{{ i }}_{{ j }} += a_{{ i }}[{{ q }}] * b_{{ q }}_{{ j }};
$$         endif
$$       endfor
$$     endfor
$$   endfor
$$ endmacro

{# The whole sums, with no workgroup memory. A slice takes `run` vectors of k at a time. #}
$$ macro sum_directly(run)
$$   for i in rows
    let own_row{{ i }} = min(first_row + down + {{ i * t.down }}u, {{ u(M - 1) }});
{{ unflatten("own_row%d" % i, "own_row%d" % i, row_sizes) }}
$$   endfor
$$   for j in vectors
    let own_column{{ j }} = min(first_column + across + {{ j * t.across }}u, {{ u(N4 - 1) }});
$$   endfor
    for (var k = slice * {{ run }}u; k < {{ u(K4) }}; k += select(1u, {{ run * (t.slices - 1) + 1 }}u, (k + 1u) % {{ run }}u == 0u)) {
$$   for i in rows
        let a_{{ i }} = a_load4({{ batch_index }}{{ names("own_row%d" % i, row_sizes) }}k);
$$   endfor
$$   for q in range(4)
$$     for j in vectors
        let b_{{ q }}_{{ j }} = b_load4({{ batch_index }}4u * k + {{ q }}u, own_column{{ j }});
$$     endfor
$$   endfor
{{ multiply() }}
    }
$$ endmacro

{# The vectors that go into workgroup memory. #}
$$ macro fetch_a(p, k)
$$   set start = "a_load4(" ~ batch_index ~ names("row%d" % p, row_sizes)
{{ "pair_within(%s2u * (%s)), %s2u * (%s) + 1u))" % (start, k, start, k) if t.halves else "%s%s)" % (start, k) -}}
$$ endmacro
$$ macro fetch_b(p, k)
$$   set load = "b_load4(" ~ batch_index ~ "%s, column" ~ p ~ ")"
{{ "pair_between(%s, %s)" % (load % ("2u * (%s)" % k), load % ("2u * (%s) + 1u" % k)) if t.halves else load % k -}}
$$ endmacro

$$ if t.shared_vectors
var<workgroup> tile: array<{{ "vec4u" if t.halves else V }}, {{ t.shared_vectors }}>;
$$ endif

fn put(batch: u32, row: u32, column: u32, sum: {{ V }}) {
    if row < {{ u(M) }} && column < {{ u(N4) }} {
{{ unflatten("batch", "batch", batch_sizes) }}{{ unflatten("row", "row", row_sizes) }}
        y_store4({{ batch_index }}{{ names("row", row_sizes) }}column, sum);
    }
}

fn run(group: u32, local: u32) {
{{ place_in_tile(t.down, t.across, t.is_paired) }}
    let slice = local / {{ tiles }}u;
    let first_column = group % {{ u(column_blocks) }} * {{ t.block_vectors }}u;
    let first_row = group / {{ u(column_blocks) }} % {{ u(row_blocks) }} * {{ t.block_rows }}u;
    let batch = group / {{ u(column_blocks * row_blocks) }};
{{ unflatten("batch", "batch", batch_sizes) }}
$$ for i in rows
$$   for j in vectors
    var sum_{{ i }}_{{ j }} = {{ V }}();
$$   endfor
$$ endfor

    // Rows and columns past the edge repeat the last one, and are not stored.
$$ if not t.steps
{{ sum_directly(1) }}
$$ else
$$   set a_parts = range(-(-t.block_rows * depth // workgroup))
$$   set b_parts = range(-(-t.block_vectors * depth * 4 // workgroup))
$$   set b_start = depth * t.a_pitch
    // What each invocation fetches for the whole workgroup.
$$   for p in a_parts
    let a_item{{ p }} = (local + {{ p * workgroup }}u) % {{ t.block_rows * depth }}u;
    let a_k{{ p }} = a_item{{ p }} % {{ depth }}u;
    let a_place{{ p }} = a_k{{ p }} * {{ t.a_pitch }}u + a_item{{ p }} / {{ depth }}u;
    let row{{ p }} = min(first_row + a_item{{ p }} / {{ depth }}u, {{ u(M - 1) }});
{{ unflatten("row%d" % p, "row%d" % p, row_sizes) }}
    var a_next{{ p }} = {{ fetch_a(p, "a_k%d" % p) }};
$$   endfor
$$   for p in b_parts
    let b_item{{ p }} = (local + {{ p * workgroup }}u) % {{ t.block_vectors * depth * 4 }}u;
    let b_k{{ p }} = b_item{{ p }} / {{ t.block_vectors }}u;
    let column{{ p }} = min(first_column + b_item{{ p }} % {{ t.block_vectors }}u, {{ u(N4 - 1) }});
    var b_next{{ p }} = {{ fetch_b(p, "b_k%d" % p) }};
$$   endfor

    // Two stages alternate, so one barrier per trip is enough.
    var stage = 0u;
    for (var k = 0u; k < {{ u(K4 // packing) }}; k += {{ depth }}u) {
$$   for p in a_parts
        {{ "if local < %du " % (t.block_rows * depth - p * workgroup) if loop.last else "" }}{ tile[stage + a_place{{ p }}] = a_next{{ p }}; }
$$   endfor
$$   for p in b_parts
        {{ "if local < %du " % (t.block_vectors * depth * 4 - p * workgroup) if loop.last else "" }}{ tile[stage + {{ b_start }}u + b_item{{ p }}] = b_next{{ p }}; }
$$   endfor
        workgroupBarrier();
        // These arrive while the products below are taken.
        let ahead = min(k + {{ depth }}u, {{ u(K4 // packing - depth) }});
$$   for p in a_parts
        a_next{{ p }} = {{ fetch_a(p, "ahead + a_k%d" % p) }};
$$   endfor
$$   for p in b_parts
        b_next{{ p }} = {{ fetch_b(p, "4u * ahead + b_k%d" % p) }};
$$   endfor
        let a_base = stage + slice * {{ t.steps * t.a_pitch }}u + down;
        let b_base = stage + {{ b_start }}u + slice * {{ t.steps * 4 * t.block_vectors }}u + across;
$$   for i in rows if t.halves
$$     for j in vectors
        var part_{{ i }}_{{ j }} = mat4x2h();
$$     endfor
$$   endfor
$$   for step in range(t.steps)
        {
$$     for i in rows
        let a_{{ i }} = tile[a_base + {{ step * t.a_pitch + i * t.down }}u];
$$     endfor
$$     for q in range(4)
$$       for j in vectors
        let b_{{ q }}_{{ j }} = tile[b_base + {{ (4 * step + q) * t.block_vectors + j * t.across }}u];
$$       endfor
$$     endfor
{{ multiply(t.halves) }}
        }
$$   endfor
$$   for i in rows if t.halves
$$     for j in vectors
        sum_{{ i }}_{{ j }} += widen(part_{{ i }}_{{ j }});
$$     endfor
$$   endfor
        stage = {{ t.stage_vectors }}u - stage;
    }
$$   if t.halves

    // Where fp16 has overflowed, or has lost digits among its subnormals, fp32 starts again.
    if {$ for i in rows $}!is_in_range({$ for j in vectors $}abs(sum_{{ i }}_{{ j }}){{ " + " if not loop.last }}{$ endfor $}){{ " || " if not loop.last }}{$ endfor $} {
$$     for i in rows
$$       for j in vectors
        sum_{{ i }}_{{ j }} = vec4f();
$$       endfor
$$     endfor
{{ sum_directly(2 * t.steps) }}
    }
$$   endif
$$ endif

$$ if t.slices == 1
$$   for i in rows
$$     for j in vectors
    put(batch, first_row + down + {{ i * t.down }}u, first_column + across + {{ j * t.across }}u, sum_{{ i }}_{{ j }});
$$     endfor
$$   endfor
$$ else
    // The slices add up their sums in a fixed order, a few rows at a time.
    let own = local % {{ tiles }}u;
$$   for part in rows | batch(t.rows_per_round)
$$     set count = (part | length) * t.vectors
$$     if t.steps or not loop.first
    workgroupBarrier();
$$     endif
$$     for i in part
$$       for j in vectors
    tile[{{ ((i - part[0]) * t.vectors + j) * workgroup }}u + local] = {{ "bitcast<vec4u>" if t.halves }}(sum_{{ i }}_{{ j }});
$$       endfor
$$     endfor
    workgroupBarrier();
    for (var e = slice; e < {{ count }}u; e += {{ t.slices }}u) {
        var sum = {{ "bitcast<vec4f>" if t.halves }}(tile[e * {{ workgroup }}u + own]);
$$     for other in range(1, t.slices)
        sum += {{ "bitcast<vec4f>" if t.halves }}(tile[e * {{ workgroup }}u + {{ other * tiles }}u + own]);
$$     endfor
        let i = {{ part[0] }}u + e / {{ t.vectors }}u;
        put(batch, first_row + down + i * {{ t.down }}u, first_column + across + e % {{ t.vectors }}u * {{ t.across }}u, sum);
    }
$$   endfor
$$ endif
}
$$ if t.halves
$$   include "gemm/half_pairs.wgsl"
$$ endif
