"""Chooses the storage and layout of a tensor that wgvk itself creates."""

from collections.abc import Sequence

from wgvk.gpu.adapter import Traits
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.meta import MAX_TEXTURE_RANK, StorageType, TensorMeta
from wgvk.layout.symbolic import Size, Sizes, bounds

_LARGEST_TEXTURE_BYTES = 1 << 30


def working_type(dtype: ScalarType) -> ScalarType:
    """How an intermediate result is stored: bfloat16 has no textures and few digits."""
    return ScalarType.Float if dtype is ScalarType.BFloat16 else dtype


def place(
    sizes: Sequence[Size], dtype: ScalarType, lanes: int | None, traits: Traits
) -> TensorMeta:
    """A tensor that gives four elements along the dim `lanes` in one access, if that is not None.

    A CPU loads from textures many times faster than from buffers, so it gets one wherever the
    tensor fits at its largest. GPUs get buffers.
    """
    buffer = buffer_for(sizes, dtype, lanes)
    if not traits.is_cpu or lanes is None or sizes[lanes] == 1:
        return buffer
    return texture_for(buffer.sizes, dtype, buffer.packed_dim, traits) or buffer


def buffer_for(sizes: Sequence[Size], dtype: ScalarType, lanes: int | None) -> TensorMeta:
    """What `place` gives on a GPU."""
    if lanes is None or sizes[lanes] == 1:
        return TensorMeta(tuple(sizes), dtype)
    is_ragged = sizes[lanes] % 4 != 0
    return TensorMeta(tuple(sizes), dtype, packed_dim=len(sizes) - 1 - lanes, padded=is_ragged)


def texture_for(
    sizes: Sizes,
    dtype: ScalarType,
    packed_dim: int,
    traits: Traits,
    storage: StorageType | None = None,
) -> TensorMeta | None:
    """A texture, by default a 2D one if that will do, unless the tensor can outgrow it."""
    if not dtype.texel_format or len(sizes) > MAX_TEXTURE_RANK or packed_dim > 2:
        return None
    solid = TensorMeta(sizes, dtype, StorageType.TEXTURE_3D, packed_dim)
    flattest = StorageType.TEXTURE_2D if solid.extents[2] == 1 else StorageType.TEXTURE_3D
    storage = flattest if storage is None else storage
    longest = max(bounds(extent)[1] for extent in solid.extents)
    is_small = bounds(solid.nbytes)[1] <= _LARGEST_TEXTURE_BYTES
    fits = storage in (flattest, solid.storage) and longest <= traits.texture_extent(storage)
    return TensorMeta(sizes, dtype, storage, packed_dim) if is_small and fits else None
