"""Finds a model's files, on disk or on the Hugging Face hub."""

import importlib
import json
import re
from pathlib import Path
from typing import Any

from wgvk.errors import FileError, MissingFileError, UnsupportedError
from wgvk.files import FilePath, accessing, name_of

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.j*", "*config.json")
MODEL_FILES = ("config.json", "model*.safetensors", "model.safetensors.index.json")
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:/([\w./-]+\.(?:gguf|pte)))?")
_PART = re.compile(r"-\d{5}-of-")


def text_library(name: str) -> Any:
    """Imports one of the libraries of the `text` extra."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UnsupportedError(f"this needs {name}; install wgvk with its extra `text`") from None


def find(source: FilePath, *patterns: str) -> Path:
    """A path that exists, or else a download of "owner/model", or of "owner/model/file.gguf".

    Of a whole repository, it takes the files at the top that match the patterns.
    """
    name = name_of(source)
    path, match = Path(name).expanduser(), _HUB_NAME.fullmatch(name)
    is_file_name = path.suffix in (".gguf", ".pte", ".json") and not (match and match[2])
    if path.exists() or not match or is_file_name or not isinstance(source, str):
        with accessing(name):
            path.stat()
        return path

    huggingface_hub = text_library("huggingface_hub")
    repository, file = match.groups()
    try:
        if file:
            wanted = _PART.sub("-*-of-", file)
            folder = huggingface_hub.snapshot_download(repository, allow_patterns=wanted)
        else:
            folder = huggingface_hub.snapshot_download(
                repository, allow_patterns=list(patterns), ignore_patterns="*/*"
            )
    except Exception as error:  # those of the hub, of its HTTP client and of the disk
        reason = str(error).strip().splitlines()[0]
        raise MissingFileError(
            f"{name!r} is no file or folder, and could not be downloaded from the Hugging Face "
            f"hub: {reason}"
        ) from error
    return find(Path(folder, file or ""))


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, or an empty one if there is no such file."""
    if not path.exists():
        return {}
    with accessing(path):
        text = path.read_bytes()
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise FileError(f"{path.name} holds no JSON object: {error}") from None
