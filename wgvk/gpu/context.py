"""A device with its queue and its compiled kernels."""

import logging
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from wgvk.caches import Cache
from wgvk.errors import ArgumentError, ArgumentTypeError, StateError
from wgvk.gpu.adapter import AdapterClass, Traits, class_of, find_adapter
from wgvk.gpu.allocator import Allocator
from wgvk.gpu.forks import check_process, watch_for_forks
from wgvk.gpu.patches import protect
from wgvk.gpu.pipelines import Pipeline, Shader
from wgvk.gpu.probe import recall_flops
from wgvk.gpu.queue import Queue
from wgvk.gpu.resources import Device
from wgvk.gpu.transfer import Transfers
from wgvk.gpu.triton import isolate_triton
from wgvk.gpu.tunings import read_tunings
from wgvk.gpu.workers import Job, workers
from wgvk.locks import Lock

_USEFUL_FEATURES = (
    "shader-f16",
    "shader-f64",
    "shader-int64",
    "subgroup",
    "texture-adapter-specific-format-features",
    "timestamp-query",
)
_KEPT_PIPELINES = 1024
_KEPT_COPIES = 256


class Context:
    """One open adapter. Most programs use the default one, from `get_context`.

    Args:
        adapter: A number from `wgvk info`, a class ("discrete", "integrated", "cpu") or part of
            a name. The default is `WGVK_ADAPTER`, or else the fastest class.
        device: A wgpu device to work on, such as pygfx's, in place of opening one.
        adapter_class: Chooses storage and schedules as for an adapter of this class.
        features: The optional WebGPU features that may be used. By default, all that help.
        limits: WebGPU limits to lower, by name, as on a smaller GPU.
        check_bounds: Makes every tensor load and store check its index, for kernel authors.
    """

    def __init__(
        self,
        adapter: int | str | None = None,
        *,
        device: Device | None = None,
        adapter_class: str | None = None,
        features: Iterable[str] | None = None,
        limits: Mapping[str, int] | None = None,
        check_bounds: bool = False,
    ) -> None:
        if adapter_class not in (None, *AdapterClass):
            raise ArgumentError(f"adapter_class must be one of {', '.join(AdapterClass)}")
        if device is not None and not isinstance(device, Device):
            raise ArgumentTypeError(f"device must be a wgpu device, not {type(device).__name__}")
        if device and (adapter, features, limits) != (None, None, None):
            raise ArgumentError("a device has its adapter, features and limits already")
        watch_for_forks()
        self.adapter = device.adapter if device else find_adapter(adapter)
        kind = AdapterClass(adapter_class or class_of(self.adapter))
        features = _USEFUL_FEATURES if features is None else features
        self._device = device or self._open(features, limits or {})
        protect(self._device)
        isolate_triton()
        is_gpu = class_of(self.adapter) is not AdapterClass.CPU
        flops = recall_flops(self._device) if is_gpu else kind.typical_flops
        self.traits = Traits.of(self._device, kind, check_bounds, read_tunings(self.adapter), flops)
        logging.getLogger("wgvk").info("opened %s, as a %s adapter", self.name, kind)
        self.compiled_shaders = 0
        self.copy_kernels = Cache[Hashable, Any](_KEPT_COPIES)
        self._queue = Queue(self._device, self.traits.work_per_submit)
        self._transfers = Transfers(self._device, self._queue)
        self._allocator = Allocator(self._queue, self.traits)
        self._pipelines = Cache[Shader, Job[Pipeline]](_KEPT_PIPELINES)

    def __repr__(self) -> str:
        return f"<wgvk.Context on {self.name}>"

    @property
    def name(self) -> str:
        """The adapter's name."""
        return str(self.adapter.info["device"])

    @property
    def device(self) -> Device:
        """The wgpu device. Call `synchronize` before using a tensor's memory through it."""
        check_process()
        return self._device

    @property
    def queue(self) -> Queue:
        """The queue that orders all of wgvk's work on the device."""
        check_process()
        return self._queue

    @property
    def transfers(self) -> Transfers:
        """Kept staging memory, for copies that belong to no graph."""
        check_process()
        return self._transfers

    @property
    def allocator(self) -> Allocator:
        """The memory of the tensors that belong to no graph or model."""
        check_process()
        return self._allocator

    def synchronize(self) -> None:
        """Finishes all pending work."""
        self.queue.wait()

    def pipeline(self, shader: Shader, name: str) -> Pipeline:
        """The compiled form of a shader. `name` is for error messages."""
        return self.start_compiling(shader, name).result()

    def start_compiling(self, shader: Shader, name: str) -> Job[Pipeline]:
        """Compiles on another thread, while this one writes the next shader."""
        with self.queue.lock:
            job = self._pipelines.pop(shader, None)
            if job is None or job.error:
                job = workers().submit(Pipeline, self._device, shader, name)
                self.compiled_shaders += 1
            return self._pipelines.keep(shader, job)

    def _open(self, features: Iterable[str], limits: Mapping[str, int]) -> Device:
        features = list(features)
        if unknown := set(features).difference(_USEFUL_FEATURES, self.adapter.features):
            raise ArgumentError(f"{self.name} has no feature {', '.join(sorted(unknown))}")
        try:
            return self.adapter.request_device_sync(
                required_features=[name for name in features if name in self.adapter.features],
                required_limits=dict(limits),
            )
        except (KeyError, RuntimeError) as error:
            raise StateError(f"could not open {self.name}: {error}") from None


_default: Context | None = None
_default_lock = Lock()


def context_or_default(context: Context | None) -> Context:
    """What a `context=` argument stands for."""
    if not isinstance(context, Context | None):
        raise ArgumentTypeError(f"context must be a wgvk.Context, not {context!r}")
    return context or get_context()


def get_context() -> Context:
    """The default context, opened on first use."""
    global _default
    check_process()
    with _default_lock:
        if _default is None:
            _default = Context()
        return _default
