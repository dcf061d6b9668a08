"""One whole training step, on the device and on CUDA.

python -m benchmarks.training [--small] [NAME ...]
"""

import argparse
import copy
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import torchvision
import transformers


class Workload(NamedTuple):
    model: torch.nn.Module
    batch: tuple
    loss: Callable
    optimizer: Callable


def classifier(name, batch, side, classes):
    return Workload(
        torchvision.models.get_model(name, num_classes=classes),
        (torch.randn(batch, 3, side, side), torch.randint(classes, (batch,))),
        lambda model, x, y: F.cross_entropy(model(x), y),
        lambda params: torch.optim.SGD(params, lr=1e-3, momentum=0.9),
    )


def text_model(model, batch, length, labels=None):
    ids = torch.randint(model.config.vocab_size, (batch, length))
    return Workload(
        model,
        (ids, ids if labels is None else torch.randint(labels, (batch,))),
        lambda model, x, y: model(x, labels=y).loss,
        lambda params: torch.optim.AdamW(params, lr=1e-5),
    )


def bert(small):
    sizes = {"hidden_size": 48, "intermediate_size": 96, "vocab_size": 500} if small else {}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
    return text_model(model, *((2, 16) if small else (16, 128)), labels=2)


def gpt2(small):
    sizes = {"n_embd": 48, "vocab_size": 500} if small else {}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False, **sizes))
    return text_model(model, *((2, 16) if small else (4, 512)))


def llama_with_lora(small):
    """The sizes of SmolLM2-135M."""
    import peft

    widths = (72, 96, 2, 500) if small else (576, 1536, 30, 49152)
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size"
    sizes = dict(zip(names, widths, strict=True), num_attention_heads=9, num_key_value_heads=3)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False, **sizes))
    adapters = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return text_model(peft.get_peft_model(model, adapters), *((2, 16) if small else (4, 512)))


def diffusion_unet(small):
    import diffusers

    widths, batch, side = ((32,) * 4, 2, 8) if small else ((128, 128, 256, 256), 16, 64)
    images, noise = torch.randn(2, batch, 3, side, side)
    return Workload(
        diffusers.UNet2DModel(side, block_out_channels=widths, attention_head_dim=32),
        (images, torch.randint(1000, (batch,)), noise),
        lambda model, x, steps, y: F.mse_loss(model(x, steps).sample, y),
        lambda params: torch.optim.AdamW(params, lr=1e-5),
    )


def lstm(small):
    width, batch, steps = (16, 2, 5) if small else (512, 32, 64)
    return Workload(
        torch.nn.LSTM(width, width, 2),
        tuple(torch.randn(2, steps, batch, width)),
        lambda model, x, y: F.mse_loss(model(x)[0], y),
        torch.optim.Adam,
    )


WORKLOADS = {
    "resnet50": lambda small: classifier("resnet50", *((4, 64) if small else (32, 224)), 1000),
    "resnet18": lambda small: classifier("resnet18", 8 if small else 128, 32, 10),
    "bert": bert,
    "gpt2": gpt2,
    # Nothing was tuned for these.
    "lora": llama_with_lora,
    "unet": diffusion_unet,
    "lstm": lstm,
}


def gradient_of(workload, model, device):
    """Without dropout, so that devices can be compared."""
    for part in model.modules():
        part.training = isinstance(part, torch.nn.BatchNorm2d | torch.nn.LSTM)
    workload.loss(model, *(x.to(device) for x in workload.batch)).backward()
    gradient = torch.cat([x.grad.cpu().ravel() for x in model.parameters() if x.grad is not None])
    model.train().zero_grad()
    return gradient.double()


def measure(workload, device, compiles, steps, expected):
    """The gradient's error, a step's ms in all and on the host, and the peak MB."""
    model, module = copy.deepcopy(workload.model).to(device), getattr(torch, device)
    model = torch.compile(model, backend="wgvk") if compiles else model
    error = (gradient_of(workload, model, device) - expected).norm() / expected.norm()
    optimizer, batch = (
        workload.optimizer(model.parameters()),
        [x.to(device) for x in workload.batch],
    )

    def run(count):
        start, own = time.perf_counter(), time.thread_time()
        for _ in range(count):
            optimizer.zero_grad()
            workload.loss(model, *batch).backward()
            optimizer.step()
        own = time.thread_time() - own
        module.synchronize()
        return 1e3 * (time.perf_counter() - start) / count, 1e3 * own / count

    run(4)
    module.empty_cache()
    module.reset_peak_memory_stats()
    run(2)
    return error, *run(steps), module.max_memory_reserved() / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--small", action="store_true", help="as many layers, and little work")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument(
        "--cuda", action="store_true", help="time CUDA, which needs a process of its own"
    )
    options = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    if not options.cuda:
        import wgvk.torch  # noqa: F401

        torch.wgvk.set_strict(True)
    for name in options.names:
        torch.manual_seed(0)
        workload = WORKLOADS[name](options.small)
        expected = gradient_of(workload, copy.deepcopy(workload.model), "cpu")
        for device, compiles in (
            [("cuda", False)] if options.cuda else [("wgvk", False), ("wgvk", True)]
        ):
            torch.compiler.reset()
            error, ms, host_ms, peak = measure(workload, device, compiles, options.steps, expected)
            print(
                f"{name:9} {device} {'compiled' if compiles else 'eager':8} {ms:9.1f} ms, "
                f"{host_ms:6.1f} on the host, {peak:7.0f} MB, gradient off by {error:.0e}",
                flush=True,
            )
            assert error < 5e-2, "ReLUs near 0 make a deep net's differ by a percent, and no more"


if __name__ == "__main__":
    main()
