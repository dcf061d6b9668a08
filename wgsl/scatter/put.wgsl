{# y[..., place[i], ...] = x[..., i, ...] along `dim`, by fours along the last dim. #}
$$ from "macros.wgsl" import names, unflatten with context
fn run(group: u32, local: u32) {
    let item = group * {{ workgroup }}u + local;
    if item >= {{ u(product(counts)) }} {
        return;
    }
{{ unflatten("at", "item", counts) }}
    let place = place_load(at_{{ dim }});
    let value = x_load4({{ names("at", counts) }});
$$ if may_repeat
    // The last of equal places wins. Loading them all also checks them all.
    for (var other = 0u; other < {{ u(counts[dim]) }}; other++) {
        if place_load(other) == place && other > at_{{ dim }} {
            return;
        }
    }
$$ endif
    if u32(place) < {{ u(length) }}{{ " && !" ~ has_failed() if stops_at_fault }} {
        y_store4({$ for _ in counts $}{{ "u32(place)" if loop.index0 == dim else "at_%d" % loop.index0 }}, {$ endfor $}value);
    }
}
