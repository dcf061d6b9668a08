"""Compiles the benchmarks' kernels with AMD's real compiler, and fails if one spills registers.

python -m benchmarks.amd_spills [NAME ...] [--families FAMILY ...]

It needs no AMD card: Mesa's RADV can pretend to be any family, for compiling alone.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import wgvk
from benchmarks import workloads
from wgvk.compiler.lowering import lower
from wgvk.compiler.passes import optimise
from wgvk.fx.export import import_module
from wgvk.glsl.tools import run_tool
from wgvk.layout.symbolic import Symbols
from wgvk.ops.tracing import Tracer

FAMILIES = ("polaris10", "renoir", "navi21", "gfx1100")
DRIVER = "/usr/share/vulkan/icd.d/radeon_icd.x86_64.json"
STATISTIC = re.compile(r"(?m)^(VGPRs|Spilled VGPRs|Scratch size): (\d+)")


def kernels_of(name, context):
    """The name of each distinct shader of a workload, by its text."""
    module, *inputs = workloads.build(name)
    program = optimise(import_module(module, inputs, {}, None, True).program, context)
    schedule = lower(program, Tracer(context.traits), Symbols(program.examples)).schedule
    return {dispatch.shader.source: dispatch.name for dispatch in schedule.dispatches}


def statistics(family, paths):
    """For each SPIR-V file, what RADV prints of its registers."""
    environment = {"VK_DRIVER_FILES": DRIVER, "RADV_FORCE_FAMILY": family}
    environment["RADV_DEBUG"] = "shaderstats,nocache"
    command = [sys.executable, Path(__file__).with_name("radv.py"), *paths]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    reports = done.stderr.split("*** SHADER STATS ***")[1:]
    assert done.returncode == 0 and len(reports) >= len(paths), done.stderr[-2000:]
    return [{key: int(n) for key, n in STATISTIC.findall(x)} for x in reports[-len(paths) :]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(workloads.WORKLOADS))
    parser.add_argument("--families", nargs="+", default=FAMILIES)
    options, context, spills = parser.parse_args(), wgvk.Context(adapter_class="discrete"), 0
    for name in options.names:
        kernels = kernels_of(name, context)
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"{at}.spv") for at in range(len(kernels))]
            for path, source in zip(paths, kernels, strict=True):
                path.with_suffix(".wgsl").write_text(source)
                run_tool("naga", path.with_suffix(".wgsl"), path)
            for family in options.families:
                found = statistics(family, paths)
                bad = [x for x, y in zip(kernels.values(), found, strict=True) if y["Scratch size"]]
                most, spills = max(x["VGPRs"] for x in found), spills + len(bad)
                print(
                    f"{name:16}{family:10}{len(found):4} kernels, {most} VGPRs at most",
                    *bad,
                    flush=True,
                )
    sys.exit(f"{spills} kernels spill" if spills else 0)


if __name__ == "__main__":
    main()
