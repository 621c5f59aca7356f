"""Adapters mean to Graft what they mean to PEFT, in both directions, or are refused."""

import json

import peft
import pytest
import safetensors.torch
import tiny_models
import torch
from edited_models import Checker, edited, load, renamed, without

PREFIX = "base_model.model."
QUERY = PREFIX + "model.layers.0.self_attn.q_proj"
ENDS = ["embed_tokens", "lm_head", "v_proj"]


@pytest.fixture
def check(graft, tmp_path):
    return Checker(graft, tmp_path)


@pytest.fixture
def make(tmp_path):
    return lambda model, **config: tiny_models.make_adapter(tmp_path / "peft", model, **config)


@pytest.fixture
def plain(tiny_model, tiny_adapter):
    model = tiny_model("mistral")
    return model, tiny_adapter(model)


def weights(adapter):
    return safetensors.torch.load_file(adapter / "adapter_model.safetensors")


# smollm2, qwen3 and gpt2 tie their heads.
CASES = {
    "rslora": ("mistral", {"use_rslora": True}),
    "rank pattern": ("mistral", {"rank_pattern": {"q_proj": 3, "proj": 9, r"1\.mlp\..*": 2}}),
    "alpha pattern": ("mistral", {"alpha_pattern": {"^model.layers.0.mlp.up_proj": 2.5}}),
    "both patterns, first match wins": (
        "mistral",
        {
            "use_rslora": True,
            "rank_pattern": {"0.self_attn.k_proj": 2, "k_proj": 11},
            "alpha_pattern": {"[kv]_proj": 3, "v_proj": 20},
        },
    ),
    "some layers": ("qwen2", {"target_modules": ["up_proj"], "layers_to_transform": [0, 2]}),
    "one layer of a named list": (
        "gpt2",
        {"target_modules": ["c_proj"], "layers_to_transform": 1, "layers_pattern": "h"},
    ),
    "a full name outside the layers": (
        "qwen2",
        {"target_modules": ["q_proj", "model.layers.1.mlp.up_proj"], "layers_to_transform": 0},
    ),
    "regular expression": ("mistral", {"target_modules": r".*\.1\.(?!mlp)\w+\.[qo]_proj"}),
    "excluded": ("mistral", {"target_modules": ["q_proj"], "exclude_modules": r".*\.0\..*"}),
    "one of two c_proj": ("gpt2", {"target_modules": ["attn.c_proj", "c_attn"]}),
    "embedding and head": ("mistral", {"target_modules": ENDS}),
    "tied embedding and head": ("smollm2", {"target_modules": ENDS}),
    "tied embedding alone": ("smollm2", {"target_modules": ["embed_tokens"]}),
    "gpt2 embeddings": ("gpt2", {"target_modules": ["wte", "wpe"], "fan_in_fan_out": False}),
    "saved ends": ("mistral", {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "saved tied head": ("smollm2", {"modules_to_save": ["lm_head"]}),
    "saved tied embedding": ("smollm2", {"modules_to_save": ["embed_tokens"]}),
    "saved norms": ("qwen3", {"modules_to_save": ["norm", "q_norm", "input_layernorm"]}),
    "saved parent": ("gpt2", {"target_modules": ["c_attn"], "modules_to_save": ["1.mlp", "ln_f"]}),
    "all biases": ("gpt2", {"target_modules": ["c_attn"], "bias": "all"}),
    "biases under LoRA": ("qwen2", {"target_modules": ["q_proj"], "bias": "lora_only"}),
    "tie kept, saved": (
        "smollm2",
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "tie kept, adapted": ("smollm2", {"target_modules": ENDS, "ensure_weight_tying": True}),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("family", "config"), CASES.values(), ids=CASES)
def test_adapters_go_both_ways(check, tiny_model, make, family, config):
    model = tiny_model(family)
    theirs = make(model, **config)
    check.agrees(load(model, theirs), model, theirs)

    # After steps too small to matter, what Graft writes must be the same adapter to PEFT.
    ours = check.train(model, "--init-adapter", theirs, lr=1e-12)
    check.agrees(load(model, ours), model, theirs)
    check.agrees(load(model, theirs), model, ours)
    if not config.get("ensure_weight_tying"):
        assert trainable(load(model, ours)) == trainable(load(model, theirs))


def trainable(model):
    """By their names in the base, since a parent may be saved whole or module by module."""
    names = (name for name, weight in model.named_parameters() if weight.requires_grad)
    return {name.replace(".modules_to_save.default", "") for name in names}


@pytest.mark.parametrize(
    ("family", "targets", "listed"),
    [
        ("mistral", "q_proj,lm_head,embed_tokens", {"q_proj", "lm_head", "embed_tokens"}),
        ("gpt2", "all-linear", {"c_attn", "c_proj", "c_fc"}),
        ("gpt2", "h.1.mlp.c_proj", {"transformer.h.1.mlp.c_proj"}),
    ],
)
def test_a_new_adapter_opens_in_peft(check, tiny_model, family, targets, listed):
    model = tiny_model(family)
    adapter = check.train(model, "--targets", targets, "--rank", 3, "--alpha", 4.5, "--rslora")
    config = json.loads((adapter / "adapter_config.json").read_text())
    assert set(config["target_modules"]) == listed
    assert (config["r"], config["lora_alpha"], config["use_rslora"]) == (3, 4.5, True)
    reference = load(model, adapter)
    expected = peft.get_peft_model_state_dict(reference, save_embedding_layers=False)
    assert weights(adapter).keys() == expected.keys()
    check.agrees(reference, model, adapter)


BASE_COPIES = {
    "untied head": ("mistral", {"target_modules": ENDS}, ["lm_head.base_layer"]),
    "untied embedding": ("mistral", {}, ["model.embed_tokens"]),
    "tied, by the head": ("smollm2", {}, ["lm_head"]),
    "tied, by the embedding": ("smollm2", {}, ["model.embed_tokens"]),
    "tied, by both": ("smollm2", {}, ["model.embed_tokens", "lm_head"]),
    "tied, under a saved head": (
        "smollm2",
        {"modules_to_save": ["lm_head"]},
        ["model.embed_tokens"],
    ),
    "tied, under a saved embedding": (
        "smollm2",
        {"modules_to_save": ["embed_tokens"]},
        ["lm_head"],
    ),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("family", "config", "modules"), BASE_COPIES.values(), ids=BASE_COPIES)
def test_saved_base_weights_replace_the_models(
    check, tiny_model, make, tmp_path, family, config, modules
):
    model = tiny_model(family)
    shape = load(model).lm_head.weight.shape
    generator = torch.Generator().manual_seed(5)
    copies = {
        f"{PREFIX}{module}.weight": 0.1 * torch.randn(shape, generator=generator)
        for module in modules
    }
    theirs = edited(make(model, **config), tmp_path / "copy", lambda tensors: tensors | copies)
    reference = load(model, theirs)
    check.agrees(reference, model, theirs)
    ours = check.train(model, "--init-adapter", theirs, lr=1e-12)
    check.agrees(load(model, ours), model, theirs)


@pytest.mark.parametrize(
    "prefix",
    [
        "model.",
        PREFIX,
        PREFIX + "model.language_model.",
        PREFIX + "language_model.model.",
        PREFIX + PREFIX + "model.",
        "_orig_mod." + PREFIX + "model.",
    ],
)
def test_other_prefixes_are_mapped(check, plain, tmp_path, prefix):
    model, adapter = plain
    moved = edited(adapter, tmp_path / "moved", renamed(PREFIX + "model.", prefix))
    check.agrees(load(model, adapter), model, moved)


def test_patterns_follow_the_names_they_were_written_for(check, tiny_model, make, tmp_path):
    def rules(body):
        return {
            "target_modules": body + r"\.layers\.\d\.mlp\..*_proj",
            "exclude_modules": [body + ".layers.1.mlp.up_proj"],
            "alpha_pattern": {f"^{body}.layers.0.mlp.up_proj": 1},
        }

    model = tiny_model("mistral")
    adapter = make(model, **rules("model"))
    rename = renamed(".layers.", ".language_model.layers.")
    moved = edited(adapter, tmp_path / "moved", rename, **rules("model.language_model"))
    check.agrees(load(model, adapter), model, moved)


def test_a_raw_state_dict_in_bf16(check, plain, tmp_path):
    def raw(tensors):
        return {
            name.replace(".weight", ".default.weight"): value.bfloat16()
            for name, value in tensors.items()
        }

    model, adapter = plain
    reference = load(model, adapter)
    for weight in reference.parameters():
        if weight.requires_grad:
            weight.data = weight.data.bfloat16().float()
    check.agrees(reference, model, edited(adapter, tmp_path / "raw", raw))


def adding(name, *shape):
    return lambda tensors: tensors | {name: torch.zeros(shape)}


FAULTS = {
    "foreign module": (renamed("layers.1.", "layers.7."), {}, "layers.7"),
    "foreign prefix": (renamed("model.layers", "vision_tower.layers"), {}, "vision_tower"),
    "stray tensor": (adding(QUERY + ".lora_magnitude_vector", 84), {}, "lora_magnitude_vector"),
    "LoRA bias": (adding(QUERY + ".lora_B.bias", 84), {}, "lora_B.bias"),
    "bias of no layer": (adding(QUERY + ".base_layer.bias", 84), {}, "has no bias"),
    "half a pair": (without("0.self_attn.q_proj.lora_B"), {}, "q_proj.lora_A"),
    "missing layer": (without("layers.1."), {}, "model.layers.1.self_attn.q_proj"),
    "no tensors": (without("lora"), {}, "lacks tensors"),
    "emptied by sharding": (adding(QUERY + ".lora_A.weight", 0), {}, "sharded"),
    "another model's size": (adding(QUERY + ".lora_A.weight", 5, 55), {}, "[5, 55]"),
    "narrower head": (adding(PREFIX + "lm_head.weight", 333, 53), {}, "[333, 53]"),
    "untargeted": (None, {"target_modules": ["q_proj"]}, "does not target"),
    "another rank": (None, {"r": 6}, "rank_pattern"),
    "unsaved module": (None, {"modules_to_save": ["lm_head"]}, "modules_to_save"),
    "broken pattern": (None, {"target_modules": "(q"}, "target_modules"),
}


@pytest.mark.parametrize(("tensors", "changes", "cause"), FAULTS.values(), ids=FAULTS)
def test_an_adapter_applies_whole_or_not_at_all(check, plain, tmp_path, tensors, changes, cause):
    model, adapter = plain
    assert cause in check.refusal(model, edited(adapter, tmp_path / "bad", tensors, **changes))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("use_dora", True),
        ("use_qalora", True),
        ("lora_bias", True),
        ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", "olora"),
        ("init_lora_weights", "loftq"),
        ("alora_invocation_tokens", [4]),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("use_next_idea", True),
        ("next_idea_config", {"size": 2}),
        ("target_parameters", ["embed_tokens.weight"]),
        ("use_bdlora", {"nblocks": 2}),
        ("arrow_config", {"top_k": 3}),
    ],
)
def test_unimplemented_features_are_refused_by_name(check, plain, tmp_path, key, value):
    model, adapter = plain
    assert f"'{key}'" in check.refusal(model, edited(adapter, tmp_path / "bad", **{key: value}))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tied_factors_that_differ_are_refused(check, tiny_model, make, tmp_path):
    model = tiny_model("smollm2")
    tied = make(model, target_modules=ENDS, ensure_weight_tying=True)
    apart = edited(tied, tmp_path / "apart", adding(PREFIX + "lm_head.lora_A.weight", 5, 78))
    assert "ensure_weight_tying" in check.refusal(model, apart)


def test_only_settings_that_peft_lacks_are_warned_about(check, plain, tmp_path):
    model, adapter = plain
    assert "warning" not in check.evaluate(model, adapter).stderr
    newer = edited(adapter, tmp_path / "newer", next_idea_size=16)
    assert "next_idea_size" in check.evaluate(model, newer).stderr


def test_wrong_folders_say_what_they_are(check, plain, tmp_path):
    model, adapter = plain
    nameless = edited(adapter, tmp_path / "nameless", base_model_name_or_path=None)
    assert "--adapter" in check.refusal(nameless)
    assert "not an adapter" in check.refusal(model, model)
    pickled = edited(adapter, tmp_path / "pickled")
    (pickled / "adapter_model.safetensors").rename(pickled / "adapter_model.bin")
    assert "pickle" in check.refusal(model, pickled)
