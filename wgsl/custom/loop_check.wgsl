{# lavapipe leaves each loop after one trip, once an invocation has made 65,535 in all. #}
fn wgvk_loops_were_cut_short(zero: u32) -> bool {
    var trips = 0u;
    while trips < zero + 2u {
        trips++;
    }
    return trips < 2u;
}
