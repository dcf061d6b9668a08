"""safetensors, which other libraries ask to load onto the accelerator."""

from typing import Any

from wgvk.torch.diverting import divert
from wgvk.torch.tensors import NAME


class _Moving:
    """An open file, or a slice of one of its tensors, whose tensors go to the device."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __enter__(self) -> "_Moving":
        return self

    def __exit__(self, *error: object) -> None:
        self._source.__exit__(*error)

    def __getitem__(self, index: Any) -> Any:
        return self._source[index].to(NAME)

    def get_tensor(self, name: str) -> Any:
        return self._source.get_tensor(name).to(NAME)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._source.offset_keys()}

    def get_slice(self, name: str) -> "_Moving":
        return _Moving(self._source.get_slice(name))


def patch(module: Any) -> None:
    divert(module, "safe_open", _open)


def _open(original: Any, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
    if str(device).partition(":")[0] != NAME:
        return original(filename, framework, device, **options)
    return _Moving(original(filename, framework, "cpu", **options))
