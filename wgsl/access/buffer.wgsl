{# Reaches a buffer by element (get, put) or by aligned group of four (get4, put4).
   WGSL has no 8- or 16-bit types to rely on, so those lie packed in 32-bit words. #}
$$ set T = dtype.wgsl
$$ set bits = 8 * dtype.itemsize
$$ set per_word = 32 // bits
$$ set by_groups = mode in ("read", "write4", "update4")
$$ set is_plain = bits >= 32 and not emulates_int64
$$ if emulates_int64
$$   set cell = "array<vec2i, 4>" if by_groups else "vec2i"
$$ elif bits >= 32
$$   set cell = "vec4<%s>" % T if by_groups else T
$$ else
$$   set cell = {8: "u32", 16: "vec2u"}[bits] if by_groups else "atomic<u32>"
$$ endif
$$ set cells = window_elements // (4 if by_groups else per_word or 1)
{# A tensor larger than one binding spans several; `caller` is given the cell. #}
$$ macro at(index)
$$   if numbers | length == 1
    {{ caller("%s_%d[%s]" % (name, numbers[0], index)) | trim }}
$$   else
    switch {{ index }} / {{ cells }}u {
$$     for number in numbers
        {{ "default" if loop.last else "case %du" % loop.index0 }} { {{ caller("%s_%d[%s %% %du]" % (name, number, index, cells)) | trim }} }
$$     endfor
    }
$$   endif
$$ endmacro
$$ for number in numbers
@group(0) @binding({{ number }}) var<storage, {{ "read" if mode == "read" else "read_write" }}> {{ name }}_{{ number }}: array<{{ cell }}>;
$$ endfor
$$ if emulates_int64
{# An int64 in 32 bits: see wgvk/codegen/int64_emulation.py. -2147483647 marks one that does not fit. #}
fn {{ name }}_narrow(v: vec2i) -> i32 {
    let is_end = ((v.y == 2147483647) | (v.y == -2147483647 - 1)) & (v.x == ~(v.y >> 31u));
    let fits = (v.y == v.x >> 31u) & (v.x > -2147483647) & (v.x < 2147483647);
    return select(select(-2147483647, v.x, fits), v.y, is_end);
}
fn {{ name }}_widen(v: i32) -> vec2i {
    return select(vec2(v, v >> 31u), vec2(~(v >> 31u), v), (v == 2147483647) | (v < -2147483647));
}
fn {{ name }}_unpack(v: array<vec2i, 4>) -> vec4i {
    return vec4({{ name }}_narrow(v[0]), {{ name }}_narrow(v[1]), {{ name }}_narrow(v[2]), {{ name }}_narrow(v[3]));
}
fn {{ name }}_pack(v: vec4i) -> array<vec2i, 4> {
    return array({{ name }}_widen(v[0]), {{ name }}_widen(v[1]), {{ name }}_widen(v[2]), {{ name }}_widen(v[3]));
}
$$ elif bits < 32
$$   set shifts = "vec4u(0u, 8u, 16u, 24u)" if bits == 8 else "vec4u(0u, 16u, 0u, 16u)"
fn {{ name }}_unpack(words: {{ "u32" if bits == 8 else "vec2u" }}) -> vec4<{{ T }}> {
$$   if dtype.name == "Half"
    return vec4f(unpack2x16float(words.x), unpack2x16float(words.y));
$$   else
    let high = ({{ "vec4u(words)" if bits == 8 else "words.xxyy" }} >> {{ shifts }}) << vec4({{ 32 - bits }}u);
$$     if T == "f32"
    return bitcast<vec4f>(high);
$$     elif T == "bool"
    return high != vec4u();
$$     elif dtype.numpy.kind == "u"
    return vec4i(high >> vec4({{ 32 - bits }}u));
$$     else
    return bitcast<vec4i>(high) >> vec4({{ 32 - bits }}u);
$$     endif
$$   endif
}
fn {{ name }}_pack(v: vec4<{{ T }}>) -> {{ "u32" if bits == 8 else "vec2u" }} {
$$   if dtype.name == "Half"
    let exact = {{ to_half }}(v);
    return vec2u(pack2x16float(exact.xy), pack2x16float(exact.zw));
$$   else
$$     set low = {"f32": "bitcast<vec4u>(round_to_bfloat16(v)) >> vec4(16u)", "bool": "vec4u(v)", "i32": "bitcast<vec4u>(v)"}[T]
    let placed = (({{ low }}) & vec4({{ 2 ** bits - 1 }}u)) << {{ shifts }};
    return {{ "placed.x | placed.y | placed.z | placed.w" if bits == 8 else "placed.xz | placed.yw" }};
$$   endif
}
$$   set first_word = "" if bits == 8 else ".x"
fn {{ name }}_extract(word: u32, element: u32) -> {{ T }} {
    return {{ name }}_unpack({{ "u32" if bits == 8 else "vec2u" }}(word >> (element % {{ per_word }}u * {{ bits }}u))).x;
}
$$ endif
$$ if mode in ("read", "update4")
fn {{ name }}_get4(group: u32) -> vec4<{{ T }}> {
$$   call(cell) at("group")
    return {{ cell if is_plain else "%s_unpack(%s)" % (name, cell) }};
$$   endcall
}
fn {{ name }}_get(element: u32) -> {{ T }} {
$$   call(cell) at("element / 4u")
$$     if bits >= 32
    return {{ name ~ "_narrow" if emulates_int64 }}({{ cell }}[element % 4u]);
$$     else
    return {{ name }}_extract({{ cell }}{{ "[element / 2u % 2u]" if bits == 16 else "" }}, element);
$$     endif
$$   endcall
}
$$ endif
$$ if mode in ("write4", "update4")
fn {{ name }}_put4(group: u32, v: vec4<{{ T }}>) {
$$   call(cell) at("group")
    {{ cell }} = {{ "v" if is_plain else "%s_pack(v)" % name }};
$$   endcall
}
$$ elif not by_groups and bits >= 32
fn {{ name }}_get(element: u32) -> {{ T }} {
$$   call(cell) at("element")
    return {{ name ~ "_narrow" if emulates_int64 }}({{ cell }});
$$   endcall
}
fn {{ name }}_put(element: u32, v: {{ T }}) {
$$   call(cell) at("element")
    {{ cell }} = {{ name ~ "_widen" if emulates_int64 }}(v);
$$   endcall
}
$$ elif not by_groups
fn {{ name }}_get(element: u32) -> {{ T }} {
$$   call(cell) at("element / %du" % per_word)
    return {{ name }}_extract(atomicLoad(&{{ cell }}), element);
$$   endcall
}
// Other invocations are writing the rest of the word.
fn {{ name }}_put(element: u32, v: {{ T }}) {
    let shift = element % {{ per_word }}u * {{ bits }}u;
    let mask = {{ 2 ** bits - 1 }}u << shift;
    let placed = ({{ name }}_pack(vec4(v)){{ first_word }} << shift) & mask;
$$   call(cell) at("element / %du" % per_word)
    atomicAnd(&{{ cell }}, ~mask); atomicOr(&{{ cell }}, placed);
$$   endcall
}
$$ endif
