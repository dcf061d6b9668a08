"""wgvk has every operator that the installed ExecuTorch can put in a file, but for those here."""

import functools
import importlib.metadata
import importlib.resources
import inspect

import pytest
import torch
import yaml

import wgvk
from tests.pte.lowering import exir  # noqa: F401
from wgvk.ops.sized_by_data import RULES
from wgvk.pte import versions
from wgvk.pte.names import delegated_name, kernel_name

# isort: split
# The import above skips these tests where executorch is missing. These register the kernels.
import executorch.extension.llm.custom_ops.custom_ops
import executorch.kernels.quantized  # noqa: F401
from executorch.backends.vulkan.op_registry import vulkan_supported_ops
from executorch.runtime import Runtime

pytestmark = pytest.mark.slow

EXCEPTIONS = {
    "training": {
        "et_vk::adamw_step",
        "et_vk::fused_ce",
        "et_vk::linear_dW",
        "et_vk::linear_q4gsw_backward",
        "et_vk::q4gsw_requant",
    },
    "random numbers": {"aten::rand.out", "aten::randn.out"},
    "FFTs and complex numbers": {
        "aten::_conj_physical.out",
        "aten::_fft_c2r.out",
        "aten::_fft_r2c.out",
        "aten::view_as_real_copy.out",
    },
    "weights in the private layout of torchao's Arm kernels": {"llama::quantized_moe_ffn.out"},
}
# The partitioner takes these, and the delegate's writer then drops them.
NEVER_WRITTEN = {"getitem", "aten::_assert_scalar", "aten::sym_constrain_range_for_size"}


def delegated():
    """For each operator that the Vulkan partitioner takes, wgvk's name for it, or None."""
    found = {}
    for op in vulkan_supported_ops:
        if hasattr(op, "_schema"):
            name = f"{op._schema.name}.{op._schema.overload_name}".rstrip(".")
        else:
            name = getattr(op, "__name__", op)
        written = name.replace("::", ".") + ".default" * ("::" in name and "." not in name)
        found[name] = delegated_name(written)
    return {name: found[name] for name in found.keys() - NEVER_WRITTEN}


def kernels():
    """The same for the CPU kernels that the runtime has, and those that others can build."""
    names = set(Runtime.get().operator_registry.operator_names)
    folder = importlib.resources.files("executorch.kernels.quantized").parent
    for listing in ("portable/functions", "portable/custom_ops", "quantized/quantized"):
        for entry in yaml.safe_load((folder / f"{listing}.yaml").read_text()):
            name = entry.get("op") or entry["func"].partition("(")[0]
            names.add(name if "::" in name else f"aten::{name}")
    return {name: kernel_name(*name.partition(".")[::2]) for name in names}


def test_the_installed_release_is_the_newest_that_messages_name():
    assert importlib.metadata.version("executorch").startswith(f"{versions.NEWEST}.")


def test_only_the_exceptions_are_missing():
    found = delegated() | kernels()
    assert len(found) > 400
    assert {name for name in found if not found[name]} == set().union(*EXCEPTIONS.values())


def test_each_operator_takes_all_the_arguments_of_its_schema():
    schemas = {
        f"{schema.name}.{schema.overload_name}".rstrip("."): schema
        for schema in torch._C._jit_get_all_schemas()
    }
    checked = 0
    for name, ours in (delegated() | kernels()).items():
        if ours and "." in ours and name in schemas:
            rule = RULES.get(ours)  # whose first two parameters are not the operator's
            signature = (
                inspect.signature(functools.partial(rule, None, None))
                if rule
                else wgvk.get_operator(ours).signature
            )
            given = [argument for argument in schemas[name].arguments if not argument.is_out]
            kinds = [parameter.kind for parameter in signature.parameters.values()]
            assert len(given) <= len(kinds) or inspect.Parameter.VAR_POSITIONAL in kinds, name
            checked += 1
    assert checked > 350
