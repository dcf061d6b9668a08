{# Clears kept[box] where a box overlaps an earlier one that is kept. A workgroup has a block of
   boxes. Each block takes two turns: it settles which of its own stay, and then all later blocks
   test theirs against those. So no table of all pairs is needed. #}
$$ set T = dtype.wgsl
$$ set V = "vec4<%s>" % T
$$ macro fence(x)
{{ apply("{fn.basic.fence}({0})", dtype, x) -}}
$$ endmacro

var<workgroup> rivals: array<vec4u, {{ workgroup }}>;
var<workgroup> flags: array<u32, {{ workgroup }}>;
var<workgroup> survivors: vec4u;

struct Boxes { x1: {{ V }}, y1: {{ V }}, x2: {{ V }}, y2: {{ V }} }

fn four_boxes(quad: u32) -> Boxes {
    return Boxes({$ for corner in range(4) $}corners_load4(quad, {{ corner }}u), {$ endfor $});
}

// Each step rounds as in torchvision, since a box stays or goes by the last bit.
fn area(width: {{ V }}, height: {{ V }}) -> {{ V }} {
    return {{ fence(fence("width") ~ " * " ~ fence("height")) }};
}

fn overlaps(a: Boxes, b: Boxes) -> vec4<bool> {
    let common_area = area(
        max(min(a.x2, b.x2) - max(a.x1, b.x1), {{ V }}()),
        max(min(a.y2, b.y2) - max(a.y1, b.y1), {{ V }}()),
    );
    let both = {{ fence("area(a.x2 - a.x1, a.y2 - a.y1) + area(b.x2 - b.x1, b.y2 - b.y1)") }};
    let either = {{ fence("both - common_area") }};
    let ratio = {{ fence(apply("{fn.division.divide}({0}, {1})", dtype, "common_area", "either")) }};
    return (ratio > {{ V }}({{ literal(threshold, dtype) }})) & !{{ apply("{fn.basic.is_nan}({0})", dtype, "ratio") }};
}

fn run(group: u32, local: u32) {
    let block = {{ turn }} / 2u;
    let settles = {{ turn }} % 2u == 0u;
    if select(group <= block, group != block, settles) {
        return;
    }
    let first = block * {{ workgroup }}u;
    flags[local] = 0u;
    if first + local < {{ u(count) }} {
        flags[local] = u32(kept_load(first + local));
    }
    workgroupBarrier();

    // A bit for each earlier box of the block that is still kept, and overlaps this one.
    let own = group * {{ workgroup }}u + local;
    var found = vec4u();
    if own < {{ u(count) }} && kept_load(own) != 0 {
        let near = four_boxes(own / 4u);
        let box = Boxes({$ for corner in ("x1", "y1", "x2", "y2") $}{{ V }}(near.{{ corner }}[own % 4u]), {$ endfor $});
        for (var at = 0u; at < min(own - first, {{ workgroup }}u); at += 4u) {
            let are_kept = vec4(flags[at], flags[at + 1u], flags[at + 2u], flags[at + 3u]) != vec4u();
            if any(are_kept) {
                let are_rivals = are_kept & overlaps(four_boxes((first + at) / 4u), box);
                let bits = dot(vec4u(are_rivals), vec4(1u, 2u, 4u, 8u)) << (at % 32u);
                found |= select(vec4u(), vec4(bits), vec4(0u, 1u, 2u, 3u) == vec4(at / 32u));
            }
        }
    }
    if !settles {
        if any(found != vec4u()) {
            kept_store(own, 0);
        }
        return;
    }

    // Only earlier boxes have survived when one is looked at, so its bits for others do no harm.
    rivals[local] = found;
    workgroupBarrier();
    if local == 0u {
        var staying = vec4u();
        for (var at = 0u; at < {{ workgroup }}u; at++) {
            let stays = flags[at] != 0u && all((rivals[at] & staying) == vec4u());
            staying[at / 32u] |= u32(stays) << (at % 32u);
        }
        survivors = staying;
    }
    workgroupBarrier();
    if own < {{ u(count) }} {
        kept_store(own, i32((survivors[local / 32u] >> (local % 32u)) & 1u));
    }
}
