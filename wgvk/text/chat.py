"""Renders a chat template. It comes from a model's file, so it runs in a process with limits."""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from wgvk.errors import ArgumentError, ArgumentTypeError, FileError

_MOST_SECONDS = 5
_MOST_ADDED_CHARACTERS = 1 << 20


def render_chat(
    template: str, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
) -> str:
    is_list = isinstance(messages, list | tuple) and bool(messages)
    if not is_list or not all(isinstance(x, Mapping) and "role" in x for x in messages):
        raise ArgumentTypeError('a chat is a list of messages: [{"role": "user", "content": "Hi"}]')
    try:
        given = json.dumps({**variables, "messages": list(map(dict, messages))})
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"a chat can hold only what JSON can: {error}") from None
    job = json.dumps([template, given, 8 * len(given) + _MOST_ADDED_CHARACTERS, sys.path])
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("chat_sandbox.py"))]
    try:
        done = subprocess.run(
            command, input=job.encode(), capture_output=True, timeout=_MOST_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise FileError(f"the model's chat template takes over {_MOST_SECONDS} seconds") from None
    kind, text = json.loads(done.stdout) if done.returncode == 0 else ("failure", "it has crashed")
    if kind == "refusal":
        raise ArgumentError(f"the model's chat template refuses these messages: {text}")
    if kind == "failure":
        raise FileError(f"the model's chat template cannot be rendered: {text}")
    return str(text)
