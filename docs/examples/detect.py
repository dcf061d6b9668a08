"""Draws boxes around the things in a photo, with DETR. One .wgvk file does all but the drawing.

Usage: python detect.py PHOTO OUTPUT [--folder FOLDER]
The first run makes that file, for which it needs torch, torchvision, timm and transformers.
Later ones need only Pillow.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import wgvk

REPOSITORY = "facebook/detr-resnet-50"
SIDE, LEAST_SCORE, MOST_OVERLAP = 480, 0.8, 0.7


def detector(detr):
    import torch
    from torchvision.ops import batched_nms, box_convert

    class Detector(torch.nn.Module):
        """From pixels to corners between 0 and 1, scores and classes, for as many as it finds."""

        def __init__(self):
            super().__init__()
            self.detr = detr
            self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]))
            self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]))

        def forward(self, pixels):
            found = self.detr(((pixels / 255 - self.mean) / self.std).permute(2, 0, 1)[None])
            scores, classes = found.logits[0].softmax(1)[:, :-1].max(1)
            boxes = box_convert(found.pred_boxes[0], "cxcywh", "xyxy")
            kept = batched_nms(boxes, scores, classes, MOST_OVERLAP)
            kept = kept[scores[kept] > LEAST_SCORE]
            return boxes[kept], scores[kept], classes[kept]

    return Detector().eval()


def export(folder, detr):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "names.json").write_text(json.dumps(detr.config.id2label))
    pixels = np.zeros((SIDE, SIDE, 3), np.uint8)
    wgvk.compile(detector(detr), (pixels,)).save(folder / "detr.wgvk")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo")
    parser.add_argument("output")
    parser.add_argument("--folder", type=Path, default=Path("detr"))
    options = parser.parse_args()
    photo = ImageOps.exif_transpose(Image.open(options.photo)).convert("RGB")
    if not (options.folder / "detr.wgvk").exists():
        from transformers import AutoModelForObjectDetection

        export(options.folder, AutoModelForObjectDetection.from_pretrained(REPOSITORY))

    names, pen = json.loads((options.folder / "names.json").read_text()), ImageDraw.Draw(photo)
    found = wgvk.load(options.folder / "detr.wgvk")(np.asarray(photo.resize((SIDE, SIDE))))
    print(f"{len(found[0])} found")
    for box, score, number in zip(*found, strict=True):
        corners, label = (
            (box * np.tile(photo.size, 2)).tolist(),
            f"{names[str(number)]} {score:.2f}",
        )
        pen.rectangle(corners, outline="red", width=3)
        pen.text((corners[0] + 5, corners[1] + 3), label, fill="white")
        print(label)
    photo.save(options.output)


if __name__ == "__main__":
    main()
