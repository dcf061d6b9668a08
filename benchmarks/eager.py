"""Times the PyTorch device: python -m benchmarks.eager [DEVICE_MODULE DEVICE]

The arguments name another package and its device, such as `torchvulkan vulkan`.
"""

import importlib
import sys
import time

import torch

from benchmarks.timing import median_ms, relative_error
from benchmarks.workloads import build


def host_microseconds(call, count=2000):
    """This thread's own time for a call, its share of encoding and submitting included."""
    for _ in range(2):
        start = time.thread_time()
        for _ in range(count):
            result = call()
        elapsed = time.thread_time() - start
        result.cpu()
    return 1e6 * elapsed / count


@torch.no_grad()
def main(package="wgvk.torch", device="wgvk"):
    importlib.import_module(package)
    torch.set_num_threads(1)
    x = torch.ones(32, 32).to(device)
    assert (x + x).cpu().sum() == 2048
    calls = {
        "add": lambda: x + x,
        "relu_": x.relu_,
        "mm": lambda: x @ x,
        "view": lambda: x.view(-1),
    }
    for name, call in calls.items():
        print(f"host time of {name:12} {host_microseconds(call):8.1f} us", flush=True)
    for name in ("resnet50", "minilm"):
        module, x = build(name)
        want, module = module(x), module.to(device)

        def run(module=module, x=x):
            return module(x.to(device)).cpu()

        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                ms, error = median_ms(run), relative_error(run(), want)
            assert error < 1e-4, name
            print(f"{name:9} {mode.__name__:15} {ms:8.2f} ms, error {error:.0e}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
