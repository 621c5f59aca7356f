"""`graft inspect` reports what transformers and PEFT find in the same files."""

import json
import re

import pytest
import tiny_models
import torch
from edited_models import edited, load


@pytest.fixture
def inspect(graft):
    return lambda path: json.loads(graft("inspect", path, "--json").stdout)


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_a_model(inspect, tiny_model, family):
    reference = load(tiny_model(family))
    saved = reference.state_dict()
    buffers = sum(
        value.numel()
        for name, value in reference.named_buffers()
        if name in saved and value.is_floating_point()
    )
    config = reference.config
    expected = {
        "kind": "model",
        "family": config.model_type,
        "parameters": reference.num_parameters(),
        "weight_bytes": 4 * (reference.num_parameters() + buffers),
        "dtype": "F32",
        "layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "heads": config.num_attention_heads,
        "vocabulary": config.vocab_size,
        "tied_head": config.tie_word_embeddings,
        "tokenizer": False,
        "unread": [],
    }
    facts = inspect(tiny_model(family))
    assert {key: facts[key] for key in expected} == expected


BLOCKS = {
    "gpt_oss": {
        "mixers": {"attention": 2},
        "feed_forward_size": None,
        "experts": 7,
        "experts_per_token": 3,
        "expert_size": 37,
        "targets": [
            "embed_tokens",
            "experts",
            "k_proj",
            "lm_head",
            "o_proj",
            "q_proj",
            "router",
            "v_proj",
        ],
    },
    "deepseek_v3": {
        "mixers": {"latent_attention": 3},
        "head_size": 24,
        "latent_size": 22,
        "experts_per_token": 3,
        "expert_layers": 2,
        "shared_expert_size": 38,
    },
    "llama4": {"attention_chunk": 23, "feed_forward_size": 83, "experts_per_token": 2},
    "qwen3_next": {
        "mixers": {"attention": 1, "delta_rule": 2},
        "delta_key_heads": 2,
        "delta_value_heads": 6,
        "experts_per_token": 3,
    },
}


@pytest.mark.parametrize("family", BLOCKS)
def test_experts_and_mixers(inspect, tiny_model, family):
    facts, expected = inspect(tiny_model(family)), BLOCKS[family]
    assert {key: facts[key] for key in expected} == expected
    assert facts["active_parameters"] == sum(
        weight[: expected["experts_per_token"] if ".experts." in name else None].numel()
        for name, weight in load(tiny_model(family)).named_parameters()
    )


def test_a_sharded_model_as_a_table(graft, tiny_model):
    model = tiny_model("qwen2", dtype=torch.bfloat16, tokenizer=True, shard_size="40KB")
    table = dict(line.split(maxsplit=1) for line in graft("inspect", model).stdout.splitlines())
    assert table["dtype"] == "BF16"
    assert (table["sliding_window"], table["sliding_layers"]) == ("67", "2")
    assert (table["tokenizer"], table["chat_template"], table["unread"]) == ("yes", "yes", "none")


def test_unread_tensors_are_listed(graft, inspect, tiny_model, tmp_path):
    extra = {"score.weight": torch.zeros(2, 54), "steps": torch.tensor([3])}
    model = edited(tiny_model("mistral"), tmp_path / "model", lambda tensors: tensors | extra)
    assert inspect(model)["unread"] == ["score.weight", "steps"]
    assert re.search(r"unread +score.weight\n +steps\n", graft("inspect", model).stdout)


def test_an_adapter_needs_no_base_model(inspect, tiny_model, tmp_path):
    model = tiny_model("mistral")
    adapter = tiny_models.make_adapter(
        tmp_path / "adapter",
        model,
        target_modules=["q_proj", "up_proj"],
        rank_pattern={"up_proj": 2},
        modules_to_save=["norm"],
        use_rslora=True,
    )
    expected = {
        "kind": "adapter",
        "base_model": "absent/model",
        "parameters": load(model, adapter).get_nb_trainable_parameters()[0],
        "rank": [2, 5],
        "alpha": 7,
        "rslora": True,
        "targets": ["q_proj", "up_proj"],
        "adapted_modules": 4,
        "saved_modules": ["model.norm"],
        "unread": [],
    }
    facts = inspect(edited(adapter, tmp_path / "moved", base_model_name_or_path="absent/model"))
    assert {key: facts[key] for key in expected} == expected

    unread = inspect(edited(adapter, tmp_path / "narrowed", target_modules=["q_proj"]))["unread"]
    assert len(unread) == 4
    assert all("up_proj" in name for name in unread)


def test_a_folder_that_is_neither(graft, tmp_path):
    assert "config.json" in graft("inspect", tmp_path, status=2).stderr
