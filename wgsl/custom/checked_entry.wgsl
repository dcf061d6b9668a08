{# A whole shader of a user's, whose entry point has become a plain function. #}
{{ source }}

@group(0) @binding({{ status_binding }}) var<storage, read_write> wgvk_status: atomic<u32>;

$$ include "custom/loop_check.wgsl"

{{ attributes }}fn wgvk_main({{ parameters }}) {
    {{ name }}({{ arguments | join(", ") }});
    if wgvk_loops_were_cut_short(atomicLoad(&wgvk_status) & 1u) {
        atomicMax(&wgvk_status, {{ code }}u);
    }
}
