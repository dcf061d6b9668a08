"""Turns English speech into text with Whisper, from the waveform on.

Usage: python transcribe.py export FOLDER
       python transcribe.py run FOLDER SPEECH.wav

The first needs torch and transformers. The second needs only wgvk and tokenizers.
"""

import argparse
import json
import wave
from pathlib import Path

import numpy as np

import wgvk

REPOSITORY = "openai/whisper-tiny"
RATE = 16_000
SAMPLES = 30 * RATE  # Whisper always hears this many


def modules(whisper, extractor):
    """What listens to a waveform, and what then gives one token after another."""
    import torch
    from torch.nn.functional import scaled_dot_product_attention as attend

    config, decoder = whisper.config, whisper.model.decoder
    heads, most = config.decoder_attention_heads, config.max_target_positions

    def split(x):
        return x.unflatten(-1, (heads, -1)).transpose(0, 1)

    def attention(layer, x, keys, values, mask=None):
        mixed = attend(split(layer.q_proj(x)), keys, values, mask)
        return layer.out_proj(mixed.transpose(0, 1).flatten(1))

    class Listener(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.whisper = whisper
            self.register_buffer("window", torch.hann_window(extractor.n_fft))
            self.register_buffer("filters", torch.tensor(extractor.mel_filters.T).float())

        def forward(self, waveform):
            """The keys and values that each layer of the decoder attends to."""
            sizes = extractor.n_fft, extractor.hop_length
            spectrum = torch.stft(waveform, *sizes, window=self.window, return_complex=True)
            levels = (self.filters @ spectrum[:, :-1].abs() ** 2).clamp(min=1e-10).log10()
            features = (torch.maximum(levels, levels.max() - 8) + 4) / 4
            (states,) = whisper.model.encoder(features[None]).last_hidden_state
            layers = (layer.encoder_attn for layer in decoder.layers)
            return [(split(x.k_proj(states)), split(x.v_proj(states))) for x in layers]

    class Writer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.whisper, self.caches = whisper, torch.nn.ModuleList()
            for _ in decoder.layers:
                self.caches.append(cache := torch.nn.Module())
                for name in ("k", "v"):
                    cache.register_buffer(name, split(torch.zeros(most, config.d_model)).clone())

        def forward(self, token, position, heard):
            """The scores of the next token."""
            x = decoder.embed_tokens(token) + decoder.embed_positions.weight[position]
            is_past = torch.arange(most, device=x.device) <= position[:, None]
            for layer, cache, sound in zip(decoder.layers, self.caches, heard, strict=True):
                own, normed = layer.self_attn, layer.self_attn_layer_norm(x)
                cache.k.index_copy_(1, position, split(own.k_proj(normed)))
                cache.v.index_copy_(1, position, split(own.v_proj(normed)))
                x = x + attention(own, normed, cache.k, cache.v, is_past)
                x = x + attention(layer.encoder_attn, layer.encoder_attn_layer_norm(x), *sound)
                x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
            return whisper.proj_out(decoder.layer_norm(x))[0]

    return Listener().eval(), Writer().eval()


def save_models(folder, whisper, extractor):
    import torch

    listener, writer = modules(whisper, extractor)
    silence, zero = torch.zeros(SAMPLES), torch.tensor([0])
    with torch.no_grad():
        heard = listener(silence)
    wgvk.compile(listener, (silence,)).save(folder / "listener.wgvk")
    wgvk.compile(writer, (zero, zero, heard)).save(folder / "writer.wgvk")


def export(folder):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    whisper = WhisperForConditionalGeneration.from_pretrained(REPOSITORY)
    processor = WhisperProcessor.from_pretrained(REPOSITORY)
    folder.mkdir(parents=True, exist_ok=True)
    save_models(folder, whisper, processor.feature_extractor)

    processor.tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    rules = whisper.generation_config
    task = rules.lang_to_id["<|en|>"], rules.task_to_id["transcribe"], rules.no_timestamps_token_id
    settings = {
        "prompt": [rules.decoder_start_token_id, *task],
        "end": rules.eos_token_id,
        "never": rules.suppress_tokens,
        "never_first": rules.begin_suppress_tokens,
        "most_tokens": whisper.config.max_target_positions,
    }
    (folder / "settings.json").write_text(json.dumps(settings))


def read_wav(path):
    """One channel of floats at Whisper's rate."""
    with wave.open(str(path)) as file:
        if file.getsampwidth() != 2 or not file.getnframes():
            raise SystemExit(f"{path} must hold 16-bit samples")
        frames = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        mono = frames.reshape(-1, file.getnchannels()).mean(1) / 32768
        count = max(round(len(mono) * RATE / file.getframerate()), 1)
    return np.fft.irfft(np.fft.rfft(mono, norm="forward"), count, norm="forward").astype("float32")


def tokens_of(clip, listener, writer, settings):
    """The likeliest token, again and again, for up to 30 seconds."""
    clip = np.pad(clip, (0, SAMPLES - len(clip)))
    heard = listener(wgvk.to_vulkan(clip, wgvk.StorageType.BUFFER))  # it stays on the GPU
    tokens, first = list(settings["prompt"]), len(settings["prompt"])
    for position in range(settings["most_tokens"] - 1):
        scores = writer(np.array([tokens[position]]), np.array([position]), heard)
        if position + 1 < first:
            continue
        scores = wgvk.from_vulkan(scores)
        scores[settings["never"] + settings["never_first"] * (position + 1 == first)] = -np.inf
        if (token := int(scores.argmax())) == settings["end"]:
            break
        tokens.append(token)
    return tokens[first:]


def transcribe(folder, waveform):
    """Yields the text of each 30 seconds."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "settings.json").read_text())
    listener, writer = wgvk.load(folder / "listener.wgvk"), wgvk.load(folder / "writer.wgvk")
    for start in range(0, len(waveform), SAMPLES):
        tokens = tokens_of(waveform[start : start + SAMPLES], listener, writer, settings)
        yield tokenizer.decode(tokens).strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("export").add_argument("folder", type=Path)
    run = commands.add_parser("run")
    run.add_argument("folder", type=Path)
    run.add_argument("speech", type=Path)
    options = parser.parse_args()
    if options.command == "export":
        return export(options.folder)
    for text in transcribe(options.folder, read_wav(options.speech)):
        print(text)


if __name__ == "__main__":
    main()
