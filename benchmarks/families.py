"""Times each family of operators against the adapter's ceilings: python -m benchmarks.families

A case's ceiling is the longer of two times: its inputs and outputs at the rate of a large addition,
and its arithmetic at the rate of a large product. Times are the GPU's, without transfers.
"""

import argparse
import time

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

import wgvk
import wgvk.torch
from benchmarks.timing import relative_error


def cases(b):
    """Each label with its operator and arguments. `b` scales the work."""

    def r(*sizes):
        return torch.randn(sizes)

    def conv(x, w, stride=1, padding=1, groups=1, transposed=False):
        n = x.ndim - 2
        return (
            "convolution",
            x,
            w,
            None,
            [stride] * n,
            [padding] * n,
            [1] * n,
            transposed,
            [0] * n,
            groups,
        )

    image, rows = r(b, 67, 113, 111), r(b * 1000, 1001)
    return {
        "add": ("add.Tensor", r(b, 1 << 20), r(b, 1 << 20)),
        "matmul": ("mm", r(b * 128, 4096), r(4096, 4096)),
        "broadcast add, odd": ("add.Tensor", image, r(67, 1, 1)),
        "gelu": ("gelu", rows),
        "transpose": ("permute_copy", image, [0, 3, 1, 2]),
        "cat": ("cat", [image, image + 1], 1),
        "reflection pad": ("reflection_pad2d", image, [1, 2, 3, 4]),
        "embedding": ("embedding", r(30011, 768), torch.randint(30011, (b, 1001))),
        "gather": ("gather", rows, 1, torch.randint(1001, rows.shape)),
        "index_add": (
            "index_add",
            r(5003, 256),
            0,
            torch.randint(5003, (b * 2000,)),
            r(b * 2000, 256),
        ),
        "sum of all": ("sum", rows),
        "sum of long rows": ("sum.dim_IntList", r(3, b * 333_337), [1]),
        "sum of columns": ("sum.dim_IntList", rows, [0]),
        "argmax": ("argmax", rows, 1),
        "softmax": ("_softmax", rows, 1, False),
        "softmax of long rows": ("_softmax", r(b * 8, 128_256), 1, False),
        "layer norm": ("native_layer_norm", rows, [1001], r(1001), r(1001), 1e-5),
        "group norm": ("native_group_norm", r(b, 96, 99, 101), None, None, b, 96, 9999, 32, 1e-5),
        "cumsum": ("cumsum", rows, 1),
        "sort": ("sort", rows),
        "topk": ("topk", r(b * 8, 128_256), 50),
        "max pool": ("max_pool2d", image, [3, 3], [2, 2], [1, 1]),
        "average pool": ("avg_pool2d", image, [2, 2]),
        "bilinear resize": ("upsample_bilinear2d", image, [201, 203], False),
        "grid sample": (
            "grid_sampler_2d",
            image,
            r(b, 113, 111, 2).sort(2).values / 2,
            0,
            0,
            False,
        ),
        "convolution, odd channels": conv(image, r(131, 67, 3, 3)),
        "conv1d": conv(r(b, 384, 3001), r(384, 384, 3), 2),
        "transposed convolution": conv(r(b, 130, 55, 57), r(130, 66, 4, 4), 2, transposed=True),
        "grouped convolution": conv(r(b, 256, 57, 55), r(256, 8, 3, 3), groups=32),
        "depthwise convolution": conv(image, r(67, 1, 5, 5), padding=2, groups=67),
        "matmul, 3 rows": ("mm", r(3, 4099), r(4099, b * 256)),
        "matmul, 5 columns": ("mm", rows, r(1001, 5)),
        "matmul, long k": ("mm", r(65, b * 8191), r(b * 8191, 67)),
        "batched matmul": ("bmm", r(b * 48, 197, 65), r(b * 48, 65, 197)),
        "attention, 4096 tokens": (
            "scaled_dot_product_attention",
            *r(3, 1, max(b // 2, 1), 4096, 64),
        ),
    }


def through_compile(name, args, repeats):
    program, tensors = wgvk.Program(), []

    def declare(x):
        tensors.append(x)
        return program.input(f"x{len(tensors)}", x.shape, x.dtype)

    program.output(
        pytree.tree_leaves(program.call(name, *pytree.tree_map_only(torch.Tensor, declare, args)))[
            0
        ]
    )
    model = wgvk.compile(program)
    return model(*tensors), time_graph(model.graph, repeats)


def through_graph(name, args, like, repeats):
    graph, placed = wgvk.ComputeGraph(), []

    def add(x):
        if isinstance(x, torch.Tensor):
            placed.append(wgvk.to_vulkan(x.contiguous(), wgvk.StorageType.BUFFER))
            return graph.add_tensor(placed[-1])
        if isinstance(x, list):
            return graph.add_value_list(list(map(add, x)))
        return graph.add_none() if x is None else graph.add_scalar(x)

    first, *others = pytree.tree_leaves(like)
    graph.add_op(name, [*map(add, args), add([torch.zeros_like(first), *[None] * len(others)])])
    graph.prepare()
    seconds = time_graph(graph, repeats)
    return wgvk.from_vulkan(placed[-1]), seconds


def through_eager(op, args, repeats):
    args = pytree.tree_map_only(torch.Tensor, lambda x: x.to("wgvk"), args)
    seconds = best_time(lambda: repeat(op, args, repeats)) / repeats
    return pytree.tree_leaves(op(*args))[0].cpu(), seconds


def repeat(op, args, count):
    for _ in range(count):
        op(*args)


def time_graph(graph, repeats):
    commands, queue = graph.commands(fetch_outputs=False), graph.context.queue
    return best_time(lambda: queue.enqueue(commands * repeats)) / repeats


def best_time(start_work):
    """A GPU that has been idle takes a while to raise its clocks."""
    times, end = [], time.perf_counter() + 0.1
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        start_work()
        wgvk.get_context().synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", nargs="*", help="parts of the cases' labels")
    parser.add_argument("--scale", type=int, default=32, help="1 gives small cases")
    parser.add_argument("--repeats", type=int, default=20)
    arguments = parser.parse_args()
    print(f"{wgvk.get_context().name}\nmicroseconds (share of the ceiling): compile, graph, eager")
    bandwidth = rate = None
    for label, (name, *args) in cases(arguments.scale).items():
        if rate and arguments.labels and not any(part in label for part in arguments.labels):
            continue
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        with FlopCounterMode(display=False) as counter:
            want = op(*args)
        first, flops = pytree.tree_leaves(want)[0], counter.get_total_flops()
        flops = flops or 4 * 4096 * first.numel() * ("attention" in name)
        tensors = [x for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor)]
        nbytes = first.nbytes + sum(
            min(x.nbytes, first.nbytes) if name == "embedding" else x.nbytes for x in tensors
        )
        results = [
            through_compile(f"aten.{name}", args, arguments.repeats),
            through_graph(f"aten.{name}", args, want, arguments.repeats),
            through_eager(op, args, arguments.repeats),
        ]
        assert all(relative_error(np.asarray(got), first) < 1e-4 for got, _ in results), label
        bandwidth = bandwidth or nbytes / results[0][1]
        rate = rate or flops / results[0][1]
        ceiling = max(nbytes / bandwidth, flops / (rate or 1))
        print(
            f"{label:28}", *(f"{1e6 * s:9.0f} ({ceiling / s:4.0%})" for _, s in results), flush=True
        )
    print(f"ceilings: {bandwidth / 1e9:.0f} GB/s, {rate / 1e12:.2f} TFLOP/s")


if __name__ == "__main__":
    main()
