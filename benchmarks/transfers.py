"""Times upload, download, prepack and blit: python -m benchmarks.transfers

Host columns are wall time in ms. Kernel columns are GB/s of GPU time, counting the bytes read and
written; "copy" is a plain copy between two buffers of the same size.
"""

import argparse
import itertools
import time

import numpy as np

import wgvk
from benchmarks.timing import median_ms
from wgvk import BlitNode, ComputeGraph, GPUMemoryLayout, ScalarType, StorageType
from wgvk.gpu.commands import BufferCopy
from wgvk.gpu.resources import create_buffer
from wgvk.gpu.timestamps import Timestamps

SIZES = {"4KB": 4 << 10, "256KB": 256 << 10, "16MB": 16 << 20, "256MB": 256 << 20}
DTYPES = [dtype.name for dtype in ScalarType if dtype.texel_format]
COLUMNS = ["upload", "download", "prepack", "copy", "pack", "unpack", "blit", "convert"]
REPEATS = 4


def make_data(nbytes, dtype, storage):
    channels = 4 if storage is StorageType.TEXTURE_2D else 16
    pixels = nbytes // dtype.itemsize // channels
    height = 1 << (pixels.bit_length() - 1) // 2
    pattern = np.random.default_rng(0).integers(0, 2 if dtype is ScalarType.Bool else 100, 4099)
    return np.resize(pattern.astype(dtype.numpy), (1, channels, height, pixels // height))


def gpu_seconds(context, commands):
    clock, best = Timestamps(context), np.inf
    deadline = time.perf_counter() + 0.1  # long enough for a GPU's clocks to rise
    while time.perf_counter() < deadline:
        context.queue.enqueue([*commands, clock.command(0), *commands * REPEATS, clock.command(1)])
        context.synchronize()
        best = min(best, clock.read(2)[1] / REPEATS / 1e9)
    return best


def time_host(data, dtype, storage, layout, seconds):
    tensor, back = wgvk.vTensor(data.shape, dtype, storage, layout), np.zeros_like(data)

    def upload():
        wgvk.copy_(tensor, data)
        tensor.context.synchronize()

    def prepack():
        graph = ComputeGraph()
        ref = wgvk.prepack_standard(
            graph, graph.add_tensorref(data.shape, dtype, data), storage, layout
        )
        graph.prepare()
        graph.prepack()
        return graph.get_tensor(ref)

    calls = (upload, lambda: wgvk.copy_(back, tensor), prepack)
    times = [median_ms(call, seconds, at_least=3) for call in calls]
    assert np.array_equal(back, data) and np.array_equal(wgvk.from_vulkan(prepack()), data)
    return [f"{ms:.2f}" for ms in times]


def time_kernels(data, dtype, storage, layout):
    graph = ComputeGraph()
    x = graph.add_input_tensor(data.shape, dtype, storage, layout)
    outputs, traffic = [graph.set_output_tensor(x.value)], [2, 2]
    if storage is not StorageType.BUFFER:
        other = ScalarType.Float if dtype is ScalarType.Half else ScalarType.Half
        targets = [graph.add_tensor(data.shape, kind, storage, layout) for kind in (dtype, other)]
        graph.execute_nodes += [BlitNode(graph, x.value, target) for target in targets]
        outputs += [graph.set_output_tensor(target) for target in targets]
        traffic += [2, 1 + other.itemsize / dtype.itemsize]
    graph.prepare()
    graph.copy_into_staging(x.staging, data)
    graph.execute()
    assert all(np.array_equal(graph.copy_from_staging(output), data) for output in outputs)

    context = graph.context
    buffers = [create_buffer(context.device, data.nbytes) for _ in range(2)]
    commands = [BufferCopy(*buffers, data.nbytes), *graph.commands()]
    pairs = zip(commands, [2, *traffic], strict=False)
    return [f"{k * data.nbytes / gpu_seconds(context, [c]) / 1e9:.4g}" for c, k in pairs]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--layouts", nargs="+", type=int, choices=range(3), default=[0, 2])
    parser.add_argument("--seconds", type=float, default=0.1, help="per host column")
    parser.add_argument("--kernels-only", action="store_true")
    arguments = parser.parse_args()

    print(wgvk.get_context().name)
    small = make_data(4096, ScalarType.Float, StorageType.TEXTURE_3D)
    for storage in (StorageType.TEXTURE_3D, StorageType.BUFFER):
        assert np.array_equal(wgvk.from_vulkan(wgvk.to_vulkan(small, storage)), small)
        ms = median_ms(lambda storage=storage: wgvk.from_vulkan(wgvk.to_vulkan(small, storage)))
        print(f"from_vulkan(to_vulkan(4 KB)), {storage.name}: {ms:.3f} ms")

    print(" " * 32, *(f"{column:>9}" for column in COLUMNS))
    cases = itertools.product(arguments.sizes, arguments.dtypes, StorageType, arguments.layouts)
    for size, name, storage, layout in cases:
        if storage is StorageType.TEXTURE_2D and layout != GPUMemoryLayout.TENSOR_CHANNELS_PACKED:
            continue  # the other layouts would stack the channels in depth
        dtype, layout = ScalarType[name], GPUMemoryLayout(layout)
        case = make_data(SIZES[size], dtype, storage), dtype, storage, layout
        try:
            host = ["-"] * 3 if arguments.kernels_only else time_host(*case, arguments.seconds)
            cells = [*host, *time_kernels(*case)]
        except MemoryError:
            cells = ["past this adapter's limits"]
        label = f"{size:>5} {name:6} {storage.name:10} {layout.name.split('_')[1]:8}"
        print(label, *(f"{cell:>9}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
