"""Times the product of a vector and packed weights: python -m benchmarks.gemv

A call rotates 8 times through 500 MB of weights, so that no cache holds them. The time is that
of the whole call, divided among the products.
"""

import numpy as np

import wgvk
from benchmarks.timing import median_ms, relative_error

SHAPES = [(4096, 14336), (14336, 4096), (2000, 5632)]  # outputs, inputs
FORMATS = [(4, 32), (4, 128), (8, None), (32, None)]  # bits, group size


def measure(n, k, bits, group, total_bytes, rounds=8):
    rng, group = np.random.default_rng(0), group or k
    scales, x = (
        rng.random((n, k // group), np.float32),
        rng.standard_normal((rounds, k), np.float32),
    )
    codes = rng.integers(0, 256, (n, k // 2 if bits == 4 else k), np.uint8)
    levels = (
        np.stack([codes & 15, codes >> 4], -1).reshape(n, k) - np.float32(8) if bits == 4 else codes
    )
    weight = levels * scales.repeat(group, 1)
    nbytes = weight.nbytes if bits == 32 else codes.nbytes + scales.nbytes

    program = wgvk.Program()
    packed = codes, scales, None, group, "low_first" if bits == 4 else "bytes"
    copies = [
        program.constant(weight) if bits == 32 else program.call("wgvk.dequantize", *packed)
        for _ in range(-(-total_bytes // nbytes))
    ]
    count, vectors, total = rounds * len(copies), program.input("x", (rounds, k)), 0
    for at in range(rounds):
        vector = program.call("aten.select.int", vectors, 0, at)
        for own in copies:
            total = program.call("aten.add.Tensor", program.call("aten.linear", vector, own), total)
    program.output(total)
    with wgvk.compile(program) as model:
        ms = median_ms(lambda: model(x), 0.5) / count
        want = len(copies) * np.einsum(
            "nk,k", weight, x.sum(0)
        )  # BLAS would leave threads spinning
        assert relative_error(model(x), want) < 1e-4
    return 1e3 * ms, nbytes / ms / 1e6


def main(total_bytes=500_000_000):
    print(wgvk.get_context().name)
    for n, k in SHAPES:
        for bits, group in FORMATS:
            microseconds, rate = measure(n, k, bits, group, total_bytes)
            label = f"{n} x {k}, {bits} bits" + f" in groups of {group}" * bool(group)
            print(f"{label:42} {microseconds:8.1f} us {rate:7.0f} GB/s", flush=True)


if __name__ == "__main__":
    main()
