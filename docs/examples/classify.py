"""Classifies a photo with a pretrained ResNet-50, built as a wgvk.Program. It needs no torch.

Usage: python classify.py [PHOTO]

The default photo, cat.jpg, is by Stefan van der Walt, who put it in the public domain (CC0).
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import wgvk

REPOSITORY = "microsoft/resnet-50"
SIDE = 224


def build_resnet(weights, depths):
    program = wgvk.Program()

    def convolve(x, name, stride=1, relu=True):
        weight = weights[f"{name}.convolution.weight"]
        x = program.call("aten.conv2d", x, weight, None, [stride], [weight.shape[-1] // 2])
        parts = ("weight", "bias", "running_mean", "running_var")
        norm = [weights[f"{name}.normalization.{part}"] for part in parts]
        x, _, _ = program.call("aten._native_batch_norm_legit_no_training", x, *norm, 0.1, 1e-5)
        return program.call("aten.relu", x) if relu else x

    def bottleneck(x, name, stride, projects):
        shortcut = convolve(x, f"{name}.shortcut", stride, relu=False) if projects else x
        x = convolve(x, f"{name}.layer.0")
        x = convolve(x, f"{name}.layer.1", stride)
        x = convolve(x, f"{name}.layer.2", relu=False)
        return program.call("aten.relu", program.call("aten.add.Tensor", x, shortcut))

    x = program.input("pixels", [1, 3, SIDE, SIDE])
    x = convolve(x, "resnet.embedder.embedder", stride=2)
    x = program.call("aten.max_pool2d", x, [3], stride=[2], padding=[1])
    for stage, depth in enumerate(depths):
        for block in range(depth):
            stride = 2 if stage > 0 and block == 0 else 1
            x = bottleneck(x, f"resnet.encoder.stages.{stage}.layers.{block}", stride, block == 0)
    x = program.call("aten.mean.dim", x, [2, 3])
    x = program.call("aten.linear", x, weights["classifier.1.weight"], weights["classifier.1.bias"])
    program.output(program.call("aten._softmax", x, -1))
    return program


def load_photo(path):
    with Image.open(path) as photo:
        upright = ImageOps.exif_transpose(photo).convert("RGB")
    square = ImageOps.fit(upright, (256, 256), Image.Resampling.BICUBIC)
    pixels = np.asarray(ImageOps.crop(square, (256 - SIDE) // 2)) / 255
    pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return pixels.transpose(2, 0, 1)[None].astype(np.float32)


def main(photo):
    try:
        pixels = load_photo(photo)
    except OSError as error:
        sys.exit(f"cannot read the photo: {error}")
    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())
    weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    model = wgvk.compile(build_resnet(weights, config["depths"]))
    model(pixels)  # the driver finishes compiling on the first run

    start = time.perf_counter()
    (probabilities,) = model(pixels)
    elapsed = time.perf_counter() - start
    for label in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[label]:6.1%}  {config['id2label'][str(label)]}")
    print(f"{elapsed * 1e3:.1f} ms on {wgvk.get_context().name}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).with_name("cat.jpg"))
