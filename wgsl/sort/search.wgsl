{# y[row, k] = how many of the sorted keys[row, :] are below x[row, k]. #}
$$ from "sort/bisect.wgsl" import bisect with context

fn run(group: u32, local: u32) {
    let item = group * {{ workgroup }}u + local;
    if item < {{ u(rows * count) }} {
        let row = item / {{ u(count) }};
        let k = item % {{ u(count) }};
        let key = x_load(row, k);
        let start0 = 0u;
        let length0 = {{ u(length) }};
        let or_equal0 = false;
        var count = 0u;
        if length0 > 0u {
{{ bisect(1, length) }}
            count = count0;
        }
        y_store(row, k, i32(count));
    }
}
