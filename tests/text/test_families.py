"""Each family against transformers, past its window and its original context."""

import json
import sys

import pytest
import torch

import wgvk
from tests.support import get_test_context, relative_error
from tests.text.tiny import greedy, logits_of, some_ids, tiny_model

ORIGINAL = {"original_max_position_embeddings": 16, "factor": 4.0, "rope_theta": 100.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [2.0, 3.0, 9.0],
}
WINDOW = {"sliding_window": 7}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True},
    "mistral": WINDOW | {"head_dim": 12},
    "ministral": WINDOW | {"head_dim": 8, "layer_types": ["full_attention", "sliding_attention"]},
    "mixtral": WINDOW | {"num_local_experts": 3},
    "qwen2": WINDOW
    | {"use_sliding_window": True, "max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 16, "rope_parameters": {"rope_type": "yarn", **ORIGINAL}},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 20, "mlp_only_layers": [0]},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True, "num_hidden_layers": 1},
    "gemma3_text": {
        **WINDOW,
        "head_dim": 8,
        "query_pre_attn_scalar": 20,
        "final_logit_softcapping": 3.0,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
    },
    "phi3": {
        **WINDOW,
        "original_max_position_embeddings": 16,
        "rope_parameters": {**LONGROPE, "partial_rotary_factor": 0.75, "rope_theta": 100.0},
    },
    "smollm3": {"no_rope_layer_interval": 2},
}


def check(llm, model):
    ids = some_ids(40)
    for count in (9, 40):
        assert relative_error(llm.logits(ids[:count]), logits_of(model, ids[:count])) < 1e-5
    assert llm.generate(ids[:12], 9).tokens == greedy(model, ids[:12], 9)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAMILIES)
def test_a_folder(kind, tmp_path):
    model = tiny_model(kind, **FAMILIES[kind])
    model.save_pretrained(tmp_path)
    adapter_class = "discrete" if kind in ("mixtral", "gemma3_text", "qwen3") else None
    check(wgvk.LanguageModel(tmp_path, context=get_test_context(adapter_class)), model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sharded_halves_are_computed_in_float32(dtype, tmp_path, either_class):
    model = tiny_model(tie_word_embeddings=True)
    frequencies = model.model.rotary_emb.inv_freq
    model.to(dtype).save_pretrained(tmp_path, max_shard_size="20KB")
    model.float().model.rotary_emb.inv_freq = frequencies
    check(wgvk.LanguageModel(tmp_path, context=either_class), model)
    llm, ids = wgvk.LanguageModel(tmp_path, precision="fp16", context=either_class), some_ids(20)
    assert relative_error(llm.logits(ids), logits_of(model, ids)) < 5e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"), [("mistral", WINDOW), ("gpt2", {}), ("gpt_neox", {})]
)
def test_a_model_of_transformers(kind, settings, context):
    model = tiny_model(kind, **settings)
    check(wgvk.LanguageModel(model, context=context), model)


def test_a_loaded_model_with_longrope_ends_at_its_original_length():
    with pytest.raises(wgvk.Error, match="context has 16 tokens"):
        wgvk.LanguageModel(tiny_model("phi3", **FAMILIES["phi3"]), max_length=17)


def test_a_hub_name_says_which_extra_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(wgvk.Error, match="extra `text`"):
        wgvk.LanguageModel("owner/model")


def test_a_model_with_another_kind_of_memory_is_refused():
    with pytest.raises(wgvk.Error, match="MambaForCausalLM does not work with a plain cache"):
        wgvk.LanguageModel(tiny_model("mamba"))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type is 'dynamic'"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "alpha": 3}}, "setting 'alpha'"),
        ({"attn_logit_softcapping": 50.0}, "setting 'attn_logit_softcapping'"),
        ({"model_type": "falcon"}, "load it with transformers"),
        ({"num_hidden_layers": 1}, "tensor 'blk.1."),
        ({"num_hidden_layers": 3}, "'blk.2.attn_norm.weight' is missing"),
        ({"num_attention_heads": "4"}, "must be a positive integer"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_is_not_understood_is_named(changes, complaint, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes), "utf-8-sig")
    with pytest.raises(wgvk.Error, match=complaint):
        wgvk.LanguageModel(tmp_path)


@pytest.mark.slow
@pytest.mark.network
def test_a_hub_name_gives_the_tokens_of_pytorch():
    import transformers

    name, chat = "HuggingFaceTB/SmolLM2-135M-Instruct", [{"role": "user", "content": "Héllo! 2+2?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")[
        "input_ids"
    ]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    want = model.generate(ids, max_new_tokens=16, do_sample=False)[0, ids.shape[1] :].tolist()
    done = wgvk.LanguageModel(name).chat(chat, max_tokens=16)
    assert (done.tokens, done.text) == (want, tokenizer.decode(want, skip_special_tokens=True))
