"""Makes .pte files with XNNPACK delegates, and runs them in ExecuTorch's own runtime."""

import warnings
from contextlib import contextmanager

import pytest
import torch
from torch.utils._pytree import tree_leaves

import wgvk
from tests.pte.lowering import exir
from tests.support import get_test_context
from wgvk.files import map_file
from wgvk.pte.container import Container
from wgvk.pte.survey import survey

with warnings.catch_warnings(action="ignore"):
    import executorch.kernels.quantized  # noqa: F401 (it registers the CPU kernels)
    from executorch.backends.xnnpack import xnnpack_preprocess
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.runtime import Runtime


def lowered(exported, vulkan=None, **options):
    """An ExecutorchProgramManager. `vulkan` is a partitioner that chooses before XNNPACK's."""
    first = [vulkan] if vulkan else []
    with warnings.catch_warnings(action="ignore"):
        return exir.to_edge_transform_and_lower(
            exported,
            partitioner=[*first, XnnpackPartitioner(**options)],
            compile_config=exir.EdgeCompileConfig(_check_ir_validity=False),
        ).to_executorch()


def write(folder, exported, **options):
    path = folder / f"{len(list(folder.iterdir()))}.pte"
    path.write_bytes(lowered(exported, **options).buffer)
    return path


def write_pte(folder, module, args, dynamic_shapes=None, **options):
    with torch.no_grad():
        exported = torch.export.export(module, args, dynamic_shapes=dynamic_shapes)
    return write(folder, exported, **options)


@contextmanager
def serialized_by(serialize):
    """Has `serialize(graph, data, usual)` make each XNNPACK delegate's bytes."""
    usual = xnnpack_preprocess.serialize_xnnpack_binary
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            xnnpack_preprocess, "serialize_xnnpack_binary", lambda *args: serialize(*args, usual)
        )
        yield


def surveyed(path):
    return survey(Container(map_file(path), []), "forward")


def load_both(path, **options):
    """With the passes, and as exported."""
    options = {"context": get_test_context(), **options}
    with warnings.catch_warnings(action="ignore"):
        return [wgvk.load(path, as_exported=flag, **options) for flag in (False, True)]


def in_executorch(path):
    """A function that runs the file with XNNPACK itself."""
    program = Runtime.get().load_program(path)
    method = program.load_method("forward")

    def run(*args, _alive=program):
        dense = [x.clone() for x in tree_leaves(args)]
        return [y.clone() for y in method.execute(dense)]

    return run
