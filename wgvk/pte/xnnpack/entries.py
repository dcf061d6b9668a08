"""What an XNNPACK delegate declares of a value, and a constant's elements and scales."""

import math

import numpy as np

from wgvk.compiler.program import Value
from wgvk.errors import FileError, UnsupportedError
from wgvk.layout.dtypes import Array, ScalarType, convert_dtype
from wgvk.pte.calls import Calls
from wgvk.pte.container import checked_sizes
from wgvk.pte.versions import TOO_NEW
from wgvk.pte.xnnpack import schema
from wgvk.pte.xnnpack.blob import Blob
from wgvk.pte.xnnpack.tensors import Affine, Tensor, plain
from wgvk.runtime.host import to_numpy

Float = ScalarType.Float
# Each datatype's number, and how wgvk holds it. Dynamically quantized tensors (9, 11) stay floats.
_DTYPES = {1: "float32", 2: "float16", 3: "int8", 4: "uint8", 5: "int32", 6: "int8", 7: "int32"}
_DTYPES |= {8: "uint8", 9: "float32", 10: "uint8", 11: "float32", 12: "int32", 13: "float32"}
_DTYPES |= {14: "bfloat16"}
_FOUR_BITS = (8, 10)


class Entry:
    """One of a delegate's values."""

    def __init__(self, calls: Calls, blob: Blob, value: schema.XValue) -> None:
        self._calls, self._blob = calls, blob
        self.tensor, self.quantization = schema.described(value)
        if self.tensor.datatype not in _DTYPES:
            raise UnsupportedError(
                f"an XNNPACK delegate has a tensor of datatype {self.tensor.datatype}; {TOO_NEW}"
            )
        self.sizes = checked_sizes(self.tensor.sizes)
        self.dtype = convert_dtype(_DTYPES[self.tensor.datatype])

    @property
    def affine(self) -> Affine | None:
        """The parameters, if it is quantized as a whole."""
        if not isinstance(found := self.quantization, schema.PerTensor):
            return None
        if not 0 < found.scale < math.inf or self.dtype.is_floating_point:
            raise FileError(f"it is damaged: a tensor of {self.dtype} has the scale {found.scale}")
        return Affine(found.scale, found.zero_point)

    @property
    def is_packed(self) -> bool:
        """Whether it is a constant of 8-bit or 4-bit codes."""
        return bool(self.tensor.constant and self.quantization and self.dtype.itemsize == 1)

    def constant(self, may_be_scalar: bool) -> Tensor:
        """The constant. XNNPACK has no rank 0, and the passes look for scalars of that rank."""
        channel_dim = getattr(self.quantization, "channel_dim", None)
        if self.is_packed and channel_dim is not None:
            return self.weights(channel_dim, Float)
        if self.quantization and not self.is_packed:  # a bias
            codes = self._elements(self.sizes).reshape(-1, 1)
            floats = (codes * self.scales(len(codes), 1)).astype(np.float32).reshape(self.sizes)
            return plain(self._calls.constant(floats, Float))
        elements = self._elements(() if may_be_scalar and self.sizes == (1,) else self.sizes)
        return plain(self._calls.constant(elements, self.dtype), self.affine)

    def weights(self, channel_dim: int, dtype: ScalarType, is_scaled: bool = True) -> Tensor:
        """Codes as floats that stay packed. Unless `is_scaled`, they are only centred on zero."""
        is_nibbles, rank = self.tensor.datatype in _FOUR_BITS, len(self.sizes)
        own_dim = getattr(self.quantization, "channel_dim", channel_dim)
        if own_dim != channel_dim or not 0 <= channel_dim < (1 if is_nibbles else rank):
            raise UnsupportedError(
                f"a weight of sizes {self.sizes} is quantized along its dim {own_dim}, which is "
                "not that of its output channels"
            )
        dims = [channel_dim, *(dim for dim in range(rank) if dim != channel_dim)]
        n, *others = sizes = [self.sizes[dim] for dim in dims]
        k, call = math.prod(others), self._calls.call
        if is_nibbles:
            codes = self._elements((n, (k + 1) // 2))
        elif channel_dim == 0:
            codes = self._elements((n, k))
        else:
            codes = self._elements(self.sizes).transpose(dims).reshape(n, k)
        width = codes.shape[1] * (1 + is_nibbles)  # an odd k has a filler
        group_size = getattr(self.quantization, "group_size", width)
        if group_size < 1 or width % group_size:
            raise FileError(f"it is damaged: {k} weights are in groups of {group_size}")
        scales = self.scales(n, width // group_size) if is_scaled else None
        zero_point = self.affine.zero_point if self.affine else 0
        zero_points = np.full((n, 1), zero_point, np.float32) if zero_point else None
        matrix: Value = call(
            "wgvk.dequantize",
            self._calls.constant(codes, self.dtype),
            *(x if x is None else self._calls.constant(x, Float) for x in (scales, zero_points)),
            group_size,
            "low_first" if is_nibbles else "bytes",
            dtype,
        )
        if width != k:
            matrix = call("aten.slice.Tensor", matrix, 1, 0, k)
        value = matrix if rank == 2 else call("aten.view", matrix, sizes)
        return Tensor(value, tuple(map(dims.index, range(rank))))

    def scales(self, channels: int, groups: int) -> Array:
        """float32 `[channels, groups]`."""
        found, sizes = self.quantization, (channels, groups)
        if self.affine:
            return np.full(sizes, self.affine.scale, np.float32)
        if not isinstance(found, schema.PerChannel | schema.PerGroup):
            raise FileError("it is damaged: a constant is quantized dynamically")
        if found.scales_index:
            dtype = ScalarType.BFloat16 if isinstance(found, schema.PerGroup) else Float
            return to_numpy(self._blob.constant(found.scales_index, sizes, dtype), dtype)
        if len(found.scales) != channels * groups:
            raise FileError(f"it is damaged: {len(found.scales)} scales are for sizes {sizes}")
        return np.array(found.scales, np.float32).reshape(sizes)

    def _elements(self, sizes: tuple[int, ...]) -> Array:
        return self._blob.constant(self.tensor.constant, sizes, self.dtype)
