"""Every patch of PyTorch: the places that assume a device written in C++, with an allocator."""

import ctypes
import importlib
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from wgvk.errors import UnsupportedError
from wgvk.gpu.allocator import Block
from wgvk.tensor.torch_device import is_on_device
from wgvk.torch import backend
from wgvk.torch.diverting import divert
from wgvk.torch.generator import generator
from wgvk.torch.tensors import NAME

_OF_THE_ACCELERATOR = """empty_cache get_memory_info max_memory_allocated max_memory_reserved
    memory_allocated memory_reserved memory_stats reset_accumulated_memory_stats
    reset_peak_memory_stats synchronize"""
_caught = threading.local()
_raise_pending = ctypes.pythonapi.PyErr_Occurred  # ctypes raises what a call leaves pending


class Guard(torch._C._acc.DeviceGuard):
    """The engine calls this while an error unwinds, and aborts if the call fails because of it."""

    def type_(self) -> Any:
        try:
            _raise_pending()
        except BaseException as error:
            _caught.error = error
        return torch._C._autograd.DeviceType.PrivateUse1


class Library(torch.library.Library):
    """Its kernels are hidden from Dynamo, which would trace them wherever a graph breaks."""

    def __init__(self, namespace: str) -> None:
        torch.library.Library.__init__(self, namespace, "IMPL")

    def impl(self, op_name: Any, fn: Any, *args: Any, **options: Any) -> Any:
        return torch.library.Library.impl(self, op_name, hidden_from_dynamo(fn), *args, **options)


def hidden_from_dynamo[Function](function: Function) -> Function:
    """With all that it calls. Unlike `torch.compiler.disable`, this costs a call nothing."""
    frames: Any = torch._C._dynamo.eval_frame
    if code := getattr(getattr(function, "func", function), "__code__", None):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
    return function


def register(library: torch.library.Library) -> None:
    for function in (Guard.type_, Block.__del__):
        hidden_from_dynamo(function)
    _patch_backward()
    _patch_printing()
    _patch_storages()
    _patch_accelerator()
    _patch_traced_strides()
    _patch_constructors()
    _patch_default_compiler()
    if torch.distributed.is_available():
        _patch_default_backend()
        _patch_data_parallel()
    # Transformer layers take their fused path, which wgvk lacks, on the device of this name.
    torch.utils.backend_registration._privateuse1_backend_name = "privateuseone"
    torch.serialization.register_package(5, lambda storage: None, _restore)
    # `Module.to` then changes each parameter's data, as for CUDA, and tied weights stay tied.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("_has_compatible_shallow_copy_type", _are_both_plain, key)


def _are_both_plain(a: torch.Tensor, b: torch.Tensor) -> bool:
    plain = (torch.Tensor, torch.nn.Parameter)
    return all(
        type(x) in plain and x.layout is torch.strided and x.device.type in ("cpu", "cuda", NAME)
        for x in (a, b)
    )


def _patch_backward() -> None:
    """Keeps autograd's engine from aborting the process."""
    autograd: Any = torch.autograd
    run = autograd._engine_run_backward

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        _caught.error = None
        try:
            # The engine's threads know only the devices of its first run, and abort at exit.
            with torch.autograd.set_multithreading_enabled(False):
                return run(*args, **kwargs)
        except RuntimeError as error:
            others = {x.device.type for x in args[0] if torch.is_tensor(x)} - {"cpu", NAME}
            if others and "INTERNAL ASSERT" in str(error):
                raise UnsupportedError(
                    f"PyTorch has one accelerator, so it cannot train on {others.pop()} once "
                    "wgvk.torch is imported; use a process for each"
                ) from error
            raise
        except SystemError:
            caught, _caught.error = _caught.error, None
            if caught is None:
                raise
        raise caught

    autograd._engine_run_backward = run_backward


def _patch_printing() -> None:
    """Formatting takes dozens of small operators, which are better run on a copy."""
    printing: Any = torch._tensor_str
    original = printing._tensor_str
    printing._tensor_str = lambda x, indent: original(x.cpu() if is_on_device(x) else x, indent)


def _patch_storages() -> None:
    """`deepcopy` and `pickle` would call the missing allocator, or go by a storage's address."""

    def read_file(storage: Any, *args: Any) -> Any:
        return storage.copy_(torch.UntypedStorage(storage.nbytes())._set_from_file(*args))

    def patch(name: str, replacement: Callable[..., Any]) -> None:
        original = getattr(torch.UntypedStorage, name)

        def method(storage: Any, *args: Any) -> Any:
            return (replacement if storage.device.type == NAME else original)(storage, *args)

        setattr(torch.UntypedStorage, name, method)

    storages: Any = torch.UntypedStorage
    create = storages.__new__

    def allocate(kind: type, *args: Any, **options: Any) -> Any:
        if torch.device(options.get("device") or "cpu").type != NAME:
            return create(kind, *args, **options)
        return _on_device(create(kind, *args))

    storages.__new__ = staticmethod(allocate)
    patch("new", lambda storage: storages(device=storage.device))
    patch("_write_file", lambda storage, *args: storage.cpu()._write_file(*args))
    patch("_set_from_file", read_file)


def _patch_accelerator() -> None:
    """The device is now PyTorch's accelerator, which programs for the CPU alone also call on."""

    def forward(name: str, device: Any = None) -> Any:
        kind = NAME if isinstance(device, int | None) else torch.device(device).type
        return getattr(getattr(torch, kind), name)(*[device] * (kind != NAME))

    for name in _OF_THE_ACCELERATOR.split():
        setattr(torch.accelerator, name, partial(forward, name))
    internals: Any = torch._C
    internals._accelerator_getDefaultGenerator = lambda index: generator
    # With no devices to spread over, `DataParallel` just calls its module.
    parallel: Any = importlib.import_module("torch.nn.parallel.data_parallel")
    find_type = parallel._get_available_device_type
    parallel._get_available_device_type = lambda: kind if (kind := find_type()) == "cuda" else None
    tensors: Any = torch.Tensor
    tensors.pin_memory = lambda x, *_: x


def _patch_constructors() -> None:
    """A device written in Python can have no events and no generators of its own."""

    def generator(construct: Any, device: Any = "cpu") -> Any:
        return construct("cpu" if torch.device(device).type == NAME else device)

    def event(construct: Any, device: Any = None, **options: Any) -> Any:
        is_ours = device is None or torch.device(device).type == NAME
        return (backend.Event if is_ours else construct)(device, **options)

    divert(torch, "Generator", generator)
    divert(torch, "Event", event)


def _patch_default_compiler() -> None:
    """Inductor writes no code for the device, so `torch.compile` with no backend takes wgvk's."""
    wrapper: Any = torch._TorchCompileInductorWrapper
    original = wrapper.__call__

    def compile(self: Any, graph: Any, examples: Any, **options: Any) -> Any:
        from wgvk.fx.backend import backend

        traced = [node.meta.get("example_value") for node in graph.graph.nodes]
        if any(map(is_on_device, [*examples, *traced])):
            return backend(graph, examples)
        return original(self, graph, examples, **options)

    wrapper.__call__ = compile


def _patch_traced_strides() -> None:
    """Tracing takes an unknown device's results for contiguous. Ours follow the CPU's rule."""
    internals: Any = torch._C
    original = internals._conv_determine_backend_memory_format

    def memory_format(x: torch.Tensor, weight: torch.Tensor, backend: Any) -> Any:
        if not is_on_device(x):
            return original(x, weight, backend)
        formats = map(torch._prims_common.suggest_memory_format, (x, weight))
        return next((f for f in formats if f != torch.contiguous_format), torch.contiguous_format)

    internals._conv_determine_backend_memory_format = memory_format
    rules: Any = torch._meta_registrations
    device_hint = rules.device_hint
    rules.device_hint = lambda x: "cpu" if (hint := device_hint(x)) == NAME else hint


def _patch_default_backend() -> None:
    """PyTorch knows no backend for the accelerator, and then refuses the CPU's too."""
    configs: Any = torch.distributed.distributed_c10d.BackendConfig
    original, backend = configs.__init__, torch.distributed.Backend
    configs.__init__ = lambda self, name: original(
        self, backend("gloo") if name == backend.UNDEFINED else name
    )


def _patch_data_parallel() -> None:
    """Its record of unused parameters needs pinned memory, which only a device in C++ can have."""
    parallel: Any = torch.nn.parallel.DistributedDataParallel
    original = parallel._ddp_init_helper

    def prepare(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.device_type == NAME and (self.find_unused_parameters or self.static_graph):
            raise UnsupportedError(
                "the device has neither find_unused_parameters nor static_graph; freeze the "
                "parameters that the loss does not use"
            )
        return original(self, *args, **kwargs)

    parallel._ddp_init_helper = prepare


def _restore(storage: Any, location: str) -> Any:
    return _on_device(storage) if location.partition(":")[0] == NAME else None


def _on_device(storage: Any) -> Any:
    raw = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return raw.to(NAME, copy=True).untyped_storage()
