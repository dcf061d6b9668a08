"""Measures how much arithmetic a GPU does, which Vulkan does not tell. It takes 0.15 s, once."""

import json
import time

from wgvk.disk_cache import recall
from wgvk.files import WGSL_FOLDERS
from wgvk.gpu import native
from wgvk.gpu.resources import Device, create_buffer

_FLOPS_PER_GROUP = 128 * 32768
_SECONDS, _LONG_ENOUGH = 0.15, 0.008  # in all, so that the clocks rise; and of one launch


def recall_flops(device: Device, measures_again: bool = False) -> float:
    """`measure_flops`, through the cache."""
    key = json.dumps(dict(device.adapter.info), sort_keys=True)
    return recall("rates", key, lambda: measure_flops(device), lambda _: False, measures_again)


def measure_flops(device: Device) -> float:
    """The most float32 operations in a second."""
    path = next(path for folder in WGSL_FOLDERS if (path := folder / "probe.wgsl").exists())
    module = native.create_trusted_module(device, path.read_text("utf-8"))
    pipeline = device.create_compute_pipeline(layout="auto", compute={"module": module})
    entries = [{"binding": 0, "resource": create_buffer(device, 16)}]
    group = device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
    groups, best, spent = 16, 0.0, 0.0
    while spent < _SECONDS:
        encoder = device.create_command_encoder()
        work = encoder.begin_compute_pass()
        work.set_pipeline(pipeline)
        work.set_bind_group(0, group)
        work.dispatch_workgroups(min(groups, 1024), max(groups // 1024, 1))
        work.end()
        commands, start = encoder.finish(), time.perf_counter()
        device.queue.submit([commands])
        native.wait(device)
        seconds = time.perf_counter() - start
        # A driver may compile in the first launch.
        best, spent = max(best, groups * _FLOPS_PER_GROUP / seconds), spent + min(seconds, 0.03)
        groups *= 2 if seconds < _LONG_ENOUGH else 1
    return best
