"""A tensor's raw memory, and what the layout formulas say it should hold.

A round trip cancels its own mistakes, so none of this goes through wgvk's copies or formulas.
"""

import numpy as np

from wgvk import ScalarType

TEXEL_TYPES = list(ScalarType)[:9]


def random_elements(sizes, dtype, seed=0):
    """Values from the whole range of the dtype."""
    rng, numpy = np.random.default_rng(seed), dtype.numpy
    if dtype is ScalarType.Bool:
        return np.asarray(rng.random(sizes) < 0.5)
    if numpy.kind == "f":
        info = np.finfo(numpy)
        special = rng.choice([np.inf, -np.inf, -0.0, info.max, info.tiny], sizes)
        ordinary = rng.standard_normal(sizes) * 300
        return np.where(rng.random(sizes) < 0.2, special, ordinary).astype(numpy)
    info = np.iinfo(numpy)
    return np.asarray(rng.integers(info.min, info.max, sizes, numpy, endpoint=True))


def normal(*sizes):
    """Seeded float32 values that differ from shape to shape."""
    return np.random.default_rng(sizes).standard_normal(sizes, np.float32)


def read_texels(tensor):
    """The whole texture, as [z, y, x, 4]."""
    texture, numpy = tensor.texture, tensor.dtype.numpy
    x, y, z = texture.size
    rows = {"bytes_per_row": 4 * x * numpy.itemsize, "rows_per_image": y}
    data = tensor.context.device.queue.read_texture({"texture": texture}, rows, texture.size)
    return np.frombuffer(data, numpy).reshape(z, y, x, 4)


def write_texels(tensor, texels):
    z, y, x, _ = texels.shape
    rows = {"bytes_per_row": 4 * x * texels.itemsize, "rows_per_image": y}
    tensor.context.device.queue.write_texture({"texture": tensor.texture}, texels, rows, (x, y, z))


def read_words(tensor):
    """The whole buffer, as a vector."""
    return np.frombuffer(tensor.context.device.queue.read_buffer(tensor.buffer), tensor.dtype.numpy)


def expected_texels(array, layout):
    array = array.reshape((1,) * (4 - array.ndim) + array.shape)
    (N, C, H, W), (n, c, h, w) = array.shape, np.indices(array.shape)
    W4, H4, C4 = -(-W // 4), -(-H // 4), -(-C // 4)
    shape, place = [
        ((N * C, H, W4), (n * C + c, h, w // 4, w % 4)),
        ((N * C, H4, W), (n * C + c, h // 4, w, h % 4)),
        ((N * C4, H, W), (n * C4 + c // 4, h, w, c % 4)),
    ][layout]
    texels = np.zeros((*shape, 4), array.dtype)
    texels[place] = array
    return texels


def expected_words(array, layout):
    return (np.moveaxis(array, -1 - layout, -1) if layout < array.ndim else array).reshape(-1)


def assert_same_bits(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert got.tobytes() == want.tobytes(), f"\n{got}\n!=\n{want}"


def assert_holds(tensor, array, layout):
    if tensor.storage_type.name == "BUFFER":
        assert_same_bits(read_words(tensor)[: array.size], expected_words(array, layout))
    elif array.size:
        assert_same_bits(read_texels(tensor), expected_texels(array, layout))


def put_raw(tensor, array, layout):
    if array.size and tensor.storage_type.name == "BUFFER":
        words = expected_words(array, layout).tobytes()
        tensor.context.device.queue.write_buffer(tensor.buffer, 0, words + bytes(-len(words) % 4))
    elif array.size:
        write_texels(tensor, expected_texels(array, layout))


def run(graph, inputs=None):
    """Prepares and runs a graph. `inputs` maps staging buffers to arrays."""
    graph.prepare()
    graph.prepack()
    for staging, array in (inputs or {}).items():
        graph.copy_into_staging(staging, array)
    graph.execute()
