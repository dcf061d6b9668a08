"""Describes the decoder in a Hugging Face folder."""

import math
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np

from wgvk.decoder.description import Decoder, Layer, Settings, split_fused_projections
from wgvk.decoder.rope import Rope, yarn_magnitude
from wgvk.errors import FileError, UnsupportedError
from wgvk.hub.folder import read_json
from wgvk.hub.weights import read_weights

_QWEN = {"max_position_embeddings": 32768, "max_window_layers": 28, "sliding_window": 4096}
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
# What a configuration may leave out, where that differs from Llama's.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": _MISTRAL | {"sliding_window": 4096},
    "ministral": _MISTRAL | {"sliding_window": 4096},
    "mixtral": _MISTRAL | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_experts_per_tok": 2},
    "qwen2": _QWEN,
    "qwen2_moe": _QWEN | {"num_experts_per_tok": 4},
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3_moe": _QWEN | {"num_experts_per_tok": 8},
    "gemma3_text": {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    },
    "phi3": {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
    "smollm3": {"rope_theta": 2e6, "tie_word_embeddings": True},
}
# The tensors say as much, or these are for training, for other programs, or for the record.
_NO_EFFECT = """_* *_token_id *_version *dropout *pdrop *_bias *intermediate_size vocab_size
    architectures auto_map dtype torch_dtype initializer_range pretraining_tp use_cache output_*
    return_dict cache_implementation attn_implementation router_* num_experts num_local_experts
    decoder_sparse_step mlp_only_layers sliding_window max_window_layers is_llama_config unsloth*
    transformers.js_config id2label label2id chunk_size_feed_forward interpolate_factor
    full_attn_mod max_sequence_length use_qk_norm"""


def describe(folder: Path) -> Decoder:
    if not (config := read_json(folder / "config.json")):
        raise FileError("it has no config.json. If the model is a .gguf or .pte file, name that")
    if config.get("model_type") == "gemma3":  # which also sees images
        config = config["text_config"] | {"model_type": "gemma3_text"}
    kind = config.get("model_type")
    if kind not in _DEFAULTS:
        raise UnsupportedError(
            f"its model_type is {kind!r}, and without torch wgvk knows {', '.join(_DEFAULTS)}; "
            "load it with transformers, and pass that model"
        )
    settings, is_gemma = Settings(config, _DEFAULTS[kind]), kind == "gemma3_text"
    width, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    kv_heads = settings.count("num_key_value_heads", heads)
    size, length = (
        settings.count("head_dim", width // heads),
        settings.count("max_position_embeddings", 2048),
    )
    activations = ["silu", "swish", "gelu_pytorch_tanh", "gelu_new"]
    activation = settings.choice("hidden_act", activations, "silu")
    if is_gemma:
        activation = settings.choice("hidden_activation", activations, "gelu_pytorch_tanh")

    weights = read_weights(folder, is_gemma)
    if settings.get("tie_word_embeddings") and "token_embd.weight" in weights:
        weights.pop("output.weight", None)
    elif "output.weight" not in weights:
        raise FileError("it has no lm_head.weight, and does not set tie_word_embeddings")
    if kind == "phi3":
        weights = split_fused_projections(weights, heads * size, kv_heads * size)
    if (count := settings.count("num_hidden_layers")) > len(weights):
        raise FileError(f"it has {count} layers, and only {len(weights)} tensors")

    decoder = Decoder(
        weights,
        _layers(settings, count, size, length),
        heads,
        kv_heads,
        size,
        trained_length=length,
        eps=float(settings.get("rms_norm_eps", 1e-6)),
        attention_scale=(settings.get("query_pre_attn_scalar", 256) if is_gemma else size) ** -0.5,
        uses_gelu=activation.startswith("gelu"),
        embedding_scale=math.sqrt(width) if is_gemma else 1,
        logit_cap=settings.get("final_logit_softcapping") if is_gemma else None,
        chosen_experts=settings.get("num_experts_per_tok", 0),
        normalises_experts=kind == "mixtral" or settings.get("norm_topk_prob", False),
    )
    for name in config:
        if any(fnmatch(name, pattern) for pattern in _NO_EFFECT.split()):
            settings.get(name)
    settings.refuse_unread()
    return decoder


def _layers(settings: Settings, count: int, size: int, length: int) -> list[Layer]:
    kind, slides = settings.get("model_type"), _sliding_layers(settings, count)
    window = settings.count("sliding_window") if any(slides) else None
    given = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    rope = local = _rope(settings, given.get("full_attention", given), size, length)
    if kind == "gemma3_text":
        base = {"rope_theta": settings.get("rope_local_base_freq", 1e4)}
        local = _rope(settings, base | given.get("sliding_attention", {}), size, length)
    turns = [True] * count
    if kind == "smollm3":
        period = settings.count("no_rope_layer_interval", 4)
        turns = settings.get("no_rope_layers", [(n + 1) % period for n in range(count)])
    return [
        Layer((local if slides[n] else rope) if turns[n] else None, window if slides[n] else None)
        for n in range(count)
    ]


def _sliding_layers(settings: Settings, count: int) -> list[bool]:
    kind, has_window = settings.get("model_type"), bool(settings.get("sliding_window"))
    is_uniform = kind in ("mistral", "ministral") and not settings.get("layer_types")
    if is_uniform or kind in ("llama", "mixtral", "phi3"):
        return [has_window and kind != "llama"] * count
    is_on, first = (
        settings.get("use_sliding_window") and has_window,
        settings.get("max_window_layers"),
    )
    period = settings.get("sliding_window_pattern", settings.get("_sliding_window_pattern", 6))
    if types := settings.get("layer_types"):
        known = ["full_attention", "sliding_attention"]
        return [
            Settings({"layer_types": x}).choice("layer_types", known) == known[1] for x in types
        ]
    if kind == "gemma3_text":
        return [(n + 1) % period != 0 for n in range(count)]
    if not is_on or kind == "qwen3_moe":
        return [bool(is_on)] * count
    if kind in ("qwen2", "qwen3"):
        return [n >= first for n in range(count)]
    raise UnsupportedError("use_sliding_window is set, and no layer_types say for which layers")


def _rope(model: Settings, parameters: dict[str, Any], size: int, length: int) -> Rope:
    """Older configurations have some of the parameters at the top."""
    names = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    own = Settings(parameters, {name: model.get(name) for name in names})
    rope = Rope.of(own.get(names[0], 1e4), int(size * own.get(names[1], 1)))
    kinds = ["default", "linear", "llama3", "yarn", "longrope", "su"]
    kind = own.choice("rope_type", kinds, own.get("type", "default"))
    original = model.get(names[2], own.count(names[2], length))
    factor, magnitude = own.get("factor", length / original), own.get("attention_factor")
    if kind == "linear":
        rope = rope.slowed(factor)
    elif kind == "llama3":
        rope = rope.llama3(
            factor, original, own.get("low_freq_factor"), own.get("high_freq_factor")
        )
    elif kind == "yarn":
        if all(weights := (own.get("mscale"), own.get("mscale_all_dim"))) and magnitude is None:
            magnitude = yarn_magnitude(factor, weights[0]) / yarn_magnitude(factor, weights[1])
        turns = own.get("beta_fast") or 32, own.get("beta_slow") or 1
        rope = rope.yarn(factor, original, magnitude, turns, own.get("truncate", True))
    elif kind != "default":
        if magnitude is None:
            magnitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
        short, long = (np.array(own.get(f"{x}_factor"), np.float32) for x in ("short", "long"))
        rope = rope.longrope(short, long, original, magnitude)
    own.refuse_unread()
    return rope
