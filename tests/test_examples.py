"""The programs in docs/examples. tests/fx/test_generation.py has more on generate.py."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parent.parent / "docs" / "examples"


def run(name, *arguments, **environment):
    command = [sys.executable, EXAMPLES / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.network
def test_the_demo_recognises_the_cat():
    lines = run("classify.py").splitlines()
    assert all("cat" in line for line in lines[:3]) and " ms on " in lines[5]


@pytest.mark.network
def test_the_embedder_matches_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    from docs.examples import embed

    sentences = ["", "Naïve café owners…", "The quick brown fox jumps over the lazy dog. " * 40]
    reference, embedder = SentenceTransformer(embed.REPOSITORY, device="cpu"), embed.load_embedder()
    for batch in (sentences, sentences[1:2]):
        assert abs(embedder(batch) - reference.encode(batch)).max() < 1e-5


@pytest.mark.network
@pytest.mark.parametrize("weights", ["fp16", "int4"])
def test_the_chat_model_answers(weights):
    assert "Paris" in run("generate.py", "--weights", weights, "--tokens", "16")


def test_ray_actors_score_a_dataset():
    pytest.importorskip("ray")
    printed = run("score_with_ray.py", RAY_USAGE_STATS_ENABLED="0")
    assert float(re.search(r"1000 rows scored, within (\S+) of", printed)[1]) < 1e-5


@pytest.mark.network
def test_the_detector_finds_the_cat_and_then_nothing_without_torch(tmp_path):
    from PIL import Image

    photo, blank, drawn = EXAMPLES / "cat.jpg", tmp_path / "blank.png", tmp_path / "drawn.png"
    assert "\ncat " in run("detect.py", photo, drawn, "--folder", tmp_path)
    assert (255, 0, 0) in [color for _, color in Image.open(drawn).getcolors(1 << 24)]
    Image.new("RGB", (90, 70), "gray").save(blank)
    (tmp_path / "torch.py").write_text("raise ImportError")
    printed = run("detect.py", blank, drawn, "--folder", tmp_path, PYTHONPATH=str(tmp_path))
    assert printed == "0 found\n"


@pytest.mark.network
def test_fine_tuning_resumes_and_ships(tmp_path, takes_long):
    run("finetune.py", tmp_path, "--steps", "6", WGVK_STRICT="1")
    printed = run("finetune.py", tmp_path, "--steps", "16", WGVK_STRICT="1")
    assert "from step 6" in printed
    assert printed.endswith("A goat stood there. animal\nA van stood there. vehicle\n")
