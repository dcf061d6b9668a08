"""Whole models to lower. Each builder gives a Case; all but the Llamas download their weights."""

from typing import Any, NamedTuple

import timm
import torch
import transformers
from torch.export import Dim

from tests.fx.llama import Decoder
from tests.support import randn


class Case(NamedTuple):
    """A module in eval mode, what `torch.export.export` takes, and inputs for calls in a row."""

    module: torch.nn.Module
    args: tuple
    dynamic_shapes: Any
    calls: list[tuple]

    def exported(self):
        with torch.no_grad():
            return torch.export.export(self.module, self.args, dynamic_shapes=self.dynamic_shapes)


def _classifier(name, side):
    image = (randn(1, 3, side, side),)
    return Case(timm.create_model(name, pretrained=True).eval(), image, None, [image])


def resnet18(side=224):
    return _classifier("resnet18.a1_in1k", side)


def mobilenet_v3(side=224):
    return _classifier("mobilenetv3_small_100.lamb_in1k", side)


class _Encoder(torch.nn.Module):
    def __init__(self, bert):
        super().__init__()
        self.bert = bert

    def forward(self, ids, mask):
        return self.bert(input_ids=ids, attention_mask=mask).to_tuple()


def minilm():
    """Two sentences, one of them padded, of any length up to 64."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    module = _Encoder(transformers.AutoModel.from_pretrained(name)).eval()
    texts = ["A short one.", "The quick brown fox jumps over the lazy dog, again and again."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    args = batch["input_ids"], batch["attention_mask"]
    shapes = ({1: Dim("length", max=64)},) * 2
    return Case(module, args, shapes, [args, tuple(x[:, :5] for x in args)])


def llama(hidden_size=48, intermediate_size=70, vocab_size=101):
    """Two layers of random weights with a KV cache: a prompt, two tokens, and a second prompt."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        num_attention_heads=6,
        num_key_value_heads=2,
        num_hidden_layers=2,
    )
    decoder, count = Decoder(transformers.LlamaForCausalLM(config), 20).eval(), Dim("count", max=19)
    example = torch.zeros(1, 3, dtype=torch.int64), torch.arange(3)
    calls = [(at[None] * 7 % vocab_size, at) for at in torch.arange(20).split([5, 1, 1, 13])]
    return Case(decoder, example, ({1: count}, {0: count}), calls)


def executorch_llama():
    """One layer of ExecuTorch's own model, with its operators for a cache and random weights."""
    import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401
    from executorch.examples.models.llama import llama_transformer, model_args
    from executorch.examples.models.llama.source_transformation import custom_kv_cache, sdpa

    torch.manual_seed(0)
    sizes = {
        "dim": 64,
        "hidden_dim": 96,
        "vocab_size": 50,
        "max_seq_len": 16,
        "max_context_len": 16,
    }
    config = model_args.ModelArgs(
        n_layers=1, n_heads=4, n_kv_heads=2, use_kv_cache=True, enable_dynamic_shape=True, **sizes
    )
    module = llama_transformer.construct_transformer(config).eval().requires_grad_(False)
    custom_kv_cache.replace_kv_cache_with_custom_kv_cache(module)
    sdpa.replace_sdpa_with_custom_op(module)
    calls = [(at[None] * 3, {"input_pos": at[:1]}) for at in torch.arange(12).split([5, 1, 1, 5])]
    return Case(module, calls[0], ({1: Dim("count", max=15)}, {"input_pos": None}), calls)
