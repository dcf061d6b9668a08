"""A model's way through files and to other processes, which differs from system to system."""

import json
import multiprocessing
import operator
import os
import shutil
import sys
import types
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import wgvk
from tests.contexts import needs_links, smallest_context


def small_model():
    program = wgvk.Program()
    program.output(
        program.call("aten.linear", program.input("x", [2]), np.float32([[1, 2], [3, 4]]))
    )
    return wgvk.compile(program, precision="fp16", context=smallest_context())


def test_a_model_travels_to_a_worker():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(operator.call, small_model(), np.float32([1, 10])).result().tolist() == [
            21,
            43,
        ]


def test_any_damage_is_noticed(tmp_path):
    small_model().save(path := tmp_path / "model.wgvk")
    data = path.read_bytes()
    assert wgvk.load(path).precision == "fp16"
    flips = (data[:at] + bytes([data[at] ^ 2]) + data[at + 1 :] for at in range(len(data)))
    for damaged in (*flips, *(data[:length] for length in range(len(data)))):
        path.write_bytes(damaged)
        with pytest.raises(wgvk.Error, match=r"model\.wgvk"):
            wgvk.load(path)


def test_a_newer_version_and_plain_weights_are_refused(tmp_path):
    small_model().save(path := tmp_path / "model.wgvk")
    with safetensors.safe_open(path, "numpy") as file:
        header = file.metadata()
    assert list(json.loads(header["model"])["methods"]) == ["forward"]
    with pytest.raises(ValueError, match=r"only for \.pte"):
        wgvk.load(path, as_exported=True)
    safetensors.numpy.save_file({}, path, {**header, "version": "3"})
    with pytest.raises(NotImplementedError, match=r"version 3.*upgrade wgvk"):
        wgvk.load(path)
    safetensors.numpy.save_file({"w": np.ones(3)}, path)
    with pytest.raises(ValueError, match="weights and no model"):
        wgvk.load(path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    (path := tmp_path / "model.wgvk").write_bytes(b"precious")

    def full(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space.*model\.wgvk"):
        patch.setattr(os, "fsync", full)
        small_model().save(path)
    assert path.read_bytes() == b"precious" and list(tmp_path.iterdir()) == [path]
    with pytest.raises(FileNotFoundError, match="absent"):
        small_model().save(tmp_path / "absent" / "model.wgvk")


@needs_links
def test_saving_keeps_a_link_and_the_mode(tmp_path, monkeypatch):
    (path := tmp_path / "model.wgvk").write_bytes(b"precious")
    path.chmod(0o640)
    (link := tmp_path / "link.wgvk").symlink_to(path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"link\.wgvk"):
        patch.setattr(os, "fsync", lambda _: os.close(-1))
        small_model().save(link)
    assert path.read_bytes() == b"precious" and len(list(tmp_path.iterdir())) == 2
    small_model().save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640 and wgvk.load(path)


def test_a_loaded_file_can_be_replaced_and_deleted(tmp_path):
    small_model().save(path := tmp_path / "naïve 模型.wgvk")
    loaded = wgvk.load(path)
    loaded.save(path)
    again = wgvk.load(path)
    path.unlink()
    assert [model(np.float32([1, 10])).tolist() for model in (loaded, again)] == [[21, 43]] * 2


@pytest.mark.slow
def test_a_loaded_pte_can_be_deleted(tmp_path):
    release = Path(__file__).parents[1] / "pte" / "releases" / "1.6"
    model = wgvk.load(path := shutil.copy(release / "convolutions.pte", tmp_path))
    os.remove(path)
    with np.load(release / "arrays.npz") as arrays:
        x, want = (arrays[key] for key in arrays if key.startswith("convolutions_"))
    np.testing.assert_allclose(model(x), want, rtol=2e-5, atol=2e-5 * abs(want).max())


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_on_windows_a_loaded_file_is_not_held_open(tmp_path, monkeypatch):
    program, path = wgvk.Program(), tmp_path / "model.wgvk"
    program.output(program.call("aten.mul.Tensor", program.input("x", [3]), np.float32([1, 2, 3])))
    wgvk.compile(program).save(path)
    monkeypatch.setattr("wgvk.files.sys", types.SimpleNamespace(platform="win32"))
    model = wgvk.load(path)
    assert str(path) not in Path("/proc/self/maps").read_text()
    path.write_bytes(b"")
    assert model(np.ones(3, np.float32)).tolist() == [1, 2, 3]
