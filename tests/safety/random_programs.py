"""Seeded random programs, with PyTorch's value for each of their tensors.

The data are small integers, so most values are exact in any order of arithmetic. Operators that
jump, such as comparisons, take only those. The others are held to the usual tolerance, of the
largest magnitude that went into them.
"""

import math
import random
from typing import NamedTuple

import torch

from tests.support import aten_op

FLOATS = [torch.float32] * 4 + [torch.float16]
DTYPES = [*FLOATS, *FLOATS, torch.int32, torch.int64, torch.int8, torch.uint8, torch.bool]
SIZES = [1, 1, 2, 3, 3, 4, 5, 7, 8, 9, 17, 33]
_LARGEST_EXACT = {torch.float16: 2**10, torch.float32: 2**16}


class Tensor:
    """`scale` is the magnitude that its rounding errors are relative to, or 0 if it has none."""

    def __init__(self, value, scale=0.0, is_weight=False):
        self.value, self.scale, self.is_weight = value, scale, is_weight
        self.sizes, self.rank, self.dtype = list(value.shape), value.ndim, value.dtype


class Step(NamedTuple):
    op: str
    args: tuple
    results: list


class Unsuitable(Exception):
    """The operator that was drawn does not suit the tensor that was drawn."""


def require(condition):
    if not condition:
        raise Unsuitable


def magnitude(value):
    return value.double().abs().max().item() if value.numel() else 0


def substitute(args, function):
    if isinstance(args, list | tuple):
        return [substitute(arg, function) for arg in args]
    return function(args) if isinstance(args, Tensor) else args


def tensors_in(args):
    found = []
    substitute(args, found.append)
    return found


class RandomProgram:
    def __init__(self, seed):
        self.rng, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.steps, self.between, length = [], [], self.rng.randint(2, 12)
        sizes = self.rng.choices(SIZES, k=self.rng.choice([1, 2, 2, 3, 3, 4, 4, 4, 5]))
        while math.prod(sizes) > 4000:
            sizes[sizes.index(max(sizes))] //= 2
        self.tensors = [self.leaf(sizes, self.rng.choice(DTYPES), is_weight=False)]
        while len(self.steps) < length:
            x = self.rng.choice([*self.tensors[-2:] * 3, *self.tensors])
            try:
                self.rng.choice(_FAMILIES)(self, x)
            except Unsuitable:
                continue
        results = self.tensors[1:]
        self.outputs = list(dict.fromkeys([results[-1], *self.rng.choices(results, k=2)]))
        read = dict.fromkeys(x for step in self.steps for x in tensors_in(step.args))
        self.inputs = [x for x in read if x not in results + self.between and not x.is_weight]

    def __str__(self):
        def show(x):
            return f"{'w' if x.is_weight else 't'}{id(x) % 9973}:{x.dtype}{x.sizes}"

        lines = (
            f"{substitute(ys, show)} = {op}{substitute(xs, show)}" for op, xs, ys in self.steps
        )
        return "\n".join(lines)

    def leaf(self, sizes, dtype, low=-3, high=4, is_weight=None):
        value = torch.randint(low, high, sizes, generator=self.generator)
        value = value > 0 if dtype is torch.bool else value.abs() if dtype is torch.uint8 else value
        return Tensor(value.to(dtype), 0, self.flip() if is_weight is None else is_weight)

    def partner(self, x):
        """An earlier tensor of the same sizes, or a new one that broadcasts."""
        if self.flip():
            return self.rng.choice([y for y in self.tensors if y.sizes == x.sizes])
        sizes = [
            self.rng.choice([size, size, 1]) for size in x.sizes[self.rng.randint(0, x.rank) :]
        ]
        return self.leaf(sizes, self.rng.choice([x.dtype, x.dtype, *DTYPES]))

    def flip(self):
        return self.rng.random() < 0.5

    def dim(self, x):
        require(x.rank)
        return self.rng.randrange(x.rank)

    def call(self, op, *args, rounds=False, jumps=False, gain=1):
        """Adds a step. `gain` bounds how much it magnifies the errors of its arguments."""
        read = tensors_in(args)
        scale = gain * max(x.scale for x in read)
        require(not (jumps and scale))
        try:
            reference = torch.Tensor.to if op == "_to_copy" else aten_op(f"aten.{op}")
            values = reference(*substitute(args, lambda x: x.value))
        except (RuntimeError, IndexError):
            raise Unsuitable from None
        values = values if isinstance(values, list | tuple) else [values]
        if rounds or scale:
            require(all(x.dtype is torch.float32 for x in values))
            scale = max(scale, 1, *map(magnitude, values))
        require(values[0].numel())
        for value in values:
            require(value.numel() < 20_000 and value.ndim <= 6 and scale < 1000)
            require(magnitude(value) <= _LARGEST_EXACT.get(value.dtype, 2**16))
        results = [Tensor(value, scale) for value in values]
        self.steps.append(Step(f"aten.{op}", args, results))
        self.tensors += [y for y in results if y.value.numel()]


def _unary(p, x):
    name = p.rng.choice(["relu", "neg", "abs", "tanh", "sigmoid", "gelu", "silu", "sign"])
    is_smooth = name in ("tanh", "sigmoid", "gelu", "silu")
    p.call(name, x, rounds=is_smooth, jumps=name == "sign")


def _binary(p, x):
    name = p.rng.choice(["add.Tensor", "sub.Tensor", "mul.Tensor", "maximum", "gt.Tensor"])
    x, y = p.rng.sample([x, p.partner(x)], 2)
    gain = max(magnitude(x.value), magnitude(y.value), 1) if name == "mul.Tensor" else 1
    p.call(name, x, y, jumps=name == "gt.Tensor", gain=gain)


def _with_scalars(p, x):
    name, *args = p.rng.choice([("add.Tensor", 3), ("mul.Tensor", -2), ("clamp", 0, 2)])
    p.call(name, x, *args, gain=2)


def _with_extreme_scalars(p, x):
    """Absorbs the data in a large number, or scales it out of range, and comes back."""
    require(x.dtype is torch.float32 and not x.scale)
    small, large = 2.0 ** -p.rng.randint(20, 60), 2.0 ** p.rng.randint(20, 30)
    steps = p.rng.choice(
        [
            [("add", large), ("sub", large)],
            [("mul", 0.375), ("add", 1.5 * 2**23), ("sub", 1.5 * 2**23)],
            [("sub", 1.0), ("add", small), ("mul", 1 / small), ("clamp", -2.0, 2.0)],
            [("mul", 2.0**100), ("mul", large), ("mul", 2.0**-100), ("clamp", -2.0, 2.0)],
        ]
    )
    for name, *numbers in steps:
        op = f"aten.{name}" if name == "clamp" else f"aten.{name}.Tensor"
        y = Tensor(aten_op(op)(x.value, *numbers))
        p.steps.append(Step(op, (x, *numbers), [y]))
        p.between.append(x := y)
    p.tensors.append(x)


def _where(p, x):
    p.call("where.self", p.leaf(x.sizes[-2:], torch.bool), x, p.partner(x))


def _cast(p, x):
    dtype = p.rng.choice(DTYPES)
    require(dtype.is_floating_point or not (x.value < 0).any())
    require(magnitude(x.value) < 128)
    p.call("_to_copy", x, dtype, jumps=True)


def _rearrange(p, x):
    dim, rng = p.dim(x), p.rng
    size, start = x.sizes[dim], rng.randrange(x.sizes[dim])
    merged = [*x.sizes[:dim], -1, *x.sizes[dim + 2 :]]
    name, *args = rng.choice(
        [
            ("permute", rng.sample(range(x.rank), x.rank)),
            ("transpose.int", dim, -1),
            ("reshape", rng.choice([merged, rng.sample(x.sizes, x.rank)])),
            ("slice.Tensor", dim, start, rng.randint(start + 1, size), rng.randint(1, 3)),
            ("select.int", dim, start),
            ("unsqueeze", dim),
            ("expand", [3 if size == 1 else size for size in x.sizes]),
            ("flip", [dim]),
            ("split_with_sizes", [size - start, start], dim),
            ("repeat", [rng.randint(1, 2) for _ in x.sizes]),
            ("constant_pad_nd", [rng.randint(0, 3) for _ in range(2 * min(x.rank, 2))], 1),
        ]
    )
    p.call(name, x, *args)


def _cat(p, x):
    dim = p.dim(x)
    sizes = [*x.sizes[:dim], p.rng.choice(SIZES), *x.sizes[dim + 1 :]]
    p.call("cat", p.rng.sample([x, x, p.leaf(sizes, x.dtype)], p.rng.randint(2, 3)), dim)


def _index(p, x):
    dim = p.dim(x)
    name, sizes = p.rng.choice([("index_select", [p.rng.choice(SIZES)]), ("gather", x.sizes)])
    p.call(name, x, dim, p.leaf(sizes, torch.int64, 0, x.sizes[dim]))


def _reduce(p, x):
    dims, keep = sorted({p.dim(x), p.dim(x)}), p.flip()
    count = math.prod(x.sizes[dim] for dim in dims)
    name = p.rng.choice(["sum.dim_IntList", "amax", "mean.dim", "argmax", "cumsum", "_softmax"])
    if name == "cumsum":
        p.call(name, x, dims[0], gain=count)
    elif name == "_softmax":
        p.call(name, x, dims[0], False, rounds=True, gain=2)
    elif name == "argmax":
        p.call(name, x, dims[0], keep, jumps=True)
    else:
        p.call(name, x, dims, keep, rounds=name == "mean.dim", gain=count**0.5)


def _norm(p, x):
    require(x.rank > 1 and x.dtype is torch.float32 and magnitude(x.value) < 50)
    if p.flip():
        weights = (p.leaf(x.sizes[-1:], x.dtype) for _ in "wb")
        p.call("native_layer_norm", x, x.sizes[-1:], *weights, 1.0, rounds=True, gain=3)
    else:
        weights = [p.leaf(x.sizes[1:2], x.dtype, low, is_weight=True) for low in (-3, -3, -3, 1)]
        p.call("_native_batch_norm_legit_no_training", x, *weights, 0.1, 1e-3, rounds=True, gain=3)
        p.tensors[-1].scale += 3 * magnitude(x.value)  # folding it moves the rounding


def _product(p, x):
    require(x.rank and x.dtype.is_floating_point)
    k, n = x.sizes[-1], p.rng.choice(SIZES)
    if p.flip():
        bias = p.leaf([n], x.dtype) if p.flip() else None
        p.call("linear", x, p.leaf([n, k], x.dtype), bias, gain=3 * k**0.5)
    else:
        p.call("matmul", x, p.leaf([*x.sizes[:-2], k, n], x.dtype), gain=3 * k**0.5)


def _convolution(p, x):
    require(x.rank in (3, 4) and x.dtype is torch.float32)
    channels, rng = x.sizes[1], p.rng
    groups = rng.choice([1, *(g for g in (2, 3, channels) if channels % g == 0)])
    window, stride, dilation = ([rng.randint(1, n) for _ in x.sizes[2:]] for n in (3, 2, 2))
    outputs, is_transposed = groups * rng.choice([1, 1, 2, 4, 5]), rng.random() < 0.2
    sizes = [channels, outputs // groups] if is_transposed else [outputs, channels // groups]
    weight, bias = p.leaf(sizes + window, x.dtype), p.leaf([outputs], x.dtype)
    padding = [rng.randrange(size) for size in window]
    geometry = stride, padding, dilation, is_transposed, [0] * len(window), groups
    p.call("convolution", x, weight, bias, *geometry, gain=9 * channels**0.5)


def _pool(p, x):
    require(x.rank in (3, 4) and x.dtype is torch.float32)
    name, window = p.rng.choice(["max_pool2d", "avg_pool2d"]), p.rng.randint(1, 3)
    geometry = [window] * 2, [p.rng.randint(1, 2)] * 2, [p.rng.randint(0, window // 2)] * 2
    p.call(name, x, *geometry, rounds=name == "avg_pool2d")


_FAMILIES = [_unary, _binary, _binary, _with_scalars, _where, _cast, _cat, _index, _reduce, _norm]
_FAMILIES += [_rearrange] * 4 + [_product, _convolution, _convolution, _pool, _with_extreme_scalars]
