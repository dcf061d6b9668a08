"""Each runtime at its best settings, as a function from NumPy arrays to a NumPy array.

`convert_*` writes a runtime's files into a workload's folder; `load_*` makes the function.
"""

import importlib.util
import subprocess
from functools import partial
from pathlib import Path

import numpy as np


def convert_wgvk(module, inputs, folder, half):
    import wgvk

    model = wgvk.compile(module, inputs, precision="fp16" if half else None)
    model.save(folder / "model.wgvk")


def convert_pte(module, inputs, folder, half):
    import torch
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
    from executorch.exir import to_edge_transform_and_lower

    partitioner = VulkanPartitioner({"force_fp16": half})
    edge = to_edge_transform_and_lower(
        torch.export.export(module, inputs), partitioner=[partitioner]
    )
    (folder / "model.pte").write_bytes(edge.to_executorch().buffer)


def load_file(name, folder, inputs, half):
    import wgvk

    return wgvk.load(folder / name)


def load_with_out(folder, inputs, half):
    model = load_file("model.wgvk", folder, inputs, half)
    return partial(model, out=model(*inputs))


def convert_torch(module, inputs, folder, half):
    import torch

    torch.save(module, folder / "module.pt")


def load_torch(device, folder, inputs, half, options=None):
    """Eagerly on wgvk's device, through `torch.compile` if it has `options`, or as a CUDA graph."""
    import torch

    torch.set_grad_enabled(False)
    torch.set_num_threads(1)  # idle threads of PyTorch's would spin beside the measurement
    module = torch.load(folder / "module.pt", weights_only=False)
    if device == "wgvk":
        import wgvk.torch  # noqa: F401
    if options is not None:
        options = options | {"precision": "fp16" if half else None}
        module = torch.compile(module.to(device), backend="wgvk", options=options)
        return lambda *xs: module(*(torch.from_numpy(x).to(device) for x in xs)).cpu().numpy()
    dtype = torch.half if half else torch.float
    module.to(device, dtype)

    def run(*tensors):
        return module(*(x.to(dtype) if x.is_floating_point() else x for x in tensors)).float()

    @torch.inference_mode()
    def run_eagerly(*arrays):
        return run(*(torch.from_numpy(x).to(device) for x in arrays)).cpu().numpy()

    if device == "wgvk":
        return run_eagerly
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    if half:
        module.to(memory_format=torch.channels_last)
    tensors, graph = [torch.from_numpy(x).cuda() for x in inputs], torch.cuda.CUDAGraph()
    run(*tensors)
    with torch.cuda.graph(graph):
        result = run(*tensors)

    def replay(*arrays):
        for tensor, array in zip(tensors, arrays, strict=True):
            tensor.copy_(torch.from_numpy(array))
        graph.replay()
        return result.cpu().numpy()

    return replay


def convert_onnxruntime(module, inputs, folder, half):
    import onnx
    import torch
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    names = {"input_names": [f"x{at}" for at in range(len(inputs))], "output_names": ["y"]}
    program = torch.onnx.export(module, inputs, opset_version=20, verbose=False, **names)
    if any("Attention" in type(layer).__name__ for layer in module.modules()):
        program.model, _ = optimize_for_ort(program.model)  # fused attention
    if half:
        narrow = convert_float_to_float16(program.model_proto, keep_io_types=True)
        onnx.save(narrow, folder / "model.onnx")
    else:
        program.save(folder / "model.onnx")  # which keeps weights of over 2 GB apart


def load_onnxruntime(folder, inputs, half, captured=True):
    """The WebGPU provider, with graph capture on and its checks off, or else its plain `run`."""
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
    options.add_provider_for_devices(devices[:1], settings if captured else {})
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, enable_fallback=0)
    if not captured:
        return lambda *arrays: session.run(None, {f"x{at}": x for at, x in enumerate(arrays)})[0]

    allocate, binding = session.create_ortvalue_from_shape_and_type, session.io_binding()
    sources = [allocate(x.shape, x.dtype.type, "webgpu") for x in inputs]
    result = allocate(session.get_outputs()[0].shape, np.float32, "webgpu")
    for at, source in enumerate(sources):
        binding.bind_ortvalue_input(f"x{at}", source)
    binding.bind_ortvalue_output("y", result)

    def run(*arrays, _alive=result):
        for source, array in zip(sources, arrays, strict=True):
            source.update_inplace(array)
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()[0]

    return run


def convert_ncnn(module, inputs, folder, half):
    import torch

    torch.jit.trace(module, inputs, check_trace=False).save(folder / "model.pt")
    pnnx = Path(importlib.util.find_spec("pnnx").origin).with_name("pnnx")
    shapes = (
        f"[{','.join(map(str, x.shape))}]{'f32' if x.is_floating_point() else 'i32'}"
        for x in inputs
    )
    command = [pnnx, "model.pt", f"inputshape={','.join(shapes)}", "fp16=0"]
    subprocess.run(command, cwd=folder, capture_output=True, check=True)


def load_ncnn(folder, inputs, half):
    import ncnn

    net, pool = ncnn.Net(), ncnn.PoolAllocator()
    net.opt.use_vulkan_compute, net.opt.blob_allocator = True, pool
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_packed", "bf16_storage"):
        setattr(net.opt, f"use_{option}", half and option.startswith("fp16"))
    net.set_vulkan_device(0)
    net.load_param(str(folder / "model.ncnn.param"))
    net.load_model(str(folder / "model.ncnn.bin"))
    if not net.opt.use_vulkan_compute:
        raise RuntimeError("it has fallen back to the CPU")
    is_batched = "batch_index=0" in (folder / "model_ncnn.py").read_text()
    batched = {"batch_index": 0} if is_batched else {}

    def run(*arrays, _alive=pool):
        with net.create_extractor() as extractor:
            sources = [ncnn.Mat(x, **batched) for x in arrays]  # they must outlive the extraction
            for at, source in enumerate(sources):
                extractor.input(f"in{at}", source)
            return extractor.extract("out0")[1].numpy(**batched).copy()

    return run


RUNTIMES = {
    "wgvk": (convert_wgvk, partial(load_file, "model.wgvk")),
    "wgvk-out": (convert_wgvk, load_with_out),
    "wgvk-pte": (convert_pte, partial(load_file, "model.pte")),
    "wgvk-torch.compile": (convert_torch, partial(load_torch, "cpu", options={})),
    "wgvk-frozen": (convert_torch, partial(load_torch, "cpu", options={"freeze": True})),
    "wgvk-device-compile": (convert_torch, partial(load_torch, "wgvk", options={})),
    "wgvk-eager": (convert_torch, partial(load_torch, "wgvk")),
    "onnxruntime": (convert_onnxruntime, load_onnxruntime),
    "onnxruntime-run": (convert_onnxruntime, partial(load_onnxruntime, captured=False)),
    "ncnn": (convert_ncnn, load_ncnn),
    "cuda-graph": (convert_torch, partial(load_torch, "cuda")),
}
