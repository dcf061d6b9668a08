"""transformers, whose Trainer would put its model on the device and its batches on the CPU."""

from functools import partialmethod
from pathlib import Path
from typing import Any

import torch

from wgvk.torch import backend
from wgvk.torch.tensors import NAME


def patch_arguments(module: Any) -> None:
    chosen, has_bfloat16 = module.TrainingArguments.device.fget, module.is_torch_bf16_gpu_available

    def device(arguments: Any) -> Any:
        own, accelerates = chosen(arguments), getattr(arguments.distributed_state, "device", None)
        return accelerates if accelerates and accelerates.type == NAME else own

    module.TrainingArguments.device = property(device)
    module.is_torch_bf16_gpu_available = lambda: has_bfloat16() or backend.is_available()


def patch_trainer(module: Any) -> None:
    """A checkpoint gets the state of the device's generator too."""
    trainer = module.Trainer
    trainer._save_rng_state = partialmethod(_save_rng_state, trainer._save_rng_state)
    trainer._load_rng_state = partialmethod(_load_rng_state, trainer._load_rng_state)


def patch_hub_kernels(module: Any) -> None:
    """Models ask the hub's library for faster layers. It has none, but refuses the question."""
    validate = module._validate_device_type
    module._validate_device_type = lambda kind: None if kind == NAME else validate(kind)


def _save_rng_state(trainer: Any, original: Any, folder: str) -> None:
    original(trainer, folder)
    if trainer.args.device.type == NAME:
        torch.save(backend.get_rng_state(), _state_file(trainer, folder))


def _load_rng_state(trainer: Any, original: Any, folder: str | None) -> None:
    original(trainer, folder)
    if folder and (file := _state_file(trainer, folder)).exists():
        backend.set_rng_state(torch.load(file))


def _state_file(trainer: Any, folder: str) -> Path:
    return Path(folder, f"{NAME}_rng_state_{trainer.args.process_index}.pth")
