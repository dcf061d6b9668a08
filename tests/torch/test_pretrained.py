"""Unchanged user code, with only the device changed, and no operator on the CPU."""

import pytest
import timm
import torch
import transformers

from tests.support import randn, relative_error

pytestmark = [pytest.mark.slow, pytest.mark.network]


def test_resnet18():
    module, x = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), randn(2, 3, 96, 112)
    want = module(x)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert relative_error(module.to("wgvk")(x.to("wgvk")).cpu(), want) < 1e-5


@torch.no_grad()
def test_minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    module = transformers.AutoModel.from_pretrained(name)
    texts = ["A short one.", "The quick brown fox jumps over the lazy dog."]
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    want = module(**batch).last_hidden_state
    assert (
        relative_error(module.to("wgvk")(**batch.to("wgvk")).last_hidden_state.cpu(), want) < 1e-5
    )


def test_generate_of_distilgpt2():
    module = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    batch = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")(
        "The capital of", return_tensors="pt"
    )
    want = module.generate(**batch, max_new_tokens=12, do_sample=False)
    got = module.to("wgvk").generate(**batch.to("wgvk"), max_new_tokens=12, do_sample=False)
    assert got.device.type == "wgvk" and got.tolist() == want.tolist()
