"""The contexts, placements and processes that tests run in. None of it needs torch."""

import os
import subprocess
import sys
import textwrap
from functools import cache

import pytest

import wgvk
from wgvk import GPUMemoryLayout, StorageType

BUFFER, TEXTURE_3D, TEXTURE_2D = StorageType
WIDTH, HEIGHT, CHANNELS = GPUMemoryLayout
PLACEMENTS = [(s, layout) for s in (BUFFER, TEXTURE_3D) for layout in GPUMemoryLayout]

needs_links = pytest.mark.skipif(sys.platform == "win32", reason="symbolic links need a privilege")

# WebGPU's defaults, which every adapter has.
SMALLEST_LIMITS = {
    "max-buffer-size": 256 << 20,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-storage-buffers-per-shader-stage": 8,
    "max-storage-textures-per-shader-stage": 4,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroup-storage-size": 16384,
    "max-texture-dimension-2d": 8192,
    "max-texture-dimension-3d": 2048,
}

# What the options --adapter-class and --smallest make of each context.
BASE = {"adapter_class": None, "features": None, "limits": {}}


@cache
def get_test_context(adapter_class=None, features=None, **limits):
    return wgvk.Context(
        adapter_class=adapter_class or BASE["adapter_class"],
        features=BASE["features"] if features is None else features,
        limits=BASE["limits"] | {name.replace("_", "-"): x for name, x in limits.items()},
        check_bounds=True,
    )


def smallest_context(adapter_class="discrete"):
    return get_test_context(adapter_class, (), **SMALLEST_LIMITS)


def python(code, *args, **environment):
    """Runs code in a process of its own, where an abort or a hang ends only that."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
