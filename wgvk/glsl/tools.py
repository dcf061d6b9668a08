"""The outside programs that translate and validate shaders. Running a model needs neither."""

import re
import subprocess
from pathlib import Path

from wgvk.errors import ShaderError, StateError

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_INSTALL = {
    "naga": "cargo install naga-cli --locked",
    "glslangValidator": "sudo apt install glslang-tools",
}


def run_tool(name: str, *arguments: str | Path, folder: Path | None = None) -> str:
    """What a tool prints. If it fails, that is the message of a ShaderError."""
    try:
        done = subprocess.run(
            [name, *arguments], capture_output=True, encoding="utf-8", errors="replace", cwd=folder
        )
    except FileNotFoundError:
        raise StateError(f"{name} is not on the PATH; install it with: {_INSTALL[name]}") from None
    if done.returncode:
        raise ShaderError(_COLOUR.sub("", done.stderr.strip() or done.stdout).strip())
    return done.stdout
