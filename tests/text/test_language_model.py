import io
import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch

import wgvk
from tests.support import get_test_context, relative_error
from tests.text.tiny import TOKENS, greedy, logits_of, some_ids, tiny_model, write_gguf
from wgvk.cli.main import main
from wgvk.text import sources
from wgvk.text.session import Session
from wgvk.text.tokenizer import TextStream

llama = cache(tiny_model)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("text") / "tiny.gguf", llama())


@pytest.fixture(scope="module")
def llm(path):
    """It takes prompts in several chunks."""
    opened = sources.open_source

    def open_source(*args):
        return sources.replace(opened(*args), chunk=16)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("wgvk.text.language_model.open_source", open_source)
        return wgvk.LanguageModel(path, context=get_test_context())


@pytest.fixture
def computed(monkeypatch):
    """How many tokens each run takes."""
    counts, start = [], Session._start

    def counting(session, kind, ids, *rest):
        counts.append(ids.size)
        return start(session, kind, ids, *rest)

    monkeypatch.setattr(Session, "_start", counting)
    return counts


@pytest.mark.parametrize("count", [1, 2, 17, 18, 50])
def test_prompts_of_any_length(llm, count):
    ids = some_ids(count, count)
    assert llm.generate(np.array(ids), 5).tokens == greedy(llama(), ids, 5)
    assert relative_error(llm.logits(ids), logits_of(llama(), ids)) < 1e-5


def test_a_batch_gives_each_prompt_its_own_tokens(llm, computed):
    prompts = [some_ids(count, count) for count in (3, 1, 60)]
    done = llm.generate(prompts, 6)
    assert [x.tokens for x in done] == [greedy(llama(), x, min(6, 64 - len(x))) for x in prompts]
    assert [x.reason for x in done] == ["max_tokens", "max_tokens", "context"]
    assert computed[-6:] == [4] * 6
    assert llm.generate([]) == []


def test_a_repeated_start_is_not_computed_again(llm, computed):
    first = some_ids(30, 9)
    second = first + llm.generate(first, 4).tokens + [5, 6, 7]
    computed.clear()
    assert llm.generate(second, 2).tokens == greedy(llama(), second, 2)
    assert computed == [3, 1, 1]
    assert llm.generate([*first[:9], 1, 2], 2).tokens == greedy(llama(), [*first[:9], 1, 2], 2)


def test_seeds(llm):
    def draw(seed, prompt="hello", **settings):
        return llm.generate(prompt, 12, temperature=2, seed=seed, **settings)

    assert draw(1) == draw(1) != draw(2)
    assert draw(None) != draw(None)
    assert draw(3, top_k=1) == llm.generate("hello", 12)
    one, other = draw(1, ["hello"] * 2)
    assert one == draw(1) != other


def test_the_repetition_penalty_is_that_of_transformers(llm):
    ids = some_ids(20)
    want = llama().generate(
        torch.tensor([ids]), max_new_tokens=25, repetition_penalty=3.0, eos_token_id=263
    )
    assert llm.generate(ids, 25, repetition_penalty=3).tokens == want[0, 20:].tolist()
    assert llm.generate(ids, 9).tokens == greedy(llama(), ids, 9) != want[0, 20:29].tolist()


def test_text_and_stops(llm):
    assert llm.tokenize("hello hello12</s>") == [
        262,
        *map(TOKENS.index, ["hello", "Ġhello", "12", "</s>"]),
    ]
    whole = llm.generate("hello", 30)
    assert "".join(llm.stream("hello", 30)) == whole.text == llm.detokenize(whole.tokens)
    stop = whole.text[12:15]
    stream = llm.stream("hello", 30, stop=[stop, "never"])
    assert "".join(stream) == whole.text.partition(stop)[0]
    assert stream.completion.reason == "stop"
    assert llm.generate("hello", stop=whole.tokens[0]).tokens == whole.tokens[:1]
    assert llm.generate("hello", 0).tokens == []


def test_a_piece_never_holds_half_a_character(llm):
    ids = llm.tokenize("a\N{SNOWMAN}\N{ROCKET}é b")
    stream = TextStream(llm._tokenizer, ids[:2])
    assert [*filter(None, map(stream.add, ids[2:]))] == [*"\N{SNOWMAN}\N{ROCKET}é b"]


def test_streams_and_threads_take_turns(llm):
    prompts = ["hello", "other", "hello 12"]
    want = [llm.generate(prompt, 10).text for prompt in prompts]
    turns = itertools.zip_longest(*(llm.stream(prompt, 10) for prompt in prompts), fillvalue="")
    assert ["".join(pieces) for pieces in zip(*turns, strict=True)] == want
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: llm.generate(prompt, 10).text, prompts)) == want


@pytest.mark.parametrize("runs", [1, 2, 5])
def test_ctrl_c_leaves_it_usable(llm, runs, monkeypatch):
    ids, start, calls = some_ids(30, runs), Session._start, itertools.count(1)

    def interrupted(*args):
        finish = start(*args)
        if next(calls) == runs:
            raise KeyboardInterrupt
        return finish

    monkeypatch.setattr(Session, "_start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(ids, 8)
    assert llm.generate(ids, 8).tokens == greedy(llama(), ids, 8)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"prompt": some_ids(65)}, "65 tokens, and max_length is 64"),
        ({"prompt": [264]}, "no token 264"),
        ({"prompt": [-1]}, "no token -1"),
        ({"prompt": [[]]}, "prompt is empty"),
        ({"prompt": [1, "a"]}, "flat list of ids"),
        ({"prompt": "\ud800"}, "not valid Unicode"),
        ({"prompt": "a", "temperature": float("nan")}, "temperature must be"),
        ({"prompt": "a", "top_k": 0.5}, "top_k must be an integer"),
        ({"prompt": "a", "stop": ""}, "not empty"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_arguments(llm, arguments, complaint):
    with pytest.raises(wgvk.Error, match=complaint):
        llm.generate(**arguments)


def test_a_model_that_does_not_fit_says_what_it_needs(path, monkeypatch):
    def refuse(*_):
        raise wgvk.errors.OutOfMemoryError("no room")

    monkeypatch.setattr("wgvk.runtime.prepack.Prepack._upload", refuse)
    with pytest.raises(MemoryError, match=r"needs about 0\.00 GB"):
        wgvk.LanguageModel(path)


def test_the_commands(llm, path, capsys, monkeypatch):
    def shown(text):
        return wgvk.terminal.printable(text) + "\n"

    assert main(["generate", str(path), "hello", "--max-tokens", "99"]) == 0
    out, err = capsys.readouterr()
    assert out == shown(llm.generate("hello").text)
    assert "tokens/s" in err
    assert "context of 64 tokens is full" in err

    monkeypatch.setattr("sys.stdin", io.StringIO("a\n\nb\n/new\nb\n"))
    assert main(["chat", str(path), "--max-tokens", "2"]) == 0
    a, b = ({"role": "user", "content": text} for text in "ab")
    first = llm.chat([a], max_tokens=2).text
    later = [
        llm.chat(x, max_tokens=2).text
        for x in ([a, {"role": "assistant", "content": first}, b], [b])
    ]
    assert capsys.readouterr().out == "".join(map(shown, [first, *later]))
