"""Times whole pipelines beside PyTorch's eager ones in fp32: python -m benchmarks.pipelines

They are docs/examples/detect.py, from a resized photo to its boxes, and transcribe.py, from 30
seconds of waveform to 64 tokens. Both start and end on the host, with seeded random weights at the
sizes of DETR ResNet-50 and Whisper tiny. wgvk runs them from .wgvk files. Each side has a process
of its own, and the exit status says whether their results agree.
"""

import argparse
import multiprocessing
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

import wgvk
from benchmarks.timing import median_ms
from docs.examples import detect, transcribe

TOLERANCE = 1e-3  # of scores and corners, which lie between 0 and 1; other results must be equal
PROMPT, END, TOKENS = [1, 3, 4, 5], 2, 64


def seeded(cls, config):
    """With the usual weights, all queries would give one box, and all steps one token."""
    import torch

    torch.manual_seed(0)
    model = cls(config).eval()
    gains = {"q_proj": 1.5, "k_proj": 1.5, "o_proj": 0.3, "out_proj": 0.3, "fc2": 0.3}
    for name, part in model.named_modules():
        if isinstance(part, torch.nn.Linear):
            part.weight.normal_(0, gains.get(name.rpartition(".")[2], 1) / part.in_features**0.5)
        elif isinstance(part, torch.nn.Embedding):
            part.weight.normal_(0, 2 if "query" in name else 0.3)
    return model


class Detector:
    """Gives the corners, the scores and the classes of what it finds."""

    def __init__(self):
        photo = Image.open(Path(detect.__file__).with_name("cat.jpg"))
        self.pixels = np.array(photo.resize((detect.SIDE, detect.SIDE)))

    def export(self, folder, is_small):
        import torch
        from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

        stages = {"embedding_size": 8, "hidden_sizes": [32] * 4, "depths": [1] * 4}
        layers = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 1}
        backbone = ResNetConfig(out_features=["stage4"], **stages if is_small else {})
        config = DetrConfig(backbone_config=backbone, num_labels=91, **layers if is_small else {})
        detr = seeded(DetrForObjectDetection, config)

        def standardize(layer, dims, spread):
            """Makes a layer's results differ from place to place, as training would have."""
            seen = []
            with layer.register_forward_hook(lambda _, inputs, result: seen.append(result)):
                detect.detector(detr)(torch.from_numpy(self.pixels))
            scale = spread / seen[0].std(dims).mean()
            layer.bias.sub_(seen[0].mean(dims).flatten()).mul_(scale)
            layer.weight.mul_(scale)

        standardize(detr.model.input_projection, (2, 3), 1)
        standardize(detr.class_labels_classifier, 1, 4)
        standardize(detr.bbox_predictor.layers[-1], 1, 0.3)
        detect.export(folder, detr)
        return detr

    def with_wgvk(self, folder):
        model = wgvk.load(folder / "detr.wgvk")
        return {"wgvk": lambda: model(self.pixels)}

    def with_torch(self, detr, device):
        import torch

        module = detect.detector(detr).to(device)

        def run():
            return [x.cpu().numpy() for x in module(torch.from_numpy(self.pixels).to(device))]

        return {"eager": run}


class Whisper:
    """Gives its tokens. The one that would end them is suppressed, so each run is as long."""

    def __init__(self):
        time = np.arange(transcribe.SAMPLES) / transcribe.RATE
        siren = np.sin(2 * np.pi * 700 * time + 200 * np.sin(7 * time))
        self.waveform = (0.3 * siren + np.random.default_rng(0).normal(0, 0.02, len(time))).astype(
            np.float32
        )

    def export(self, folder, is_small):
        from transformers import (
            WhisperConfig,
            WhisperFeatureExtractor,
            WhisperForConditionalGeneration,
        )

        small = {"d_model": 48, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 500}
        config = WhisperConfig(  # whose defaults are Whisper tiny's
            **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], END),
            decoder_start_token_id=PROMPT[0],
            begin_suppress_tokens=None,
            tie_word_embeddings=False,  # or each token's likeliest successor is itself
            **small if is_small else {},
        )
        whisper = seeded(WhisperForConditionalGeneration, config)
        transcribe.save_models(folder, whisper, WhisperFeatureExtractor())
        return whisper

    def with_wgvk(self, folder):
        models = wgvk.load(folder / "listener.wgvk"), wgvk.load(folder / "writer.wgvk")
        settings = {"prompt": PROMPT, "end": END, "never": [END], "never_first": []}
        settings["most_tokens"] = len(PROMPT) + TOKENS
        return {"wgvk": lambda: [transcribe.tokens_of(self.waveform, *models, settings)]}

    def with_torch(self, whisper, device):
        import torch
        from transformers import GenerationMixin, WhisperFeatureExtractor

        extractor, prompt = WhisperFeatureExtractor(), torch.tensor([PROMPT], device=device)
        listener, writer = (x.to(device) for x in transcribe.modules(whisper, extractor))

        def generate():
            features = extractor(
                self.waveform, sampling_rate=transcribe.RATE, return_tensors="pt", device=device
            )
            (tokens,) = GenerationMixin.generate(  # Whisper's own adds rules for long recordings
                whisper,
                features.input_features.to(device),
                decoder_input_ids=prompt,
                max_new_tokens=TOKENS,
                suppress_tokens=[END],
            )
            return [tokens[len(PROMPT) :].tolist()]

        def loop():
            """The example's modules, which spare PyTorch the overhead of `generate`."""
            heard, tokens = listener(torch.from_numpy(self.waveform).to(device)), list(prompt.T)
            for at, position in enumerate(torch.arange(len(PROMPT) + TOKENS - 1, device=device)):
                scores = writer(tokens[at], position[None], heard)
                if at + 1 == len(tokens):
                    scores[END] = -torch.inf
                    tokens.append(scores.argmax()[None])
                    if tokens[-1].item() == END:
                        break
            return [torch.cat(tokens[len(PROMPT) :]).tolist()]

        return {"generate": generate, "eager": loop}


PIPELINES = {"detector": Detector, "whisper": Whisper}


def prepare_torch():
    import torch

    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    return torch


def export(name, folder, is_small):
    prepare_torch().save(PIPELINES[name]().export(folder, is_small), folder / "module.pt")


def time_wgvk(name, folder, timing):
    timed = time_each(PIPELINES[name]().with_wgvk(folder), timing)
    assert "torch" not in sys.modules
    return timed


def time_torch(name, folder, timing, device):
    torch = prepare_torch()
    torch.set_num_threads(1)  # idle threads of PyTorch's would spin beside the measurement
    torch.backends.cudnn.benchmark = True
    module = torch.load(folder / "module.pt", weights_only=False)
    runs = PIPELINES[name]().with_torch(module, device)
    with torch.inference_mode():
        return time_each({f"{device} {label}": run for label, run in runs.items()}, timing)


def time_each(runs, timing):
    return {label: (median_ms(run, *timing), run()) for label, run in runs.items()}


def in_own_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def difference(got, want):
    """The largest, and infinite where sizes differ or nothing was found."""
    pairs = [(np.asarray(x), np.asarray(y)) for x, y in zip(got, want, strict=True)]
    if any(x.shape != y.shape or not y.size for x, y in pairs):
        return np.inf
    return np.max([np.abs(x - y).max() for x, y in pairs])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pipelines", nargs="*", choices=PIPELINES)
    parser.add_argument("--small", action="store_true", help="tiny models, and PyTorch on the CPU")
    arguments = parser.parse_args()
    device, timing = ("cpu", (0, 1)) if arguments.small else ("cuda", (2.0, 7))
    agree = []
    for name in arguments.pipelines or PIPELINES:
        with tempfile.TemporaryDirectory() as root:
            in_own_process(export, name, Path(root), arguments.small)
            ((ours, got),) = in_own_process(time_wgvk, name, Path(root), timing).values()
            counts = f"{len(got[-1])} results, {len(set(got[-1]))} distinct"
            print(f"{name:9} {'wgvk':14} {ours:8.2f} ms, {counts}", flush=True)
            theirs = in_own_process(time_torch, name, Path(root), timing, device)
        for label, (ms, want) in theirs.items():
            agree.append((error := difference(got, want)) <= TOLERANCE)
            verdict = f"differs by {error:.0e}" + ("" if agree[-1] else " WRONG")
            print(
                f"{name:9} {label:14} {ms:8.2f} ms, {ms / ours:.2f}x wgvk's, {verdict}", flush=True
            )
    sys.exit(not all(agree))


if __name__ == "__main__":
    main()
