// How many of the sorted keys[row, start:end] are below `key`, or with `or_equal`, not above it.
fn count_before(row: u32, start: u32, end: u32, key: {{ dtype.wgsl }}, or_equal: bool) -> u32 {
    var low = start;
    var high = end;
    while low < high {
        let middle = (low + high) / 2u;
        let other = keys_load(row, middle);
        if key > other || (or_equal && key == other) {
            low = middle + 1u;
        } else {
            high = middle;
        }
    }
    return low - start;
}
