"""Generates text with a pretrained language model, whose KV cache stays on the GPU.

Usage: python generate.py [--weights fp32|fp16|int4] [--tokens N] [PROMPT]

It needs torch and transformers, and torchao for 4-bit weights.
"""

import argparse
import inspect
import time

import numpy as np
import torch
import transformers

import wgvk

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Decoder(torch.nn.Module):
    """A Hugging Face Llama with a cache of fixed length. A call gives the next token's logits."""

    def __init__(self, llama, length):
        super().__init__()
        self.llama, self.length, config = llama, length, llama.config
        sizes = (1, config.num_key_value_heads, length, config.head_dim)
        for layer in range(config.num_hidden_layers):
            for kind in "kv":
                self.register_buffer(f"{kind}{layer}", torch.zeros(sizes, dtype=llama.dtype))

    def forward(self, ids, positions):
        decoder = self

        class Cache:
            def update(self, key, value, layer, *_, **__):
                return [
                    decoder.get_buffer(f"{kind}{layer}").index_copy_(2, positions, rows)
                    for kind, rows in zip("kv", (key, value), strict=True)
                ]

        mask = torch.arange(self.length, device=ids.device) <= positions[:, None]
        inputs = {"attention_mask": mask[None, None], "position_ids": positions[None]}
        is_renamed = "cache" in inspect.signature(self.llama.forward).parameters
        inputs["cache" if is_renamed else "past_key_values"] = Cache()
        return self.llama(ids, **inputs, logits_to_keep=1).logits[0, 0]


def quantize(llama):
    """Gives the linear layers and the embedding 4-bit weights, in place."""
    from torchao.quantization import IntxWeightOnlyConfig, MappingType, PerGroup, quantize_

    config = IntxWeightOnlyConfig(torch.int4, PerGroup(32), mapping_type=MappingType.ASYMMETRIC)
    quantize_(llama, config)
    if llama.config.tie_word_embeddings:
        llama.get_input_embeddings().weight = llama.lm_head.weight


def export(decoder):
    """One program serves the prompt and each later token."""
    count = torch.export.Dim("count", max=decoder.length - 1)
    example = torch.zeros(1, 3, dtype=torch.int64), torch.arange(3)
    with torch.no_grad():
        return torch.export.export(decoder.eval(), example, dynamic_shapes=({1: count}, {0: count}))


def generate(model, prompt, count):
    """Yields the likeliest token, `count` times. A new prompt overwrites the cache as it goes."""
    ids, start = np.array(prompt, np.int64), 0
    for _ in range(count):
        logits = model(ids[None], np.arange(start, start + len(ids)))
        start, ids = start + len(ids), logits.argmax(keepdims=True)
        yield ids.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--weights", choices=["fp32", "fp16", "int4"], default="fp16")
    parser.add_argument("--tokens", type=int, default=100, help="the most to generate")
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    llama = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
    chat = [{"role": "user", "content": arguments.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    if arguments.weights == "int4":
        quantize(llama)
    exported = export(Decoder(llama, len(prompt) + arguments.tokens))
    model = wgvk.compile(exported, precision=None if arguments.weights == "fp32" else "fp16")

    streamer, times = transformers.TextStreamer(tokenizer, skip_special_tokens=True), []
    for token in generate(model, prompt, arguments.tokens):
        times.append(time.perf_counter())
        if token == tokenizer.eos_token_id:
            break
        streamer.put(np.array([token]))
    streamer.end()
    if len(times) > 1:
        print(f"{1 / np.median(np.diff(times)):.0f} tokens/s on {wgvk.get_context().name}")


if __name__ == "__main__":
    main()
