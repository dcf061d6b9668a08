"""Times whole models beside the peers, NumPy in to NumPy out: python -m benchmarks.models"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.runtimes import RUNTIMES
from benchmarks.timing import median_ms, relative_error

DEFAULT_WORKLOADS = ["mobilenet_v2", "resnet50", "resnet50_b32", "vit_b16", "minilm"]
PEERS = ["onnxruntime", "ncnn"]
LARGEST_ERROR = 1e-2  # beyond this a result is wrong, whatever the precision


def convert(folder, runtimes):
    from benchmarks.workloads import build

    module, x = build(folder.name)
    np.savez(folder / "data.npz", x=x.numpy(), y=module(x).numpy())
    for converter in dict.fromkeys(RUNTIMES[name][0] for name in runtimes):
        try:
            converter(module, x, folder)
        except Exception as error:
            print(f"{converter.__name__} failed for {folder.name}: {error!r:.300}", file=sys.stderr)
    return {}


def measure(folder, runtimes):
    x, y = np.load(folder / "data.npz").values()
    run = RUNTIMES[runtimes[0]][1](folder, x)
    ms = median_ms(lambda: run(x))
    run(np.zeros_like(x))  # a stale result must not pass the check
    return {"ms": ms, "error": relative_error(run(x), y)}


def in_own_process(step, folder, *runtimes):
    """The runtimes do not share a process well, and one may crash."""
    command = [sys.executable, "-m", __spec__.name, "--step", step, str(folder), "-r", *runtimes]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode or not done.stdout:
        return {"failed": (done.stderr.strip() or f"exit {done.returncode}").splitlines()[-1]}
    print(*(f"{line}\n" for line in done.stderr.splitlines() if "failed for" in line), end="")
    return json.loads(done.stdout.splitlines()[-1])


def report(workload, results):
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
    print(f"{workload:16}", " | ".join(cells), flush=True)
    return all(name in right for name in results if name not in PEERS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=DEFAULT_WORKLOADS)
    parser.add_argument("-r", "--runtimes", nargs="+", choices=RUNTIMES, default=["wgvk", *PEERS])
    parser.add_argument("--step", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.step:
        warnings.simplefilter("ignore")
        step = {"convert": convert, "measure": measure}[arguments.step]
        print(json.dumps(step(Path(arguments.workloads[0]), arguments.runtimes)), flush=True)
        os._exit(0)  # some runtimes crash while shutting down

    with tempfile.TemporaryDirectory() as root:
        folders = [Path(root, name) for name in arguments.workloads]
        for folder in folders:
            folder.mkdir()
        with ThreadPoolExecutor(max(os.cpu_count() // 2, 1)) as pool:
            for result in pool.map(
                lambda f: in_own_process("convert", f, *arguments.runtimes), folders
            ):
                if result:
                    sys.exit(result["failed"])
        verdicts = [
            report(
                f.name, {name: in_own_process("measure", f, name) for name in arguments.runtimes}
            )
            for f in folders
        ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
