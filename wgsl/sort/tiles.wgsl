{# Sorts each tile of each row by a bitonic network, and stores its first `kept` elements.
   `tile` is a power of two, and a workgroup takes as many tiles as fill its `capacity`.
   An invocation holds eight elements at a time, and takes them through three steps.
   Equal keys are ordered by their places, which makes the sort stable. #}
var<workgroup> tile_keys: array<{{ dtype.wgsl }}, {{ capacity }}>;
var<workgroup> tile_places: array<u32, {{ capacity }}>;

// Where a cell lies, so that neighbouring invocations hit different banks at any stride.
fn spread(cell: u32) -> u32 {
    return cell ^ (cell / 8u % 32u);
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
        tile_keys[spread(cell)] = key;
        tile_places[spread(cell)] = place;
    }
    workgroupBarrier();
    for (var size = 2u; size <= {{ u(tile) }}; size *= 2u) {
        let falling_bit = size % {{ u(tile) }};
        for (var gap = size / 2u; gap > 0u; gap /= 8u) {
            let stride = max(gap / 4u, 1u);
            let first = 8u * local - 7u * (local & (stride - 1u));
$$ for i in range(8)
            let cell{{ i }} = first + {{ i }}u * stride;
            var key{{ i }} = tile_keys[spread(cell{{ i }})];
            var place{{ i }} = tile_places[spread(cell{{ i }})];
$$ endfor
$$ for apart in (4, 2, 1)
            if {{ apart }}u <= gap {
$$   for a in range(8) if (a // apart) is even
$$     set b = a + apart
                {
                    let is_after = (key{{ a }} > key{{ b }}) | ((key{{ a }} == key{{ b }}) & (place{{ a }} > place{{ b }}));
                    let swaps = is_after != ((cell{{ a }} & falling_bit) != 0u);
$$     for name in ("key", "place")
                    let low_{{ name }} = select({{ name }}{{ a }}, {{ name }}{{ b }}, swaps);
                    {{ name }}{{ b }} = select({{ name }}{{ b }}, {{ name }}{{ a }}, swaps);
                    {{ name }}{{ a }} = low_{{ name }};
$$     endfor
                }
$$   endfor
            }
$$ endfor
$$ for i in range(8)
            tile_keys[spread(cell{{ i }})] = key{{ i }};
            tile_places[spread(cell{{ i }})] = place{{ i }};
$$ endfor
            workgroupBarrier();
        }
    }
    for (var cell = local; cell < {{ capacity }}u; cell += {{ workgroup }}u) {
        let at = locate(group, cell);
        if at.x < {{ u(rows) }} && at.z < {{ u(kept) }} && tile_places[spread(cell)] < {{ u(length) }} {
            let to = at.y * {{ u(kept) }} + at.z;
            new_places_store(at.x, to, i32(tile_places[spread(cell)]));
$$ if not is_last
            new_keys_store(at.x, to, tile_keys[spread(cell)]);
$$ endif
        }
    }
}
