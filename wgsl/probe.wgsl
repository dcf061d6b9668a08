// Nothing but multiply-adds, in four independent chains: 32,768 operations for each invocation.
@group(0) @binding(0) var<storage, read_write> result: vec4f;

fn advanced(x: mat4x4f, by: vec4f) -> mat4x4f {
    return mat4x4f(fma(x[0], by, by), fma(x[1], by, by), fma(x[2], by, by), fma(x[3], by, by));
}

fn four_steps(x: mat4x4f, by: vec4f) -> mat4x4f {
    return advanced(advanced(advanced(advanced(x, by), by), by), by);
}

@compute @workgroup_size(128)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let by = vec4f(0.5, 0.25, 0.75, 0.125) + f32(id.x) * 1e-9;
    var x = mat4x4f(by, 2.0 * by, 3.0 * by, 4.0 * by);
    for (var trip = 0u; trip < 64u; trip++) {
        x = four_steps(four_steps(four_steps(four_steps(x, by), by), by), by);
    }
    let sum = x[0] + x[1] + x[2] + x[3];
    if sum.x < 0.0 { // never, which no compiler knows
        result = sum;
    }
}
