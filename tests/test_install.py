"""The package works as users get it: outside the checkout, and without torch."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.network]

ROOT = Path(__file__).parent.parent
PROGRAM = """
import importlib.util, numpy as np, wgvk
assert importlib.util.find_spec("torch") is None and "site-packages" in wgvk.__file__
x = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
assert (wgvk.from_vulkan(wgvk.to_vulkan(x)) == x).all()
program = wgvk.Program()
program.output(program.call("aten.conv2d", program.input("x", x.shape), np.ones((1, 1, 4, 4), "f")))
assert wgvk.compile(program)(x).item() == 120
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_install_runs_a_model(source, tmp_path):
    python = tmp_path / "env" / "bin" / "python"
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path)
        (requirement,) = tmp_path.glob("wgvk-*.whl")
    run(python, "-m", "pip", "install", requirement, cwd=tmp_path)
    run(python, "-c", PROGRAM, cwd=tmp_path)
    assert "max-buffer-size" in run(python.with_name("wgvk"), "info", cwd=tmp_path)


def test_the_demo_recognises_the_cat(tmp_path):
    lines = run(sys.executable, ROOT / "docs/examples/classify.py", cwd=tmp_path).splitlines()
    assert all("cat" in line for line in lines[:3]) and " ms on " in lines[5]
