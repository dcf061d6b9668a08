"""Times a video stream and an embedding service: python -m benchmarks.serving"""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

import wgvk
from benchmarks.timing import relative_error
from benchmarks.workloads import build


class Frames(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, frame):
        x = frame.permute(2, 0, 1)[None].float() / 128 - 1
        return self.network(
            torch.nn.functional.interpolate(x, (224, 224), mode="bilinear", antialias=True)
        )


def video(count):
    module = Frames(build("resnet50")[0])
    frames = torch.randint(256, (8, 1080, 1920, 3), dtype=torch.uint8)
    model, want = wgvk.compile(module, (frames[0],)), module(frames[(count - 1) % 8])
    for label, run in (("calls", lambda source: map(model, source)), ("map", model.map)):
        for _ in range(2):
            start = time.perf_counter()
            *_, last = itertools.islice(run(itertools.cycle(frames.numpy())), count)
        rate = count / (time.perf_counter() - start)
        assert relative_error(last, want) < 1e-4
        print(f"1080p uint8 to ResNet-50, {label:5} {rate:8.0f} frames/s", flush=True)


def embeddings(count, threads=8):
    module, ids = build("minilm")
    model = wgvk.compile(
        module, (ids,), dynamic_shapes=[({1: torch.export.Dim("length", max=512)},)]
    )
    lengths = np.random.default_rng(0).lognormal(4, 0.8, count).clip(1, 512).astype(int)
    text = torch.randint(30522, (1, 512), dtype=torch.int32).numpy()

    def request(length):
        start = time.perf_counter()
        result = model(text[:, :length])
        return 1e3 * (time.perf_counter() - start), result

    for label in ("new lengths", "known lengths"):
        start = time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            times, results = zip(*pool.map(request, lengths), strict=True)
        rate, (median, p99) = count / (time.perf_counter() - start), np.percentile(times, [50, 99])
        assert relative_error(results[-1], module(torch.from_numpy(text[:, : lengths[-1]]))) < 1e-4
        print(
            f"MiniLM, {threads} threads, {label:13} {rate:6.0f} requests/s, "
            f"median {median:.1f} ms, p99 {p99:.1f} ms"
        )


@torch.no_grad()
def main():
    torch.set_num_threads(1)  # idle threads of PyTorch's would spin beside the measurement
    is_cpu = wgvk.get_context().traits.is_cpu
    video(5 if is_cpu else 500)
    embeddings(40 if is_cpu else 2000)


if __name__ == "__main__":
    main()
