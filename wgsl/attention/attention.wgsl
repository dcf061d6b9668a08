{# y = softmax(q k^T * scale + bias) v, a block of keys at a time, so that no score is stored.

   A team of `across` invocations takes four queries; the lanes of a vector of scores are those
   four. For the scores each member takes four keys, and for the sums a share of v's columns.
   `slices` teams share the keys of the same queries, and `down` such sets make a workgroup. #}
$$ from "macros.wgsl" import names, unflatten with context
$$ set head = names("head", head_sizes)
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
    let block_row = group % {{ u(row_blocks) }} * {{ 4 * down }}u;
    let first_row = block_row + local / {{ across * slices }}u * 4u;
    let rows = min(first_row + vec4u(0u, 1u, 2u, 3u), vec4({{ u(queries - 1) }}));
{{ unflatten("head", "group / " ~ u(row_blocks), head_sizes) }}
    var key_count = {{ "min(%s, block_row + %du)" % (u(keys), 4 * down) if is_causal else u(keys) }};
$$ if has_counts
    // The whole workgroup must make the same number of trips.
    var most = 0;
    for (var row = block_row; row < min(block_row + {{ 4 * down }}u, {{ u(queries) }}); row++) {
        most = max(most, count_load({{ head }}row));
    }
    key_count = min(key_count, u32(most));
    let counts = vec4i({$ for i in range(4) $}count_load({{ head }}rows[{{ i }}]), {$ endfor $});
$$ endif

    // A finite start keeps exp(score - peak) from being NaN while all scores are -inf.
    var peak = vec4f(-3.4028234663852886e38);
    var total = vec4f();
$$ for c in columns
    let column{{ c }} = min(member + {{ c * across }}u, {{ value_vectors - 1 }}u);
    var sum{{ c }} = mat4x4f();
$$ endfor

    for (var start = 0u; start < key_count; start += {{ block * slices }}u) {
        let first_key = start + slice * {{ block }}u;
$$ for j in range(4)
        let key{{ j }} = min(first_key + member + {{ j * across }}u, key_count - 1u);
        var score{{ j }} = vec4f();
$$ endfor
$$ for d in range(query_vectors)
        {
            let q = transpose(mat4x4f({$ for i in range(4) $}q_load4({{ head }}rows[{{ i }}], {{ d }}u), {$ endfor $}));
$$   for j in range(4)
            score{{ j }} = accumulate(score{{ j }}, q, k_load4({{ head }}key{{ j }}, {{ d }}u));
$$   endfor
        }
$$ endfor
$$ for j in range(4)
        score{{ j }} *= {{ literal(scale, dtype) }};
$$   if has_bias
        let bias{{ j }} = vec4f({$ for i in range(4) $}bias_load({{ head }}rows[{{ i }}], key{{ j }}), {$ endfor $});
        // A bias of -inf hides even a key that holds NaN.
        score{{ j }} = select(score{{ j }} + bias{{ j }}, bias{{ j }}, bitcast<vec4u>(bias{{ j }}) == vec4(0xff800000u));
$$   endif
        let is_seen{{ j }} = vec4(first_key + member + {{ j * across }}u < key_count){{ " & (vec4(key%d) <= rows)" % j if is_causal else "" }}{{ " & (vec4(i32(key%d)) < counts)" % j if has_counts else "" }};
        score{{ j }} = select(peak, score{{ j }}, is_seen{{ j }});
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
        let weight{{ j }} = select(vec4f(), exp(score{{ j }} - peak), is_seen{{ j }});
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
            let key = min(first_key + {{ j }}u, key_count - 1u);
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

    // The total is at least 1, unless every key is masked.
    let inverse = select(1.0 / total, vec4f({{ literal(masked_row, dtype) }}), bitcast<vec4u>(total) == vec4u());
$$ for c in columns
$$   for i in range(4)
    if slice == 0u && first_row + {{ i }}u < {{ u(queries) }} && member + {{ c * across }}u < {{ value_vectors }}u {
        y_store4({{ head }}rows[{{ i }}], column{{ c }}, sum{{ c }}[{{ i }}] * inverse[{{ i }}]);
    }
$$   endfor
$$ endfor
}

fn accumulate(sum: vec4f, q: mat4x4f, k: vec4f) -> vec4f {
    return fma(q[3], k.wwww, fma(q[2], k.zzzz, fma(q[1], k.yyyy, fma(q[0], k.xxxx, sum))));
}

fn add_outer(sum: mat4x4f, weight: vec4f, v: vec4f) -> mat4x4f {
    return mat4x4f(
        fma(weight.xxxx, v, sum[0]), fma(weight.yyyy, v, sum[1]),
        fma(weight.zzzz, v, sum[2]), fma(weight.wwww, v, sum[3]),
    );
}

fn scaled(sum: mat4x4f, factors: vec4f) -> mat4x4f {
    return mat4x4f(sum[0] * factors.x, sum[1] * factors.y, sum[2] * factors.z, sum[3] * factors.w);
}
