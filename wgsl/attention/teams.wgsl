{# y = softmax(q k^T * scale + bias) v, a block of keys at a time, straight from memory.

   A team of `across` invocations takes four queries and four keys at a time, and each member a
   share of their features. `slices` teams share the keys of the same queries, and `down` such
   sets make a workgroup. For gradients, a team has one member and there is one slice. #}
$$ import "attention/common.wgsl" as common with context
$$ set head, across, slices = common.head, t.across, t.slices
$$ set columns = range(-(-value_vectors // across))
$$ if across > 1
var<workgroup> exchange: array<vec4f, {{ workgroup }}>;
var<workgroup> shares: array<vec4f, {{ 4 * workgroup }}>;
$$ endif

fn run(group: u32, local: u32) {
    let member = local % {{ across }}u;
    let team = local - member;
    let slice = local / {{ across }}u % {{ slices }}u;
{{ common.find_work() }}
    let first_row = block_row + local / {{ across * slices }}u * 4u;
{{ common.find_rows("first_row + vec4u(0u, 1u, 2u, 3u)") }}
$$ if is_softmax
    var peak = {{ common.lowest }};
    var total = vec4f();
$$ endif
$$ for c in columns
    let column{{ c }} = min(member + {{ c * across }}u, {{ value_vectors - 1 }}u);
    var sum{{ c }} = mat4x4f();
$$ endfor

$$ for tag, vectors in factors.items()
$$   for d in range(-(-vectors // across))
    let {{ tag }}feature{{ d }} = min(member + {{ d * across }}u, {{ vectors - 1 }}u);
    let {{ tag }}q{{ d }} = transpose(mat4x4f({$ for i in range(4) $}{{ tag }}q_load4({{ head }}rows[{{ i }}], {{ tag }}feature{{ d }}), {$ endfor $}));
$$   endfor
$$ endfor

    for (var start = {{ common.first_part }} * {{ t.block_keys }}u; start < key_count; start += {{ t.parts * t.block_keys }}u) {
$$ for j in range(4)
        let key{{ j }} = start + 4u * slice + {{ j }}u;
$$   for tag, vectors in factors.items()
$$     set score = "%sscore%d" % (tag, j)
        var {{ score }} = vec4f();
$$     for d in range(-(-vectors // across))
        {{ score }} = select({{ score }}, accumulate({{ score }}, {{ tag }}q{{ d }}, {{ tag }}k_load4({{ head }}min(key{{ j }}, last_key), {{ tag }}feature{{ d }})), {{ "member < %du" % (vectors - d * across) if across > 1 else "true" }});
$$     endfor
$$   endfor
$$   for c in columns if across > 1
        let v{{ j }}_{{ c }} = v_load4({{ head }}min(key{{ j }}, last_key), column{{ c }});
$$   endfor
$$ endfor
$$ if across > 1
        // Four members each add up one key's shares.
$$   for j in range(4)
        shares[{{ j * workgroup }}u + local] = score{{ j }};
$$   endfor
        workgroupBarrier();
        if member < 4u {
            var whole = vec4f();
$$   for other in range(across)
            whole += shares[member * {{ workgroup }}u + team + (member + {{ other }}u) % {{ across }}u];
$$   endfor
            exchange[local] = whole;
        }
        workgroupBarrier();
$$   for j in range(4)
        score{{ j }} = exchange[team + {{ j }}u];
$$   endfor
$$ endif
$$ if is_softmax
$$   for j in range(4)
{{ common.mask("score%d" % j, "key%d" % j) }}
$$   endfor

        let highest = max(peak, max(max(score0, score1), max(score2, score3)));
        let decay = exp(peak - highest);
        peak = highest;
        total *= decay;
$$   for c in columns
        sum{{ c }} = scaled(sum{{ c }}, decay);
$$   endfor
$$ endif
$$ for j in range(4)
{{ common.weigh(j, "key%d" % j) }}
$$   for c in columns
$$     set value = "v%d_%d" % (j, c) if across > 1 else "v_load4(%smin(key%d, last_key), column%d)" % (head, j, c)
        sum{{ c }} = add_outer(sum{{ c }}, weight{{ j }}, {{ value }});
$$   endfor
$$ endfor
    }

$$ if slices > 1
    // Each slice has weighed by a peak of its own.
    let first = team - slice * {{ across }}u;
    workgroupBarrier();
    exchange[local] = peak;
    workgroupBarrier();
    var highest = peak;
$$   for other in range(slices)
    highest = max(highest, exchange[first + {{ other * across }}u]);
$$   endfor
    let decay = exp(peak - highest);
    peak = highest;
    shares[local] = total * decay;
    workgroupBarrier();
    total = vec4f();
$$   for other in range(slices)
    total += shares[first + {{ other * across }}u];
$$   endfor
$$   for c in columns
    workgroupBarrier();
    sum{{ c }} = scaled(sum{{ c }}, decay);
$$     for i in range(4)
    shares[{{ i * workgroup }}u + local] = sum{{ c }}[{{ i }}];
$$     endfor
    workgroupBarrier();
    if slice == 0u {
$$     for other in range(1, slices)
        sum{{ c }} += mat4x4f({$ for i in range(4) $}shares[{{ i * workgroup + other * across }}u + local], {$ endfor $});
$$     endfor
    }
$$   endfor
$$ endif

    if slice == 0u {
$$ for c in columns
{{ common.store("first_row", 1, "member + %du" % (c * across), "sum%d" % c) }}
$$ endfor
    }
}

{{ common.functions() }}
