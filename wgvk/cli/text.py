"""What `wgvk chat` and `wgvk generate` share."""

import argparse
import sys
import time
from collections.abc import Sequence

from wgvk.terminal import printable
from wgvk.text.completion import Completion
from wgvk.text.language_model import LanguageModel
from wgvk.text.sampling import Sampling

_SAMPLING = {
    "temperature": (float, "divides the logits; 0, the default, takes the likeliest token"),
    "top_k": (int, "draw from only so many of the likeliest tokens"),
    "top_p": (float, "draw from the fewest that have this share of the probability"),
    "min_p": (float, "draw from those that have this share of the likeliest one's probability"),
    "repetition_penalty": (float, "above 1, makes tokens less likely once they have occurred"),
    "seed": (int, "makes the draws repeatable"),
}


def add_arguments(parser: argparse.ArgumentParser, max_tokens: int) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a .gguf or .pte file, or a Hugging Face folder or hub name"
    )
    parser.add_argument(
        "--tokenizer", help="a tokenizer.json, folder or hub name, if not the model's"
    )
    parser.add_argument("--max-length", type=int, help="the size of the context, in tokens")
    parser.add_argument("--precision", choices=["fp32", "fp16"], help="fp16 halves the cache")
    parser.add_argument("--max-tokens", type=int, default=max_tokens, help=f"default: {max_tokens}")
    for name, (kind, meaning) in _SAMPLING.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, help=meaning)
    parser.add_argument(
        "--stop", action="append", default=[], help="ends the text; may be repeated"
    )
    parser.set_defaults(temperature=0)


def load(arguments: argparse.Namespace) -> LanguageModel:
    Sampling(**{name: getattr(arguments, name) for name in _SAMPLING})  # refused before the wait
    return LanguageModel(
        arguments.model, arguments.tokenizer, arguments.max_length, arguments.precision
    )


def print_completion(
    llm: LanguageModel, prompt: Sequence[int], arguments: argparse.Namespace
) -> Completion:
    """Prints the text as it comes, and then its rate on stderr."""
    settings = {name: getattr(arguments, name) for name in (*_SAMPLING, "max_tokens", "stop")}
    stream, start = llm.stream(prompt, **settings), time.perf_counter()
    done, first = stream.completion, None
    try:
        for piece in stream:
            first = first or (time.perf_counter(), len(done.tokens))
            text = printable(piece).encode(sys.stdout.encoding, "replace")
            print(text.decode(sys.stdout.encoding), end="", flush=True)
    finally:
        print(flush=True)
    report = f"{len(done.tokens)} tokens"
    if first and len(done.tokens) > first[1]:
        rate = (len(done.tokens) - first[1]) / (time.perf_counter() - first[0])
        report += f", {rate:.1f} tokens/s, the first after {first[0] - start:.2f} s"
    report += {
        "context": f"; the context of {llm.max_length} tokens is full (--max-length)",
        "max_tokens": "; stopped by --max-tokens",
    }.get(done.reason or "", "")
    print(f"[{report}]", file=sys.stderr)
    return done
