{# y = softmax(q k^T * scale + bias) v, a block of keys at a time, tiled as a GEMM is.

   A workgroup is `down` x `across` invocations. Each holds `quads` x 4 queries' scores for `keys`
   keys, and their sums for `columns` vectors of v. Slabs of q and k, then of v, pass through two
   alternating stages of workgroup memory, each fetched while the one before is multiplied. #}
$$ import "attention/common.wgsl" as common with context
$$ from "macros.wgsl" import place_in_tile with context
$$ set head = common.head
$$ set quads, own_keys, columns = range(t.quads), range(t.keys), range(t.columns)
$$ set width = t.across * t.columns
$$ set stride = t.parts * t.block_keys
$$ set q_items, k_items, v_items = t.block_rows * t.steps, t.block_keys * t.steps, t.slab_keys * width
$$ set k_start = t.steps * t.q_pitch
var<workgroup> stages: array<vec4f, {{ 2 * t.stage_vectors }}>;
var<workgroup> weights: array<vec4f, {{ t.block_keys * t.weight_pitch }}>;

{# Repeats its body for each item that an invocation fetches, of so many for the workgroup. #}
$$ macro each(items)
$$   for p in range(-(-items // workgroup))
{{ caller(p, "if local < %du " % (items - p * workgroup) if (p + 1) * workgroup > items else "") -}}
$$   endfor
$$ endmacro

$$ macro fetch_q_and_k(declaration, first_key, d)
$$   call(p, _) each(q_items)
        {{ declaration }}q_next{{ p }} = q_load4({{ head }}q_row{{ p }}, {{ d }} + q_item{{ p }} % {{ t.steps }}u);
$$   endcall
$$   call(p, _) each(k_items)
        {{ declaration }}k_next{{ p }} = k_load4({{ head }}min({{ first_key }} + k_item{{ p }} / {{ t.steps }}u, last_key), {{ d }} + k_item{{ p }} % {{ t.steps }}u);
$$   endcall
$$ endmacro

$$ macro fetch_v(declaration, first_key)
$$   call(p, _) each(v_items)
        {{ declaration }}v_next{{ p }} = v_load4({{ head }}min({{ first_key }} + v_item{{ p }} / {{ width }}u, last_key), min(v_item{{ p }} % {{ width }}u, {{ value_vectors - 1 }}u));
$$   endcall
$$ endmacro

{# Combines the variables NAME0, NAME1, ... among the invocations that have the same queries. #}
$$ macro share(name, combine)
$$   for n in quads
        stages[stage + across * {{ t.weight_pitch }}u + {{ n * t.down }}u + down] = {{ name }}{{ n }};
$$   endfor
        workgroupBarrier();
$$   for n in quads
$$     for other in range(t.across)
$$       set theirs = "stages[stage + %du + down]" % (other * t.weight_pitch + n * t.down)
        {{ name }}{{ n }} = {{ theirs if loop.first else combine % (name ~ n, theirs) }};
$$     endfor
$$   endfor
        stage = {{ t.stage_vectors }}u - stage;
$$ endmacro

fn run(group: u32, local: u32) {
{{ place_in_tile(t.down, t.across, true) }}
{{ common.find_work() }}
$$ for n in quads
    let first_row{{ n }} = block_row + down + {{ 4 * n * t.down }}u;
{{ common.find_rows(n, "first_row%d + vec4u(0u, 1u, 2u, 3u) * %du" % (n, t.down)) }}
    var peak{{ n }} = {{ common.lowest }};
    var total{{ n }} = vec4f();
$$   for c in columns
    var sum{{ n }}_{{ c }} = mat4x4f();
$$   endfor
$$ endfor
$$ for name, items in (("q", q_items), ("k", k_items), ("v", v_items))
$$   call(p, _) each(items)
    let {{ name }}_item{{ p }} = (local + {{ p * workgroup }}u) % {{ items }}u;
$$   endcall
$$ endfor
$$ call(p, _) each(q_items)
    let q_row{{ p }} = min(block_row + q_item{{ p }} / {{ t.steps }}u, {{ u(queries - 1) }});
$$ endcall
    var start = part * {{ t.block_keys }}u;
{{ fetch_q_and_k("var ", "start", "0u") }}

    var stage = 0u;
    for (; start < key_count; start += {{ stride }}u) {
$$ for n in quads
$$   for j in own_keys
        var score{{ n }}_{{ j }} = vec4f();
$$   endfor
$$ endfor
        for (var d = 0u; d < {{ query_vectors }}u; d += {{ t.steps }}u) {
$$ call(p, guard) each(q_items)
            {{ guard }}{ stages[stage + q_item{{ p }} % {{ t.steps }}u * {{ t.q_pitch }}u + q_item{{ p }} / {{ t.steps }}u] = q_next{{ p }}; }
$$ endcall
$$ call(p, guard) each(k_items)
            {{ guard }}{ stages[stage + {{ k_start }}u + k_item{{ p }} % {{ t.steps }}u * {{ t.k_pitch }}u + k_item{{ p }} / {{ t.steps }}u] = k_next{{ p }}; }
$$ endcall
            workgroupBarrier();
            let is_last = d == {{ query_vectors - t.steps }}u;
            let next_start = start + select(0u, {{ stride }}u, is_last);
            let next_d = select(d + {{ t.steps }}u, 0u, is_last);
{{ fetch_q_and_k("", "next_start", "next_d") }}
$$ for step in range(t.steps)
            {
$$   for n in quads
            let q{{ n }} = transpose(mat4x4f({$ for i in range(4) $}stages[stage + down + {{ step * t.q_pitch + (4 * n + i) * t.down }}u], {$ endfor $}));
$$   endfor
$$   for j in own_keys
            let k{{ j }} = stages[stage + across + {{ k_start + step * t.k_pitch + j * t.across }}u];
$$     for n in quads
            score{{ n }}_{{ j }} = accumulate(score{{ n }}_{{ j }}, q{{ n }}, k{{ j }});
$$     endfor
$$   endfor
            }
$$ endfor
            stage = {{ t.stage_vectors }}u - stage;
        }

{{ fetch_v("var ", "start") }}
$$ for n in quads
        var highest{{ n }} = peak{{ n }};
$$   for j in own_keys
{{ common.mask("score%d_%d" % (n, j), n, "start + across + %du" % (j * t.across)) }}
        highest{{ n }} = max(highest{{ n }}, score{{ n }}_{{ j }});
$$   endfor
$$ endfor
{{ share("highest", "max(%s, %s)") }}
$$ for n in quads
        let decay{{ n }} = exp(peak{{ n }} - highest{{ n }});
        peak{{ n }} = highest{{ n }};
        total{{ n }} *= decay{{ n }};
$$   for j in own_keys
        let weight{{ n }}_{{ j }} = exp(score{{ n }}_{{ j }} - peak{{ n }});
        weights[across * {{ t.weight_pitch }}u + down + {{ j * t.across * t.weight_pitch + n * t.down }}u] = weight{{ n }}_{{ j }};
        total{{ n }} += weight{{ n }}_{{ j }};
$$   endfor
$$   for c in columns
        sum{{ n }}_{{ c }} = scaled(sum{{ n }}_{{ c }}, decay{{ n }});
$$   endfor
$$ endfor

        let key_end = min({{ t.block_keys }}u, key_count - start);
        for (var key = 0u; key < key_end; key += {{ t.slab_keys }}u) {
$$ call(p, guard) each(v_items)
            {{ guard }}{ stages[stage + v_item{{ p }}] = v_next{{ p }}; }
$$ endcall
            workgroupBarrier();
{{ fetch_v("", "start + key + %du" % t.slab_keys) }}
            let first_weight = key * {{ t.weight_pitch }}u + down;
$$ for j in range(t.slab_keys)
            {
$$   for n in quads
            let weight{{ n }} = weights[first_weight + {{ j * t.weight_pitch + n * t.down }}u];
$$   endfor
$$   for c in columns
            let v{{ c }} = stages[stage + across + {{ j * width + c * t.across }}u];
$$     for n in quads
            sum{{ n }}_{{ c }} = add_outer(sum{{ n }}_{{ c }}, weight{{ n }}, v{{ c }});
$$     endfor
$$   endfor
            }
$$ endfor
            stage = {{ t.stage_vectors }}u - stage;
        }
    }

{{ share("total", "%s + %s") }}
$$ for n in quads
$$   for c in columns
{{ common.store("first_row%d" % n, t.down, "across + %du" % (c * t.across), "sum%d_%d" % (n, c), "peak%d" % n, "total%d" % n) }}
$$   endfor
$$ endfor
}

{{ common.functions() }}
