"""docs/examples/transcribe.py."""

import wave

import numpy as np
import pytest

from tests.support import python
from tests.test_examples import EXAMPLES

pytestmark = [pytest.mark.slow, pytest.mark.network]

WITHOUT_TORCH = """
    import runpy, sys
    sys.modules["torch"] = None
    runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def test_whisper_writes_what_transformers_does(tmp_path):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    from docs.examples import transcribe

    time = np.arange(2 * 22050) / 22050
    siren = np.sin(2 * np.pi * 700 * time + 200 * np.sin(7 * time))
    with wave.open(str(sound := tmp_path / "siren.wav"), "w") as file:
        file.setparams((1, 2, 22050, 0, "NONE", ""))
        file.writeframes((siren * 9000).astype("<i2").tobytes())
    transcribe.export(tmp_path)
    done = python(WITHOUT_TORCH, EXAMPLES / "transcribe.py", "run", tmp_path, sound)
    assert done.returncode == 0, done.stderr

    processor = WhisperProcessor.from_pretrained(transcribe.REPOSITORY)
    features = processor(transcribe.read_wav(sound), sampling_rate=16000, return_tensors="pt")
    whisper = WhisperForConditionalGeneration.from_pretrained(transcribe.REPOSITORY)
    (tokens,) = whisper.generate(features.input_features, language="en", task="transcribe")
    want = processor.decode(tokens, skip_special_tokens=True).strip()
    assert want and done.stdout.strip() == want
