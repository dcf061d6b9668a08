"""Whole models, lowered afresh."""

import copy
import warnings

import pytest
import timm
import torch
import transformers
from torch.export import Dim

import wgvk
from docs.examples.generate import Decoder, export
from tests.pte.lowering import lowered, write_pte
from tests.support import launches, randn, relative_error

pytestmark = pytest.mark.slow


def load_both(path):
    with warnings.catch_warnings(action="ignore"):
        return wgvk.load(path), wgvk.load(path, as_exported=True)


@pytest.mark.network
def test_resnet18(tmp_path):
    module, x = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), randn(1, 3, 224, 224)
    models = load_both(write_pte(tmp_path, module, (x,)))
    assert all(relative_error(model(x), module(x)) < 1e-5 for model in models)
    assert launches(models[0]) == launches(wgvk.compile(module, (x,)))


@pytest.mark.network
def test_minilm_at_any_length(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    module = transformers.AutoModel.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = ["A short one.", "The quick brown fox jumps over the lazy dog, again and again."]
    batch = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    shapes = {key: {1: Dim("length", max=64)} for key in batch}
    models = load_both(
        write_pte(tmp_path, module, (), batch, shapes, options={"require_dynamic_shapes": True})
    )
    assert launches(models[0]).count("attention") == 6
    for length in (None, 5):
        inputs = {key: value[:, :length] for key, value in batch.items()}
        for model in models:
            for pair in zip(model(**inputs), module(**inputs).values(), strict=True):
                assert relative_error(*pair) < 1e-5


def test_a_llama_with_a_cache(tmp_path):
    torch.manual_seed(0)
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=101, hidden_size=48, intermediate_size=70, **heads)
    decoder = Decoder(transformers.LlamaForCausalLM(config), 20)
    program = lowered(export(decoder), {"require_dynamic_shapes": True})
    (path := tmp_path / "llama.pte").write_bytes(program.buffer)
    models = load_both(path)
    assert [launches(models[0]).count(name) for name in ("attention", "put")] == [2, 4]
    for model in models:
        reference = copy.deepcopy(decoder)
        for positions in torch.arange(20).split([5, 1, 1, 13]):
            ids = positions[None] * 7 % 101
            assert relative_error(model(ids, positions), reference(ids, positions)) < 1e-5
