{# y[row, k] = how many of the sorted keys[row, :] are below x[row, k]. #}
$$ include "sort/bisect.wgsl"

fn run(group: u32, local: u32) {
    let item = group * {{ workgroup }}u + local;
    if item < {{ u(rows * count) }} {
        let row = item / {{ u(count) }};
        let k = item % {{ u(count) }};
        y_store(row, k, i32(count_before(row, 0u, {{ u(length) }}, x_load(row, k), false)));
    }
}
