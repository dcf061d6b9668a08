"""Recognises weights that are dequantized from bytes, so that they stay packed on the GPU."""

import math
from functools import partial
from typing import Any

import numpy as np

from wgvk.compiler.passes.patterns import RESHAPES, Matcher, rewrite
from wgvk.compiler.program import Node, Program, Value
from wgvk.layout.dtypes import Array, ScalarType, convert_dtype, is_bitw8
from wgvk.runtime.host import to_numpy


def pack_weights(program: Program) -> Program:
    return rewrite(program, partial(_replace, {}))


def _replace(done: dict[Any, Value], node: Node, match: Matcher, result: Program) -> Value | None:
    dims = node.properties.weight_dims
    at, is_transposed = node.properties.weight if dims else None, dims == "kn"
    if at is None or len(node.args[at].sizes) != 2 or node.args[at].dtype.wgsl != "f32":
        return None
    weight = node.args[at]
    if (key := (weight, is_transposed)) not in done:
        if not (parts := _Reader(match, result, weight.dtype).dequantized(*key)):
            return None
        done[key] = _add_packed(result, *parts, weight.dtype, node.source)
    packed = result.call("aten.t", done[key]) if is_transposed else done[key]
    args = (*node.args[:at], packed, *node.args[at + 1 :])
    value: Value = result.call(node.op, *args, source=node.source)
    return value


class _Reader:
    """Reads `(codes - zero_points) * scales` backwards, as arrays [n, k] and [n, groups]."""

    def __init__(self, match: Matcher, program: Program, dtype: ScalarType) -> None:
        self._match, self._constants, self._dtype = match, program.constants, dtype

    def dequantized(
        self, weight: Value, is_transposed: bool
    ) -> tuple[Array, Array | None, Array | None] | None:
        match = self._match
        if is_transposed:
            args = match.args(self._before_casts(weight), "t", "permute")
            if not args or args[1:] not in ((), ((1, 0),)):
                return None
            weight = args[0]
        grouped, parameters = self._before_casts(weight, *RESHAPES), list[Array | None]()
        for op in ("mul", "sub"):
            parameters.append(None)
            if args := match.args(grouped, op):
                parameters[-1] = self._per_group(args[1], grouped, weight)
                wraps = not grouped.dtype.is_floating_point and grouped.dtype.itemsize < 4
                is_plain = (
                    args[2:] in ((), (1,)) and getattr(args[0], "sizes", None) == grouped.sizes
                )
                if parameters[-1] is None or wraps or not is_plain:
                    return None
                grouped = self._before_casts(args[0])
        source = self._before_casts(grouped, *RESHAPES)
        if source not in self._constants or not is_bitw8(source.dtype):
            return None
        scales, zero_points = parameters
        return self._constants[source].reshape(tuple(map(int, weight.sizes))), scales, zero_points

    def _per_group(self, parameter: Any, grouped: Value, weight: Value) -> Array | None:
        """A parameter that is the same along the last dim of `grouped`."""
        if not grouped.meta.is_static or len(grouped.sizes) < 2:
            return None
        if isinstance(parameter, int | float):
            return np.full((int(weight.sizes[0]), 1), parameter, np.float32)
        if not isinstance(parameter, Value):
            return None
        source = self._before_casts(parameter, *RESHAPES)
        n, *groups, _ = map(int, grouped.sizes)
        if source not in self._constants or parameter.sizes[-1:] not in ((), (1,)):
            return None
        data = to_numpy(self._constants[source], source.dtype).reshape(parameter.sizes)
        spread = np.broadcast_to(data, (n, *groups, 1)).reshape(n, math.prod(groups))
        return spread if n == weight.sizes[0] else None

    def _before_casts(self, value: Value, *others: str) -> Value:
        """Looks through the conversions that lose nothing, or round only as the weight will be."""
        while args := self._match.args(value, "_to_copy", *others):
            source = args[0].dtype
            is_widened = value.dtype.itemsize > source.itemsize and (
                value.dtype.is_floating_point or not source.is_floating_point
            )
            if not (value.dtype in (source, self._dtype) or is_widened):
                break
            value = args[0]
        return value


def _add_packed(
    program: Program,
    codes: Array,
    scales: Array | None,
    zero_points: Array | None,
    dtype: ScalarType,
    source: str,
) -> Value:
    groups = max((x.shape[1] for x in (scales, zero_points) if x is not None), default=1)
    scales, zero_points = (
        None if x is None else np.broadcast_to(x, (len(codes), groups))
        for x in (scales, zero_points)
    )
    group_size, packing = codes.shape[1] // groups, "bytes"
    if codes.size and codes.shape[1] % 2 == 0 and codes.min() >= -8 and codes.max() < 8:
        nibbles = (codes + 8).astype(np.uint8)
        codes, packing = nibbles[:, ::2] | nibbles[:, 1::2] << 4, "low_first"
    stored = program.borrowed(codes, convert_dtype(codes.dtype))
    scales = None if scales is None else scales.astype(np.float32)
    if zero_points is not None and zero_points.itemsize > 1:
        zero_points = zero_points.astype(np.float32)
    zero_points = zero_points if zero_points is not None and zero_points.any() else None
    value: Value = program.call(
        "wgvk.dequantize", stored, scales, zero_points, group_size, packing, dtype, source=source
    )
    return value
