{# Reaches a texture by texel. #}
$$ set T = dtype.wgsl
@group(0) @binding({{ numbers[0] }}) var {{ name }}: texture_storage_{{ rank }}d<{{ format }}, {{ "read" if mode == "read" else "write" }}>;
$$ if mode == "read"
fn {{ name }}_get4(texel: vec{{ rank }}u) -> vec4<{{ T }}> {
    return vec4<{{ T }}>(textureLoad({{ name }}, texel));
}
$$ else
fn {{ name }}_put4(texel: vec{{ rank }}u, v: vec4<{{ T }}>) {
{# A texture store saturates integers, where PyTorch wraps them. #}
$$   set stored = {
       "rgba16float": to_half ~ "(v)",
       "rgba8uint": "vec4u(v & vec4(255))",
       "rgba8sint": "(vec4i(v) << vec4(24u)) >> vec4(24u)",
     }.get(format, "v")
    textureStore({{ name }}, texel, {{ stored }});
}
$$ endif
