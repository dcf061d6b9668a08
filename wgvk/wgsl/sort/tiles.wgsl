{# Sorts each tile of each row by a bitonic network, and stores its first `kept` elements.
   `tile` is a power of two, and a workgroup takes as many tiles as fill its `capacity`.
   Equal keys are ordered by their places, which makes the sort stable. #}
var<workgroup> tile_keys: array<{{ dtype.wgsl }}, {{ capacity }}>;
var<workgroup> tile_places: array<u32, {{ capacity }}>;

fn put_in_order(low: u32, high: u32) {
    let a = tile_keys[low];
    let b = tile_keys[high];
    let place_a = tile_places[low];
    let place_b = tile_places[high];
    if a > b || (a == b && place_a > place_b) {
        tile_keys[low] = b;
        tile_keys[high] = a;
        tile_places[low] = place_b;
        tile_places[high] = place_a;
    }
}

// The row that a cell of the workgroup belongs to, the tile in that row, and the cell in that tile.
fn locate(group: u32, cell: u32) -> vec3u {
    let number = group * ({{ capacity }}u / {{ u(tile) }}) + cell / {{ u(tile) }};
    return vec3u(number / {{ u(tiles) }}, number % {{ u(tiles) }}, cell % {{ u(tile) }});
}

fn run(group: u32, local: u32) {
    for (var cell = local; cell < {{ capacity }}u; cell += {{ workgroup }}u) {
        let at = locate(group, cell);
        let place = at.y * {{ u(tile) }} + at.z;
        var key = {{ literal(largest, dtype) }};
        if at.x < {{ u(rows) }} && place < {{ u(length) }} {
            key = keys_load(at.x, place);
        }
        tile_keys[cell] = key;
        tile_places[cell] = place;
    }
    workgroupBarrier();
    for (var sorted = 1u; sorted < {{ u(tile) }}; sorted *= 2u) {
        for (var gap = sorted; gap > 0u; gap /= 2u) {
            // The first step mirrors one run onto the other, so that all steps sort upwards.
            let partner = select(gap, 2u * gap - 1u, gap == sorted);
$$ for first in range(0, capacity // 2, workgroup)
            {
                let pair = {{ first }}u + local;
                let low = 2u * pair - (pair & (gap - 1u));
                put_in_order(low, low ^ partner);
            }
$$ endfor
            workgroupBarrier();
        }
    }
    for (var cell = local; cell < {{ capacity }}u; cell += {{ workgroup }}u) {
        let at = locate(group, cell);
        if at.x < {{ u(rows) }} && at.z < {{ u(kept) }} && tile_places[cell] < {{ u(length) }} {
            let to = at.y * {{ u(kept) }} + at.z;
            new_places_store(at.x, to, i32(tile_places[cell]));
$$ if not is_last
            new_keys_store(at.x, to, tile_keys[cell]);
$$ endif
        }
    }
}
