"""A second start from a file renders no shader."""

import os
import pickle
import zlib

import pytest
import torch

import wgvk
from tests.support import assert_matches, get_test_context, randn
from wgvk.codegen.module import Module

WEIGHT = randn(6, 5)


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Lists the cache's files."""
    monkeypatch.setenv("WGVK_CACHE", str(tmp_path / "cache"))
    return lambda: list(tmp_path.glob("cache/schedules/*"))


def save(path, weight=WEIGHT, shift=1.5):
    program = wgvk.Program()
    x = program.input("x", [program.symbol("rows", 3), 5])
    y = program.call("aten.add.Tensor", program.call("aten.linear", x, weight), shift)
    program.output(program.call("aten.sin", y))
    wgvk.compile(program).save(path)
    return path


def check(model, weight=WEIGHT, shift=1.5):
    for rows in (3, 70):
        x = randn(rows, 5)
        assert_matches(model(x), torch.sin(x @ weight.T + shift))


def test_a_second_load_renders_nothing(cached, tmp_path, monkeypatch, either_class):
    path = save(tmp_path / "model.wgvk")
    check(wgvk.load(path, context=either_class))
    monkeypatch.delattr(Module, "finish")
    check(wgvk.load(path, context=either_class))


def test_other_weights_arguments_and_adapters_are_told_apart(cached, tmp_path):
    for weight, shift in (WEIGHT, 1.5), (-WEIGHT, 1.5), (WEIGHT, 2.5):
        path = save(tmp_path / f"{shift}{weight[0, 0] > 0}.wgvk", weight, shift)
        for adapter_class in ("cpu", "discrete"):
            check(wgvk.load(path, context=get_test_context(adapter_class)), weight, shift)
    assert len(cached()) == 4


@pytest.mark.parametrize("damage", ["empty", "cut", "foreign"])
def test_a_damaged_entry_is_replaced(damage, cached, tmp_path):
    path = save(tmp_path / "model.wgvk")
    wgvk.load(path)
    (entry,) = cached()
    whole = entry.read_bytes()
    foreign = zlib.compress(pickle.dumps(os.getcwd))
    entry.write_bytes({"empty": b"", "cut": whole[:-9], "foreign": foreign}[damage])
    check(wgvk.load(path))
    assert len(entry.read_bytes()) > len(whole) // 2


def test_a_cache_that_cannot_be_written_costs_only_time(cached, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    check(wgvk.load(save(tmp_path / "model.wgvk")))
