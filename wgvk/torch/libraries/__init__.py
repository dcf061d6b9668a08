"""Patches of the libraries whose lists of devices are fixed, a module for each.

Each is applied when its library is imported, before or after the device.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from wrapt import register_post_import_hook

from wgvk.torch.libraries import lightning, safetensors, transformers

_PATCHES: dict[str, Callable[[Any], None]] = {
    "safetensors": safetensors.patch,
    "safetensors.torch": safetensors.patch,
    "transformers.training_args": transformers.patch_arguments,
    "transformers.trainer": transformers.patch_trainer,
    "kernels._internals.layer.kernelize": transformers.patch_hub_kernels,
    "lightning.pytorch": lightning.patch,
    "pytorch_lightning": lightning.patch,
}


def register() -> None:
    for name, patch in _PATCHES.items():
        register_post_import_hook(partial(_apply, patch), name)


def _apply(patch: Callable[[Any], None], module: Any) -> None:
    """Another release of a library must still be importable."""
    try:
        patch(module)
    except AttributeError as error:
        warnings.warn(
            f"this {module.__name__} may not work with the wgvk device: {error}", stacklevel=2
        )
