{{ source }}

$$ for name, operand in tensors.items()
fn {{ name }}_numel() -> u32 { return {{ u(operand.numel) }}; }
fn {{ name }}_size(dim: u32) -> u32 {
    switch dim {
$$   for size in operand.sizes
        case {{ loop.index0 }}u { return {{ u(size) }}; }
$$   endfor
        default { return 1u; }
    }
}
$$ endfor

$$ include "custom/loop_check.wgsl"

fn wgvk_checked_run(group: u32, local: u32) {
    run(group, local);
    if wgvk_loops_were_cut_short(wgvk_zero) {
        {{ fail(errors.UnsupportedError, cut_short) }}
    }
}
