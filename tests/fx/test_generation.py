"""Text generation, as docs/examples/generate.py does it."""

import copy

import pytest
import torch
import transformers

import wgvk
from tests.fx import llama as example
from tests.support import launches, relative_error

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("weights", ["fp32", "fp16", "int4"])
def test_a_small_llama(weights, either_class):
    torch.manual_seed(0)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
    sizes = {"vocab_size": 4001, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**heads, **sizes))
    elements = sum(parameter.numel() for parameter in llama.parameters())
    if weights == "int4":
        pytest.importorskip("torchao")
        example.quantize(llama)
    decoder, precision = example.Decoder(llama, 300), "fp16" if weights == "fp16" else None
    model = wgvk.compile(example.export(decoder), precision=precision, context=either_class)
    compiled, reference = either_class.compiled_shaders, copy.deepcopy(decoder)
    for positions in torch.arange(300).split([5, 1, 1, 291, 1, 1]):
        ids = positions[None] * 77 % 4001
        error = relative_error(model(ids, positions), reference(ids, positions))
        assert error < (2e-3 if precision else 1e-5)
    assert either_class.compiled_shaders == compiled

    # From the first norm on, a step runs no copy. The tied table is there once, and packed.
    step = launches(model, size=1)
    if either_class.traits.is_cpu:  # its products read their left side from memory
        step = [name for name in step if "silu" not in name]
    product = "matmul" if either_class.traits.is_cpu else "gemv"
    expected = {"put", "le+where", "reduce_max", "attention", "rms_norm", product}
    if either_class.traits.buffer_bindings > 8:  # with fewer, kernels have to spill
        assert set(step[step.index("put") :]) <= expected
    resident = sum(memory.nbytes for memory in model.graph.constants.values())
    assert resident / elements < {"fp32": 4.1, "fp16": 2.1, "int4": 0.7}[weights]


@pytest.mark.network
def test_greedy_generation_gives_the_tokens_of_pytorch():
    tokenizer = transformers.AutoTokenizer.from_pretrained(example.REPOSITORY)
    llama = transformers.AutoModelForCausalLM.from_pretrained(
        example.REPOSITORY, dtype=torch.float32
    )
    model = wgvk.compile(example.export(example.Decoder(llama, 64)))
    for text in ("Once upon a time, in a small town by the sea,", "def add(a, b):"):
        ids = tokenizer(text, return_tensors="pt").input_ids
        want = llama.generate(ids, max_new_tokens=16, do_sample=False)[0, ids.shape[1] :].tolist()
        assert len(want) == 16
        assert list(example.generate(model, ids[0].tolist(), 16)) == want
