{# Merges each `ways` sorted runs of `run` elements, and stores the first `kept` of the result.
   An element finds its own rank, by counting those that come before it in each other run. #}
$$ include "sort/bisect.wgsl"

fn run(group: u32, local: u32) {
    let item = group * {{ workgroup }}u + local;
    if item >= {{ u(rows * length) }} {
        return;
    }
    let row = item / {{ u(length) }};
    let at = item % {{ u(length) }};
    let key = keys_load(row, at);
    let own = at / {{ u(run) }};
    let merged = own / {{ ways }}u;
    let last = min((merged + 1u) * {{ ways }}u - 1u, ({{ u(length) }} - 1u) / {{ u(run) }});
    var rank = at % {{ u(run) }};
    for (var other = merged * {{ ways }}u; other <= last && rank < {{ u(kept) }}; other++) {
        if other != own {
            let start = other * {{ u(run) }};
            rank += count_before(row, start, min(start + {{ u(run) }}, {{ u(length) }}), key, own > other);
        }
    }
    if rank < {{ u(kept) }} {
        let to = merged * {{ u(kept) }} + rank;
        new_places_store(row, to, places_load(row, at));
$$ if not is_last
        new_keys_store(row, to, key);
$$ endif
    }
}
