{# What both attention kernels do alike. The lanes of a vector of scores are four queries.

   `parts` workgroups take turns at the blocks of keys. If there are several, each stores its sums
   undivided, and after them its peak and total, for merge.wgsl.

   For gradients, the weights are no softmax: the load `weight` makes them of the variables
   `product` and `other_product`, which hold a product for each of `factors`. The parts then
   store plain sums. Queries and keys may have changed places, which `is_transposed` says.

   The load `reach` gives the end of the keys that a block of rows sees, or if transposed, the start. #}
$$ from "macros.wgsl" import names, unflatten with context
$$ set head = names("head", head_sizes)
{# As a first peak, this keeps exp(-inf - peak) from being NaN. #}
$$ set lowest = "vec4f(-3.4028234663852886e38)"

$$ set first_key = is_transposed and ("reach" if has_reach else is_causal and "block_row")
$$ set first_part = first_key ~ " + part" if first_key else "part"

{# Declares the workgroup's `part`, `block_row` and head, and how many keys its queries can see. #}
$$ macro find_work()
    let part = group % {{ t.parts }}u;
    let row_block = group / {{ t.parts }}u % {{ u(row_blocks) }};
$$   if is_transposed
    let block_row = row_block * {{ t.block_rows }}u;
$$   else
    // Later queries tend to see more keys, and the longest jobs should start first.
    let block_row = ({{ u(row_blocks - 1) }} - row_block) * {{ t.block_rows }}u;
$$   endif
{{ unflatten("head", "group / " ~ u(row_blocks * t.parts), head_sizes) }}
    var key_count = {{ "min(%s, block_row + %du)" % (u(keys), t.block_rows) if is_causal and not is_transposed else u(keys) }};
$$   if has_reach
    let reach = u32(reach_load({{ head }}block_row / {{ t.block_rows }}u));
{{ "    key_count = min(key_count, reach);" if not is_transposed }}
$$   endif
$$   if has_counts
    // The whole workgroup must make the same number of trips.
    var most = 0;
    for (var row = block_row; row < min(block_row + {{ t.block_rows }}u, {{ u(queries) }}); row++) {
        most = max(most, count_load({{ head }}row));
    }
    key_count = min(key_count, u32(most));
$$   endif
    let last_key = max(key_count, 1u) - 1u;
$$ endmacro

{# Declares `rows`, which repeats the last query past the end, and `seen`, their counts of keys. #}
$$ macro find_rows(places)
    let rows = min({{ places }}, vec4({{ u(queries - 1) }}));
$$   if is_softmax
    var seen = {{ "min(vec4(key_count), rows + 1u)" if is_causal else "vec4(key_count)" }};
$$   endif
$$   if has_counts
    seen = min(seen, vec4u(max(vec4i({$ for i in range(4) $}count_load({{ head }}rows[{{ i }}]), {$ endfor $}), vec4i())));
$$   endif
$$ endmacro

{# Scales the products in the variable `score`, adds the bias, and hides what must not be seen. #}
$$ macro mask(score, key)
        {{ score }} *= {{ literal(scale, dtype) }};
$$   if has_bias
        {{ score }} = biased({{ score }}, vec4f({$ for i in range(4) $}bias_load({{ head }}rows[{{ i }}], min({{ key }}, last_key)), {$ endfor $}));
$$   endif
        {{ score }} = select(vec4(float_from_bits(0xff800000u)), {{ score }}, vec4({{ key }}) < seen);
$$ endmacro

{# Declares `weight{j}`, the factor of a key's value. The two loads need rows that are neighbours. #}
$$ macro weigh(j, key)
$$   set place = "%srows.x / 4u, min(%s, last_key)" % (head, key)
$$   if not is_softmax
$$     for tag in factors
        {{ tag }}product = {{ tag }}score{{ j }};
$$     endfor
        let weight{{ j }} = select(vec4f(), weight_load4({{ place }}), {{ key }} < key_count);
$$   else
$$     set power = "%s%d" % ("power" if has_keep else "weight", j)
        let {{ power }} = exp(score{{ j }} - peak);
        total += {{ power }};
$$     if has_keep
        let weight{{ j }} = select(vec4f(), {{ power }}, keep_load4({{ place }}));
$$     endif
$$   endif
$$ endmacro

{# Stores a row's logsumexp wherever it is wanted: 0 if every key is masked. #}
$$ macro store_logsumexp(row, column, peak, total)
$$   for name in byproducts
        if {{ column }} == 0u {
            {{ name }}_store({{ row }}select({{ peak }} + log({{ total }}), 0.0, bitcast<u32>({{ total }}) == 0u));
        }
$$   endfor
$$ endmacro

{# Stores four queries' `sum`, a matrix, at a vector of columns. Row i is `first + i * step`. #}
$$ macro store(first, step, column, sum)
$$   for i in range(4)
$$     set row = "%s + %du" % (first, i * step)
    if {{ row }} < {{ u(queries) }} && {{ column }} < {{ value_vectors }}u {
$$     if not is_softmax
        y_store4(part, {{ head }}{{ row }}, {{ column }}, {{ sum }}[{{ i }}]);
$$     elif t.parts == 1
        y_store4({{ head }}{{ row }}, {{ column }}, {{ sum }}[{{ i }}] * inverse(total[{{ i }}]));
{{ store_logsumexp(head ~ row ~ ", ", column, "peak[%d]" % i, "total[%d]" % i) }}
$$     else
        y_store4(part, {{ head }}{{ row }}, {{ column }}, {{ sum }}[{{ i }}]);
        if {{ column }} == 0u {
            y_store4(part, {{ head }}{{ row }}, {{ value_vectors }}u, vec4(peak[{{ i }}], total[{{ i }}], 0.0, 0.0));
        }
$$     endif
    }
$$   endfor
$$ endmacro

$$ macro functions()
$$   if is_softmax
// A bias of -inf hides even a key that holds NaN.
fn biased(score: vec4f, bias: vec4f) -> vec4f {
    return select(score + bias, bias, bitcast<vec4u>(bias) == vec4(0xff800000u));
}

// The total is at least 1, unless every key is masked.
fn inverse(total: f32) -> f32 {
    return select(1.0 / total, {{ literal(masked_row, dtype) }}, bitcast<u32>(total) == 0u);
}
$$   else
$$     for tag in factors
var<private> {{ tag }}product: vec4f;
$$     endfor
$$   endif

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
$$ endmacro
