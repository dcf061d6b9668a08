{# y = softmax(q k^T * scale + bias) v, a block of keys at a time, tiled as a GEMM is.

   A workgroup is `down` x `across` invocations. Each holds four queries' scores for `keys`
   keys, and their sums for `columns` vectors of v. Slabs of q and k, then of v, pass through two
   alternating stages of workgroup memory, each fetched while the one before is multiplied. #}
$$ import "attention/common.wgsl" as common with context
$$ from "macros.wgsl" import place_in_tile with context
$$ set head = common.head
$$ set own_keys, columns = range(t.keys), range(t.columns)
$$ set width = t.across * t.columns
$$ set stride = t.parts * t.block_keys
$$ set q_items, k_items, v_items = t.block_rows * t.steps, t.block_keys * t.steps, t.slab_keys * width
$$ set k_start = t.steps * t.q_pitch
{# Between an invocation's queries. Loads that take four at once need them to be neighbours. #}
$$ set row_step = t.down if is_softmax and not has_keep else 1
var<workgroup> stages: array<vec4f, {{ 2 * t.stage_vectors }}>;
var<workgroup> weights: array<vec4f, {{ t.block_keys * t.weight_pitch }}>;

{# Repeats its body for each item that an invocation fetches, of so many for the workgroup. #}
$$ macro each(items)
$$   for p in range(-(-items // workgroup))
{{ caller(p, "if local < %du " % (items - p * workgroup) if (p + 1) * workgroup > items else "") -}}
$$   endfor
$$ endmacro

$$ macro fetch_q_and_k(declaration, first_key, d, tag="")
$$   call(p, _) each(q_items)
        {{ declaration }}q_next{{ p }} = {{ tag }}q_load4({{ head }}q_row{{ p }}, {{ d }} + q_item{{ p }} % {{ t.steps }}u);
$$   endcall
$$   call(p, _) each(k_items)
        {{ declaration }}k_next{{ p }} = {{ tag }}k_load4({{ head }}min({{ first_key }} + k_item{{ p }} / {{ t.steps }}u, last_key), {{ d }} + k_item{{ p }} % {{ t.steps }}u);
$$   endcall
$$ endmacro

$$ macro fetch_v(declaration, first_key)
$$   call(p, _) each(v_items)
        {{ declaration }}v_next{{ p }} = v_load4({{ head }}min({{ first_key }} + v_item{{ p }} / {{ width }}u, last_key), min(v_item{{ p }} % {{ width }}u, {{ value_vectors - 1 }}u));
$$   endcall
$$ endmacro

{# Combines the variable `name` among the invocations that have the same queries. #}
$$ macro share(name, combine)
        stages[stage + across * {{ t.weight_pitch }}u + down] = {{ name }};
        workgroupBarrier();
$$   for other in range(t.across)
$$     set theirs = "stages[stage + %du + down]" % (other * t.weight_pitch)
        {{ name }} = {{ theirs if loop.first else combine % (name, theirs) }};
$$   endfor
        stage = {{ t.stage_vectors }}u - stage;
$$ endmacro

fn run(group: u32, local: u32) {
{{ place_in_tile(t.down, t.across, true) }}
{{ common.find_work() }}
    let first_row = block_row + {{ "4u * " if row_step == 1 }}down;
{{ common.find_rows("first_row + vec4u(0u, 1u, 2u, 3u) * %du" % row_step) }}
$$ if is_softmax
    var peak = {{ common.lowest }};
    var total = vec4f();
$$ endif
$$ for c in columns
    var sum{{ c }} = mat4x4f();
$$ endfor
$$ for name, items in (("q", q_items), ("k", k_items), ("v", v_items))
$$   call(p, _) each(items)
    let {{ name }}_item{{ p }} = (local + {{ p * workgroup }}u) % {{ items }}u;
$$   endcall
$$ endfor
$$ call(p, _) each(q_items)
$$   set place = "q_item%d / %du" % (p, t.steps)
    let q_row{{ p }} = min(block_row + {{ "%s %% %du * 4u + %s / %du" % (place, t.down, place, t.down) if row_step == 1 else place }}, {{ u(queries - 1) }});
$$ endcall
    var start = {{ common.first_part }} * {{ t.block_keys }}u;
{{ fetch_q_and_k("var ", "start", "0u") }}

    var stage = 0u;
    for (; start < key_count; start += {{ stride }}u) {
$$ for tag, vectors in factors.items()
$$   for j in own_keys
        var {{ tag }}score{{ j }} = vec4f();
$$   endfor
        for (var d = 0u; d < {{ vectors }}u; d += {{ t.steps }}u) {
$$   call(p, guard) each(q_items)
            {{ guard }}{ stages[stage + q_item{{ p }} % {{ t.steps }}u * {{ t.q_pitch }}u + q_item{{ p }} / {{ t.steps }}u] = q_next{{ p }}; }
$$   endcall
$$   call(p, guard) each(k_items)
            {{ guard }}{ stages[stage + {{ k_start }}u + k_item{{ p }} % {{ t.steps }}u * {{ t.k_pitch }}u + k_item{{ p }} / {{ t.steps }}u] = k_next{{ p }}; }
$$   endcall
            workgroupBarrier();
            let is_last = d == {{ vectors - t.steps }}u;
$$   if factors | length == 1
            let next_start = start + select(0u, {{ stride }}u, is_last);
            let next_d = select(d + {{ t.steps }}u, 0u, is_last);
{{ fetch_q_and_k("", "next_start", "next_d") }}
$$   else
            if is_last {
{{ fetch_q_and_k("", "start + %du" % (stride * loop.last), "0u", "" if loop.last else loop.nextitem[0]) }}
            } else {
{{ fetch_q_and_k("", "start", "d + %du" % t.steps, tag) }}
            }
$$   endif
$$   for step in range(t.steps)
            {
            let q = transpose(mat4x4f({$ for i in range(4) $}stages[stage + down + {{ step * t.q_pitch + i * t.down }}u], {$ endfor $}));
$$     for j in own_keys
            let k{{ j }} = stages[stage + across + {{ k_start + step * t.k_pitch + j * t.across }}u];
            {{ tag }}score{{ j }} = accumulate({{ tag }}score{{ j }}, q, k{{ j }});
$$     endfor
            }
$$   endfor
            stage = {{ t.stage_vectors }}u - stage;
        }
$$ endfor

{{ fetch_v("var ", "start") }}
$$ if is_softmax
        var highest = peak;
$$   for j in own_keys
{{ common.mask("score%d" % j, "start + across + %du" % (j * t.across)) }}
        highest = max(highest, score{{ j }});
$$   endfor
{{ share("highest", "max(%s, %s)") }}
        let decay = exp(peak - highest);
        peak = highest;
        total *= decay;
$$ endif
$$ for j in own_keys
{{ common.weigh(j, "start + across + %du" % (j * t.across)) }}
        weights[across * {{ t.weight_pitch }}u + down + {{ j * t.across * t.weight_pitch }}u] = weight{{ j }};
$$ endfor
$$ for c in columns if is_softmax
        sum{{ c }} = scaled(sum{{ c }}, decay);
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
            let weight = weights[first_weight + {{ j * t.weight_pitch }}u];
$$   for c in columns
            let v{{ c }} = stages[stage + across + {{ j * width + c * t.across }}u];
            sum{{ c }} = add_outer(sum{{ c }}, weight, v{{ c }});
$$   endfor
            }
$$ endfor
            stage = {{ t.stage_vectors }}u - stage;
        }
    }

{{ share("total", "%s + %s") if is_softmax }}
$$ for c in columns
{{ common.store("first_row", row_step, "across + %du" % (c * t.across), "sum%d" % c) }}
$$ endfor
}

{{ common.functions() }}
