{# One time step of a recurrent layer, or of its gradient: the GEMV, with the cell in its stores.

   Its batch is the directions. `state` has `fields` values of each unit before each turn and after
   the last, and the first of them are the GEMV's vector. A unit takes four columns or one. The
   loads `next0` and so on read the unit's products and its fields from the variables below. #}
$$ set T = dtype.wgsl
$$ for i in range(columns_per_unit)
var<private> product{{ i }}: vec4<{{ T }}>;
$$ endfor
$$ for field in range(fields)
var<private> field{{ field }}: vec4<{{ T }}>;
$$ endfor

fn a_load4(direction: u32, row: u32, k: u32) -> vec4<{{ T }}> {
    let places = 4u * k + vec4u(0u, 1u, 2u, 3u);
    let safe = min(places, vec4({{ u(K - 1) }}));
    let found = vec4({$ for i in range(4) $}state_load({{ turn }}, direction, row, safe[{{ i }}]), {$ endfor $});
    return select(vec4<{{ T }}>(), found, places == safe);
}

fn y_store4(direction: u32, row: u32, column: u32, products: vec4<{{ T }}>) {
    for (var lane = 0u; lane < {{ 4 // columns_per_unit }}u; lane++) {
        let unit = {{ 4 // columns_per_unit }}u * column + lane;
        if unit < {{ u(units) }} {
$$ for i in range(columns_per_unit)
            product{{ i }} = vec4(products[lane + {{ i }}u]);
$$ endfor
$$ for field in range(fields)
            field{{ field }} = vec4(state_load({{ turn }}, direction, row, {{ u(field * units) }} + unit));
$$ endfor
$$ for field in range(fields)
            let new{{ field }} = next{{ field }}_load({{ turn }}, direction, row, unit);
$$ endfor
$$ for field in range(fields)
            state_store({{ turn }} + 1u, direction, row, {{ u(field * units) }} + unit, new{{ field }});
$$ endfor
        }
    }
}

$$ include "gemm/gemv.wgsl"
