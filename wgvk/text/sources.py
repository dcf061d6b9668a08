"""Opens each kind of language model as a Source of Programs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from wgvk.compiler.passes import optimise
from wgvk.compiler.program import Program, Value
from wgvk.decoder.description import Decoder
from wgvk.decoder.program import Job, new_caches, write_program
from wgvk.errors import ArgumentError, ArgumentTypeError, FileError, UnsupportedError
from wgvk.files import blaming, map_file
from wgvk.gguf.container import is_gguf, read_container
from wgvk.gguf.importer import describe as describe_gguf
from wgvk.gpu.context import Context
from wgvk.hub.folder import MODEL_FILES, TOKENIZER_FILES, find
from wgvk.hub.importer import describe as describe_folder
from wgvk.layout.symbolic import bounds
from wgvk.loading import ModelFile, load
from wgvk.pte.container import is_pte
from wgvk.pte.idioms import restore_idioms
from wgvk.text.tokenizer import Tokenizer, end_tokens_in
from wgvk.trees import leaves

_DEFAULT_LENGTH = 4096
_CHUNK = 512  # the tokens of a prompt that are computed at once
_LARGEST_BATCH = 32


@dataclass(frozen=True)
class Source:
    """A language model with a cache. Its Programs take ids and positions, and give logits first.

    Attributes:
        programs: For so many sequences of a length, what writes the Programs that share a cache.
        chunk: The most tokens that a run takes.
        long_after: The length from which a sequence needs other Programs, and a new cache.
        nbytes: What its weights and the cache of one sequence take.
        find_tokenizer: Gives the tokenizer that comes with it, if any.
    """

    programs: Callable[[int, int], Callable[[Job], Program]]
    vocabulary: int
    max_length: int
    nbytes: int
    chunk: int = _CHUNK
    largest_batch: int = 1
    long_after: int | None = None
    end_tokens: Sequence[int] = ()
    find_tokenizer: Callable[[], Tokenizer | None] = lambda: None


def open_source(given: Any, length: int | None, precision: str | None, context: Context) -> Source:
    if hasattr(given, "config") and hasattr(given, "named_modules"):
        return _of_transformers(given, length, precision, context)
    if not isinstance(given, str | PathLike):
        raise ArgumentTypeError(
            "a language model is a path, a name on the Hugging Face hub or a transformers model, "
            f"not {type(given).__name__}"
        )
    path = find(given, *MODEL_FILES, *TOKENIZER_FILES)
    with blaming(str(given)):
        if path.is_dir():
            source = _of_decoder(describe_folder(path), length, precision)
            has_tokenizer = (path / "tokenizer.json").exists()
            return replace(
                source,
                end_tokens=end_tokens_in(path),
                find_tokenizer=lambda: Tokenizer.of_folder(path) if has_tokenizer else None,
            )
        if is_gguf(raw := map_file(path)):
            container = read_container(str(path))
            source = _of_decoder(describe_gguf(container), length, precision)
            return replace(source, find_tokenizer=lambda: Tokenizer.of_gguf(container.settings))
        if not is_pte(raw):
            raise FileError("it is no GGUF or .pte file. For a Hugging Face model, name its folder")
    return _of_pte(path, length, precision, context)


def _chosen_length(wanted: int | None, most: int) -> int:
    if wanted and wanted > most:
        raise ArgumentError(f"max_length is {wanted}, and the model's context has {most} tokens")
    return wanted or min(most, _DEFAULT_LENGTH)


def _of_decoder(decoder: Decoder, wanted: int | None, precision: str | None) -> Source:
    length, halves = _chosen_length(wanted, decoder.trained_length), precision == "fp16"

    def programs(batch: int, length: int) -> Callable[[Job], Program]:
        caches = new_caches(decoder, batch * length, halves)
        return lambda job: replace(write_program(decoder, job, caches), precision=precision)

    ropes = [x.rope for x in decoder.layers if x.rope and x.rope.long_frequencies is not None]
    arrays = [
        *(weight.data for weight in decoder.weights.values()),
        *new_caches(decoder, length, halves),
    ]
    return Source(
        programs,
        decoder.vocabulary,
        length,
        nbytes=sum(array.nbytes for array in arrays),
        largest_batch=_LARGEST_BATCH,
        long_after=ropes[0].original_length if ropes else None,
    )


def _of_pte(path: Path, wanted: int | None, precision: str | None, context: Context) -> Source:
    data = [beside] if (beside := path.with_suffix(".ptd")).exists() else []
    file = ModelFile(path, data, as_exported=False)

    def constants(*methods: str) -> list[int]:
        """ExecuTorch describes a language model by methods that take nothing."""
        results = [load(path, x, data, context=context)() for x in methods if x in file.builders]
        return [int(number) for result in results for number in np.ravel(result)]

    with file.blame():
        program = restore_idioms(file.builders["forward"]())
        if [len(x.sizes) for x in program.inputs] not in ([2, 1], [2, 2]) or not program.states:
            raise UnsupportedError(
                f"it takes {program.inputs}, where a language model takes tokens and their "
                "position, and keeps a cache; export it with use_kv_cache"
            )
        program = optimise(program, context, precision or program.precision, keeps_schedules=True)
    stated = constants("get_max_context_len", "get_max_seq_len")
    if (most := stated[0] if stated else wanted) is None:
        raise ArgumentError(f"{file.name!r} does not say how long its cache is; pass max_length")
    length = _chosen_length(wanted or most, most)
    return replace(_of_program(program, length), end_tokens=constants("get_eos_ids", "get_eos_id"))


def _of_transformers(
    model: Any, wanted: int | None, precision: str | None, context: Context
) -> Source:
    from wgvk.fx.causal_lm import import_causal_lm, trained_length

    length = _chosen_length(wanted, trained_length(model) or wanted or _DEFAULT_LENGTH)
    program = optimise(import_causal_lm(model, length, _CHUNK), context, precision or "fp32")
    ends = getattr(model.generation_config or model.config, "eos_token_id", None)

    def find_tokenizer() -> Tokenizer | None:
        with suppress(FileNotFoundError):
            if model.name_or_path:
                return Tokenizer.of_folder(find(model.name_or_path, *TOKENIZER_FILES))
        return None

    source = _of_program(program, length)
    return replace(source, end_tokens=list(leaves(ends, int)), find_tokenizer=find_tokenizer)


def _of_program(program: Program, length: int) -> Source:
    """One Program does all jobs, for one sequence."""
    (fewest, most), logits = bounds(program.inputs[0].sizes[1]), next(leaves(program.result, Value))
    if fewest > 1:
        raise UnsupportedError(f"the model takes at least {fewest} tokens at a time, and not one")
    nbytes = sum(x.nbytes for x in (*program.constants.values(), *program.states.values()))
    chunk = int(min(most, _CHUNK))
    return Source(lambda *_: lambda job: program, int(logits.sizes[-1]), length, nbytes, chunk)
