{# y = softmax(q k^T * scale + bias) v, a block of keys at a time, straight from memory.

   A team of `across` invocations takes four queries. For the scores each member takes four keys,
   and for the sums a share of v's columns. `slices` teams share the keys of the same queries, and
   `down` such sets make a workgroup. #}
$$ import "attention/common.wgsl" as common with context
$$ set head, across, slices = common.head, t.across, t.slices
$$ set block = 4 * across
$$ set columns = range(-(-value_vectors // across))
$$ if across > 1
var<workgroup> exchange: array<vec4f, {{ workgroup }}>;
var<workgroup> weights: array<vec4f, {{ 4 * workgroup }}>;
$$ endif

fn run(group: u32, local: u32) {
    let member = local % {{ across }}u;
    let team = local - member;
    let slice = local / {{ across }}u % {{ slices }}u;
{{ common.find_work() }}
    let first_row = block_row + local / {{ across * slices }}u * 4u;
{{ common.find_rows("", "first_row + vec4u(0u, 1u, 2u, 3u)") }}
    var peak = {{ common.lowest }};
    var total = vec4f();
$$ for c in columns
    let column{{ c }} = min(member + {{ c * across }}u, {{ value_vectors - 1 }}u);
    var sum{{ c }} = mat4x4f();
$$ endfor

    for (var start = part * {{ t.block_keys }}u; start < key_count; start += {{ t.parts * t.block_keys }}u) {
        let first_key = start + slice * {{ block }}u;
$$ for j in range(4)
        let key{{ j }} = first_key + member + {{ j * across }}u;
        var score{{ j }} = vec4f();
$$ endfor
$$ for d in range(query_vectors)
        {
            let q = transpose(mat4x4f({$ for i in range(4) $}q_load4({{ head }}rows[{{ i }}], {{ d }}u), {$ endfor $}));
$$   for j in range(4)
            score{{ j }} = accumulate(score{{ j }}, q, k_load4({{ head }}min(key{{ j }}, last_key), {{ d }}u));
$$   endfor
        }
$$ endfor
$$ for j in range(4)
{{ common.mask("score%d" % j, "", "key%d" % j) }}
$$ endfor

        var highest = max(peak, max(max(score0, score1), max(score2, score3)));
$$ if across > 1
        exchange[local] = highest;
        workgroupBarrier();
$$   for other in range(across)
        highest = max(highest, exchange[team + {{ other }}u]);
$$   endfor
$$ endif
        let decay = exp(peak - highest);
        peak = highest;
$$ for j in range(4)
        let weight{{ j }} = exp(score{{ j }} - peak);
$$   if across > 1
        weights[4u * team + member + {{ j * across }}u] = weight{{ j }};
$$   endif
$$ endfor
        total = total * decay + (weight0 + weight1) + (weight2 + weight3);
$$ for c in columns
        sum{{ c }} = scaled(sum{{ c }}, decay);
$$ endfor

$$ if across > 1
        workgroupBarrier();
$$ endif
$$ for j in range(block)
        {
            let weight = {{ "weights[4u * team + %du]" % j if across > 1 else "weight%d" % j }};
            let key = min(first_key + {{ j }}u, last_key);
$$   for c in columns
            sum{{ c }} = add_outer(sum{{ c }}, weight, v_load4({{ head }}key, column{{ c }}));
$$   endfor
        }
$$ endfor
    }

$$ if across > 1
    // Each slice has weighed by a peak of its own, and each member has totalled its own keys.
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
    weights[local] = total * decay;
    workgroupBarrier();
    total = vec4f();
    for (var other = 0u; other < {{ across * slices }}u; other++) {
        total += weights[first + other];
    }
$$   for c in columns if slices > 1
    workgroupBarrier();
    sum{{ c }} = scaled(sum{{ c }}, decay);
$$     for i in range(4)
    weights[{{ i * workgroup }}u + local] = sum{{ c }}[{{ i }}];
$$     endfor
    workgroupBarrier();
    if slice == 0u {
$$     for other in range(1, slices)
        sum{{ c }} += mat4x4f({$ for i in range(4) $}weights[{{ i * workgroup + other * across }}u + local], {$ endfor $});
$$     endfor
    }
$$   endfor
$$ endif

    if slice == 0u {
$$ for c in columns
{{ common.store("first_row", 1, "member + %du" % (c * across), "sum%d" % c, "peak", "total") }}
$$ endfor
    }
}

{{ common.functions() }}
