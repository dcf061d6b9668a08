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
