"""Makes .pte files with the executorch package."""

import warnings

import pytest
import torch

from wgvk.files import map_file
from wgvk.pte.container import Container

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    exir = pytest.importorskip("executorch.exir")
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner


def lowered(methods, options=None, delegate=True, constant_methods=None, **backend):
    """An ExecutorchProgramManager for an ExportedProgram, or for a dict of them."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        edge = exir.to_edge_transform_and_lower(
            methods,
            partitioner=[VulkanPartitioner(options)] if delegate else None,
            compile_config=exir.EdgeCompileConfig(_check_ir_validity=False),
            constant_methods=constant_methods,
        )
        return edge.to_executorch(exir.ExecutorchBackendConfig(**backend))


def write_pte(folder, module, args, kwargs=None, dynamic_shapes=None, **settings):
    """Exports and lowers a module, and returns the path of its file."""
    with torch.no_grad():
        exported = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    path = folder / f"{len(list(folder.iterdir()))}.pte"
    path.write_bytes(lowered(exported, **settings).buffer)
    return path


def delegated_operators(path):
    """The names of the operators in a file's Vulkan delegates."""
    container = Container(map_file(path), [])
    delegates = (delegate for plan in container.methods.values() for delegate in plan.delegates)
    return {call.name for delegate in delegates for call in container.blob(delegate).graph.calls}
