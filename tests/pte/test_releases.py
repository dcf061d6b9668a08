"""Files from earlier ExecuTorch releases, and the words for one that is too old or too new."""

from pathlib import Path

import numpy as np
import pytest
import torch

import wgvk
from tests.support import assert_matches

RELEASES = Path(__file__).parent / "releases"


def check(release, name, context):
    """Both ways of loading give PyTorch's results. Returns the model that had the passes."""
    with np.load(RELEASES / release / "arrays.npz") as arrays:
        x, *want = (torch.from_numpy(arrays[key]) for key in arrays if key.startswith(f"{name}_"))
    for as_exported in (True, False):
        path = RELEASES / release / f"{name}.pte"
        model = wgvk.load(path, as_exported=as_exported, context=context)
        assert_matches(model(x), want)
    return model


@pytest.mark.filterwarnings("ignore:these tensors are buffers")
@pytest.mark.parametrize("name", ["convolutions", "gated", "int8"])
@pytest.mark.parametrize("release", ["1.0", "1.1", "1.3", "1.5", "1.6"])
def test_a_file_gives_the_results_of_pytorch(release, name, context):
    check(release, name, context)


@pytest.mark.parametrize("name", ["convolutions", "gated", "int8", "groups"])
@pytest.mark.parametrize("release", ["1.0", "1.3"])
def test_an_xnnpack_file_gives_the_results_of_its_release(release, name, context):
    check(f"{release}/xnnpack", name, context)


def test_a_result_that_a_delegate_lists_once_and_returns_twice(context):
    check("1.5", "twice", context)
    with pytest.raises(NotImplementedError, match="returns a tensor twice"):
        wgvk.load(RELEASES / "1.5" / "ambiguous.pte")


def test_bytes_in_groups_stay_packed(context):
    assert "dequantize" in {
        node.base_name for node in check("1.5", "groups", context).program.nodes
    }


def test_a_file_from_before_1_0():
    with pytest.raises(NotImplementedError, match=r"before 1\.0; export the model again"):
        wgvk.load(RELEASES / "0.4" / "convolutions.pte")


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (b"et_vk.conv_with_clamp.", b"et_vk.conv_of_future.", "newer ExecuTorch.*upgrade wgvk"),
        (b"et_vk.conv_with_clamp.", b"et_vk.adamw_step.", "for training"),
        (b"et_vk.conv_with_clamp.default", b"et_vk.conv_with_binary_sub.", "old ExecuTorch"),
        (b'[1, {"type": "builtins.tuple"', b"T2#1#0(T1#1($),D0())", r"before 1\.0; export"),
        (b"ET12", b"ET11", "older format.*export the model again"),
        (b"ET12", b"ET13", "newer format.*upgrade wgvk"),
    ],
)
def test_a_refusal_says_whether_a_file_is_too_old_or_too_new(old, new, complaint, tmp_path):
    data = (RELEASES / "1.6" / "convolutions.pte").read_bytes()
    (path := tmp_path / "model.pte").write_bytes(data.replace(old, new.ljust(len(old), b"x")))
    with pytest.raises(NotImplementedError, match=complaint):
        wgvk.load(path)
