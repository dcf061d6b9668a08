"""Tokenizer: text to ids and back, with a model's chat template and its tokens that end a turn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wgvk.decoder.description import Settings
from wgvk.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from wgvk.files import blaming, map_file
from wgvk.gguf.container import is_gguf, read_container
from wgvk.hub.folder import TOKENIZER_FILES, find, read_json, text_library
from wgvk.text.chat import render_chat
from wgvk.trees import leaves

if TYPE_CHECKING:
    import tokenizers

# Many GGUF files name only one of their model's ends.
_USUAL_ENDS = "<|eot_id|> <|eom_id|> <|end_of_text|> <|im_end|> <|endoftext|> <|end|> <end_of_turn>"
_CONTEXT_TOKENS = 6  # a token's text can depend on those before it


@dataclass
class Tokenizer:
    """A model's tokenizer. `names` has special tokens as chat templates know them: "bos_token"."""

    backend: tokenizers.Tokenizer
    template: str | None = None
    names: Mapping[str, str] = field(default_factory=dict)
    end_tokens: Sequence[int] = ()

    def __post_init__(self) -> None:
        self.backend.no_padding()
        self.backend.no_truncation()
        end = self.backend.token_to_id(self.names.get("eos_token", ""))
        self.end_tokens = [*self.end_tokens, *leaves(end, int)]

    @classmethod
    def of(cls, given: Any) -> Tokenizer:
        """From a path or a hub name, or a tokenizer of `transformers` or of `tokenizers`."""
        if hasattr(backend := getattr(given, "backend_tokenizer", given), "to_str"):
            template = _default_template(getattr(given, "chat_template", None))
            names = _token_names(getattr(given, "special_tokens_map", {}))
            return cls(
                text_library("tokenizers").Tokenizer.from_str(backend.to_str()), template, names
            )
        if not isinstance(given, str | PathLike):
            raise ArgumentTypeError(
                f"tokenizer must be a path, a hub name or a tokenizer, not {type(given).__name__}"
            )
        path = find(given, *TOKENIZER_FILES)
        with blaming(str(given)):
            if path.is_dir():
                return cls.of_folder(path)
            if not is_gguf(map_file(path)):
                return cls.of_folder(path.parent, path.name)
            if tokenizer := cls.of_gguf(read_container(str(path)).settings):
                return tokenizer
            raise ArgumentError("it has no vocabulary")

    @classmethod
    def of_folder(cls, folder: Path, file: str = "tokenizer.json") -> Tokenizer:
        backend = text_library("tokenizers").Tokenizer.from_buffer(
            map_file(folder / file).tobytes()
        )
        config = read_json(folder / "tokenizer_config.json") | read_json(
            folder / "chat_template.json"
        )
        template = _default_template(config.get("chat_template"))
        if (own := folder / "chat_template.jinja").exists():
            template = own.read_text("utf-8-sig")
        return cls(backend, template, _token_names(config), end_tokens_in(folder))

    @classmethod
    def of_gguf(cls, values: Mapping[str, Any]) -> Tokenizer | None:
        settings = Settings(values)
        if settings.get("tokenizer.ggml.model", "none") in ("none", "no_vocab"):
            return None
        text_library("tokenizers")
        from wgvk.gguf.vocabulary import build_tokenizer

        backend, tokens = build_tokenizer(settings), settings.get("tokenizer.ggml.tokens")
        ids = {
            x: settings.get(f"tokenizer.ggml.{x}_token_id") for x in ("bos", "eos", "eot", "eom")
        }
        names = {f"{name}_token": tokens[x] for name, x in ids.items() if x is not None}
        added = backend.get_added_tokens_decoder().items()
        ends = [x for x, token in added if token.content in _USUAL_ENDS.split()]
        ends += leaves([ids["eot"], ids["eom"]], int)
        return cls(backend, settings.get("tokenizer.chat_template"), names, ends)

    def encode(self, text: str, adds_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError(f"the text is not valid Unicode: {error}") from None
        return list(self.backend.encode(text, add_special_tokens=adds_special_tokens).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(list(ids)))

    def special(self, text: str) -> list[int]:
        """The id of the special token that is spelled so, if there is one."""
        return [x for x in leaves(self.backend.token_to_id(text), int) if not self.decode([x])]

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> list[int]:
        """The ids of a conversation, up to where the assistant's answer begins."""
        if not self.template:
            raise UnsupportedError("this model has no chat template; use generate()")
        given = {**self.names, "add_generation_prompt": True, **variables}
        return self.encode(render_chat(self.template, messages, given), adds_special_tokens=False)


class TextStream:
    """Turns tokens that follow a prompt into text, and holds back a character until it is whole."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        self._begin(prompt)

    def add(self, *tokens: int) -> str:
        """The new text. With no token, whatever has been held back."""
        self._ids += tokens
        text = self._decode(self._ids)
        if tokens and text.endswith("\ufffd"):
            return ""
        piece = text[len(self._known) :]
        self._begin(self._ids)
        return piece

    def _begin(self, before: Sequence[int]) -> None:
        """From a few tokens before, which must not start inside a character."""
        for start in range(max(len(before) - _CONTEXT_TOKENS, 0), len(before) + 1):
            self._ids = list(before[start:])
            self._known = self._decode(self._ids)
            if "\ufffd" not in self._known:
                break


def end_tokens_in(folder: Path) -> list[int]:
    """As a folder's configurations give them."""
    configs = [read_json(folder / name) for name in ("generation_config.json", "config.json")]
    return list(leaves([config.get("eos_token_id") for config in configs], int))


def _default_template(given: Any) -> str | None:
    """A model may have several, by name."""
    named = {x["name"]: x["template"] for x in given} if isinstance(given, list) else given
    return named.get("default") if isinstance(named, dict) else named


def _token_names(config: Mapping[str, Any]) -> dict[str, str]:
    tokens = {
        name: x["content"] if isinstance(x, dict) else x
        for name, x in config.items()
        if name.endswith("_token")
    }
    return {name: token for name, token in tokens.items() if isinstance(token, str)}
