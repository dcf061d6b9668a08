{# Threefry-2x32 with 20 rounds (Salmon et al., 2011): two random words for a key and a counter.
   It only adds, rotates and xors. Philox needs the high half of a product, which WGSL lacks. #}
$$ block threefry
fn {{ name }}(key0: vec4i, key1: vec4i, count0: vec4i, count1: vec4i) -> array<vec4u, 2> {
    let k0 = bitcast<vec4u>(key0);
    let k1 = bitcast<vec4u>(key1);
    let k2 = k0 ^ k1 ^ vec4(0x1bd11bdau);
    var x = bitcast<vec4u>(count0) + k0;
    var y = bitcast<vec4u>(count1) + k1;
$$ for injection in range(1, 6)
$$   for turn in ((17, 29, 16, 24), (13, 15, 26, 6))[injection % 2]
    x += y;
    y = ((y << vec4({{ turn }}u)) | (y >> vec4({{ 32 - turn }}u))) ^ x;
$$   endfor
    x += k{{ injection % 3 }};
    y += k{{ (injection + 1) % 3 }} + {{ injection }}u;
$$ endfor
    return array(x, y);
}
$$ endblock
