"""Each timm family and transformers architecture, at a tiny size and with random weights."""

import copy
import functools
import inspect
import os
import re

os.environ.setdefault("HF_HUB_OFFLINE", "1")  # some configurations would fetch their backbone's

import timm
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

_MOST_PARAMETERS = 120_000_000
_GUESSES = 3  # at a module's inputs
_SIZE_WORDS = "test zepto atto femto pico nano micro xxs tiny mini xs small lite base".split()  # noqa: SIM905

# The most that a configuration's numbers may be, by their names.
_DEPTHS = {
    r"(.*_)?(n|num)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depths?": 2,
    r"depth_coefficient": 1,
}
_WIDTHS = {
    r"(.*_)?(hidden_size|embed_dim|hidden_dim)|d_model|n_embd|dim|embedding_size|emb_dim": 32,
    r"(.*_)?(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim)|d_ff|n_inner|d_inner": 48,
    r"(.*_)?(attention_heads|num_heads|n_heads?|key_value_heads|kv_heads)": 2,
    r"head_dim|d_kv|d_head|v_head_dim|qk_nope_head_dim|qk_rope_head_dim|.*_lora_rank": 16,
    r"qk_head_dim|(.*_)?projection_dim": 32,
    r"rotary_dim": 8,
    r"(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_top_?k": 2,
    r"n_group|topk_group": 1,
    r"vocab_size.*": 300,
    r"(pad|bos|eos|decoder_start|sep|mask)_token_id": 2,
}
# The first pattern that fits counts. Rotary sections, for one, may add up to a head of usual width.
_USUAL_HEADS = {r"hidden_size": 256, r"head_dim": 128}
_SMALL = _DEPTHS | _WIDTHS
_LIMITS = [_SMALL | {r"image_size": 64}, _SMALL, _USUAL_HEADS | _SMALL, _WIDTHS, _DEPTHS]
_FEATURE_COUNTS = ["num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel"]


def names():
    """Such as "timm/resnet" and "transformers/mixtral"."""
    families = [f"timm/{x}" for x in timm.list_modules() if timm.list_models(module=x)]
    return sorted(families + [f"transformers/{x}" for x in MODEL_MAPPING_NAMES])


def build(name):
    """A module, its keyword inputs, and PyTorch's result: of the smallest attempt that runs."""
    library, _, architecture = name.partition("/")
    errors = []
    for attempt in (_timm_attempts if library == "timm" else _transformers_attempts)(architecture):
        try:
            module, inputs = attempt()
            _wake(module.eval())
            return module, inputs, module(**inputs)
        except Exception as error:
            errors.append(error)
            if sum("required positional argument" in str(x) for x in errors) == _GUESSES:
                break  # it takes an input that no guess has, whatever its size
    raise errors[0]


def _wake(module):
    """A gain that starts near zero would hide its whole branch from a comparison."""
    for parameter in module.parameters():
        if parameter.is_floating_point() and parameter.numel() and parameter.abs().max() < 1e-3:
            parameter.detach().normal_(0, 0.1 if parameter.ndim < 2 else 0.02)


def _timm_attempts(family):
    def rank(name):
        word = next((at for at, x in enumerate(_SIZE_WORDS) if x in name), len(_SIZE_WORDS))
        return word, [int(x) for x in re.findall(r"\d+", name)], name

    whole = timm.create_model(min(timm.list_models(module=family), key=rank), num_classes=10)
    channels, *sizes = whole.pretrained_cfg["input_size"]

    def attempt(is_short, sizes):
        module = _without_repeats(copy.deepcopy(whole)) if is_short else whole
        name = next(iter(inspect.signature(module.forward).parameters))
        return module, {name: torch.randn(1, channels, *sizes)}

    return [lambda x=x: attempt(*x) for x in ((True, (64, 64)), (True, sizes), (False, sizes))]


def _without_repeats(module):
    """Keeps two blocks of each run of equal ones, since those may alternate in their settings."""
    for part in list(module.modules()):
        if isinstance(part, torch.nn.Sequential | torch.nn.ModuleList):
            kinds = [(type(x), [p.shape for p in x.parameters()]) for x in part]
            for at in reversed(range(2, len(kinds))):
                if kinds[at][1] and kinds[at] == kinds[at - 1] == kinds[at - 2]:
                    del part[at]
    return module


def _transformers_attempts(architecture):
    def make(number):
        config = _shrunk(transformers.AutoConfig.for_model(architecture), _LIMITS[number])
        with torch.device("meta"):
            count = transformers.AutoModel.from_config(config).num_parameters()
        if count > _MOST_PARAMETERS:
            raise ValueError("it stays too large")
        modules[number] = transformers.AutoModel.from_config(config, dtype=torch.float32)

    def attempt(number, guess):
        if not guess:
            make(number)
        return modules[number], _inputs(modules[number], guess)

    modules = {}
    for number in range(len(_LIMITS)):
        for guess in range(_GUESSES):
            if not guess or number in modules:
                yield functools.partial(attempt, number, guess)


def _shrunk(config, limits):
    depth = getattr(config, "num_hidden_layers", None)
    for key, value in list(vars(config).items()):
        most = next((n for pattern, n in limits.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, transformers.PretrainedConfig):
            _shrunk(value, limits)
        elif type(value) in (int, float) and most:
            vars(config)[key] = min(value, type(value)(most))
        elif key == "depths" and most and isinstance(value, list | tuple):  # one for each stage
            vars(config)[key] = [min(x, most) if type(x) is int else x for x in value]
        elif key == "use_cache":
            config.use_cache = False
    layers = getattr(config, "num_hidden_layers", None)
    for key, value in list(vars(config).items()):
        if isinstance(value, list) and len(value) == depth != layers:  # a setting for each layer
            kinds = [x for at, x in enumerate(value) if x not in value[:at]]
            vars(config)[key] = (kinds * layers)[:layers]
    return config


def _inputs(module, guess):
    """No signature gives the sizes of an input, or says which are needed: hence several guesses."""
    config, parameters = module.config, inspect.signature(module.forward).parameters
    vision = getattr(config, "vision_config", None) or config
    size = getattr(vision, "image_size", None) or 64
    image = getattr(vision, "num_channels", 3), *((size, size) if type(size) is int else size)
    frames = [vision.num_frames] if hasattr(vision, "num_frames") else [2] * (guess == 2)
    audio = getattr(config, "encoder_config", None) or config
    bins = next((getattr(audio, x) for x in _FEATURE_COUNTS if hasattr(audio, x)), 80)
    steps = 2 * getattr(config, "max_source_positions", 32)
    examples = {
        "input_ids": lambda: torch.randint(3, 20, (2, 12)),
        "pixel_values": lambda: torch.randn(2, *frames, *image),
        "input_values": lambda: torch.randn(2, *[1] * (guess > 0), 2000),
        "input_features": lambda: torch.randn(2, *((64, bins) if guess else (bins, steps))),
        "decoder_input_ids": lambda: torch.randint(3, 20, (2, 5)),
    }
    main = module.main_input_name
    wanted = {main if main in parameters else next(iter(parameters)), "decoder_input_ids"}
    if hasattr(module, "get_text_features") or guess == 1:  # texts and images together
        wanted |= {"input_ids", "pixel_values"}
    inputs = {x: make() for x, make in examples.items() if x in wanted and x in parameters}
    if "input_ids" in inputs and "attention_mask" in parameters and guess < 2:
        inputs["attention_mask"] = (torch.arange(12) < torch.tensor([[12], [9]])).long()
    return inputs
