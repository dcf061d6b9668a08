"""What wgvk cannot run is refused by name, and damage gives an error."""

import os
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import wgvk
from tests.pte.lowering import exir, write_pte
from tests.safety.fuzz import check_mutations
from tests.support import Function, assert_matches, randn

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 3, 2), nn.ReLU(), nn.Flatten(), Function(lambda x: x.cumsum(1))
    module = nn.Sequential(*layers, nn.Linear(12, 2))
    return write_pte(tmp_path_factory.mktemp("sample"), module, (randn(1, 2, 3, 3),)).read_bytes()


def load(folder, data):
    (path := folder / "model.pte").write_bytes(data)
    return wgvk.load(path)


def test_another_backend(tmp_path):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    exported = torch.export.export(nn.Linear(3, 2), (randn(1, 3),))
    edge = exir.to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
    data = edge.to_executorch().buffer.replace(b"XnnpackBackend", b"AnotherBackend")
    with pytest.raises(NotImplementedError, match=r"'AnotherBackend'; lower it with Vulkan"):
        load(tmp_path, data)


def test_all_unknown_operators_are_listed_as_plain_text(tmp_path, sample):
    changed = sample.replace(b"aten::cumsum", b"aten::cu\x1b[2J").replace(b"n.linear", b"n.lineal")
    with pytest.raises(NotImplementedError, match=r"(?s)aten\.lineal.*aten::cu\\x1b") as caught:
        load(tmp_path, changed)
    assert "\x1b" not in str(caught.value)


@pytest.mark.parametrize(("old", "new"), [(b"ET12", b"ET13"), (b"VH00", b"VH01")])
def test_a_newer_format(tmp_path, sample, old, new):
    with pytest.raises(NotImplementedError, match=f"{new.decode()}.*upgrade wgvk"):
        load(tmp_path, sample.replace(old, new))


def test_files_of_other_kinds(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt2", "w") as archive:
        archive.writestr("a", "b")
    with pytest.raises(ValueError, match=r"zip archive.*wgvk\.compile"):
        wgvk.load(tmp_path / "model.pt2")
    for data, complaint in [
        (b"", "empty"),
        (b"hello", "neither a .pte nor"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ]:
        with pytest.raises(wgvk.Error, match=complaint):
            load(tmp_path, data)
    with pytest.raises(wgvk.Error, match="no file"):
        wgvk.load(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent") as caught:
        wgvk.load(tmp_path / "absent.pte")
    assert isinstance(caught.value, wgvk.Error)


def test_any_truncation_is_noticed(tmp_path, sample):
    for length in range(1, len(sample), 37):
        with pytest.raises(wgvk.Error, match=r"model\.pte"):
            load(tmp_path, sample[:length])


def test_a_damaged_weight_is_noticed(tmp_path, sample):
    with pytest.raises(wgvk.Error, match="checksum"):
        load(tmp_path, sample[:-1] + bytes([sample[-1] ^ 1]))


def test_random_damage_gives_an_error_or_a_model(tmp_path, sample):
    (path := tmp_path / "model.pte").write_bytes(sample)
    check_mutations(path)


def test_a_file_that_is_overwritten_after_loading(tmp_path, sample):
    model, x = load(tmp_path, sample), randn(1, 2, 3, 3)
    before = model(x)
    os.truncate(tmp_path / "model.pte", 0)
    model.reset()
    assert_matches(model(x), before)
    with pytest.raises(wgvk.Error, match="has changed since it was loaded"):
        model.save(tmp_path / "model.wgvk")


def test_weights_stay_in_the_file(tmp_path, sample):
    arrays = load(tmp_path, sample).program.constants.values()
    assert len(arrays) == 4
    assert not any(array.flags.writeable or np.asarray(array).flags.owndata for array in arrays)
