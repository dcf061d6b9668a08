"""Copies one texture onto another, texel by texel."""

from __future__ import annotations

import math
from collections.abc import Sequence

from wgvk.codegen.operands import Operand
from wgvk.errors import ArgumentError, ArgumentTypeError
from wgvk.gpu.commands import TextureCopy
from wgvk.graph.nodes import ExecuteNode, OperatorNode, ResizeFunction
from wgvk.graph.tensors import Graph
from wgvk.graph.values import ValueRef
from wgvk.layout.meta import StorageType, TensorMeta
from wgvk.layout.symbolic import Sizes
from wgvk.tensor.vtensor import vTensor

# In texels. A kernel moves large textures over ten times as fast as NVIDIA's texture copy.
_LARGEST_GPU_COPY = 1 << 18


class BlitNode(ExecuteNode):
    """Copies the texture of `src` onto that of `dst`, whatever their layouts.

    It covers each tensor's `image_extents`, whatever its current sizes. Values are converted to
    `dst`'s dtype. If the extents differ, each texel takes the nearest.
    `propagate_resize` calls `resize_fn(graph, [], resize_args)`.
    """

    def __init__(
        self,
        graph: Graph,
        src: ValueRef,
        dst: ValueRef,
        resize_fn: ResizeFunction | None = None,
        resize_args: Sequence[ValueRef] = (),
    ) -> None:
        super().__init__(resize_fn, resize_args, (), "Blit Node")
        self.src, self.dst = src, dst
        self._kernel: tuple[object, OperatorNode] | None = None
        self.reads, self.writes = (
            [graph.get_tensor(ref)] if graph.val_is_tensor(ref) else [] for ref in (src, dst)
        )

    def prepare(self, graph: Graph) -> None:
        if kernel := self._find_kernel(graph):
            kernel.prepare(graph)

    def encode(self, graph: Graph) -> None:
        src, dst = graph.get_tensor(self.src), graph.get_tensor(self.dst)
        if src.declared.is_buffer or dst.declared.is_buffer:
            raise ArgumentTypeError("BlitNode: Only texture backed tensors are supported.")
        if kernel := self._find_kernel(graph):
            kernel.prepare(graph)
            kernel.encode(graph)
        elif all(dst.image_extents) and not src.is_view_of(dst):
            textures = src.allocation.texture, dst.allocation.texture
            graph.record([TextureCopy(_profile_name(src, dst), *textures, dst.image_extents)])

    def _find_kernel(self, graph: Graph) -> OperatorNode | None:
        """None if a plain copy will do, or if `encode` is going to refuse."""
        src, dst = graph.get_tensor(self.src), graph.get_tensor(self.dst)
        if src.declared.is_buffer or dst.declared.is_buffer or not all(dst.image_extents):
            return None
        if not all(src.image_extents):
            raise ArgumentError(f"BlitNode: cannot fill {dst} from the empty {src}")
        forms = [
            (x.dtype, x.declared.is_unorm, x.storage_type, x.image_extents) for x in (src, dst)
        ]
        is_large = (
            not graph.context.traits.is_cpu and math.prod(dst.image_extents) > _LARGEST_GPU_COPY
        )
        if forms[0] == forms[1] and not is_large:
            return None
        if not self._kernel or self._kernel[0] != forms:
            source, dest = _texels(src), _texels(dst)
            node = OperatorNode(
                graph, _profile_name(src, dst), _nearest, [source, dest.sizes], [dest]
            )
            self._kernel = forms, node
        return self._kernel[1]


class ToCopyNode(BlitNode):
    """`aten._to_copy`: a blit for as long as its two textures are laid out alike."""

    def __init__(self, graph: Graph, src: ValueRef, dst: ValueRef, general: OperatorNode) -> None:
        super().__init__(graph, src, dst)
        self._general = general

    def trigger_resize(self, graph: Graph) -> None:
        self._general.trigger_resize(graph)

    def _find_kernel(self, graph: Graph) -> OperatorNode | None:
        self.trigger_resize(graph)
        is_alike = are_like_textures(graph.get_tensor(self.src), graph.get_tensor(self.dst))
        return super()._find_kernel(graph) if is_alike else self._general


def are_like_textures(src: object, dst: object) -> bool:
    """Whether each element has the same texel and component in both."""
    if not (isinstance(src, vTensor) and isinstance(dst, vTensor)):
        return False
    a, b = ((x.image_extents, x.packed_dim, x.axis_map) for x in (src, dst))
    is_texture = not src.declared.is_buffer and not dst.declared.is_buffer
    return a == b and is_texture and not dst.is_view  # a blit would cover all of the view's base


def _profile_name(src: vTensor, dst: vTensor) -> str:
    return f"Blit_{src.dtype.name}_to_{dst.dtype.name}"


def _texels(tensor: vTensor) -> vTensor:
    """The same texture as a tensor of sizes [z, y, 4 * x]."""
    x, y, z = tensor.image_extents
    is_flat = tensor.storage_type is StorageType.TEXTURE_2D
    meta = TensorMeta(
        (1 if is_flat else z, y, 4 * x),
        tensor.dtype,
        tensor.storage_type,
        is_unorm=tensor.declared.is_unorm,
    )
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
