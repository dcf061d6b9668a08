"""Times text generation at batch 1, beside PyTorch on CUDA: python -m benchmarks.decode

The model has the sizes of SmolLM2-135M and seeded random weights. A token costs one call and an
argmax on the host.
"""

import argparse
import copy
import time

import numpy as np
import torch
import transformers

import wgvk
from benchmarks.timing import relative_error
from docs.examples import generate as example

CACHE, PROMPT, TOKENS = 512, 32, 256


def build_decoder(weights):
    torch.manual_seed(0)
    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
    counts = {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(**sizes, **counts, tie_word_embeddings=True)
    llama = transformers.LlamaForCausalLM(config).eval()
    if weights == "int4":
        example.quantize(llama)
    return example.Decoder(llama, CACHE)


def on_cuda(decoder, dtype, captured):
    """PyTorch as a function on arrays. A step of one token may replay a CUDA graph."""
    decoder = copy.deepcopy(decoder).to("cuda", dtype)
    inputs = torch.zeros(1, 1, dtype=torch.int64).cuda(), torch.zeros(1, dtype=torch.int64).cuda()
    graph = torch.cuda.CUDAGraph()
    decoder(*inputs)
    with torch.cuda.graph(graph):
        logits = decoder(*inputs)

    def step(*arrays):
        if not captured or len(arrays[1]) > 1:
            return decoder(*(torch.from_numpy(x).cuda() for x in arrays)).float().cpu().numpy()
        for tensor, array in zip(inputs, arrays, strict=True):
            tensor.copy_(torch.from_numpy(array))
        graph.replay()
        return logits.float().cpu().numpy()

    return step


def report(label, step, reference, tokens=TOKENS):
    prompt = np.arange(PROMPT) * 1009
    for _ in range(2):
        times, generated = [time.perf_counter()], []
        for token in example.generate(step, prompt, tokens):
            times.append(time.perf_counter())
            generated.append(token)
    ids = np.concatenate([prompt, generated])
    want = reference(torch.from_numpy(ids)[None], torch.arange(len(ids)))
    error = relative_error(step(ids[None, -1:], np.array([len(ids) - 1])), want)
    assert error < 2e-2, f"{label} is wrong by {error}"
    rate, first = (tokens - 1) / (times[-1] - times[1]), 1e3 * (times[1] - times[0])
    print(f"{label:26} {rate:6.0f} tokens/s, prompt {first:6.1f} ms, error {error:.0e}", flush=True)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", nargs="*", default=["fp32", "fp16", "int4"])
    parser.add_argument("--tokens", type=int, default=TOKENS)
    arguments = parser.parse_args()
    print(wgvk.get_context().name)
    for weights in arguments.weights:
        decoder, precision = build_decoder(weights), None if weights == "fp32" else "fp16"
        with wgvk.compile(example.export(decoder), precision=precision) as model:
            report(f"wgvk {weights}", model, decoder, arguments.tokens)
        if torch.cuda.is_available() and weights != "int4":
            for label, captured in (("eager", False), ("graph", True)):
                step = on_cuda(decoder, torch.half if precision else torch.float, captured)
                report(f"PyTorch CUDA {label} {weights}", step, decoder, arguments.tokens)


if __name__ == "__main__":
    main()
