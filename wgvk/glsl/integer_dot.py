"""GL_EXT_integer_dot_product in plain GLSL, since glslang knows it only from version 15.2 on."""

import re
from itertools import product

EXTENSION = re.compile(r"#[ \t]*extension[ \t]+GL_EXT_integer_dot_product\b.*")
CALL = re.compile(r"\bdot(Packed4x8)?(AccSat)?EXT\b")

_SATURATING_SUMS = """
int wgvk_add_sat(int a, int b) {
  int s = a + b; return ((a ^ s) & (b ^ s)) < 0 ? (a >> 31) ^ 0x7fffffff : s; }
uint wgvk_add_sat(uint a, uint b) { return a + min(b, ~a); }"""


def definitions(source: str) -> str:
    """The functions that `source` may call, on one line, with `wgvk_` before their names."""
    widths = ["", *(bits for bits in ("8", "16") if re.search(rf"\b[iu]{bits}vec", source))]
    parts = [_SATURATING_SUMS]
    for left, right in product("iu", repeat=2):
        result = "uint" if left == right == "u" else "int"
        a, b = ("int" if kind == "i" else "uint" for kind in (left, right))
        forms = [("Packed4x8", a, b, [f"bitfieldExtract({{}}, {8 * k}, 8)" for k in range(4)])]
        forms += [
            ("", f"{left}{bits}vec{n}", f"{right}{bits}vec{n}", [f"{{}}[{k}]" for k in range(n)])
            for bits, n in product(widths, (2, 3, 4))
        ]
        for name, a, b, lanes in forms:
            terms = (f"{result}({x.format('a')}) * {result}({x.format('b')})" for x in lanes)
            parts += [
                f"{result} wgvk_dot{name}EXT({a} a, {b} b) {{ return {' + '.join(terms)}; }}",
                f"{result} wgvk_dot{name}AccSatEXT({a} a, {b} b, {result} c) "
                f"{{ return wgvk_add_sat(wgvk_dot{name}EXT(a, b), c); }}",
            ]
    return " ".join(" ".join(parts).split())
