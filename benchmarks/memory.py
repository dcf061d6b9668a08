"""Measures memory and compile time: python -m benchmarks.memory [peak] [leaks] [scaling]"""

import gc
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import wgvk


def resident_mb():
    """The process's own memory. On lavapipe, that includes the GPU's."""
    gc.collect()
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) / 1024


def peak():
    """What a model holds on the GPU, against its weights and its largest set of live tensors."""
    from benchmarks.models import MODELS
    from benchmarks.workloads import build

    for name in MODELS:
        module, x = build(name)
        with wgvk.compile(module, (x,)) as model:
            graph, nodes = model.graph, model.graph.execute_nodes
            first = {y: at for at, node in enumerate(nodes) for y in node.writes}
            last = first | {x: at for at, node in enumerate(nodes) for x in node.reads}
            last |= {graph.get_tensor(x.value): len(nodes) for x in graph.inputs()}  # the caller's
            live = max(
                sum(x.numel * x.dtype.itemsize for x in last if first.get(x, 0) <= at <= last[x])
                for at in range(len(nodes))
            )
            weights = sum(array.nbytes for array in model.program.constants.values())
            packed = sum(memory.nbytes for memory in graph.constants.values())
            others = sum(memory.nbytes for memory in graph.allocations)
        print(
            f"{name:14} weights {weights / 1e6:6.1f} MB, on the GPU {packed / 1e6:6.1f} MB; live "
            f"tensors {live / 1e6:6.1f} MB, held {others / 1e6:6.1f} MB ({others / live:.2f}x)"
        )


def chain(layers):
    """Two operators to a layer, each with weights of its own. It computes the identity."""
    program = wgvk.Program()
    x = program.input("x", [program.symbol("rows", 8, 1, 4096), 16])
    for _ in range(layers):
        x = program.call("aten.relu", program.call("aten.linear", x, np.eye(16, dtype="f")))
    program.output(x)
    return program


def call(model, rows=8, times=3):
    """From the second call at a size on, the next one is encoded ahead."""
    x = np.ones((rows, 16), "f")
    for _ in range(times):
        assert (model(x) == x).all()


def leaks():
    model = wgvk.compile(chain(8))
    call(model, 4096)
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model.wgvk"))

        def reload(_):
            with wgvk.load(path) as loaded:
                call(loaded, 4096)

        for label, count, step in (
            ("calls", 10_000, lambda _: call(model, times=1)),
            ("load and close cycles", 200, reload),
            ("dynamic shapes", 1000, lambda at: call(model, at % 4096 + 1)),
        ):
            sizes = []
            for start in range(0, 3 * count, count):
                for at in range(start, start + count):
                    step(at)
                sizes.append(f"{resident_mb():.1f}")
            print(f"MB after each {count:,} {label}: {', '.join(sizes)}", flush=True)


def scaling():
    call(wgvk.compile(chain(2)))
    for operators in (100, 1000, 10_000):
        before, start = resident_mb(), time.perf_counter()
        model = wgvk.compile(chain(operators // 2))
        seconds = time.perf_counter() - start
        call(model)
        print(
            f"{operators:6,} operators: {seconds:6.2f} s, {resident_mb() - before:6.1f} MB",
            flush=True,
        )


if __name__ == "__main__":
    for name in sys.argv[1:] or ["peak", "leaks", "scaling"]:
        {"peak": peak, "leaks": leaks, "scaling": scaling}[name]()
