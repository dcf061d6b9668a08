"""Compiled kernels."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import wgpu

from wgvk.errors import ShaderError, StateError
from wgvk.gpu import native
from wgvk.gpu.resources import Device


class BindingType(NamedTuple):
    """What a kernel declares at one binding number."""

    number: int
    kind: str  # "buffer", "uniform", "sizes", "storage_texture" or "texture"
    access: str = "read"  # or "write", or "read_write"
    format: str = ""  # a storage texture's texel format, or a sampled texture's sample type
    dimension: str = ""

    def layout_entry(self) -> dict[str, Any]:
        entry: dict[str, Any]
        if self.kind == "storage_texture":
            access = {"read": "read-only", "write": "write-only"}.get(self.access, "read-write")
            entry = {"access": access, "format": self.format, "view_dimension": self.dimension}
        elif self.kind == "texture":
            entry = {"sample_type": self.format, "view_dimension": self.dimension}
        elif self.kind == "buffer":
            entry = {"type": "read-only-storage" if self.access == "read" else "storage"}
        else:
            entry = {"type": "uniform", "has_dynamic_offset": self.kind == "sizes"}
        key = self.kind if self.kind.endswith("texture") else "buffer"
        return {"binding": self.number, "visibility": wgpu.ShaderStage.COMPUTE, key: entry}


@dataclass(frozen=True)
class Shader:
    """The text of a kernel and all else that compiling it needs."""

    source: str
    bindings: tuple[BindingType, ...]
    trusted: bool = False  # wgvk wrote it, and keeps every index in range itself


class Pipeline:
    """A compiled kernel."""

    def __init__(self, device: Device, shader: Shader, name: str) -> None:
        self._device = device
        try:
            if shader.trusted:
                module = native.create_trusted_module(device, shader.source)
            else:
                module = device.create_shader_module(code=shader.source)
            entries = [binding.layout_entry() for binding in shader.bindings]
            self._layout = device.create_bind_group_layout(entries=entries)
            self._pipeline = device.create_compute_pipeline(
                layout=device.create_pipeline_layout(bind_group_layouts=[self._layout]),
                compute={"module": module},
            )
        except wgpu.GPUError as error:
            if "is lost" in error.message:
                raise StateError(f"{name!r} was not compiled, since {native.LOST}") from None
            # naga's report quotes the offending line; wgpu's preamble adds nothing to it.
            report = re.sub(r"(?s)^.*?(Shader '[^']*'|Caused by:)\s*", "", error.message, count=1)
            raise ShaderError(f"the kernel {name!r} does not compile: {report.strip()}") from None
        self.handle = native.pipeline_handle(self._pipeline)

    def bind(self, resources: Iterable[tuple[int, object]]) -> object:
        """A bind group with each resource at its binding number."""
        return native.create_bind_group(self._device, self._layout, resources)
