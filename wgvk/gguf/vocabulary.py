"""Builds a tokenizer from the vocabulary in a GGUF file."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing

from wgvk.decoder.description import Settings
from wgvk.errors import FileError

_SPACE = "\u2581"  # SentencePiece's
_LONGEST_TOKEN = 1024
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"


class _Splitting(NamedTuple):
    """How text is cut into words before their bytes are merged."""

    patterns: Sequence[str]
    takes_whole_words: bool = False  # one that is a token is not merged up from bytes
    adds_bos: bool = False  # unless the file says otherwise


_LLAMA3 = _Splitting([rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"], True, True)
_QWEN2 = _Splitting([rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"])
_SPLITTINGS = {
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe", "falcon3"), _LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
    **dict.fromkeys(("smaug-bpe", "dbrx"), _Splitting(_LLAMA3.patterns)),
    "gpt-2": _Splitting([_GPT2]),
    "smollm": _Splitting([r"\p{N}", _GPT2]),
    "tekken": _Splitting([rf"{_CASED_WORDS}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"], True, True),
}


class _Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


def build_tokenizer(settings: Settings) -> Tokenizer:
    """`settings` are the whole file's."""
    is_bytes = settings.choice("tokenizer.ggml.model", ["gpt2", "llama"]) == "gpt2"
    tokens: list[str] = settings.get("tokenizer.ggml.tokens")
    if max(map(len, tokens)) > _LONGEST_TOKEN:
        raise FileError(f"a token of its vocabulary has over {_LONGEST_TOKEN} characters")
    kinds = list(map(int, settings.get("tokenizer.ggml.token_type", [_Kind.NORMAL] * len(tokens))))
    vocabulary = {token: number for number, token in enumerate(tokens)}
    if is_bytes:
        splitting = _SPLITTINGS[settings.choice("tokenizer.ggml.pre", _SPLITTINGS)]
        tokenizer, adds_bos = _byte_pairs(settings, vocabulary, splitting), splitting.adds_bos
    else:
        tokenizer, adds_bos = _sentence_pieces(settings, vocabulary, kinds), True

    # Phi-3's tokens for roles swallow the whitespace after them.
    strips = settings.get("general.architecture") == "phi3" and not is_bytes
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
                normalized=False,
                special=kind != _Kind.USER_DEFINED,
            )
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in (_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED)
        ]
    )
    added = {
        end: settings.get(f"tokenizer.ggml.{end}_token_id")
        for end, default in (("bos", adds_bos), ("eos", False))
        if settings.get(f"tokenizer.ggml.add_{end}_token", default)
    }
    template = [part for part in ("bos", "$A", "eos") if part == "$A" or part in added]
    tokenizer.post_processor = TemplateProcessing(template, special_tokens=list(added.items()))
    return tokenizer


def _byte_pairs(settings: Settings, vocabulary: dict[str, int], splitting: _Splitting) -> Tokenizer:
    merges = [merge.partition(" ")[::2] for merge in settings.get("tokenizer.ggml.merges")]
    if any(not {left, right, left + right} <= vocabulary.keys() for left, right in merges):
        raise FileError("its vocabulary lacks tokens that its merges need")
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.takes_whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentence_pieces(settings: Settings, vocabulary: dict[str, int], kinds: list[int]) -> Tokenizer:
    """SentencePiece joins the neighbours that give the token with the highest score."""
    scores = settings.get("tokenizer.ggml.scores").tolist()
    pieces = (token for token, number in vocabulary.items() if kinds[number] == _Kind.NORMAL)
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(pieces, key=lambda token: -scores[vocabulary[token]])
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    has_prefix = bool(settings.get("tokenizer.ggml.add_space_prefix", True))
    prefix = [normalizers.Prepend(_SPACE)] * has_prefix
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    joining = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*joining, decoders.Strip(" ", int(has_prefix), 0)])
    return tokenizer
