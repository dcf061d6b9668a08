"""What to tell the owner of a file from an ExecuTorch release that wgvk does not read."""

import re

from wgvk.errors import UnsupportedError

OLDEST, NEWEST = "1.0", "1.7"
TOO_NEW = f"upgrade wgvk, or export the model with ExecuTorch {OLDEST} to {NEWEST}"
TOO_OLD = f"export the model again with ExecuTorch {OLDEST} to {NEWEST}"

_TRAINING = {"adamw_step", "fused_ce", "linear_dW", "linear_q4gsw_backward", "q4gsw_requant"}
_ONCE_WITHOUT_NAMESPACE = {"conv_with_clamp", "grid_priors"}
_RETIRED = {
    "linear_weight_int4",
    *(f"{first}_with_binary_{second}" for first in ("clamp", "conv") for second in ("sub", "div")),
}


def operator_advice(name: str) -> str:
    """Why an operator is missing, and what to do. The exporter itself writes those of `et_vk`."""
    space, base, *_ = *name.replace("::", ".").split("."), ""
    if space in _ONCE_WITHOUT_NAMESPACE:
        return f"it is from an ExecuTorch before {OLDEST}; {TOO_OLD}"
    if space != "et_vk":
        return "export without it, or register it with wgvk.operator"
    if base in _TRAINING:
        return "it is for training, and wgvk runs inference; export the forward pass alone"
    if base in _RETIRED:
        return f"it is from an old ExecuTorch; export the model again with ExecuTorch {NEWEST}"
    return f"it is from a newer ExecuTorch than {NEWEST}; {TOO_NEW}"


def require_format(identifier: str, known: str, version: int | str) -> None:
    """Refuses any but the `known` identifier, whose digits count its revisions, and version 0."""
    if identifier != known or version not in (0, "0"):
        age, advice = ("an older", TOO_OLD) if identifier < known else ("a newer", TOO_NEW)
        raise UnsupportedError(
            f"it has {age} format, {identifier!r}, version {version!r}, and wgvk reads {known!r}, "
            f"version 0; {advice}"
        )


def require_json_spec(spec: str) -> str:
    """Refuses the notation in which early releases gave a method's inputs, such as "T2#1#0(..."."""
    if re.match(r"T\d+[#(]", spec):
        raise UnsupportedError(f"it is from an ExecuTorch before {OLDEST}; {TOO_OLD}")
    return spec
