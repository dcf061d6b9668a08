import json
import sys

import pytest

import wgvk
from tests.contexts import python
from wgvk.cli.main import main
from wgvk.gpu.adapter import class_of


@pytest.mark.skipif(sys.platform == "win32", reason="Wine hides these variables from the loader")
def test_without_a_driver_the_error_says_what_to_install(tmp_path):
    nowhere = {
        name: str(tmp_path / "none.json") for name in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES")
    }
    done = python("import wgvk; wgvk.get_context()", **nowhere)
    assert "StateError: no Vulkan driver" in done.stderr and "mesa-vulkan-drivers" in done.stderr


def test_import_and_first_use_are_silent_and_need_no_torch():
    done = python(
        "import sys, numpy, wgvk\n"
        "assert wgvk.from_vulkan(wgvk.to_vulkan(numpy.float32([1, 2]))).tolist() == [1, 2]\n"
        "assert 'torch' not in sys.modules"
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_choosing_an_adapter(monkeypatch):
    default = wgvk.get_context()
    assert wgvk.get_context() is default
    for choice in (default.name.upper()[:6], class_of(default.adapter)):
        assert wgvk.Context(choice).name == default.name
    monkeypatch.setenv("WGVK_ADAPTER", "77")
    with pytest.raises(ValueError, match="no adapter matches '77'; the adapters are "):
        wgvk.Context()


def test_the_info_command(capsys):
    assert main(["info"]) == 0
    assert "max-storage-buffer-binding-size" in capsys.readouterr().out
    assert main(["info", "--json"]) == 0
    (default,) = (row for row in json.loads(capsys.readouterr().out) if row["default"])
    assert default["name"] == wgvk.get_context().name
    assert (
        default["limits"]["max-buffer-size"] == wgvk.get_context().adapter.limits["max-buffer-size"]
    )
