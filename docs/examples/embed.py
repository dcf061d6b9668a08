"""Embeds sentences as sentence-transformers does, pooling and normalising on the GPU.

Usage: python embed.py [SENTENCE...]
"""

import sys

import torch
from transformers import AutoModel, AutoTokenizer

import wgvk

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
MOST_TOKENS = 256  # what the model was trained to be cut to


class MeanPooled(torch.nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids, attention_mask):
        states = self.encoder(input_ids, attention_mask).last_hidden_state
        return torch.nn.functional.normalize((states * attention_mask[..., None]).sum(1))


def load_embedder(most_sentences=64):
    """A function from a list of sentences to an array with a unit vector for each."""
    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)

    def tokenize(sentences):
        options = {"padding": True, "truncation": True, "max_length": MOST_TOKENS}
        batch = tokenizer(sentences, **options, return_tensors="np")
        return batch["input_ids"], batch["attention_mask"]

    sizes = (
        torch.export.Dim("batch", max=most_sentences),
        torch.export.Dim("tokens", max=MOST_TOKENS),
    )
    example = tokenize(["Kernels are tuned for the example, so it has a typical length."] * 4)
    module = MeanPooled(AutoModel.from_pretrained(REPOSITORY))
    model = wgvk.compile(module, example, dynamic_shapes=(sizes, sizes))
    return lambda sentences: model(*tokenize(sentences))


if __name__ == "__main__":
    sentences = sys.argv[1:] or ["A cat sits on the mat.", "A kitten rests.", "Prices are rising."]
    vectors = load_embedder(max(len(sentences), 4))(sentences)
    for sentence, similarity in zip(sentences, vectors @ vectors[0], strict=True):
        print(f"{similarity:6.3f}  {sentence}")
