{# y[batch, row, n] = sum over k of a[batch, row, k] * b[batch, k, n].

   `batch` and `row` each stand for several dims. An invocation keeps `rows` x `vectors` groups
   of four results in registers. A workgroup is `across` x `down` such tiles, `slices` times
   over; each slice takes a share of k. With `steps`, operands pass through workgroup memory. #}
$$ from "macros.wgsl" import names, unflatten with context
$$ set V = "vec4<%s>" % T
$$ set rows, vectors = range(t.rows), range(t.vectors)
$$ set tiles = t.across * t.down
$$ set depth = t.steps * t.slices
$$ set batch_index = names("batch", batch_sizes)

{# Adds the products of four values of k, once `a_i` and `b_q_j` are loaded. #}
$$ macro multiply()
$$   for q in range(4)
$$     for i in rows
$$       for j in vectors
$$         if T in ("f32", "f64")
        sum_{{ i }}_{{ j }} = fma({{ V }}(a_{{ i }}[{{ q }}]), b_{{ q }}_{{ j }}, sum_{{ i }}_{{ j }});
$$         else
        sum_{{ i }}_{{ j }} += a_{{ i }}[{{ q }}] * b_{{ q }}_{{ j }};
$$         endif
$$       endfor
$$     endfor
$$   endfor
$$ endmacro

$$ if t.shared_vectors
var<workgroup> tile: array<{{ V }}, {{ t.shared_vectors }}>;
$$ endif

fn put(batch: u32, row: u32, column: u32, sum: {{ V }}) {
    if row < {{ u(M) }} && column < {{ u(N4) }} {
{{ unflatten("batch", "batch", batch_sizes) }}{{ unflatten("row", "row", row_sizes) }}
        y_store4({{ batch_index }}{{ names("row", row_sizes) }}column, sum);
    }
}

fn run(group: u32, local: u32) {
    let across = local % {{ t.across }}u;
    let down = local / {{ t.across }}u % {{ t.down }}u;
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
$$   for i in rows
    let row{{ i }} = min(first_row + down + {{ i * t.down }}u, {{ u(M - 1) }});
{{ unflatten("row%d" % i, "row%d" % i, row_sizes) }}
$$   endfor
$$   for j in vectors
    let column{{ j }} = min(first_column + across + {{ j * t.across }}u, {{ u(N4 - 1) }});
$$   endfor
    for (var k = slice; k < {{ u(K4) }}; k += {{ t.slices }}u) {
$$   for i in rows
        let a_{{ i }} = a_load4({{ batch_index }}{{ names("row%d" % i, row_sizes) }}k);
$$   endfor
$$   for q in range(4)
$$     for j in vectors
        let b_{{ q }}_{{ j }} = b_load4({{ batch_index }}4u * k + {{ q }}u, column{{ j }});
$$     endfor
$$   endfor
{{ multiply() }}
    }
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
    var a_next{{ p }} = a_load4({{ batch_index }}{{ names("row%d" % p, row_sizes) }}a_k{{ p }});
$$   endfor
$$   for p in b_parts
    let b_item{{ p }} = (local + {{ p * workgroup }}u) % {{ t.block_vectors * depth * 4 }}u;
    let b_k{{ p }} = b_item{{ p }} / {{ t.block_vectors }}u;
    let column{{ p }} = min(first_column + b_item{{ p }} % {{ t.block_vectors }}u, {{ u(N4 - 1) }});
    var b_next{{ p }} = b_load4({{ batch_index }}b_k{{ p }}, column{{ p }});
$$   endfor

    // Two stages alternate, so one barrier per trip is enough.
    var stage = 0u;
    for (var k = 0u; k < {{ u(K4) }}; k += {{ depth }}u) {
$$   for p in a_parts
        {{ "if local < %du " % (t.block_rows * depth - p * workgroup) if loop.last else "" }}{ tile[stage + a_place{{ p }}] = a_next{{ p }}; }
$$   endfor
$$   for p in b_parts
        {{ "if local < %du " % (t.block_vectors * depth * 4 - p * workgroup) if loop.last else "" }}{ tile[stage + {{ b_start }}u + b_item{{ p }}] = b_next{{ p }}; }
$$   endfor
        workgroupBarrier();
        // These arrive while the products below are taken.
        let ahead = min(k + {{ depth }}u, {{ u(K4 - depth) }});
$$   for p in a_parts
        a_next{{ p }} = a_load4({{ batch_index }}{{ names("row%d" % p, row_sizes) }}ahead + a_k{{ p }});
$$   endfor
$$   for p in b_parts
        b_next{{ p }} = b_load4({{ batch_index }}4u * ahead + b_k{{ p }}, column{{ p }});
$$   endfor
        let a_base = stage + slice * {{ t.steps * t.a_pitch }}u + down;
        let b_base = stage + {{ b_start }}u + slice * {{ t.steps * 4 * t.block_vectors }}u + across;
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
{{ multiply() }}
        }
$$   endfor
        stage = {{ t.stage_vectors }}u - stage;
    }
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
    tile[{{ ((i - part[0]) * t.vectors + j) * workgroup }}u + local] = sum_{{ i }}_{{ j }};
$$       endfor
$$     endfor
    workgroupBarrier();
    for (var e = slice; e < {{ count }}u; e += {{ t.slices }}u) {
        var sum = tile[e * {{ workgroup }}u + own];
$$     for other in range(1, t.slices)
        sum += tile[e * {{ workgroup }}u + {{ other * tiles }}u + own];
$$     endfor
        let i = {{ part[0] }}u + e / {{ t.vectors }}u;
        put(batch, first_row + down + i * {{ t.down }}u, first_column + across + e % {{ t.vectors }}u * {{ t.across }}u, sum);
    }
$$   endfor
$$ endif
}
