{# y[..., place[i], ...] = x[..., i, ...] along the first dim, by fours along the last.
   `blocks` workgroups take each slice. #}
$$ from "macros.wgsl" import names, unflatten with context
$$ if may_repeat
var<workgroup> is_overwritten: atomic<u32>;
$$ endif

fn run(group: u32, local: u32) {
    let slice = group / {{ u(blocks) }};
    let place = place_load(slice);
$$ if may_repeat
    // The last of equal places wins. Loading them all also checks them all.
    if local == 0u {
        atomicStore(&is_overwritten, 0u);
    }
    workgroupBarrier();
    for (var other = local; other < {{ u(slices) }}; other += {{ workgroup }}u) {
        if place_load(other) == place && other > slice {
            atomicStore(&is_overwritten, 1u);
        }
    }
$$   if stops_at_fault
    wgvk_report_fault();
$$   endif
    storageBarrier();
    workgroupBarrier();
    if atomicLoad(&is_overwritten) != 0u {
        return;
    }
$$ endif
    let item = group % {{ u(blocks) }} * {{ workgroup }}u + local;
    if item < {{ u(product(counts)) }} {
{{ unflatten("at", "item", counts) }}
        let value = x_load4(slice, {{ names("at", counts) }});
        if u32(place) < {{ u(length) }}{{ " && !" ~ has_failed() if stops_at_fault }} {
            y_store4(u32(place), {{ names("at", counts) }}value);
        }
    }
}
