"""Pretrained models, straight from `from_pretrained`. The large ones run with --all-samples."""

import pytest
import torch
import transformers
from torch.export import Dim
from torch.utils import _pytree as pytree

import wgvk
from tests.support import launches, randn, relative_error

pytestmark = [pytest.mark.slow, pytest.mark.network]

TEXTS = ["A short one.", "The quick brown fox jumps over the lazy dog, again and again."]


def text(name, batch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(TEXTS[:batch], padding=True, return_tensors="pt")


def pixels(name, batch):
    return {"pixel_values": randn(batch, 3, *((210, 290) if "detr" in name else (224, 224)))}


def translation(name, batch):
    return {**text(name, batch), "decoder_input_ids": torch.tensor([[0, 37, 9]] * batch)}


def speech(name, batch):
    ids = torch.tensor([[50258, 50259, 50359]] * batch)
    return {"input_features": randn(batch, 80, 3000), "decoder_input_ids": ids}


MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", text),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", text),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", translation),
    "facebook/dinov2-small": ("AutoModel", pixels),
}
LARGE_MODELS = {
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", pixels),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", speech),
    "facebook/detr-resnet-50": ("AutoModelForObjectDetection", pixels),
}


def check(model, module, inputs, tolerance=1e-4):
    with torch.no_grad():
        got, want = model(**inputs), module(**inputs)
    assert type(got) is type(want) and set(want) - set(got) <= {"past_key_values", "cache"}
    for key in got:
        for pair in zip(pytree.tree_leaves(got[key]), pytree.tree_leaves(want[key]), strict=True):
            assert relative_error(*pair) < tolerance, key


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", [*MODELS, *LARGE_MODELS])
def test_pretrained(name, batch, request):
    if name in LARGE_MODELS:
        request.getfixturevalue("takes_long")
    kind, make_inputs = (MODELS | LARGE_MODELS)[name]
    module, inputs = getattr(transformers, kind).from_pretrained(name), make_inputs(name, batch)
    model = wgvk.compile(module, kwargs=inputs)
    assert "attention" in launches(model)
    check(model, module, inputs)


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_minilm_with_padded_batches_of_any_length(precision):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    module, tokenizer = (
        getattr(transformers, kind).from_pretrained(name) for kind in ("AutoModel", "AutoTokenizer")
    )
    example = tokenizer(TEXTS[1], return_tensors="pt")
    shapes = dict.fromkeys(example, (Dim.DYNAMIC, Dim.DYNAMIC))
    model = wgvk.compile(module, kwargs=example, dynamic_shapes=shapes, precision=precision)
    compiled = wgvk.get_context().compiled_shaders
    batches = [
        tokenizer(texts, padding=True, return_tensors="pt")
        for texts in (TEXTS, TEXTS[:1], [TEXTS[1] * 9, *TEXTS])
    ]
    for batch in [*batches, {key: value[:1, :1] for key, value in example.items()}]:
        check(model, module, batch, 5e-3 if precision else 1e-4)
    assert wgvk.get_context().compiled_shaders == compiled
    with pytest.raises(ValueError, match="512"):
        model(**{key: value[:, :1].expand(1, 513) for key, value in example.items()})
    with pytest.raises(IndexError):
        model(**{**example, "input_ids": example["input_ids"] + 30_000})
