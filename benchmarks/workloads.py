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


def residual(block, x):
    return x + block(x)


def upscaler(channels=64, blocks=16):
    """EDSR's baseline, which doubles an image's size."""

    def conv(inputs=channels, outputs=channels):
        return nn.Conv2d(inputs, outputs, 3, padding=1)

    body = (Part(nn.Sequential(conv(), nn.ReLU(), conv()), residual) for _ in range(blocks))
    tail = conv(outputs=4 * channels), nn.PixelShuffle(2), conv(outputs=3)
    module = nn.Sequential(conv(3), Part(nn.Sequential(*body, conv()), residual), *tail)
    return module, torch.randn(1, 3, 360, 480)


def with_skip(inner, x):
    return torch.cat([x, inner(x)], 1)


def unet3d():
    def block(inputs, outputs):
        convs = nn.Conv3d(inputs, outputs, 3, padding=1), nn.Conv3d(outputs, outputs, 3, padding=1)
        norm = nn.InstanceNorm3d(outputs), nn.LeakyReLU()
        return convs[0], *norm, convs[1], *norm

    def level(inputs, width):
        if width == 256:
            return block(inputs, width)
        up = nn.ConvTranspose3d(2 * width, width, 2, 2)
        inner = nn.Sequential(nn.MaxPool3d(2), *level(width, 2 * width), up)
        return *block(inputs, width), Part(inner, with_skip), *block(2 * width, width)

    return nn.Sequential(*level(1, 32), nn.Conv3d(32, 2, 1)), torch.randn(1, 1, 64, 64, 64)


def detect(model, image):
    """Each anchor's box and best score, as they are before non-maximum suppression."""
    found = model.head(list(model.backbone(image).values()))
    return torch.cat([found["bbox_regression"], found["cls_logits"].amax(-1, True)], -1)


def retinanet():
    module = torchvision.models.detection.retinanet_resnet50_fpn(weights_backbone=None)
    return calibrated(Part(module, detect)), torch.randn(1, 3, 800, 800)


def decode(model, latents):
    return model.decode(latents, return_dict=False)[0]


def stable_diffusion_decoder():
    import diffusers

    blocks = ["DownEncoderBlock2D"] * 4, ["UpDecoderBlock2D"] * 4, (128, 256, 512, 512)
    return Part(diffusers.AutoencoderKL(3, 3, *blocks, 2), decode), torch.randn(1, 4, 64, 64)


def transformer(name, *inputs):
    config = transformers.AutoConfig.for_model(name, use_cache=False)
    return Part(transformers.AutoModel.from_config(config), first_result), *inputs


def video_resnet():
    module = calibrated(torchvision.models.video.r3d_18(), (2, 3, 8, 64, 64))
    return module, torch.randn(4, 3, 16, 112, 112)


def lstm():
    module = nn.LSTM(80, 512, 3, bidirectional=True, batch_first=True)
    return Part(module, first_result), torch.randn(8, 200, 80)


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
    "wav2vec2": lambda: transformer("wav2vec2", torch.randn(1, 320_000)),
    "r3d18_b4": video_resnet,
    "videomae": lambda: transformer("videomae", torch.randn(1, 16, 3, 224, 224)),
    "unet3d": unet3d,
    "edsr": upscaler,
    "retinanet": retinanet,
    "sd15_decoder": stable_diffusion_decoder,
    "lstm_b8": lstm,
    "swin_b_b8": lambda: cnn("swin_b", 8),
    "gpt2_1024": lambda: transformer("gpt2", torch.randint(50257, (1, 1024), dtype=torch.int32)),
}


def build(name):
    """A module in eval mode, and its inputs."""
    torch.manual_seed(0)
    with torch.no_grad():
        module, *inputs = WORKLOADS[name]()
    return module.eval().requires_grad_(False), *(x.clone() for x in inputs)
