"""LanguageModel: text generation from a GGUF file, a Hugging Face model or a .pte file."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from numbers import Integral
from operator import attrgetter
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np

from wgvk.compiler.passes.precision import check_precision
from wgvk.errors import (
    ArgumentError,
    ArgumentTypeError,
    OutOfMemoryError,
    OutOfRangeError,
    StateError,
)
from wgvk.files import blaming
from wgvk.gpu.context import Context, context_or_default
from wgvk.layout.dtypes import Array
from wgvk.locks import Lock
from wgvk.runtime.prepack import Prepacked
from wgvk.text.completion import Collector, Completion, Limits, Stream
from wgvk.text.sampling import Sampling, check_number
from wgvk.text.session import Session
from wgvk.text.sources import Source, open_source
from wgvk.text.tokenizer import Tokenizer

type Stops = str | Sequence[str | int]
_SHORTEST_BATCH_CACHE = 256


class LanguageModel:
    """A language model on the GPU, with a cache that spares it the start of a repeated prompt.

    Args:
        source: A .gguf file, a Hugging Face folder or hub name, an ExecuTorch language model's
            .pte file, or a causal model of `transformers`.
        tokenizer: A folder, a hub name, a tokenizer.json, a .gguf file or a loaded tokenizer. By
            default the model's own. A model without one takes and gives ids.
        max_length: The most tokens in a prompt and its completion. By default the model's, up to
            4,096. The cache takes memory in proportion.
        precision: "fp16" keeps the cache and any float32 weights as halves. Otherwise all is
            computed in float32. Weights always stay in their own format.
    """

    def __init__(
        self,
        source: Any,
        tokenizer: Any = None,
        max_length: int | None = None,
        precision: str | None = None,
        context: Context | None = None,
    ) -> None:
        check_precision(precision)
        if max_length is not None:
            check_number("max_length", max_length, 2, math.inf, Integral)
        self.context, self._lock = context_or_default(context), Lock()
        self._weights: Prepacked = WeakValueDictionary()
        self._sessions: dict[bool, Session] = {}  # for one sequence, and for the latest batch
        own = None if tokenizer is None else Tokenizer.of(tokenizer)
        opened = open_source(source, max_length and int(max_length), precision, self.context)
        self._source: Source | None = opened
        with blaming(str(source)) if isinstance(source, str | os.PathLike) else nullcontext():
            self._tokenizer = own or opened.find_tokenizer()
            with self._stating_need():
                self._session(1, opened.max_length)
        self._end_tokens = {
            *opened.end_tokens,
            *(self._tokenizer.end_tokens if self._tokenizer else ()),
        }

    def __repr__(self) -> str:
        if not self._source:
            return "<wgvk.LanguageModel, closed>"
        return f"<wgvk.LanguageModel for {self.max_length} tokens on {self.context.name}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees its memory now."""
        with self._lock:
            self._source, self._sessions = None, {}
            self.context.synchronize()

    @property
    def max_length(self) -> int:
        """The most tokens in a prompt and its completion."""
        return self._opened.max_length

    def tokenize(self, text: str) -> list[int]:
        """The ids of a text, with the special tokens that the model's own tokenizer adds."""
        if not isinstance(text, str):
            raise ArgumentTypeError(f"tokenize takes a str, not {type(text).__name__}")
        return self._text.encode(text)

    def detokenize(self, ids: Sequence[int]) -> str:
        """The text of some ids, without special tokens."""
        return self._text.decode(self._checked(ids))

    def tokenize_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """The prompt for a chat's next answer. Keywords, such as `tools`, go to its template."""
        return self._text.encode_chat(messages, variables)

    def logits(self, ids: Sequence[int]) -> Array:
        """A float32 row for each id: the scores for the token after it."""
        prompt = self._prompt(ids)
        with self._lock, self._stating_need():
            return self._session(1, self.max_length).logits(prompt)

    def generate(
        self,
        prompt: Any,
        max_tokens: int = 256,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        stop: Stops = (),
        repetition_penalty: float | None = None,
    ) -> Any:
        """The Completion of a prompt, which is text or ids. A list of prompts gives a list.

        Args:
            temperature: Divides the logits. At 0, the likeliest token is taken.
            top_k: Draws from only so many of the likeliest tokens, and those that tie with them.
            top_p: Of those, from the fewest that have this share of the probability.
            min_p: Of those, from the ones that have this share of the likeliest one's.
            seed: Makes the draws repeatable.
            stop: Strings or ids that end the completion.
            repetition_penalty: Divides the positive logits, and multiplies the others, of the
                tokens that are in the prompt or the completion already.
        """
        sampling = Sampling(temperature, top_k, top_p, min_p, repetition_penalty, seed)
        given = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        is_batch = isinstance(given, list | tuple) and not any(map(_is_id, given))
        collectors = self._collectors(given if is_batch else [given], max_tokens, stop)
        step = self._batch_size(collectors)
        with self._lock:
            for start in range(0, len(collectors), step):
                for _ in self._run(collectors[start : start + step], start, sampling):
                    pass
        completions = [collector.completion for collector in collectors]
        return completions if is_batch else completions[0]

    def stream(
        self,
        prompt: Any,
        max_tokens: int = 256,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        stop: Stops = (),
        repetition_penalty: float | None = None,
    ) -> Stream:
        """`generate` for one prompt, as pieces of text. None holds half a character."""
        sampling = Sampling(temperature, top_k, top_p, min_p, repetition_penalty, seed)
        _ = self._text
        collectors = self._collectors([prompt], max_tokens, stop)
        return Stream(filter(None, self._run(collectors, 0, sampling)), collectors[0].completion)

    def chat(self, messages: Sequence[Mapping[str, Any]], **settings: Any) -> Completion:
        """The answer to `[{"role": "user", "content": "..."}, ...]`, with `generate`'s settings."""
        completion: Completion = self.generate(self.tokenize_chat(messages), **settings)
        return completion

    def _run(self, collectors: list[Collector], first: int, sampling: Sampling) -> Iterator[str]:
        """Yields after each step the new text of the first unfinished sequence."""
        if not (steps := max(collector.most for collector in collectors)):
            return
        batch, length = _power_of_two(len(collectors)), self.max_length
        if batch > 1:
            needed = max(len(x.prompt) + x.most for x in collectors)
            length = min(length, _power_of_two(max(needed, _SHORTEST_BATCH_CACHE)))
        prompts = [x.prompt for x in collectors] + [[0]] * (batch - len(collectors))
        settings = sampling.settings(range(first, first + batch), steps)
        with self._stating_need():
            for tokens in self._session(batch, length).extend(prompts, settings):
                going = zip(collectors, tokens, strict=False)
                pieces = [x.add(token) for x, token in going if not x.completion.reason]
                yield pieces[0]
                if all(x.completion.reason for x in collectors):
                    return
                _ = self._opened

    def _batch_size(self, collectors: Sequence[Collector]) -> int:
        """Sequences that grow into another rope would take their neighbours with them."""
        source, longest = self._opened, max((len(x.prompt) + x.most for x in collectors), default=0)
        return 1 if longest > (source.long_after or math.inf) else source.largest_batch

    def _session(self, batch: int, length: int) -> Session:
        is_batch, sessions, sizes = batch > 1, self._sessions, attrgetter("batch", "length")
        with self._lock:
            if is_batch in sessions and sizes(sessions[is_batch]) != (batch, length):
                del sessions[is_batch]  # before its successor takes memory
            if is_batch not in sessions:
                sessions[is_batch] = Session(
                    self._opened, batch, length, self.context, self._weights
                )
            return sessions[is_batch]

    def _collectors(self, prompts: Sequence[Any], max_tokens: int, stop: Stops) -> list[Collector]:
        check_number("max_tokens", max_tokens, 0, math.inf, Integral)
        stops: list[Any] = [*stop] if isinstance(stop, list | tuple | set) else [stop]
        strings = [x for x in stops if not _is_id(x) and x is not None]
        if not all(isinstance(x, str) and x for x in strings):
            raise ArgumentError(f"stop takes ids, and strings that are not empty; not {stop!r}")
        ids = {*filter(_is_id, stops), *(x for text in strings for x in self._text.special(text))}
        limits = Limits(int(max_tokens), self.max_length, self._end_tokens, ids, strings)
        return [Collector(self._prompt(prompt), limits, self._tokenizer) for prompt in prompts]

    def _prompt(self, given: Any) -> list[int]:
        ids = self._checked(self.tokenize(given) if isinstance(given, str) else given)
        if not ids:
            raise ArgumentError("the prompt is empty, and the model needs a token to go on from")
        if len(ids) > self.max_length:
            raise ArgumentError(
                f"the prompt has {len(ids):,} tokens, and max_length is {self.max_length:,}"
            )
        return ids

    def _checked(self, given: Any) -> list[int]:
        ids = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(ids, list | tuple | range) or not all(map(_is_id, ids)):
            raise ArgumentTypeError(f"expected text or a flat list of ids, not {given!r:.80}")
        if wrong := [x for x in ids if not 0 <= x < self._opened.vocabulary]:
            raise OutOfRangeError(
                f"there is no token {wrong[0]} in a vocabulary of {self._opened.vocabulary:,}"
            )
        return list(map(int, ids))

    @contextmanager
    def _stating_need(self) -> Iterator[None]:
        try:
            yield
        except MemoryError as error:
            raise OutOfMemoryError(
                f"the model needs about {self._opened.nbytes / 1e9:.2f} GB on the GPU with one "
                f"cache of {self.max_length:,} tokens; try a smaller quantization, max_length or "
                f"batch, or precision='fp16' ({error})"
            ) from None

    @property
    def _opened(self) -> Source:
        if not self._source:
            raise StateError("this model has been closed")
        return self._source

    @property
    def _text(self) -> Tokenizer:
        if not self._tokenizer:
            raise ArgumentError("this model has no tokenizer; give it one, or use ids")
        return self._tokenizer


def _is_id(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
