import re

import torch

import wgvk
from tests.support import aten_op

LEFT_OUT = {
    "gradients": r"_backward",
    "random numbers": r"\.rand",
    "complex numbers": r"_fft_",
    "sizes and Python values that depend on data": r"nonzero|_local_scalar_dense",
    "questions about sizes, which become expressions": r"\.sym_",
    "a form that export never emits": r"\.out$",
}


def test_every_core_operator_is_registered():
    names = (name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names())
    ops = (aten_op(name) for name in names if name.startswith("aten."))
    core = [str(op) for op in ops if torch.Tag.core in op.tags]
    wanted = [name for name in core if not re.search("|".join(LEFT_OUT.values()), name)]
    assert len(wanted) > 150
    assert [name for name in wanted if not wgvk.has_operator(name)] == []
