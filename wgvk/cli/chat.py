"""Chat with a language model. Ctrl-C ends an answer, /new starts again, and Ctrl-D leaves."""

import argparse
import contextlib
import sys
from collections.abc import Iterator

from wgvk.cli import text
from wgvk.errors import ArgumentError
from wgvk.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text.add_arguments(parser, max_tokens=2048)
    parser.add_argument("--system", help="a system prompt")


def run(arguments: argparse.Namespace) -> bool:
    llm, succeeded = text.load(arguments), True
    messages = first = [{"role": "system", "content": arguments.system}] * bool(arguments.system)
    llm.tokenize_chat(
        [{"role": "user", "content": "Hello"}]
    )  # a model that cannot chat says so now
    for line in _lines():
        if line == "/new":
            messages = first
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            answer = text.print_completion(llm, llm.tokenize_chat(asked), arguments)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
        except ArgumentError as error:
            print(f"wgvk: {printable(str(error))}; /new starts a new chat", file=sys.stderr)
            succeeded = sys.stdin.isatty()
        else:
            messages = [*asked, {"role": "assistant", "content": answer.text}]
    return succeeded


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):  # Windows' console edits lines itself
            import readline  # noqa: F401
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " * sys.stdin.isatty()).removeprefix("\ufeff").strip():
                yield line
