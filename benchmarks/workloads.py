"""The models, with seeded random weights, and their inputs."""

import torch
import torchvision
import transformers
from torch import nn


def cnn(name, batch):
    module = torchvision.models.get_model(name)
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm2d):  # small gains keep a deep random net well conditioned
            norm.momentum = 1
            nn.init.uniform_(norm.weight, 0.2, 0.6)
            nn.init.normal_(norm.bias, 0.4, 0.1)
    module(torch.randn(4, 3, 224, 224))  # sets the running statistics
    return module, torch.randn(batch, 3, 224, 224)


class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))

    def forward(self, pixels):
        return self.model(pixels).logits


class MiniLM(nn.Module):
    """Token ids to hidden states at all-MiniLM-L6-v2's size, without a padding mask."""

    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
        self.model = transformers.BertModel(transformers.BertConfig(**sizes))

    def forward(self, ids):
        return self.model.encoder(self.model.embeddings(ids)).last_hidden_state


class Add(nn.Module):
    def forward(self, a, b):
        return a + b


def products(count):
    layer = nn.Linear(4096, 4096, bias=False)
    nn.init.normal_(layer.weight, std=1 / 64)
    return nn.Sequential(*[layer] * count), torch.randn(4096, 4096)


WORKLOADS = {
    "mobilenet_v2": lambda: cnn("mobilenet_v2", 1),
    "resnet50": lambda: cnn("resnet50", 1),
    "resnet50_b32": lambda: cnn("resnet50", 32),
    "vit_b16": lambda: (ViT(), torch.randn(1, 3, 224, 224)),
    "minilm": lambda: (MiniLM(), torch.randint(30522, (1, 128), dtype=torch.int32)),
    "add_4kb": lambda: (Add(), *torch.randn(2, 32, 32).unbind()),
    "add_64mb": lambda: (Add(), *torch.randn(2, 4096, 4096).unbind()),
    "matmul_x1": lambda: products(1),
    "matmul_x17": lambda: products(17),
    # Nothing was tuned for these.
    "efficientnet_b0": lambda: cnn("efficientnet_b0", 1),
    "densenet121": lambda: cnn("densenet121", 1),
    "shufflenet_b8": lambda: cnn("shufflenet_v2_x1_0", 8),
    "resnet18_b5": lambda: cnn("resnet18", 5),
    "convnext_tiny": lambda: cnn("convnext_tiny", 1),
    "regnet_b2": lambda: cnn("regnet_y_800mf", 2),
}


def build(name):
    """A module in eval mode, and its inputs."""
    torch.manual_seed(0)
    with torch.no_grad():
        module, *inputs = WORKLOADS[name]()
    return module.eval().requires_grad_(False), *(x.clone() for x in inputs)
