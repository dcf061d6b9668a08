import pytest
import timm
import torch
import torchvision
import transformers

import wgvk
from tests.support import launches, randn, relative_error

pytestmark = pytest.mark.slow

SIZES = [(1, 3, 224, 224), (3, 3, 97, 131)]


def calibrated(name):
    """Random weights, with statistics that keep every layer's signal alive."""
    torch.manual_seed(0)
    module = torchvision.models.get_model(name)
    for norm in module.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1
            torch.nn.init.uniform_(norm.weight, 0.2, 0.8)
            torch.nn.init.normal_(norm.bias, 0.3, 0.2)
    with torch.no_grad():
        module(randn(4, 3, 128, 128))
    return module.eval()


def check(module, sizes, logits=lambda result: result):
    model, x = wgvk.compile(module, (torch.zeros(sizes),)), randn(*sizes)
    with torch.no_grad():
        assert relative_error(logits(model(x)), logits(module(x))) < 1e-4
        assert relative_error(logits(module(-x)), logits(module(x))) > 1e-3, "the input is ignored"
    return model


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize(
    "name",
    ["mobilenet_v2", "mobilenet_v3_large", "efficientnet_b0", "densenet121", "shufflenet_v2_x1_0"],
)
def test_torchvision(name, sizes):
    check(calibrated(name), sizes)


@pytest.mark.network
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_pretrained_resnet18(sizes):
    module = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True)
    with pytest.raises(wgvk.Error, match=r"\.eval\(\)"):
        wgvk.compile(module, (randn(*sizes),))
    check(module.eval(), sizes)


@pytest.mark.network
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_pretrained_resnet50(sizes):
    module = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    assert len(launches(check(module, sizes, lambda result: result.logits))) <= 60
