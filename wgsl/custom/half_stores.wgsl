{# The stores of a translated shader to its fp16 textures. #}
$$ for name, rank in textures

fn wgvk_store_{{ name }}(texel: vec{{ rank }}i, value: vec4f) {
    textureStore({{ name }}, texel, round_to_float16(value));
}
$$ endfor

$$ include "access/rounding.wgsl"
