"""Compiles the benchmarks' kernels with AMD's real compiler, and fails if one spills registers.

python -m benchmarks.amd_spills RADV_FOLDER [NAME ...] [--families FAMILY ...]

It needs no AMD card: Mesa's RADV can pretend to be any family, for compiling alone. `make amd`
sets up the folder, which holds that driver. The text of a kernel that spills goes to build/spills.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

import wgvk
from benchmarks import decode, workloads
from wgvk.compiler.lowering import lower
from wgvk.compiler.passes import optimise
from wgvk.decoder.program import Job
from wgvk.fx.export import import_module
from wgvk.glsl.tools import run_tool
from wgvk.layout.symbolic import Symbols
from wgvk.ops.tracing import Tracer
from wgvk.text.sources import open_source

# The features that each lacks: RX 580, Ryzen 4000's graphics, RX 6800 and RX 7900.
FAMILIES = {"polaris10": {"shader-f16"}, "renoir": set(), "navi21": set(), "navi31": set()}
WORKGROUP_BYTES = 64 << 10  # twice lavapipe's, which allows more tilings
SPILLS = Path("build/spills")
STATISTIC = re.compile(r"(?m)^(VGPRs|Spilled VGPRs|Scratch size): (\d+)")


def programs_of(name, context):
    """A workload in float32 and in fp16."""
    module, *inputs = workloads.build(name)
    # Importing the module itself would also run it on the CPU, to check the trace.
    exported = torch.export.export(module, tuple(inputs))
    program = import_module(exported, (), {}, None, True).program
    return tuple(optimise(program, context, precision) for precision in (None, "fp16"))


def decoder_programs(name, context):
    """Two layers of a language model: steps of 1, 8 and 32 sequences, and a prompt."""
    with tempfile.TemporaryDirectory() as folder:
        decode.write_model(path := Path(folder, "model.gguf"), *name.split(":"), layers=2)
        source = open_source(path, decode.DEPTH, None, context)
    jobs = [Job("step", batch, 1) for batch in (1, 8, 32)] + [Job("prompt", 1, source.chunk)]
    return [source.programs(job.batch, source.max_length)(job) for job in jobs]


def kernels_of(programs, traits):
    """The name of each distinct shader, by its text."""
    kernels = {}
    for program in programs:
        tracer = Tracer(traits, half_weights=program.precision == "fp16")
        schedule = lower(program, tracer, Symbols(program.examples)).schedule
        kernels |= {dispatch.shader.source: dispatch.name for dispatch in schedule.dispatches}
    return kernels


@cache
def spirv_of(source):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.wgsl").write_text(source)
        run_tool("naga", "kernel.wgsl", "kernel.spv", folder=folder)
        return Path(folder, "kernel.spv").read_bytes()


def statistics(radv, family, sources):
    """For each shader, what RADV prints of its registers."""
    environment = {
        "VK_DRIVER_FILES": str(radv / "radeon_icd.json"),
        "LD_LIBRARY_PATH": str(radv),
        "RADV_FORCE_FAMILY": family,
        "RADV_DEBUG": "shaderstats,nocache",
    }
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{at}.spv") for at in range(len(sources))]
        for path, source in zip(paths, sources, strict=True):
            path.write_bytes(spirv_of(source))
        command = [sys.executable, Path(__file__).with_name("radv.py"), *paths]
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    reports = done.stderr.split("*** SHADER STATS ***")[1:]
    assert done.returncode == 0 and len(reports) >= len(paths), done.stderr[-2000:]
    return [{key: int(n) for key, n in STATISTIC.findall(x)} for x in reports[-len(paths) :]]


def count_spills(name, families, radv, context):
    """Prints a line for a workload on each family, and one for each kernel that spills."""
    programs, spills = (
        (decoder_programs if name in decode.MODELS else programs_of)(name, context),
        0,
    )
    kernels_for = cache(lambda traits: kernels_of(programs, traits))
    for family in families:
        features = context.traits.features - FAMILIES.get(family, set())
        traits = replace(context.traits, features=features, workgroup_bytes=WORKGROUP_BYTES)
        kernels = kernels_for(traits)
        found = statistics(radv, family, kernels)
        most = max(x["VGPRs"] for x in found)
        print(f"{name:16}{family:10}{len(found):4} kernels, {most} VGPRs at most", flush=True)
        for (source, kernel), registers in zip(kernels.items(), found, strict=True):
            if registers["Spilled VGPRs"] or registers["Scratch size"]:
                spills += 1
                SPILLS.mkdir(parents=True, exist_ok=True)
                (path := SPILLS / f"{name}-{family}-{spills}.wgsl").write_text(source)
                print(f"    {kernel} spills: {registers}, {path}", flush=True)
    return spills


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("radv", type=Path)
    parser.add_argument("names", nargs="*", default=[*workloads.WORKLOADS, *decode.MODELS])
    parser.add_argument("--families", nargs="+", default=list(FAMILIES))
    options, context = parser.parse_args(), wgvk.Context(adapter_class="discrete")
    spills = sum(count_spills(x, options.families, options.radv, context) for x in options.names)
    sys.exit(f"{spills} kernels spill" if spills else 0)


if __name__ == "__main__":
    main()
