"""Each runtime at its best fp32 settings, as a function from a NumPy array to a NumPy array.

`convert_*` writes a runtime's files into a workload's folder; `load_*` makes the function.
"""

import importlib.util
import subprocess
from functools import partial
from pathlib import Path

import numpy as np


def convert_wgvk(module, x, folder):
    import torch

    torch.export.save(torch.export.export(module, (x,)), folder / "model.pt2")


def load_wgvk(folder, x, precision=None):
    import torch

    import wgvk

    return wgvk.compile(torch.export.load(folder / "model.pt2"), precision=precision)


def convert_pte(module, x, folder):
    import torch
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
    from executorch.exir import to_edge_transform_and_lower

    exported = torch.export.export(module, (x,))
    edge = to_edge_transform_and_lower(exported, partitioner=[VulkanPartitioner()])
    (folder / "model.pte").write_bytes(edge.to_executorch().buffer)


def load_file(name, folder, x):
    import wgvk

    return wgvk.load(folder / name)


def convert_onnxruntime(module, x, folder):
    import torch
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    names = {"input_names": ["x"], "output_names": ["y"]}
    program = torch.onnx.export(module, (x,), opset_version=20, verbose=False, **names)
    if any(isinstance(layer, torch.nn.LayerNorm) for layer in module.modules()):
        program.model, _ = optimize_for_ort(program.model)  # fused attention
    program.save(folder / "model.onnx", external_data=False)


def load_onnxruntime(folder, x):
    """The WebGPU provider, with graph capture on and its checks off."""
    import onnxruntime
    import onnxruntime_ep_webgpu as plugin

    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.enable_mem_pattern = 3, False
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    devices = [d for d in onnxruntime.get_ep_devices() if d.ep_name == plugin.get_ep_name()]
    if not devices:
        raise RuntimeError("its WebGPU provider finds no adapter")
    settings = {"enableGraphCapture": "1", "validationMode": "disabled", "enableRobustness": "0"}
    options.add_provider_for_devices(devices[:1], settings)
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, enable_fallback=0)

    allocate, binding = session.create_ortvalue_from_shape_and_type, session.io_binding()
    source = allocate(x.shape, x.dtype.type, "webgpu")
    result = allocate(session.get_outputs()[0].shape, np.float32, "webgpu")
    binding.bind_ortvalue_input("x", source)
    binding.bind_ortvalue_output("y", result)

    def run(x, _alive=result):
        source.update_inplace(x)
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()[0]

    return run


def convert_ncnn(module, x, folder):
    import torch

    torch.jit.trace(module, (x,), check_trace=False).save(folder / "model.pt")
    pnnx = Path(importlib.util.find_spec("pnnx").origin).with_name("pnnx")
    shape = f"[{','.join(map(str, x.shape))}]{'f32' if x.is_floating_point() else 'i32'}"
    command = [pnnx, "model.pt", f"inputshape={shape}", "fp16=0"]
    subprocess.run(command, cwd=folder, capture_output=True, check=True)


def load_ncnn(folder, x):
    import ncnn

    net, pool = ncnn.Net(), ncnn.PoolAllocator()
    net.opt.use_vulkan_compute, net.opt.blob_allocator = True, pool
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_packed", "bf16_storage"):
        setattr(net.opt, f"use_{option}", False)
    net.set_vulkan_device(0)
    net.load_param(str(folder / "model.ncnn.param"))
    net.load_model(str(folder / "model.ncnn.bin"))
    if not net.opt.use_vulkan_compute:
        raise RuntimeError("it has fallen back to the CPU")
    batched = (
        {"batch_index": 0} if "batch_index=0" in (folder / "model_ncnn.py").read_text() else {}
    )

    def run(x, _alive=pool):
        with net.create_extractor() as extractor:
            source = ncnn.Mat(x, **batched)  # it must outlive the extraction
            extractor.input("in0", source)
            return extractor.extract("out0")[1].numpy(**batched).copy()

    return run


RUNTIMES = {
    "wgvk": (convert_wgvk, load_wgvk),
    "wgvk-fp16": (convert_wgvk, partial(load_wgvk, precision="fp16")),
    "wgvk-pte": (convert_pte, partial(load_file, "model.pte")),
    "onnxruntime": (convert_onnxruntime, load_onnxruntime),
    "ncnn": (convert_ncnn, load_ncnn),
}
