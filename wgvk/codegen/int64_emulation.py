"""int64 on an adapter without it: kernels hold 32 bits, and raise where those would not do.

The ends of int32 stand for the ends of int64, which reductions and sorts start from, so moves and
comparisons are exact. Arithmetic takes only magnitudes below 2^30, whose sum cannot overflow.
"""

import re
from collections.abc import Sequence

from wgvk.errors import UnsupportedError
from wgvk.layout.dtypes import ScalarType

TOO_LARGE = "an int64 value of 2^30 or more needs an adapter with shader-int64"
REFUSED = "this operation on int64 needs an adapter with shader-int64; use int32"

_CONVERSION = re.compile(r"vec4<i64>\(\{0\}\)")
_ARITHMETIC = re.compile(r"[-+*/%&|^~]|\b(abs|sign)\(|vec4<[if]\d+>|vec4[if]|fn\.division")
_GROWTH = re.compile(r"\*|<<|>>|fn\.integer|[-+].*[-+]")


def narrowed(value: int) -> int:
    """The int32 that stands for an int64."""
    if value in (-(2**63), 2**63 - 1):
        return value >> 32
    if abs(value) > 2**31 - 2:
        raise UnsupportedError(TOO_LARGE)
    return value


def checked(code: str, inputs: Sequence[ScalarType], result: ScalarType) -> str:
    """A Pointwise's code with the checks that make it exact."""
    if ScalarType.Long not in inputs:
        if result is not ScalarType.Long:
            return code
        if not _CONVERSION.search(code):
            raise UnsupportedError(REFUSED)
        return "{fn.int64_emulation.small}(vec4i({0}), vec4f({0}))"
    if code == "{0} * {1}":
        return "{fn.int64_emulation.small}({0} * {1}, vec4f({0}) * vec4f({1}))"
    if _GROWTH.search(code):
        raise UnsupportedError(REFUSED)
    if _ARITHMETIC.search(code):
        for at in (at for at, dtype in enumerate(inputs) if dtype is ScalarType.Long):
            code = code.replace(
                f"{{{at}}}", f"{{fn.int64_emulation.small}}({{{at}}}, vec4f({{{at}}}))"
            )
    return code
