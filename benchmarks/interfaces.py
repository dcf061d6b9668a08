"""Times one model through each way of calling it: python -m benchmarks.interfaces"""

import statistics
import time

import torch

import wgvk
from benchmarks.timing import median_ms, relative_error
from benchmarks.workloads import build


def report(label, ms, got, want):
    assert relative_error(got, want) < 1e-4, label
    print(f"{label:46} {ms:8.3f} ms", flush=True)


def time_call(label, call, x, want):
    report(label, median_ms(lambda: call(x)), call(x), want)


@torch.no_grad()
def main():
    torch.set_num_threads(1)  # idle threads of PyTorch's would spin beside the measurement
    print(f"MiniLM-L6 on {wgvk.get_context().name}")
    module, ids = build("minilm")
    want, static = module(ids), wgvk.compile(module, (ids,))
    time_call("compile, 128 tokens, NumPy", static, ids.numpy(), want)
    time_call("compile, 128 tokens, torch", static, ids, want)
    for label, options in ("torch.compile", {}), ("torch.compile, frozen", {"freeze": True}):
        compiled = torch.compile(module, backend="wgvk", options=options)
        time_call(f"{label}, 128 tokens", compiled, ids, want)

    sizes = (torch.export.Dim("batch", max=32), torch.export.Dim("length", max=512))
    dynamic = wgvk.compile(module, (ids,), dynamic_shapes=(sizes,))
    for shape in ((1, 128), (1, 8), (1, 512), (8, 128)):
        x = torch.randint(30522, shape, dtype=torch.int32)
        time_call(f"dynamic shapes, {shape[0]} x {shape[1]} tokens", dynamic, x.numpy(), module(x))
    times = []
    for length in range(100, 128):
        start = time.perf_counter()
        got = dynamic(ids[:, :length].numpy())
        times.append(1e3 * (time.perf_counter() - start))
    label = "dynamic shapes, first call at a new length"
    report(label, statistics.median(times), got, module(ids[:, :length]))


if __name__ == "__main__":
    main()
