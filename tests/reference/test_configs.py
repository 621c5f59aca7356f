"""Configs and checkpoints as they are really saved give transformers' model, or a refusal."""

import copy
import json
import re

import peft
import pytest
import safetensors.torch
import torch
import transformers
from edited_models import ABSENT, Checker, absent, edited, load, old_rope, renamed, without
from tiny_models import CONFIGS

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 56,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}

LONGROPE = {"short_factor": [1.0, 1.5, 2.0] * 3, "long_factor": [4.0, 2.0, 3.0] * 3}
SLIDING, FULL = "sliding_attention", "full_attention"


@pytest.fixture
def check(graft, tmp_path):
    return Checker(graft, tmp_path)


SETTINGS = {
    "old keys": ("smollm2", old_rope(None) | {"dtype": ABSENT, "torch_dtype": "float32"}),
    "old llama3": ("smollm2", old_rope(LLAMA3)),
    "old linear": ("smollm2", old_rope({"type": "linear", "factor": 2.5})),
    "new linear": (
        "smollm2",
        {"rope_parameters": {"rope_type": "linear", "factor": 2.5, "rope_theta": 300.0}},
    ),
    "old keys beside new": ("smollm2", {"rope_theta": 50.0, "rope_scaling": LLAMA3}),
    "theta in two places": ("smollm2", {"rope_theta": 50.0}),
    "trained length at the top": ("llama", {"original_max_position_embeddings": 100}),
    "yarn": ("qwen3", old_rope(YARN)),
    "yarn with its options": (
        "qwen2",
        old_rope(YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "mscale": 2.0, "mscale_all_dim": 0.5}),
    ),
    "yarn unrounded": ("qwen3", old_rope(YARN | {"truncate": False, "attention_factor": 0.8})),
    "llama defaults": (
        "smollm2",
        absent("rope_parameters", "rms_norm_eps", "hidden_act", "head_dim", "attention_bias"),
    ),
    "llama ignores a window": ("smollm2", {"sliding_window": 4}),
    "gated gelu": ("smollm2", {"hidden_act": "gelu_pytorch_tanh"}),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "mistral with layer types": (
        "mistral",
        {"layer_types": ["full_attention", "sliding_attention"]},
    ),
    "qwen windows by count": ("qwen2", {"layer_types": ABSENT, "max_window_layers": 2}),
    "qwen window switched off": ("qwen2", {"layer_types": ABSENT, "use_sliding_window": False}),
    "qwen default layer count": ("qwen3", absent("layer_types", "max_window_layers")),
    "gpt2 defaults": (
        "gpt2",
        absent("layer_norm_epsilon", "activation_function", "scale_attn_by_inverse_layer_idx"),
    ),
    "gpt2 unscaled": ("gpt2", {"scale_attn_weights": False}),
    "longrope in another family": (
        "mistral",
        old_rope(
            {
                "rope_type": "longrope",
                "short_factor": [1.5] * 7,
                "long_factor": [3.0] * 7,
                "original_max_position_embeddings": 40,
            }
        ),
    ),
    "proportional": (
        "smollm2",
        old_rope({"rope_type": "proportional", "partial_rotary_factor": 0.6, "factor": 2.0}),
    ),
    "smollm3 defaults": (
        "smollm3",
        absent("rope_parameters", "no_rope_layers", "layer_types", "tie_word_embeddings"),
    ),
    "smollm3 listed layers": ("smollm3", {"no_rope_layers": [0, 1, 0], "layer_types": ABSENT}),
    "phi3 defaults": (
        "phi3",
        absent("rope_parameters", "partial_rotary_factor", "rms_norm_eps", "sliding_window"),
    ),
    "phi3 su": ("phi3", old_rope(LONGROPE | {"type": "su"})),
    "phi3 yarn is longrope": ("phi3", old_rope(LONGROPE | {"type": "yarn", "factor": 3.0})),
    "phi3 own magnitude": (
        "phi3",
        old_rope(LONGROPE | {"type": "longrope", "attention_factor": 0.8}),
    ),
    "phi3 default trained length": ("phi3", absent("original_max_position_embeddings")),
    "phi3 share at the top": ("phi3", old_rope(None) | {"partial_rotary_factor": 0.34}),
    "glm defaults": (
        "glm4",
        absent("rope_parameters", "partial_rotary_factor", "rms_norm_eps", "attention_bias"),
    ),
    "glm yarn on half a head": ("glm4", old_rope(YARN)),
    "glm whole heads": ("glm", old_rope(None) | {"partial_rotary_factor": 1.0}),
    "gemma means the tanh form": ("gemma", {"hidden_act": "gelu"}),
    "gemma2 defaults": (
        "gemma2",
        absent(
            "attn_logit_softcapping",
            "final_logit_softcapping",
            "query_pre_attn_scalar",
            "layer_types",
            "hidden_activation",
        ),
    ),
    "gemma2 without caps": (
        "gemma2",
        {"attn_logit_softcapping": None, "final_logit_softcapping": None},
    ),
    "gemma3 old keys": (
        "gemma3",
        old_rope({"rope_type": "linear", "factor": 8.0})
        | {"rope_local_base_freq": 50.0, "layer_types": ABSENT, "sliding_window_pattern": 3},
    ),
    "gemma3 defaults": (
        "gemma3",
        absent("rope_parameters", "final_logit_softcapping")
        | {"layer_types": [SLIDING, FULL, SLIDING]},
    ),
    "gemma3 yarn in the full layers": ("gemma3", {"rope_parameters": {SLIDING: {}, FULL: YARN}}),
    "gemma4 old keys": (
        "gemma4",
        {"per_layer_config": ABSENT, "global_head_dim": 22, "num_global_key_value_heads": 1},
    ),
    "gemma4 defaults": ("gemma4", absent("rope_parameters", "final_logit_softcapping")),
    "gemma4 ends with a full layer": ("gemma4_unified", {"layer_types": [SLIDING, SLIDING]}),
}


@pytest.mark.parametrize(("family", "changes"), SETTINGS.values(), ids=SETTINGS)
def test_settings_mean_what_they_do_to_transformers(check, tiny_model, tmp_path, family, changes):
    model = edited(tiny_model(family), tmp_path / "model", **changes)
    assert "warning" not in check.agrees(load(model), model)


REFUSED = {
    "model_type": ("llama", {"model_type": "mamba"}),
    "dynamic": ("llama", old_rope({"type": "dynamic", "factor": 2.0})),
    "longrope": ("llama", {"rope_parameters": {"rope_type": "longrope"}}),
    "partial_rotary_factor": ("llama", {"partial_rotary_factor": 0.5}),
    "cannot pair 5": ("glm4", old_rope(None) | {"partial_rotary_factor": 0.25}),
    "long_factor": ("phi3", old_rope(LONGROPE | {"type": "longrope", "long_factor": [1.0]})),
    "no_rope_layers": ("smollm3", {"no_rope_layers": [1]}),
    "use_bidirectional_attention": ("gemma3", {"use_bidirectional_attention": True}),
    '"all"': ("gemma4", {"use_bidirectional_attention": "all"}),
    "attn_logit_softcapping": ("gemma3", {"attn_logit_softcapping": 50.0}),
    "final_logit_softcapping": ("gemma2", {"final_logit_softcapping": 0.0}),
    "rope_parameters.rope_theta": ("gemma3", {"rope_parameters": {"rope_theta": 5.0}}),
    "rope_type": ("gemma3", old_rope({"type": "linear", "factor": 8.0})),
    "enable_moe_block": ("gemma4_unified", {"enable_moe_block": True}),
    "num_kv_shared_layers": ("gemma4", {"num_kv_shared_layers": 4}),
    "vocab_size_per_layer_input": ("gemma4", {"vocab_size_per_layer_input": 300}),
    "per_layer_config.2.skip": ("gemma4", {"per_layer_config": {"2": {"skip": ["mlp"]}}}),
    "per_layer_config.6": ("gemma4", {"per_layer_config": {"6": {"head_dim": 22}}}),
    "like heads": ("gemma4", {"per_layer_config": {"2": {"head_dim": 22}}}),
    "full_attention": ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}),
    "hidden_act": ("llama", {"hidden_act": "gelu"}),
    "activation_function": ("gpt2", {"activation_function": "relu"}),
    "add_cross_attention": ("gpt2", {"add_cross_attention": True}),
    "is_causal": ("qwen2", {"is_causal": False}),
    "per_layer_config": ("qwen2", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}),
    "linear_attention": ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}),
    "layer_types": ("qwen3", {"use_sliding_window": False}),
    "model.layers.2.input_layernorm.weight": ("llama", {"num_hidden_layers": 3}),
    "[83, 54]": ("llama", {"intermediate_size": 84}),
    "lm_head.weight": ("smollm2", {"tie_word_embeddings": False}),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_honoured_is_refused_by_name(check, tiny_model, tmp_path, name):
    family, changes = REFUSED[name]
    message = check.refusal(edited(tiny_model(family), tmp_path / "model", **changes))
    assert name in message
    assert "config.json" in message


def test_old_gpt2_has_no_prefix_and_carries_masks(check, tiny_model, tmp_path):
    def as_old(tensors):
        mask = torch.ones(1, 1, 300, 300, dtype=torch.uint8).tril()
        return renamed("transformer.", "")(tensors) | {"h.0.attn.bias": mask}

    model = edited(tiny_model("gpt2"), tmp_path / "model", as_old)
    assert "warning" not in check.agrees(load(tiny_model("gpt2")), model)


EMBEDDING = "model.embed_tokens.weight"
TIED_FILES = {
    "head only": (renamed(EMBEDDING, "lm_head.weight"), True),
    "both": (lambda tensors: tensors | {"lm_head.weight": tensors[EMBEDDING].clone()}, True),
    "differing": (lambda tensors: tensors | {"lm_head.weight": tensors[EMBEDDING].flip(0)}, False),
}


@pytest.mark.parametrize(("tensors", "tied"), TIED_FILES.values(), ids=TIED_FILES)
def test_tied_weights_however_saved(check, tiny_model, tmp_path, tensors, tied):
    model = edited(tiny_model("smollm2"), tmp_path / "model", tensors)
    check.agrees(load(model), model)
    trained = check.train(model, "--method", "full")
    assert json.loads((trained / "config.json").read_text())["tie_word_embeddings"] == tied
    check.agrees(load(trained), trained)


def test_a_missing_bias_is_an_error_and_a_spare_one_a_warning(check, tiny_model, tmp_path):
    missing = edited(tiny_model("qwen2"), tmp_path / "missing", without("1.self_attn.k_proj.bias"))
    assert "model.layers.1.self_attn.k_proj.bias" in check.refusal(missing)
    spare = edited(tiny_model("llama"), tmp_path / "spare", mlp_bias=False)
    assert "down_proj.bias" in check.agrees(load(spare), spare)


def test_a_written_model_keeps_its_type_and_end_tokens(check, tiny_model, tmp_path):
    source = tiny_model("qwen2", dtype=torch.bfloat16)
    model = edited(source, tmp_path / "model", dtype=ABSENT, torch_dtype="float32", eos_token_id=7)
    (model / "generation_config.json").unlink()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        check.train(model, "--method", "full", lr=0), dtype="auto"
    )
    assert loaded.dtype == torch.bfloat16
    assert loaded.generation_config.eos_token_id == 7


VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
WRAPPERS = {
    "llava": "qwen3",
    "mistral3": "mistral",
    "idefics3": "llama",
    "smolvlm": "smollm2",
    "gemma3": "gemma3",
    "gemma4": "gemma4",
    "gemma4_unified": "gemma4_unified",
    "llama4": "llama4",
    "qwen3_5": "qwen3_5",
    "qwen3_5_moe": "qwen3_5_moe",
}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 2,
    "out_hidden_size": 8,
}
OWN_VISION = {
    "gemma4_unified": None,
    "llama4": VISION
    | dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 8),
    "qwen3_5": QWEN_VISION,
    "qwen3_5_moe": QWEN_VISION,
}


def load_wrapper(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager"
    ).eval()


def make_wrapper(folder, kind, text_model):
    text = load(text_model)
    if kind == "gemma3":
        text.config.final_logit_softcapping = None
    if kind.startswith("gemma4"):
        text.config.pad_token_id = 0
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=text.config.to_dict(),
        vision_config=copy.copy(OWN_VISION.get(kind, VISION)),
        tie_word_embeddings=text.config.tie_word_embeddings,
        pad_token_id=0,
        image_token_id=1,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    body = model.language_model.model if kind == "llama4" else model.get_decoder()
    body.load_state_dict(text.model.state_dict())
    model.get_output_embeddings().load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapped_text_model_runs_and_its_adapter_opens_in_peft(check, tiny_model, tmp_path, kind):
    model = make_wrapper(tmp_path / "model", kind, tiny_model(WRAPPERS[kind]))
    assert "warning" not in check.agrees(load_wrapper(model), model)

    adapter = check.train(model)
    reference = peft.PeftModel.from_pretrained(load_wrapper(model), str(adapter))
    written = safetensors.torch.load_file(adapter / "adapter_model.safetensors")
    assert written.keys() == peft.get_peft_model_state_dict(reference).keys()
    check.agrees(reference, model, adapter)


def test_a_logit_cap_that_the_wrapper_would_drop_is_refused(check, tiny_model, tmp_path):
    text = json.loads((tiny_model("gemma3") / "config.json").read_text())
    model = edited(tiny_model("gemma3"), tmp_path / "model", model_type="gemma3", text_config=text)
    assert "text_config.final_logit_softcapping" in check.refusal(model)


def test_spare_keys_of_layers_that_share_get_no_warning(check, tiny_model, tmp_path):
    def with_spares(tensors):
        spares = {
            name.replace("layers.1.", "layers.3."): value.clone()
            for name, value in tensors.items()
            if name.startswith(("model.layers.1.self_attn.k_", "model.layers.1.self_attn.v_"))
        }
        return tensors | spares

    model = edited(tiny_model("gemma4"), tmp_path / "model", with_spares)
    assert "warning" not in check.agrees(load(model), model)


@pytest.mark.parametrize("family", ["gemma4", "deepseek_v3", "minimax_m2"])
def test_full_tuning_leaves_buffers_alone(check, tiny_model, family):
    model = tiny_model(family)
    trained = check.train(model, "--method", "full", "--weight-decay", 0.5)
    check.agrees(load(trained), trained)
    torch.testing.assert_close(
        dict(load(trained).named_buffers()), dict(load(model).named_buffers()), rtol=0, atol=0
    )


@pytest.mark.parametrize("kind", ["llava", "gemma4", "llama4", "qwen3_5_moe"])
def test_a_wrapper_is_written_whole(check, tiny_model, tmp_path, kind):
    model = make_wrapper(tmp_path / "model", kind, tiny_model(WRAPPERS[kind]))
    trained = check.train(model, "--method", "full")
    before, after = load_wrapper(model), load_wrapper(trained)
    check.agrees(after, trained)
    assert not torch.equal(*(m.get_output_embeddings().weight for m in (before, after)))
    towers = [
        {name: value for name, value in m.state_dict().items() if re.search("vision|visual", name)}
        for m in (before, after)
    ]
    assert towers[0]
    torch.testing.assert_close(*towers)


# With these left out, transformers cannot build or run the model.
WITHOUT_DEFAULTS = {
    "deepseek_v2": {"num_experts_per_tok": 6},
    "glm4_moe": {"head_dim": 128},
    "qwen4_exp_text": {key: value for key, value in CONFIGS["qwen4"].items() if "indexer" in key}
    | {"indexer_head_dim": 256},
}


@pytest.mark.parametrize("family", sorted({config["model_type"] for config in CONFIGS.values()}))
def test_absent_sizes_have_transformers_defaults(graft, tmp_path, family):
    """The files are sparse: they have the full default shapes and take no room."""
    settings = {"model_type": family} | WITHOUT_DEFAULTS.get(family, {})
    (tmp_path / "config.json").write_text(json.dumps(settings))
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        reference = transformers.AutoModelForCausalLM.from_config(config)
    header, end = {}, 0
    saved = reference.state_dict()
    buffers = [(name, value) for name, value in reference.named_buffers() if name in saved]
    for name, weight in [*reference.named_parameters(), *buffers]:
        offsets = [end, end := end + 2 * weight.numel()]
        header[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)

    facts = json.loads(graft("inspect", tmp_path, "--json").stdout)
    assert facts["parameters"] == reference.num_parameters()
    assert facts["heads"] == config.num_attention_heads
    assert facts["max_positions"] == config.max_position_embeddings
    assert facts["sliding_window"] == (getattr(config, "sliding_window", None) or None)
    assert facts.get("experts_per_token") == getattr(config, "num_experts_per_tok", None)
    assert facts["tied_head"] == config.tie_word_embeddings
    assert facts["unread"] == []
