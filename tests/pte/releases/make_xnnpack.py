"""Writes the XNNPACK files of the installed ExecuTorch release: python make_xnnpack.py

Their expected outputs come from that release's own runtime.
"""

import importlib.metadata
from pathlib import Path

import numpy as np
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from make import Convolutions, Gated, int8_convolutions
from torch import nn
from torchao import quantization as ao


def four_bit_groups():
    config = ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32))
    ao.quantize_(module := nn.Sequential(nn.Linear(64, 5)).eval(), config)
    return module


def main():
    release = importlib.metadata.version("executorch").rpartition(".")[0]
    (folder := Path(__file__).parent / release / "xnnpack").mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    image, arrays = torch.randn(1, 3, 5, 7), {}
    pooled = nn.MaxPool2d(2, 1), nn.Upsample((5, 4), mode="bilinear"), nn.AdaptiveAvgPool2d(1)
    models = {
        "convolutions": (nn.Sequential(Convolutions(), *pooled).eval(), image),
        "gated": (Gated().eval(), torch.tensor([[6, 0, 3]])),
        "int8": (int8_convolutions(image, None), image),
        "groups": (four_bit_groups(), torch.randn(3, 64)),
    }
    for name, (module, x) in models.items():
        exported = torch.export.export(module, (x,))
        edge = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
        (path := folder / f"{name}.pte").write_bytes(edge.to_executorch().buffer)
        program = Runtime.get().load_program(path)
        for at, tensor in enumerate((x, *program.load_method("forward").execute([x]))):
            arrays[f"{name}_{at}"] = tensor.numpy().copy()
    np.savez_compressed(folder / "arrays.npz", **arrays)


if __name__ == "__main__":
    main()
