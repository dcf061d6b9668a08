"""Times whole models beside the peers, NumPy in to NumPy out: python -m benchmarks.models

A workload is a name from workloads.py, with ":fp16" for that precision, or ":cold" for the time
from importing a runtime to its first result.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.runtimes import RUNTIMES
from benchmarks.timing import median_ms, relative_error

MODELS = ["mobilenet_v2", "resnet50", "resnet50_b32", "vit_b16", "minilm"]
DEFAULT_WORKLOADS = [*MODELS, *(f"{name}:fp16" for name in MODELS), "add_4kb", "add_64mb"]
DEFAULT_WORKLOADS += ["matmul_x1", "matmul_x17", "resnet50:cold"]
CACHE_VARIABLES = ["__GL_SHADER_DISK_CACHE_PATH", "MESA_SHADER_CACHE_DIR", "WGVK_CACHE"]
PEERS = ["onnxruntime", "ncnn"]
LARGEST_ERROR = 2e-2  # beyond this a result is wrong, whatever the precision


def convert(folder, runtimes):
    from benchmarks.workloads import build

    name, _, variant = folder.name.partition(":")
    module, *inputs = build(name)
    rows = slice(8 if name.startswith("matmul") else None)  # enough to check it by
    np.savez(folder / "data.npz", module(*(x[rows] for x in inputs)), *inputs)
    for converter in dict.fromkeys(RUNTIMES[runtime][0] for runtime in runtimes):
        try:
            converter(module, tuple(inputs), folder, variant == "fp16")
        except Exception as error:
            print(f"{converter.__name__} failed for {folder.name}: {error!r:.300}", file=sys.stderr)
    return {}


def measure(folder, runtimes):
    y, *inputs = np.load(folder / "data.npz").values()
    start = time.perf_counter()
    run = RUNTIMES[runtimes[0]][1](folder, inputs, folder.name.endswith(":fp16"))
    run(*inputs)
    ms = 1e3 * (time.perf_counter() - start)
    if not folder.name.endswith(":cold"):
        ms = median_ms(lambda: run(*inputs))
    run(*map(np.zeros_like, inputs))  # a stale result must not pass the check
    return {"ms": ms, "error": relative_error(np.ravel(run(*inputs))[: y.size], y)}


def in_own_process(step, folder, *runtimes, **environment):
    """The runtimes do not share a process well, and one may crash."""
    command = [sys.executable, "-m", __spec__.name, "--step", step, str(folder), "-r", *runtimes]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if not done.stdout.endswith("}\n"):
        return {"failed": (done.stderr.strip() or f"exit {done.returncode}").splitlines()[-1]}
    print(*(f"{line}\n" for line in done.stderr.splitlines() if "failed for" in line), end="")
    return json.loads(done.stdout.splitlines()[-1])


def rows_for(folder, runtimes):
    """Each row's label, and each runtime's result."""
    if not folder.name.endswith(":cold"):
        yield folder.name, {name: in_own_process("measure", folder, name) for name in runtimes}
        return
    caches = dict.fromkeys(CACHE_VARIABLES, str(folder))
    for state in ("empty", "filled"):
        results = {name: in_own_process("measure", folder, name, **caches) for name in runtimes}
        yield f"{folder.name}, cache {state}", results


def report(label, results):
    right = {name: r["ms"] for name, r in results.items() if r.get("error", 1) < LARGEST_ERROR}
    cells = [
        f"{name} {r['ms']:.2f} ms ({r['error']:.0e})" + ("" if name in right else " WRONG")
        if "ms" in r
        else f"{name} failed: {r['failed'][:90]}"
        for name, r in results.items()
    ]
    peers = [right[name] for name in PEERS if name in right]
    if peers and "wgvk" in right:
        cells.append(f"{min(peers) / right['wgvk']:.1f}x the fastest peer")
    print(f"{label:18}", " | ".join(cells), flush=True)
    return right


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=DEFAULT_WORKLOADS)
    parser.add_argument("-r", "--runtimes", nargs="+", choices=RUNTIMES, default=["wgvk", *PEERS])
    parser.add_argument("--chart", help="where to draw wgvk's lead, as an SVG file")
    parser.add_argument("--step", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    runtimes = arguments.runtimes
    if arguments.step:
        warnings.simplefilter("ignore")
        step = {"convert": convert, "measure": measure}[arguments.step]
        print(json.dumps(step(Path(arguments.workloads[0]), runtimes)), flush=True)
        if not arguments.workloads[0].endswith(":cold"):  # a driver may fill its cache on exit
            os._exit(0)  # some runtimes crash while shutting down
        return

    with tempfile.TemporaryDirectory() as root:
        folders = [Path(root, name) for name in arguments.workloads]
        for folder in folders:
            folder.mkdir()
        with ThreadPoolExecutor(max(os.cpu_count() - 1, 1)) as pool:
            for result in pool.map(
                lambda f: in_own_process("convert", f, *runtimes, OMP_NUM_THREADS="2"), folders
            ):
                if result:
                    sys.exit(result["failed"])
        times = {label: report(label, row) for f in folders for label, row in rows_for(f, runtimes)}
    if {"matmul_x1", "matmul_x17"} <= times.keys():
        one, many = times.pop("matmul_x1"), times.pop("matmul_x17")
        times["matmul"] = {name: (many[name] - one[name]) / 16 for name in many if name in one}
        print(
            "matmul 4096^3     ",
            " | ".join(
                f"{n} {2 * 4096**3 / ms / 1e9:.1f} TFLOP/s" for n, ms in times["matmul"].items()
            ),
        )
    if arguments.chart:
        from benchmarks.chart import draw

        draw(times, PEERS, arguments.chart)
    ours = {name for name in runtimes if name.startswith("wgvk")}
    sys.exit(not all(ours <= row.keys() for row in times.values()))


if __name__ == "__main__":
    main()
