"""Times text generation beside llama.cpp, on the same files: python -m benchmarks.decode

The files have seeded random weights. llama.cpp's rows need the `llama-bench` of its Vulkan build
on the PATH. A check compares each model's decoded tokens with the logits of its prompt kernels.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np

import wgvk

# vocabulary, width, feed-forward width, layers, heads, KV heads, and whether the table is tied
SIZES = {
    "135M": (49152, 576, 1536, 30, 9, 3, True),
    "1B": (128256, 2048, 8192, 16, 32, 8, True),
    "8B": (128256, 4096, 14336, 32, 32, 8, False),
}
# Where a block's fp16 factors lie, and values for them that give weights of about 0.02.
FACTORS = {"Q4_0": {0: 4e-3}, "Q4_K": {0: 6.2e-5, 2: 4.6e-4}, "Q6_K": {208: 1.5e-5}}
MODELS = ["135M:F16", "1B:Q4_0", "1B:Q4_K_M", "8B:Q4_K_M"]
TOKENS, PROMPT, DEPTH = 128, 512, 4096


def random_matrix(rng, rows, columns, format):
    if format == "F16":
        return (0.02 * rng.standard_normal((rows, columns), np.float32)).astype(np.float16)
    weights, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
    blocks = rng.integers(0, 256, (rows * columns // weights, nbytes), np.uint8)
    for at, value in FACTORS[format].items():
        blocks[:, at : at + 2] = np.float16([value]).view(np.uint8)
    return blocks.reshape(rows, -1)


def write_model(path, size, quantization, layers=None):
    vocabulary, width, hidden, all_layers, heads, kv_heads, is_tied = SIZES[size]
    layers = layers or all_layers
    writer, rng = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_block_count(layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("none")

    def add(name, rows, columns, is_finer=False):
        format = "Q6_K" if is_finer and quantization != "F16" else quantization.removesuffix("_M")
        kind = gguf.GGMLQuantizationType[format]
        writer.add_tensor(
            f"{name}.weight", random_matrix(rng, rows, columns, format), raw_dtype=kind
        )

    add("token_embd", vocabulary, width, is_tied)
    if not is_tied:
        add("output", vocabulary, width, True)
    norms = ["output_norm"]
    for layer in range(layers):
        is_finer, keys = quantization.endswith("_M") and layer % 2 == 0, width // heads * kv_heads
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
        for name, rows in (("q", width), ("k", keys), ("v", keys), ("output", width)):
            add(f"blk.{layer}.attn_{name}", rows, width, is_finer and name == "v")
        add(f"blk.{layer}.ffn_gate", hidden, width)
        add(f"blk.{layer}.ffn_up", hidden, width)
        add(f"blk.{layer}.ffn_down", width, hidden, is_finer)
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def best_seconds(call):
    times = []
    for attempt in range(4):
        start = time.perf_counter()
        call(attempt)
        times.append(time.perf_counter() - start)
    return min(times[1:])


def time_wgvk(path, batches=()):
    """Tokens a second. At depth, the cache keeps the prompt from the first attempt."""
    with wgvk.LanguageModel(path, max_length=DEPTH + 2 * TOKENS) as llm:
        tokens = llm.generate([1], 8).tokens
        logits = llm.logits([1, *tokens[:-1]])
        assert np.allclose(logits[range(8), tokens], logits.max(1), 1e-3), "the kernels disagree"
        rates = {
            "decode": TOKENS / best_seconds(lambda _: llm.generate([1], TOKENS)),
            "at depth": TOKENS / best_seconds(lambda _: llm.generate(list(range(DEPTH)), TOKENS)),
            "prompt": PROMPT / best_seconds(lambda n: llm.generate([n + 1] * PROMPT, 1)),
        }
        for count in batches:
            seconds = best_seconds(lambda _, count=count: llm.generate([[1]] * count, TOKENS))
            rates[f"{count} sequences"] = count * TOKENS / seconds
    return rates


def time_llama_cpp(path):
    def rate(*arguments, **environment):
        command = [
            "llama-bench",
            "-m",
            path,
            "-ngl",
            99,
            "-fa",
            1,
            "-r",
            3,
            "-o",
            "json",
            *arguments,
        ]
        done = subprocess.run(
            list(map(str, command)), env=os.environ | environment, capture_output=True, check=True
        )
        return max(json.loads(done.stdout)[0]["samples_ts"])

    plain = dict.fromkeys(["GGML_VK_DISABLE_COOPMAT", "GGML_VK_DISABLE_COOPMAT2"], "1")
    return {
        "decode": rate("-p", 0, "-n", TOKENS),
        "at depth": rate("-p", 0, "-n", TOKENS, "-d", DEPTH),
        "prompt": rate("-p", PROMPT, "-n", 0, **plain),
        "prompt on tensor cores": rate("-p", PROMPT, "-n", 0),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    print(wgvk.get_context().name)
    for name in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as folder:
            write_model(path := Path(folder, "model.gguf"), *name.split(":"))
            rows = {"wgvk": time_wgvk(path, (8, 32) if name == "1B:Q4_0" else ())}
            if shutil.which("llama-bench"):
                rows["llama.cpp"] = time_llama_cpp(path)
        for runtime, rates in rows.items():
            cells = " | ".join(f"{label} {rate:,.0f}" for label, rate in rates.items())
            print(f"{name:10} {runtime:10} {cells}", flush=True)


if __name__ == "__main__":
    main()
