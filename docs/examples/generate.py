"""Asks a pretrained language model a question.

Usage: python generate.py [--weights fp32|fp16|int4] [--tokens N] [PROMPT]

It needs wgvk's `text` extra. 4-bit weights are made on the spot, with transformers and torchao.
"""

import argparse
import time

import wgvk

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def quantize(llama):
    """Gives the linear layers and the embedding 4-bit weights, in place."""
    import torch
    from torchao.quantization import IntxWeightOnlyConfig, MappingType, PerGroup, quantize_

    config = IntxWeightOnlyConfig(torch.int4, PerGroup(32), mapping_type=MappingType.ASYMMETRIC)
    quantize_(llama, config)
    if llama.config.tie_word_embeddings:
        llama.get_input_embeddings().weight = llama.lm_head.weight


def load(weights):
    if weights != "int4":
        return wgvk.LanguageModel(REPOSITORY, precision=weights)
    import transformers

    llama = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype="float32")
    quantize(llama)
    return wgvk.LanguageModel(llama, max_length=1024, precision="fp16")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--weights", choices=["fp32", "fp16", "int4"], default="fp16")
    parser.add_argument("--tokens", type=int, default=100, help="the most to generate")
    arguments = parser.parse_args()

    llm = load(arguments.weights)
    prompt = llm.tokenize_chat([{"role": "user", "content": arguments.prompt}])
    stream, marks = llm.stream(prompt, max_tokens=arguments.tokens), []
    for piece in stream:
        marks.append((time.perf_counter(), len(stream.completion.tokens)))
        print(piece, end="", flush=True)
    print()
    if len(marks) > 1:
        seconds, tokens = (last - first for first, last in zip(marks[0], marks[-1], strict=True))
        print(f"{tokens / seconds:.0f} tokens/s on {llm.context.name}")


if __name__ == "__main__":
    main()
