"""Describes the decoder in a GGUF file."""

import math
from typing import Any

from wgvk.decoder.description import Decoder, Layer, Settings, Weight, split_fused_projections
from wgvk.decoder.rope import Rope, yarn_magnitude
from wgvk.errors import FileError
from wgvk.gguf.container import Container

# Mistral, Mixtral, and SmolLM before its third version are "llama".
_ARCHITECTURES = ("llama", "qwen2", "qwen2moe", "qwen3", "qwen3moe", "gemma3", "phi3", "smollm3")
# The tensors' sizes say as much, or these do not change the results.
_IMPLIED = """vocab_size feed_forward_length expert_count expert_feed_forward_length
    expert_shared_feed_forward_length rope.scaling.finetuned"""
_GEMMA_27B_LAYERS = 62  # the one size whose attention has another scale, which files leave out


def describe(container: Container) -> Decoder:
    kind = Settings(container.settings).choice("general.architecture", _ARCHITECTURES)
    own = {
        name.removeprefix(f"{kind}."): value
        for name, value in container.settings.items()
        if name.startswith(f"{kind}.")
    }
    settings, weights, is_gemma = Settings(own), dict(container.tensors), kind == "gemma3"
    width, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    kv_heads = settings.count("attention.head_count_kv", heads)
    size = settings.count("attention.key_length", width // heads)
    settings.choice("attention.value_length", [size], size)
    if (count := settings.count("block_count")) > len(weights):
        raise FileError(f"it has {count} layers, and only {len(weights)} tensors")

    features = settings.count("rope.dimension_count", size)
    rope = _rope(settings, weights, features)
    window = settings.get("attention.sliding_window") and settings.count("attention.sliding_window")
    layers = [Layer(rope, window or None)] * count
    if is_gemma:
        local = Layer(Rope.of(settings.get("rope.freq_base_swa", 1e4), features), window)
        pattern = settings.get("attention.sliding_window_pattern", 6)
        layers = [local if window and _applies(pattern, n) else Layer(rope) for n in range(count)]
    elif kind == "smollm3":
        turns = settings.get("attention.rope_pattern", 4)
        layers = [Layer(rope if _applies(turns, n) else None) for n in range(count)]
    elif kind == "phi3":
        weights = split_fused_projections(weights, heads * size, kv_heads * size)

    is_27b = is_gemma and count == _GEMMA_27B_LAYERS
    decoder = Decoder(
        weights,
        layers,
        heads,
        kv_heads,
        size,
        trained_length=settings.count("context_length"),
        eps=float(settings.get("attention.layer_norm_rms_epsilon")),
        attention_scale=settings.get("attention.scale")
        or (width / heads if is_27b else size) ** -0.5,
        pairs_neighbours=kind in ("llama", "smollm3"),
        uses_gelu=is_gemma,
        embedding_scale=math.sqrt(width) if is_gemma else 1,
        logit_cap=settings.get("final_logit_softcapping"),
        chosen_experts=settings.get("expert_used_count", 0),
        normalises_experts=settings.get("expert_weights_norm", kind != "qwen2moe"),
    )
    for name in _IMPLIED.split():
        settings.get(name)
    settings.refuse_unread()
    return decoder


def _applies(pattern: Any, layer: int) -> bool:
    """A pattern is a flag for each layer, or the period of the layers that it leaves out."""
    return bool((layer + 1) % pattern if isinstance(pattern, int) else pattern[layer])


def _rope(settings: Settings, weights: dict[str, Weight], features: int) -> Rope:
    """Takes its own tensors out of `weights`."""
    rope = Rope.of(settings.get("rope.freq_base", 1e4), features)
    kind = settings.choice("rope.scaling.type", ["none", "linear", "yarn", "longrope"], "linear")
    factor = settings.get("rope.scaling.factor", settings.get("rope.scale_linear")) or 1
    original = settings.count(
        "rope.scaling.original_context_length", settings.count("context_length")
    )
    if "rope_factors_long.weight" in weights:
        short, long = (
            weights.pop(f"rope_factors_{x}.weight").as_floats() for x in ("short", "long")
        )
        return rope.longrope(short, long, original, settings.get("rope.scaling.attn_factor", 1))
    if kind == "yarn":
        fast, slow = (settings.get(f"rope.scaling.yarn_beta_{x}") for x in ("fast", "slow"))
        magnitude = yarn_magnitude(factor) * settings.get("rope.scaling.attn_factor", 1)
        return rope.yarn(factor, original, magnitude, (fast or 32, slow or 1))
    if "rope_freqs.weight" in weights:
        rope = rope.slowed(weights.pop("rope_freqs.weight").as_floats())
    return rope.slowed(factor) if kind == "linear" else rope
