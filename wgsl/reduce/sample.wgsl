{# A workgroup draws one index from a row of logits, without sorting them.

   A logit's key is how far it lies below the largest, in fixed point. Top-k and top-p each lower
   a limit on the key, which three histograms of 8 bits find. Those hold integers, so that the
   order of atomic additions changes nothing. #}
$$ macro each_vector()
for (var at = local; at < {{ u(vectors) }}; at += {{ workgroup }}u)
{$- endmacro $}

$$ macro tree()
$$   for level in range(workgroup.bit_length() - 1) | reverse
    workgroupBarrier();
    if local < {{ 2 ** level }}u {
        let other = local + {{ 2 ** level }}u;
{{ caller() }}
    }
$$   endfor
    workgroupBarrier();
$$ endmacro

const KEYS_PER_UNIT = 524288.0;
const LAST_KEY = 0xffffffu; // a token beyond has under 1e-13 of the likeliest one's chance
const WHOLE_MASS = 1073741824.0;

var<workgroup> values: array<f32, {{ workgroup }}>;
var<workgroup> places: array<u32, {{ workgroup }}>;
var<workgroup> histogram: array<atomic<u32>, 256>;
var<workgroup> found: vec2u;
var<private> row: u32;
var<private> peak: f32;
var<private> temperature: f32;

fn gaps(at: u32) -> vec4f {
    return min((peak - x_load4(row, at)) / temperature, vec4(32.0));
}

fn masses(at: u32, limit: u32) -> vec4f {
    return select(vec4f(), exp(-gaps(at)), vec4u(gaps(at) * KEYS_PER_UNIT) <= vec4(limit));
}

fn own_mass(local: u32, limit: u32) -> f32 {
    var sum = 0.0;
    {{ each_vector() }} {
        sum += dot(masses(at, limit), vec4(1.0));
    }
    return sum;
}

fn total(local: u32, own: f32) -> f32 {
    workgroupBarrier();
    values[local] = own;
$$ call tree()
        values[local] += values[other];
$$ endcall
    return values[0];
}

// The least key up to which tokens weigh `wanted`: 1 each, or their mass times a `scale` above 0.
fn lowered(local: u32, limit: u32, wanted: u32, scale: f32) -> u32 {
    var search = vec2(0u, wanted); // the key's leading bits, and the weight that is still wanted
    for (var shift = 24u; shift > 0u; shift -= 8u) {
        for (var bin = local; bin < 256u; bin += {{ workgroup }}u) {
            atomicStore(&histogram[bin], 0u);
        }
        workgroupBarrier();
        {{ each_vector() }} {
            let keys = vec4u(gaps(at) * KEYS_PER_UNIT);
            let weights = select(vec4(1u), vec4u(exp(-gaps(at)) * scale + 0.5), scale > 0.0);
$$ for i in range(4)
            if keys[{{ i }}] <= limit && keys[{{ i }}] >> shift == search.x && weights[{{ i }}] != 0u {
                atomicAdd(&histogram[(keys[{{ i }}] >> (shift - 8u)) & 255u], weights[{{ i }}]);
            }
$$ endfor
        }
        workgroupBarrier();
        if local == 0u {
            var bin = 0u;
            for (; bin < 255u && atomicLoad(&histogram[bin]) < search.y; bin++) {
                search.y -= atomicLoad(&histogram[bin]);
            }
            found = vec2(search.x * 256u + bin, search.y);
        }
        workgroupBarrier();
        search = found;
    }
    return min(search.x, limit);
}

fn run(group: u32, local: u32) {
    row = group;
    var best = -3.4028234663852886e38;
    var place = 0xffffffffu;
    {{ each_vector() }} {
        let x = x_load4(row, at);
        let bits = bitcast<vec4u>(x);
        if any(((bits & vec4(0x7fffffffu)) >= vec4(0x7f800000u)) & (bits != vec4(0xff800000u))) {
            {{ fail(errors.ArgumentError, "the model's logits hold NaN or infinity") }}
        }
$$ for i in range(4)
        place = select(place, 4u * at + {{ i }}u, x[{{ i }}] > best);
        best = max(best, x[{{ i }}]);
$$ endfor
    }
    values[local] = best;
    places[local] = place;
$$ call tree()
        if values[other] > values[local] || (values[other] == values[local] && places[other] < places[local]) {
            values[local] = values[other];
            places[local] = places[other];
        }
$$ endcall
    peak = values[0];
    let likeliest = select(places[0], 0u, places[0] == 0xffffffffu);
    temperature = setting_load(row, 0u);
    if temperature < 1e-30 {
        if local == 0u {
            y_store(row, i32(likeliest));
        }
        return;
    }

    var limit = LAST_KEY;
    if setting_load(row, 1u) > 0.0 {
        limit = lowered(local, limit, u32(setting_load(row, 1u)), 0.0);
    }
    if setting_load(row, 2u) < 1.0 {
        let scale = WHOLE_MASS / total(local, own_mass(local, limit));
        limit = lowered(local, limit, max(u32(setting_load(row, 2u) * WHOLE_MASS), 1u), scale);
    }
    if setting_load(row, 3u) > 1e-13 {
        limit = min(limit, u32(max(-log(setting_load(row, 3u)), 0.0) * KEYS_PER_UNIT));
    }

    // The random number falls in one invocation's share of the mass, and there in one token's.
    let own = own_mass(local, limit);
    var rest = setting_load(row, 4u) * total(local, own);
    workgroupBarrier();
    values[local] = own;
    workgroupBarrier();
    if local == 0u {
        found = vec2(likeliest / 4u % {{ workgroup }}u, 0u);
        for (var other = 0u; other < {{ workgroup }}u && rest >= 0.0; other++) {
            if values[other] > 0.0 {
                found = vec2(other, bitcast<u32>(rest));
                rest -= values[other];
            }
        }
    }
    workgroupBarrier();
    if local == found.x {
        var token = likeliest;
        rest = bitcast<f32>(found.y);
        {{ each_vector() }} {
            let mass = masses(at, limit);
$$ for i in range(4)
            token = select(token, 4u * at + {{ i }}u, rest >= 0.0 && mass[{{ i }}] > 0.0);
            rest -= mass[{{ i }}];
$$ endfor
        }
        y_store(row, i32(token));
    }
}
