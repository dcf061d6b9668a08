"""Lightning, which gets the accelerator "wgvk", and takes it where it would take the CPU."""

from typing import Any

import torch

from wgvk.errors import ArgumentError
from wgvk.torch import backend
from wgvk.torch.tensors import NAME


class _Accelerator:
    """What Lightning's own base class leaves abstract."""

    is_available = staticmethod(backend.is_available)
    auto_device_count = staticmethod(backend.device_count)

    @staticmethod
    def name() -> str:
        return NAME

    @staticmethod
    def parse_devices(devices: Any) -> int:
        if devices not in (1, "1", -1, [0]):
            raise ArgumentError(f"a process has one {NAME} device, so devices cannot be {devices}")
        return 1

    @staticmethod
    def get_parallel_devices(devices: int) -> list[torch.device]:
        return [torch.device(NAME, 0)]

    def get_device_stats(self, device: Any) -> dict[str, int]:
        return backend.memory_stats()

    def setup_device(self, device: Any) -> None:
        backend.set_device(device)

    def teardown(self) -> None:
        backend.empty_cache()


def patch(lightning: Any) -> None:
    accelerators = lightning.accelerators
    kind = type("WgvkAccelerator", (_Accelerator, accelerators.Accelerator), {})
    accelerators.AcceleratorRegistry.register(NAME, kind, override=True)
    connector = lightning.trainer.connectors.accelerator_connector._AcceleratorConnector
    automatic, strategy = connector._choose_auto_accelerator, connector._choose_strategy
    precision = connector._check_and_init_precision

    def choose_accelerator() -> Any:
        found = automatic()
        return NAME if found == "cpu" and backend.is_available() else found

    def choose_strategy(self: Any) -> Any:
        if self._accelerator_flag == NAME and self._num_nodes_flag == 1:
            return lightning.strategies.SingleDeviceStrategy(torch.device(NAME, 0))
        return strategy(self)

    def choose_precision(self: Any) -> Any:
        is_mixed = self._precision_flag in ("16-mixed", "bf16-mixed")
        if self._accelerator_flag == NAME and is_mixed and not self._precision_plugin_flag:
            return lightning.plugins.MixedPrecision(self._precision_flag, NAME)
        return precision(self)

    connector._choose_auto_accelerator = staticmethod(choose_accelerator)
    connector._choose_strategy, connector._check_and_init_precision = (
        choose_strategy,
        choose_precision,
    )
