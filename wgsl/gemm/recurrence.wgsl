{# One time step of a recurrent layer: the GEMV, with the cell in its stores.

   Its batch is the directions, and a vector of its columns is a unit's gates. `state` holds the
   hidden state before each turn and after the last, and then the cell state. The loads `next_h`
   and `next_c` read what they depend on from the variables below. #}
$$ for name in ("gate0", "gate1", "gate2", "gate3", "h", "c")
var<private> {{ name }}: vec4<{{ dtype.wgsl }}>;
$$ endfor

fn a_load4(direction: u32, row: u32, k: u32) -> vec4<{{ dtype.wgsl }}> {
    let units = 4u * k + vec4u(0u, 1u, 2u, 3u);
    let safe = min(units, vec4({{ u(K - 1) }}));
    let found = vec4({$ for i in range(4) $}state_load({{ turn }}, direction, row, safe[{{ i }}]), {$ endfor $});
    return select(vec4<{{ dtype.wgsl }}>(), found, units == safe);
}

fn y_store4(direction: u32, row: u32, unit: u32, gates: vec4<{{ dtype.wgsl }}>) {
$$ for i in range(4)
    gate{{ i }} = vec4(gates[{{ i }}]);
$$ endfor
    h = vec4(state_load({{ turn }}, direction, row, unit));
    c = vec4(state_load({{ u(steps + 1) }}, direction, row, unit));
    state_store({{ turn }} + 1u, direction, row, unit, next_h_load({{ turn }}, direction, row, unit));
    state_store({{ u(steps + 1) }}, direction, row, unit, next_c_load({{ turn }}, direction, row, unit));
}

$$ include "gemm/gemv.wgsl"
