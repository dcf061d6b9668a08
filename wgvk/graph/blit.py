"""Copies one texture onto another, texel by texel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from wgvk.errors import ArgumentError, ArgumentTypeError
from wgvk.gpu.commands import TextureCopy
from wgvk.graph.nodes import ExecuteNode, OperatorNode, ResizeFunction
from wgvk.graph.values import ValueRef
from wgvk.layout.meta import StorageType, TensorMeta
from wgvk.layout.symbolic import Sizes
from wgvk.shaders.operands import Operand
from wgvk.tensor.vtensor import vTensor

if TYPE_CHECKING:
    from wgvk.graph.graph import ComputeGraph


# In elements. A kernel moves large textures over ten times as fast as NVIDIA's texture copy.
_LARGEST_GPU_COPY = 1 << 20


class BlitNode(ExecuteNode):
    """Copies the texture of `src` onto that of `dst`, whatever their layouts.

    Values are converted to `dst`'s dtype. If the extents differ, each texel takes the nearest.
    `propagate_resize` calls `resize_fn(graph, [], resize_args)`.
    """

    def __init__(
        self,
        graph: ComputeGraph,
        src: ValueRef,
        dst: ValueRef,
        resize_fn: ResizeFunction | None = None,
        resize_args: Sequence[ValueRef] = (),
    ) -> None:
        super().__init__(resize_fn, resize_args, (), "Blit Node")
        self.src, self.dst = src, dst
        self._kernels: dict[tuple[TensorMeta, TensorMeta], OperatorNode] = {}

    def prepare(self, graph: ComputeGraph) -> None:
        src, dst = graph.get_tensor(self.src), graph.get_tensor(self.dst)
        if src.declared.is_buffer or dst.declared.is_buffer:
            return  # refused by `encode`, as in the original
        if dst.numel and not src.numel:
            raise ArgumentError(f"BlitNode: cannot fill {dst} from the empty {src}")
        if not _is_plain_copy(src, dst):
            self._kernel(graph, src, dst).prepare(graph)

    def encode(self, graph: ComputeGraph) -> None:
        src, dst = graph.get_tensor(self.src), graph.get_tensor(self.dst)
        if src.declared.is_buffer or dst.declared.is_buffer:
            raise ArgumentTypeError("BlitNode: Only texture backed tensors are supported.")
        if not _is_plain_copy(src, dst):
            self.prepare(graph)
            self._kernel(graph, src, dst).encode(graph)
        elif dst.numel and not src.is_view_of(dst):
            textures = src.allocation.texture, dst.allocation.texture
            graph.record([TextureCopy(_profile_name(src, dst), *textures, dst.extents)])

    def _kernel(self, graph: ComputeGraph, src: vTensor, dst: vTensor) -> OperatorNode:
        key = src.declared, dst.declared
        if key not in self._kernels:
            name, source, dest = _profile_name(src, dst), _texels(src), _texels(dst)
            arguments = [source, dest.declared.sizes]
            self._kernels = {key: OperatorNode(graph, name, _nearest, arguments, [dest])}
        return self._kernels[key]


def _is_plain_copy(src: vTensor, dst: vTensor) -> bool:
    if not dst.context.traits.is_cpu and dst.padded_numel > _LARGEST_GPU_COPY:
        return False
    return (src.dtype, src.storage_type, src.extents) == (dst.dtype, dst.storage_type, dst.extents)


def _profile_name(src: vTensor, dst: vTensor) -> str:
    return f"Blit_{src.dtype.name}_to_{dst.dtype.name}"


def _texels(tensor: vTensor) -> vTensor:
    """The same texture as a tensor of sizes [z, y, 4 * x]."""
    x, y, z = tensor.declared.extents
    is_flat = tensor.storage_type is StorageType.TEXTURE_2D
    meta = TensorMeta((1 if is_flat else z, y, 4 * x), tensor.dtype, tensor.storage_type)
    return vTensor.over(tensor.allocation, meta, tensor.symbols)


def _nearest(texels: Operand, sizes: Sizes) -> Operand:
    """Vulkan's rule: texel x comes from `floor((x + 0.5) * source extent / extent)`."""
    old, new = ((*shape[:2], shape[2] // 4) for shape in (texels.sizes, sizes))

    def locate(index: Sizes) -> Sizes:
        z, y, x = (
            i if a == b else (2 * i + 1) * a // (2 * b)
            for i, a, b in zip((*index[:2], index[2] // 4), old, new, strict=True)
        )
        return z, y, 4 * x + index[2] % 4

    return texels.view(sizes, locate)
