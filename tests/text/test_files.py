"""GGUF files and chat templates, sound and damaged."""

import sys

import pytest

import wgvk
from tests.support import python, relative_error
from tests.text.tiny import logits_of, some_ids, tiny_model, write_gguf
from wgvk.text.chat import render_chat
from wgvk.text.tokenizer import Tokenizer

CHAT = [{"role": "user", "content": "<b>é</b> {{ 7 * 7 }}"}]


def test_a_split_file(tmp_path):
    model, ids = tiny_model(), some_ids(5)
    write_gguf(tmp_path / "m.gguf", model, split_max_tensors=8)
    first, second, _ = sorted(tmp_path.iterdir())
    assert relative_error(wgvk.LanguageModel(second).logits(ids), logits_of(model, ids)) < 1e-5
    second.unlink()
    with pytest.raises(FileNotFoundError, match=second.name):
        wgvk.LanguageModel(first)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"llama.attention.clamp_kqv": 8.0}, "setting 'attention.clamp_kqv'"),
        ({"llama.rope.scaling.type": "new"}, "rope.scaling.type is 'new'"),
        ({"tokenizer.ggml.pre": "new"}, "tokenizer.ggml.pre is 'new'"),
        ({"tokenizer.ggml.merges": ["x yz"]}, "lacks tokens"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_is_not_understood_is_named(changes, complaint, tmp_path):
    with pytest.raises(wgvk.Error, match=complaint):
        wgvk.LanguageModel(write_gguf(tmp_path / "m.gguf", tiny_model(), changes))


def test_sentence_pieces_join_by_their_scores():
    import numpy as np

    tokens = ["<s>", "<0xC3>", "<0xA9>", "\u2581", "a", "b", "c", "ab", "bc", "\u2581a"]
    settings = {
        "model": "llama",
        "tokens": tokens,
        "token_type": np.array([3, 6, 6, 1, 1, 1, 1, 1, 1, 1]),
        "scores": np.array([0, 0, 0, 0, 0, 0, 0, -2, -1, -3.0]),
        "bos_token_id": 0,
    }
    tokenizer = Tokenizer.of_gguf({f"tokenizer.ggml.{name}": x for name, x in settings.items()})
    ids = tokenizer.encode("abc abé")
    assert [tokens[x] for x in ids] == ["<s>", "\u2581a", "bc", "\u2581", "ab", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(ids) == "abc abé"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="no limits on a process")
def test_a_damaged_header_gives_an_error_or_a_model(tmp_path):
    code = """
        import pathlib, random, resource, signal, sys
        import wgvk

        path, chance = pathlib.Path(sys.argv[1]), random.Random(0)
        whole, refused = path.read_bytes(), 0
        wgvk.LanguageModel(path).generate("a", 1)
        size = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (2 << 30),) * 2)
        numbers = [at + 5 for at in range(700) if whole[at : at + 5].endswith(bytes([5, 0, 0, 0]))]
        for attempt in range(150):
            damaged = bytearray(whole[: chance.randrange(len(whole))] if attempt < 10 else whole)
            at = chance.choice([chance.choice(numbers), chance.randrange(5500)])
            damaged[at : at + 1] = bytes([chance.choice([0, 1, 3, 127, 255])])
            (path := path.with_name(f"{attempt}.gguf")).write_bytes(damaged)
            signal.alarm(30)
            try:
                wgvk.LanguageModel(path).generate("a", 1)
            except wgvk.Error:
                refused += 1
        print(refused)
    """
    done = python(code, write_gguf(tmp_path / "m.gguf", tiny_model()))
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 50


def test_a_template_has_what_transformers_gives_it():
    template = "{% for m in messages %}\n{% generation %}{{ m | tojson }}{% endgeneration %}"
    template += "{% break %}{% endfor %}{{ end }}"
    assert (
        render_chat(template, CHAT, {"end": "."})
        == '{"role": "user", "content": "<b>é</b> {{ 7 * 7 }}"}.'
    )
    with pytest.raises(ValueError, match="refuses these messages: roles must alternate"):
        render_chat("{{ raise_exception('roles must alternate') }}", CHAT, {})


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ 'a' * 10 ** 10 }}",
        "{{ 'a' * 10 ** 7 }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% if %}",
    ],
)
def test_a_template_can_do_only_so_much(template):
    with pytest.raises(wgvk.errors.FileError, match="chat template"):
        render_chat(template, CHAT, {})
