"""Completion: the tokens that a model has added to a prompt, and why it has stopped."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from wgvk.text.tokenizer import TextStream, Tokenizer


@dataclass
class Completion:
    """What is new after a prompt. It prints as its text.

    Attributes:
        text: Without special tokens, and cut before a stop string. None without a tokenizer.
        tokens: The ids, with the one that ended it.
        reason: "end" for the model's own end, "stop" for one of the caller's, "max_tokens", or
            "context" if `max_length` was reached. None while it goes on.
    """

    text: str | None
    tokens: list[int] = field(default_factory=list)
    reason: str | None = None

    def __str__(self) -> str:
        return str(self.tokens) if self.text is None else self.text


class Stream:
    """An iterator over pieces of text. `completion` holds what has come so far."""

    def __init__(self, pieces: Iterator[str], completion: Completion) -> None:
        self._pieces, self.completion = pieces, completion

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        return next(self._pieces)


@dataclass(frozen=True)
class Limits:
    """What ends a completion."""

    max_tokens: int
    max_length: int
    end_tokens: Collection[int]
    stop_tokens: Collection[int]
    stop_strings: Sequence[str]


class Collector:
    """Builds the Completion of one prompt, token by token."""

    def __init__(self, prompt: Sequence[int], limits: Limits, tokenizer: Tokenizer | None) -> None:
        self.prompt, self._limits = prompt, limits
        self.most = min(limits.max_tokens, limits.max_length - len(prompt))
        self.completion = Completion("" if tokenizer else None, reason=self._limit_at(0))
        self._text, self._held = tokenizer and TextStream(tokenizer, prompt), ""

    def add(self, token: int) -> str:
        """Returns the text that is now sure. What may begin a stop string is held back."""
        done, limits = self.completion, self._limits
        done.tokens.append(token)
        is_last = token in limits.end_tokens or token in limits.stop_tokens
        ending = "end" if token in limits.end_tokens else "stop"
        done.reason = ending if is_last else self._limit_at(len(done.tokens))
        if not self._text or done.text is None:
            return ""
        text = self._held + ("" if is_last else self._text.add(token))
        text += self._text.add() if done.reason else ""
        sure = len(text)
        if found := [text.find(stop) for stop in limits.stop_strings if stop in text]:
            sure, done.reason = min(found), "stop"
        elif not done.reason:
            starts = range(len(text))
            stops = limits.stop_strings
            sure = next((at for at in starts if any(x.startswith(text[at:]) for x in stops)), sure)
        self._held, done.text = text[sure:], done.text + text[:sure]
        return text[:sure]

    def _limit_at(self, count: int) -> str | None:
        if count < self.most:
            return None
        return "max_tokens" if count == self._limits.max_tokens else "context"
