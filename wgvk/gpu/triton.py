"""Keeps Triton, which PyTorch's compilers import, from crashing on a driver's copy of LLVM."""

import ctypes
import os
import sys
from importlib.util import find_spec
from pathlib import Path


def isolate_triton() -> None:
    """Loads Triton's library so that it finds its own LLVM first, if another is in the way.

    By default wgpu also opens OpenGL, whose Mesa driver puts its LLVM among the global symbols.
    """
    if sys.platform == "linux" and hasattr(ctypes.CDLL(None), "LLVMCreateMessage"):
        spec = find_spec("triton")
        for folder in (spec and spec.submodule_search_locations) or ():
            for library in Path(folder).glob("_C/libtriton*.so"):
                ctypes.CDLL(str(library), os.RTLD_DEEPBIND)
