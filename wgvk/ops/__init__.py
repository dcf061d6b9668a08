"""The operators, one module per family. Importing this package registers them all."""

from wgvk.ops import (  # noqa: F401
    activations,
    convolution,
    copies,
    matmul,
    normalization,
    pointwise,
    pooling,
    reduction,
    views,
)
