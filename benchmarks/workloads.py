"""The models, with seeded random weights, and their inputs."""

import torch
import torchvision
import transformers
from torch import nn


def calibrated(module, sample=(4, 3, 224, 224)):
    for norm in module.modules():
        # Small gains keep a deep random net well conditioned.
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            norm.momentum = 1
            nn.init.uniform_(norm.weight, 0.2, 0.6)
            nn.init.normal_(norm.bias, 0.4, 0.1)
    module(torch.randn(sample))  # sets the running statistics
    return module


def cnn(name, batch):
    return calibrated(torchvision.models.get_model(name)), torch.randn(batch, 3, 224, 224)


class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))

    def forward(self, pixels):
        return self.model(pixels).logits


MINILM = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)


class Part(nn.Module):
    """A function of a module and its inputs, which picks one result."""

    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *inputs):
        return self.function(self.model, *inputs)


def first_result(model, *inputs):
    return model(*inputs)[0]


def encode_tokens(model, ids):
    """Without a padding mask."""
    return model.encoder(model.embeddings(ids))[0]


def segment(model, image):
    return model(image)["out"]


def denoise(model, latents, step, text):
    return model(latents, step, text, return_dict=False)[0]


def whisper_encoder():
    sizes = {"d_model": 768, "encoder_layers": 12, "encoder_ffn_dim": 3072}
    config = transformers.WhisperConfig(**sizes, encoder_attention_heads=12)
    encoder = transformers.models.whisper.modeling_whisper.WhisperEncoder(config)
    return Part(encoder, first_result), torch.randn(1, 80, 3000)


def stable_diffusion_unet():
    import diffusers

    unet = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    step, text = torch.full((2,), 20.0), torch.randn(2, 77, 768)
    return Part(unet, denoise), torch.randn(2, 4, 64, 64), step, text


def bert(config, *sizes):
    ids = torch.randint(config.vocab_size, sizes, dtype=torch.int32)
    return Part(transformers.BertModel(config), encode_tokens), ids


def deeplab():
    module = torchvision.models.segmentation.deeplabv3_resnet50(weights_backbone=None)
    return Part(calibrated(module), segment), torch.randn(1, 3, 520, 520)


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
    "minilm": lambda: bert(MINILM, 1, 128),
    "whisper_small": whisper_encoder,
    "sd15_unet": stable_diffusion_unet,
    "bert_b32": lambda: bert(transformers.BertConfig(), 32, 128),
    "deeplabv3": deeplab,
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
