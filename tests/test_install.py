"""The package works as users get it: outside the checkout, and without torch."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import Function, randn

pytestmark = [pytest.mark.slow, pytest.mark.network]

ROOT = Path(__file__).parent.parent
PROGRAM = """
import importlib.resources, importlib.util, numpy as np, wgvk
assert importlib.util.find_spec("torch") is None and "site-packages" in wgvk.__file__
x = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
assert (wgvk.from_vulkan(wgvk.to_vulkan(x)) == x).all()
program = wgvk.Program()
program.output(program.call("aten.conv2d", program.input("x", x.shape), np.ones((1, 1, 4, 4), "f")))
assert wgvk.compile(program)(x).item() == 120
wgvk.compile(program).save("sum.wgvk")
np.save("x.npy", x), np.savez("y.npz", np.asarray(wgvk.to_vulkan(x)).sum(keepdims=True))
assert (importlib.resources.files(wgvk) / "py.typed").is_file()
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "pip" in command or not done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_install_runs_a_model(source, tmp_path):
    from tests.pte.lowering import write_pte

    pte = write_pte(tmp_path, Function(lambda x: x.sum((2, 3), True)), (randn(1, 1, 4, 4),)).name
    python = tmp_path / "env" / "bin" / "python"
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path)
        (requirement,) = tmp_path.glob("wgvk-*.whl")
    run(python, "-m", "pip", "install", requirement, cwd=tmp_path)
    assert run(python, "-c", PROGRAM, cwd=tmp_path) == ""
    for arguments, printed in [
        ("info", "max-buffer-size"),
        ("run sum.wgvk x.npy --expect y.npz", "matches"),
        (f"run {pte} x.npy --expect y.npz", "matches"),
        (f"inspect {pte}", "VulkanBackend"),
        ("profile sum.wgvk", "convolution"),
        ("tune sum.wgvk --candidates 2", "of 1 products"),
    ]:
        assert printed in run(python.with_name("wgvk"), *arguments.split(), cwd=tmp_path)
