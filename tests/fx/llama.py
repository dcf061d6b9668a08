"""A Llama whose cache is a set of buffers, as a user would write it for `wgvk.compile`."""

import inspect

import numpy as np
import torch

from docs.examples.generate import REPOSITORY, quantize  # noqa: F401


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
