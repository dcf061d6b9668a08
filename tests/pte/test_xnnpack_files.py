"""The forms that a file with XNNPACK delegates takes, and what damage to it does."""

import json
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import wgvk
from tests.pte.lowering import VulkanPartitioner
from tests.pte.quantizing import pt2e, xnnpack
from tests.pte.xnnpack import load_both, lowered, serialized_by, surveyed, write, write_pte
from tests.safety.fuzz import check_mutations
from tests.support import Function, assert_matches, python, randn
from wgvk.pte.xnnpack.schema import Graph

# isort: split
# The imports above skip these tests where executorch is missing.
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as xnn
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir.passes.external_constants_pass import (
    delegate_external_constants_pass_unlifted,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

IMAGE = randn(1, 2, 5, 5)


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, Function(lambda x: x.cumsum(1)), nn.Linear(16, 3)).eval()


@pytest.fixture(scope="module")
def quantized():
    return pt2e(network(), IMAGE, xnnpack())


@pytest.fixture(scope="module")
def sample(tmp_path_factory, quantized):
    return write_pte(tmp_path_factory.mktemp("sample"), quantized, (IMAGE,))


def load(folder, data):
    (path := folder / "model.pte").write_bytes(data)
    return wgvk.load(path)


@pytest.fixture
def named_data(monkeypatch):
    """Keeps the weights out of the file's named data, and collects them."""
    found = {}
    monkeypatch.setattr(
        NamedDataStore, "add_named_data", lambda _, key, data, *a, **k: found.update({key: data})
    )
    return found


def test_weights_after_the_graph_and_scales_in_it(tmp_path, quantized, sample, named_data):
    def serialize(graph, data, usual):
        for value in graph.xvalues:
            parameters = getattr(value.xvalue_union, "quant_params", None)
            if isinstance(parameters, xnn.PerChannelQuant):
                scales = named_data[graph.constant_data[parameters.scale_buffer_idx].named_key]
                parameters.scale = [float(f"{x:.20f}") for x in np.frombuffer(scales, np.float32)]
                parameters.scale_buffer_idx = 0
        for entry in graph.constant_data[1:]:
            entry.offset, weight, entry.named_key = len(data), named_data[entry.named_key], ""
            data += weight + bytes(-len(weight) % 16)
        return usual(graph, data)

    with serialized_by(serialize):
        path = write_pte(tmp_path, quantized, (IMAGE,))
    assert named_data and not any(key.encode() in path.read_bytes() for key in named_data)
    assert_matches(wgvk.load(path)(IMAGE), wgvk.load(sample)(IMAGE))


def test_the_first_format_with_no_header_and_weights_in_the_graph(tmp_path, named_data):
    from executorch.backends.xnnpack.serialization import xnnpack_graph_serialize as writer
    from executorch.exir._serialize._dataclass import _DataclassEncoder
    from executorch.exir._serialize._flatbuffer import _flatc_compile

    def serialize(graph, data, usual):
        fields = json.loads(json.dumps(graph, cls=_DataclassEncoder))
        keys = [entry["named_key"] for entry in fields.pop("constant_data")]
        fields["constant_buffer"] = [{"storage": list(named_data.get(key, b""))} for key in keys]
        (folder / "graph.json").write_text(json.dumps(fields))
        schema = writer.__file__.replace("xnnpack_graph_serialize.py", "runtime_schema.fbs")
        _flatc_compile(str(folder), schema, str(folder / "graph.json"))
        return (folder / "graph.bin").read_bytes()

    (folder := tmp_path / "flatc").mkdir()
    with serialized_by(serialize):
        path = write_pte(tmp_path, network(), (IMAGE,))
    assert b"XN00" in path.read_bytes() and b"XH00" not in path.read_bytes()
    assert_matches(wgvk.load(path)(IMAGE), network()(IMAGE))


def test_weights_in_a_ptd_file(tmp_path, quantized, sample):
    tagged = torch.export.export(quantized, (IMAGE,)).module()
    delegate_external_constants_pass_unlifted(tagged, lambda node: "weights")
    program = lowered(torch.export.export(tagged, (IMAGE,)))
    (path := tmp_path / "model.pte").write_bytes(program.buffer)
    program.write_tensor_data_to_file(str(tmp_path))
    for model in load_both(path, data=tmp_path / "weights.ptd"):
        assert_matches(model(IMAGE), wgvk.load(sample)(IMAGE))
    with pytest.raises(wgvk.Error, match=r"pass its \.ptd as data="):
        wgvk.load(path)


def test_methods_share_their_weights(tmp_path):
    layer = nn.Linear(8, 4)
    methods = {name: torch.export.export(layer, (randn(n, 8),)) for name, n in [("a", 1), ("b", 3)]}
    a, b = wgvk.load(write(tmp_path, methods), "a").methods.values()
    assert_matches(b(randn(3, 8)), layer(randn(3, 8)))
    assert {*map(id, a.program.constants.values())} == {*map(id, b.program.constants.values())}


def test_a_file_runs_and_is_saved_without_torch(tmp_path, sample):
    np.save(tmp_path / "x.npy", IMAGE)
    code = """
        import sys, numpy as np
        sys.modules["torch"] = sys.modules["executorch"] = None
        import wgvk
        source, folder = sys.argv[1:]
        wgvk.load(source).save(f"{folder}/model.wgvk")
        np.save(f"{folder}/y.npy", wgvk.load(f"{folder}/model.wgvk")(np.load(f"{folder}/x.npy")))
    """
    done = python(code, sample, tmp_path)
    assert done.returncode == 0, done.stderr
    assert_matches(np.load(tmp_path / "y.npy"), wgvk.load(sample)(IMAGE))


def test_vulkan_with_xnnpack_as_the_fallback(tmp_path):
    module = nn.Sequential(*network()[:4], Function(lambda x: x.cumsum(1).ceil()))
    path = write_pte(tmp_path, module, (IMAGE,), vulkan=VulkanPartitioner())
    found = surveyed(path)
    assert set(found["delegates"]) == {"VulkanBackend", "XnnpackBackend"}
    for model in load_both(path):
        assert_matches(model(IMAGE), module(IMAGE))

    def inspect(*options):
        command = [sys.executable, "-m", "wgvk", "inspect", path, *options]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    method = json.loads(inspect("--json"))["methods"]["forward"]
    assert any("conv" in name for name in method["operators"])
    assert method["xnnpack_operators"]["Ceiling"] == 1
    assert (method["cpu_operators"], method["unsupported"]) == ({"aten::cumsum.out": 1}, [])
    _, vulkan, on_xnnpack, portable = inspect().split("on a phone's ")
    assert vulkan.startswith("GPU, with Vulkan:") and "conv" in vulkan
    assert on_xnnpack.startswith("CPU, with XNNPACK:") and "Ceiling: 1" in on_xnnpack
    assert portable.startswith("CPU, with portable kernels:\n    aten::cumsum.out: 1")
    assert "ceil" in inspect("--dot")


@pytest.mark.parametrize(("old", "new"), [(b"XH00", b"XH01"), (b"XN01", b"XN02")])
def test_a_newer_format(tmp_path, sample, old, new):
    with pytest.raises(NotImplementedError, match=f"{new.decode()}.*upgrade wgvk"):
        load(tmp_path, sample.read_bytes().replace(old, new))


def test_newer_nodes_and_flags_are_named(tmp_path):
    def serialize(graph, data, usual):
        graph.xnodes[0].xnode_union.flags = 0x4
        raw = np.frombuffer(bytearray(usual(graph, data)), np.uint8)
        flatbuffer = raw[struct.unpack_from("<I", raw, 10)[0] :]
        flatbuffer[Graph.root(flatbuffer).nodes[1]._find(0)] = 99
        return raw.tobytes()

    with serialized_by(serialize):
        path = write_pte(tmp_path, Function(lambda x: x.sin().cos()), (randn(3),))
    with pytest.raises(NotImplementedError, match=r"(?s)Sin with the flags 0x4.*node number 99"):
        wgvk.load(path)


def test_truncation_and_damaged_weights_are_noticed(tmp_path, sample):
    data = sample.read_bytes()
    for length in range(1, len(data), 97):
        with pytest.raises(wgvk.Error, match=r"model\.pte"):
            load(tmp_path, data[:length])
    program = wgvk.load(sample).program
    codes = next(node.args[0] for node in program.nodes if node.base_name == "dequantize")
    weight = program.constants[codes].tobytes()
    with pytest.raises(wgvk.Error, match="checksum"):
        load(tmp_path, data.replace(weight, weight[::-1]))


def test_random_damage_gives_an_error_or_a_model(sample):
    check_mutations(sample)
