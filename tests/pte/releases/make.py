"""Writes the files of the installed ExecuTorch release: python make.py"""

import importlib.metadata
from pathlib import Path

import numpy as np
import torch
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torch import nn
from torch.utils._pytree import tree_leaves


class Convolutions(nn.Module):
    """A residual block, and a cumulative sum that the delegate leaves to the CPU."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        x = self.first(x).relu()
        return (self.second(x) + x).clamp(-0.2, 0.7).cumsum(3)


class Gated(nn.Module):
    """An embedding, a norm and a SwiGLU."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(7, 6), nn.LayerNorm(6)
        self.gate, self.up = nn.Linear(6, 5), nn.Linear(6, 5, bias=False)

    def forward(self, tokens):
        x = self.norm(self.table(tokens))
        return (nn.functional.silu(self.gate(x)) * self.up(x)).softmax(-1)


class Twice(nn.Module):
    """Returns a tensor twice, which a delegate of 1.5 lists once."""

    def __init__(self, is_ambiguous):
        super().__init__()
        self.is_ambiguous = is_ambiguous

    def forward(self, x):
        y = x.sin()
        return y, y.relu() if self.is_ambiguous else y.sum(1), y.clone()


def int8_groups():
    """A bare `dequantize_affine`, which 1.7 no longer delegates."""
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

    quantize_(layer := nn.Linear(20, 7).eval(), IntxWeightOnlyConfig(torch.int8, PerGroup(5)))
    return layer


def int8_convolutions(x, release):
    """1.0 fails on a depthwise layer, and leaves out the rounding of the last result."""
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    groups = 1 if release == "1.0" else 8
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    module = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=groups), nn.Conv2d(8, 4, 1)
    )
    exported = torch.export.export(module.eval(), (x,)).module()
    prepared = prepare_pt2e(exported, xnnpack.XNNPACKQuantizer().set_global(config))
    prepared(x)
    converted = convert_pt2e(prepared)
    if release == "1.0":
        (dequantize,) = converted.graph.output_node().all_input_nodes
        dequantize.replace_all_uses_with(dequantize.args[0].args[0])
        converted.graph.eliminate_dead_code()
        converted.recompile()
    return converted


def main():
    release = importlib.metadata.version("executorch").rpartition(".")[0]
    (folder := Path(__file__).parent / release).mkdir(exist_ok=True)
    torch.manual_seed(0)
    image, arrays = torch.randn(1, 3, 5, 7), {}
    models = {"convolutions": (Convolutions().eval(), image)}
    if not release.startswith("0."):
        models["gated"] = Gated().eval(), torch.tensor([[6, 0, 3]])
        models["int8"] = int8_convolutions(image, release), image
    if release == "1.5":
        rows = torch.randn(3, 20)
        models |= {"twice": (Twice(False), rows), "ambiguous": (Twice(True), rows)}
        models["groups"] = int8_groups(), rows
    for name, (module, x) in models.items():
        with torch.no_grad():
            for at, tensor in enumerate(tree_leaves((x, module(x)))):
                arrays[f"{name}_{at}"] = tensor.numpy()
            exported = torch.export.export(module, (x,))
        config = EdgeCompileConfig(_check_ir_validity=False)
        edge = to_edge_transform_and_lower(
            exported, partitioner=[VulkanPartitioner()], compile_config=config
        )
        (folder / f"{name}.pte").write_bytes(edge.to_executorch().buffer)
    np.savez_compressed(folder / "arrays.npz", **arrays)


if __name__ == "__main__":
    main()
