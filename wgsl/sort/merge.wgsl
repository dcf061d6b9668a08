{# Merges each `ways` sorted runs of `run` elements, and stores the first `kept` of the result.
   An element finds its own rank, by counting those that come before it in each other run. #}
$$ from "sort/bisect.wgsl" import bisect with context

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
    for (var first = merged * {{ ways }}u; first <= last && rank < {{ u(kept) }}; first += {{ together }}u) {
$$ for n in range(together)
        let start{{ n }} = (first + {{ n }}u) * {{ u(run) }};
        let is_other{{ n }} = first + {{ n }}u <= last && first + {{ n }}u != own;
        let length{{ n }} = select(0u, min({{ u(run) }}, {{ u(length) }} - start{{ n }}), is_other{{ n }});
        let or_equal{{ n }} = own > first + {{ n }}u;
$$ endfor
{{ bisect(together, run) }}
$$ for n in range(together)
        rank += count{{ n }};
$$ endfor
    }
    if rank < {{ u(kept) }} {
        let to = merged * {{ u(kept) }} + rank;
        new_places_store(row, to, places_load(row, at));
$$ if not is_last
        new_keys_store(row, to, key);
$$ endif
    }
}
