"""Configs with experts, latent attention or the delta rule: transformers' model, or a refusal."""

import pytest
from edited_models import ABSENT, Checker, absent, edited, load, old_rope

YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 16}
DEEPSEEK_YARN = YARN | {"beta_fast": 32, "beta_slow": 1, "mscale": 0.707, "mscale_all_dim": 0.707}
DEEPSEEK = old_rope(DEEPSEEK_YARN) | {"moe_layer_freq": 1, "seq_aux": True, "ep_size": 1}
LLAMA4_ROPE = {
    "rope_type": "llama3",
    "factor": 16.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 1.0,
    "original_max_position_embeddings": 56,
}
FULL, CHUNKED, SLIDING = "full_attention", "chunked_attention", "sliding_attention"


@pytest.fixture
def check(graft, tmp_path):
    return Checker(graft, tmp_path)


# "published" has the spellings and spare keys of the makers' own files.
SETTINGS = {
    "mixtral defaults": (
        "mixtral",
        absent("rope_parameters", "rms_norm_eps", "sliding_window", "num_experts_per_tok"),
    ),
    "mixtral alias": ("mixtral", {"num_local_experts": ABSENT, "num_experts": 5}),
    "qwen2_moe published": (
        "qwen2_moe",
        old_rope(None) | absent("layer_types", "qkv_bias") | {"use_sliding_window": False},
    ),
    "qwen2_moe windows by count": ("qwen2_moe", {"layer_types": ABSENT, "max_window_layers": 3}),
    "qwen2_moe renormalised": ("qwen2_moe", {"norm_topk_prob": True}),
    "qwen3_moe published": (
        "qwen3_moe",
        old_rope(None)
        | {"num_local_experts": ABSENT, "num_experts": 7, "shared_expert_intermediate_size": 0}
        | {"use_sliding_window": False, "sliding_window": None, "max_window_layers": 48},
    ),
    "qwen3_moe defaults": ("qwen3_moe", absent("norm_topk_prob", "decoder_sparse_step")),
    "gpt_oss published": (
        "gpt_oss",
        old_rope(YARN | {"truncate": False})
        | {"swiglu_alpha": ABSENT, "experts_per_token": 3, "initial_context_length": 16},
    ),
    "gpt_oss defaults": (
        "gpt_oss",
        absent("rope_parameters", "layer_types", "swiglu_limit", "attention_bias", "rms_norm_eps"),
    ),
    "deepseek_v2 published": (
        "deepseek_v2",
        DEEPSEEK
        | {"scoring_func": "softmax", "topk_method": "greedy", "n_group": 1, "topk_group": 1},
    ),
    "deepseek_v2 defaults": (
        "deepseek_v2",
        absent("rope_parameters", "topk_method", "routed_scaling_factor", "n_shared_experts"),
    ),
    "deepseek_v3 published": (
        "deepseek_v3",
        DEEPSEEK
        | absent("rope_interleave", "head_dim", "qk_head_dim")
        | {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "num_nextn_predict_layers": 1},
    ),
    "deepseek_v3 defaults": (
        "deepseek_v3",
        absent("rope_parameters", "routed_scaling_factor", "norm_topk_prob")
        | {"n_group": 6, "topk_group": ABSENT},
    ),
    "deepseek_v3 otherwise": (
        "deepseek_v3",
        old_rope(YARN) | {"rope_interleave": False, "norm_topk_prob": False},
    ),
    "glm4_moe published": (
        "glm4_moe",
        old_rope(None) | {"n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 1},
    ),
    "glm4_moe defaults": (
        "glm4_moe",
        absent("rope_parameters", "partial_rotary_factor", "rms_norm_eps", "n_group", "topk_group")
        | absent("routed_scaling_factor", "first_k_dense_replace"),
    ),
    "minimax_m2 published": (
        "minimax_m2",
        old_rope(None)
        | {"rotary_dim": 8, "attn_type_list": [1, 1], "sliding_window": None, "use_mtp": True}
        | {"use_qk_norm": True, "qk_norm_type": "per_layer", "shared_intermediate_size": 0}
        | {"scoring_func": "sigmoid", "use_routing_bias": True},
    ),
    "minimax_m2 defaults": ("minimax_m2", absent("rope_parameters", "rms_norm_eps")),
    "llama4 published": (
        "llama4",
        old_rope(LLAMA4_ROPE)
        | {"no_rope_layers": [], "no_rope_layer_interval": 3, "layer_types": ABSENT},
    ),
    "llama4 defaults": (
        "llama4",
        absent("rope_parameters", "rms_norm_eps", "attn_scale", "attn_temperature_tuning"),
    ),
    "llama4 switched off": (
        "llama4",
        {"use_qk_norm": False, "attn_temperature_tuning": False}
        | {"attention_chunk_size": None, "layer_types": ABSENT},
    ),
    "llama4 listed chunks": ("llama4", {"layer_types": [FULL, CHUNKED, CHUNKED]}),
    "qwen3_next published": (
        "qwen3_next",
        old_rope(None)
        | {"layer_types": ABSENT, "full_attention_interval": 2, "use_sliding_window": False},
    ),
    "qwen3_next otherwise": (
        "qwen3_next",
        old_rope(YARN) | {"norm_topk_prob": False, "hidden_act": "gelu_pytorch_tanh"},
    ),
    "qwen3_5_moe published": (
        "qwen3_5_moe",
        {"attn_output_gate": True, "output_gate_type": "swish", "mlp_only_layers": []}
        | {"full_attention_interval": 4, "mtp_num_hidden_layers": 1, "mamba_ssm_dtype": "float32"},
    ),
    "qwen3_5 defaults": ("qwen3_5", absent("rope_parameters", "partial_rotary_factor")),
}


@pytest.mark.parametrize(("family", "changes"), SETTINGS.values(), ids=SETTINGS)
def test_settings_mean_what_they_do_to_transformers(check, tiny_model, tmp_path, family, changes):
    model = edited(tiny_model(family), tmp_path / "model", **changes)
    assert "warning" not in check.agrees(load(model), model)


def test_llama4_with_a_step_between_experts_and_a_number_for_a_flag(check, tiny_model, tmp_path):
    source = tiny_model("llama4", moe_layers=None, interleave_moe_layer_step=2)
    model = edited(source, tmp_path / "model", moe_layers=ABSENT, attn_temperature_tuning=4)
    check.agrees(load(source), model)


# The first key is the one that the message must name.
REFUSED = [
    ("mixtral", {"num_experts_per_tok": 6}),
    ("mixtral", {"num_experts_per_tok": 0}),
    ("mixtral", {"num_local_experts": 10**9}),
    ("mixtral", {"num_local_experts": 5, "num_experts": 6}),
    ("mixtral", {"layer_types": [SLIDING, FULL]}),
    ("qwen2_moe", {"num_experts": 0}),
    ("qwen2_moe", {"decoder_sparse_step": 0}),
    ("qwen3_moe", {"num_experts_per_tok": 257, "num_local_experts": 512}),
    ("qwen3_moe", {"moe_intermediate_size": -1}),
    ("qwen3_moe", {"shared_expert_intermediate_size": 45}),
    ("gpt_oss", {"swiglu_limit": 0}),
    ("gpt_oss", {"hidden_act": "gelu_new"}),
    ("deepseek_v2", {"num_experts_per_tok": None}),
    ("deepseek_v2", {"n_group": None}),
    ("deepseek_v2", {"norm_topk_prob": True}),
    ("deepseek_v2", {"topk_method": "noaux_tc"}),
    ("deepseek_v2", {"scoring_func": "sigmoid"}),
    ("deepseek_v2", {"mlp_bias": True}),
    ("deepseek_v3", {"n_group": 5}),
    ("deepseek_v3", {"n_group": 12, "topk_group": 6}),
    ("deepseek_v3", {"topk_group": 5}),
    ("deepseek_v3", {"topk_group": 0}),
    ("deepseek_v3", {"num_experts_per_tok": 7}),
    ("deepseek_v3", {"routed_scaling_factor": 0}),
    ("deepseek_v3", {"n_shared_experts": 2**40}),
    ("deepseek_v3", {"moe_layer_freq": 2}),
    ("deepseek_v3", {"topk_method": "greedy"}),
    ("deepseek_v3", {"num_key_value_heads": 1}),
    ("deepseek_v3", {"qk_rope_head_dim": 9}),
    ("glm4_moe", {"scoring_func": "softmax"}),
    ("minimax_m2", {"attn_type_list": [1, 0]}),
    ("minimax_m2", {"qk_norm_type": "per_head"}),
    ("minimax_m2", {"sliding_window": 8}),
    ("minimax_m2", {"rotary_dim": 7}),
    ("llama4", {"attention_chunk_size": None}),
    ("llama4", {"layer_types": [FULL, SLIDING, FULL]}),
    ("gemma4_moe", {"top_k_experts": 8}),
    ("gemma4_moe", {"num_experts": None}),
    ("qwen3_next", {"linear_num_key_heads": 4}),
    ("qwen3_next", {"linear_conv_kernel_dim": 65}),
    ("qwen3_5", {"attn_output_gate": False}),
    ("qwen3_5", {"output_gate_type": "sigmoid"}),
    ("qwen3_5_moe", {"norm_topk_prob": False}),
]


@pytest.mark.parametrize(("family", "changes"), REFUSED, ids=str)
def test_what_cannot_be_honoured_is_refused_by_name(check, tiny_model, tmp_path, family, changes):
    message = check.refusal(edited(tiny_model(family), tmp_path / "model", **changes))
    assert f"config.json: '{next(iter(changes))}' is" in message
