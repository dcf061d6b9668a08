{# The frame of every kernel. The body comes first, so that its lines keep their numbers. #}
{{ body }}

$$ for part in parts
{{ part }}

$$ endfor
$$ if size_count
@group(0) @binding({{ next_binding }}) var<uniform> wgvk_sizes: array<vec4u, {{ (size_count + 3) // 4 }}>;
$$ endif
$$ if has_status
@group(0) @binding({{ next_binding + 1 }}) var<storage, read_write> wgvk_status: atomic<u32>;
var<private> wgvk_fault: u32;
fn wgvk_report_fault() {
    if wgvk_fault != 0u {
        atomicMax(&wgvk_status, wgvk_fault);
    }
}
$$ endif
var<private> wgvk_zero: u32;
$$ if turn
var<private> wgvk_turn: u32;
$$ endif
$$ if has_subgroups
var<private> wgvk_subgroup: u32;
var<private> wgvk_subgroups: u32;
$$ endif

$$ include "access/conversions.wgsl"


@compute @workgroup_size({{ workgroup }})
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) local: u32,
$$ if has_subgroups
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) subgroups: u32,
$$ endif
) {
$$ if has_subgroups
    wgvk_subgroup = subgroup;
    wgvk_subgroups = subgroups;
$$ endif
$$ if turn
    wgvk_turn = {{ turn }};
$$ endif
    wgvk_zero = grid.z - 1u; // which only the host knows
$$ set entry = "run" if trusted else "wgvk_checked_run"
$$ set start = first_group ~ " + " if first_group else ""
$$ if group_count
    // A long grid is folded into rows, of which the last may overshoot.
    let group = {{ start }}id.y * grid.x + id.x;
    if group < {{ group_count }} {
        {{ entry }}(group, local);
    }
$$ else
    {{ entry }}({{ start }}id.x, local);
$$ endif
$$ if has_status
    wgvk_report_fault();
$$ endif
}
