"""Continue a text with a language model."""

import argparse
import sys

from wgvk.cli import text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text.add_arguments(parser, max_tokens=256)
    parser.add_argument("prompt", metavar="PROMPT", help="the text, or - to read it from stdin")


def run(arguments: argparse.Namespace) -> None:
    prompt = (
        sys.stdin.read().removeprefix("\ufeff") if arguments.prompt == "-" else arguments.prompt
    )
    llm = text.load(arguments)
    text.print_completion(llm, llm.tokenize(prompt), arguments)
