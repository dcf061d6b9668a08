"""wgvk beside other wgpu code, and several contexts at once."""

import numpy as np
import pytest
import wgpu

import wgvk
from tests.contexts import get_test_context
from tests.raw import normal
from wgvk.gpu.staging import Staging


def inverter(context):
    program = wgvk.Program()
    program.output(program.call("aten.sub.Tensor", 1.0, program.input("image", [3, 5, 64])))
    return wgvk.compile(program, context=context)


def test_a_texture_goes_through_a_model_on_an_adopted_device(monkeypatch):
    device = wgvk.get_context().adapter.request_device_sync()
    context, usage = wgvk.Context(device=device), "STORAGE_BINDING|COPY_SRC|COPY_DST"
    textures = [
        device.create_texture(size=(64, 5, 1), format="rgba8unorm", usage=usage) for _ in "ab"
    ]
    source, target = (wgvk.wrap_resource(t, [3, 5, 64], context=context) for t in textures)
    pixels, region = (
        normal(5, 64, 4).view(np.uint8)[..., ::4].copy(),
        ({"bytes_per_row": 256}, (64, 5, 1)),
    )
    device.queue.write_texture({"texture": textures[0]}, pixels, *region)
    model = inverter(context)
    with monkeypatch.context() as patch:
        for method in ("send", "fetch"):
            patch.delattr(Staging, method)
        model(source, out=target)
    shown = np.asarray(device.queue.read_texture({"texture": textures[1]}, *region)).reshape(
        5, 64, 4
    )
    assert (shown[..., :3] == 255 - pixels[..., :3]).all()
    assert np.allclose(np.asarray(source), pixels[..., :3].transpose(2, 0, 1) / 255)
    with pytest.raises(TypeError, match="must be a wgpu device"):
        wgvk.Context(device=wgpu.gpu)


def test_several_contexts_at_once():
    contexts = get_test_context("cpu"), get_test_context("discrete")
    models, x = list(map(inverter, contexts)), normal(3, 5, 64)
    streams = zip(*(model.map([x, -x]) for model in models), strict=True)
    assert [[(y == 1 - z).all() for y in ys] for ys, z in zip(streams, (x, -x), strict=True)] == [
        [True] * 2
    ] * 2
    with pytest.raises(ValueError, match="different contexts"):
        models[0](wgvk.to_vulkan(x, context=contexts[1]))
