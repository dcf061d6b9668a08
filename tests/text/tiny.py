"""Tiny random language models, as transformers has them and as GGUF files."""

import numpy as np
import pytest
import torch
import transformers
from tokenizers import pre_tokenizers

VOCABULARY = 264
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.3,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}assistant: "
)
MERGES = ["h e", "l l", "he ll", "hell o", "Ġ hello", "1 2"]
TOKENS = [
    *sorted(pre_tokenizers.ByteLevel.alphabet()),
    *(x.replace(" ", "") for x in MERGES),
    "<s>",
    "</s>",
]


def tiny_model(kind="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.3 * torch.randn_like(parameter)
    return model


def some_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, VOCABULARY - 2, count).tolist()


def logits_of(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0].float()


def greedy(model, ids, count):
    """Without a cache."""
    ids = list(ids)
    for _ in range(count):
        ids.append(logits_of(model, ids)[-1].argmax().item())
    return ids[-count:]


def write_gguf(path, llama, changes=None, **options):
    """A Llama with a vocabulary of bytes. `changes` are further settings."""
    gguf = pytest.importorskip("gguf")
    writer, names = (
        gguf.GGUFWriter(path, "llama", **options),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2),
    )
    settings = {
        "llama.block_count": 2,
        "llama.context_length": 64,
        "llama.embedding_length": 32,
        "llama.attention.head_count": 4,
        "llama.attention.head_count_kv": 2,
        "llama.attention.layer_norm_rms_epsilon": 1e-6,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "llama-bpe",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.merges": MERGES,
        "tokenizer.ggml.token_type": [1] * (VOCABULARY - 2) + [3, 3],
        "tokenizer.ggml.bos_token_id": VOCABULARY - 2,
        "tokenizer.ggml.eos_token_id": VOCABULARY - 1,
        "tokenizer.chat_template": TEMPLATE,
    }
    for name, value in (settings | (changes or {})).items():
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in llama.state_dict().items():
        if "q_proj" in name or "k_proj" in name:  # rope's pairs become neighbours
            tensor = tensor.reshape(-1, 2, 4, 32).transpose(1, 2).reshape(tensor.shape)
        writer.add_tensor(names.get_name(name, (".weight",)), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
