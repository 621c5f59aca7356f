"""Qwen4's streams, n-gram embeddings and indexer, beyond what every family is tested for."""

import functools

import pytest
import safetensors.torch
import tiny_models
import torch
import training_runs as runs
import transformers
from edited_models import ABSENT, Checker, edited
from test_parity import check_forward_and_backward
from tiny_models import CONFIGS, random_rows
from transformers.models.qwen4 import modeling_qwen4

HASHING = "model.layers.2.ple.ple_embedding"


@pytest.fixture
def check(graft, tmp_path):
    return Checker(graft, tmp_path)


def stored(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def test_several_layers_with_longer_ngrams(job, tmp_path):
    """A pass has more look-ups than are gathered at once.

    The gate's square root has no finite slope at 0. With most seeds a token comes so near it that
    PyTorch in f32 is over 1e-4 from itself in f64; with this one it is 4e-6.
    """
    model = tiny_models.make_model(
        tmp_path / "model",
        "qwen4_exp",
        model_type="qwen4_moe_text",
        seed=6,
        output_gate_type=None,
        ple_layer_ids=[3, 1],
        ngram_size=4,
        heads_per_ngram=7,
        make_ngram_vocab_size_divisible_by=7,
    )
    check_forward_and_backward(job(model, random_rows(model)))


def in_one_piece(tensors):
    shards = [tensors.pop(f"{HASHING}.ngram_embedding.shard_{i}.weight") for i in range(5)]
    return tensors | {f"{HASHING}.ngram_embedding.weight": torch.cat(shards)}


@pytest.mark.parametrize("layout", [None, in_one_piece], ids=["shards", "one piece"])
def test_lora_on_the_ngram_table(job, tiny_model, tmp_path, layout):
    model = edited(tiny_model("qwen4_exp"), tmp_path / "model", layout)
    adapter = tiny_models.make_adapter(
        tmp_path / "adapter", model, target_modules=["ngram_embedding"]
    )
    check_forward_and_backward(job(model, random_rows(model, (7, 40)), adapter))


@pytest.mark.parametrize(
    "name", ["qwen_sparse_attention", "deepseek_sparse_attention", "minimax_m3_sparse"]
)
def test_older_names_of_indexed_attention(check, tiny_model, tmp_path, name):
    """transformers 5.17 saves the first."""
    types = ["linear_attention", name, "linear_attention"]
    model = edited(tiny_model("qwen4_exp"), tmp_path / "model", layer_types=types)
    check.agrees(tiny_models.load(model), model)


def test_hashes_wrap_around_as_pytorchs_do(check, tiny_model, tmp_path):
    multipliers = [2**62 + 1, -(2**61) - 3, 2**63 - 1]
    model = edited(
        tiny_model("qwen4_exp"),
        tmp_path / "model",
        lambda tensors: tensors | {f"{HASHING}.layer_multipliers": torch.tensor(multipliers)},
        ple_layer_multipliers=multipliers,
    )
    check.agrees(tiny_models.load(model), model)


@pytest.mark.parametrize(
    "buffer", ["layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets"]
)
def test_stored_hash_constants_must_be_the_configs(check, tiny_model, tmp_path, buffer):
    def change(tensors):
        tensors[f"{HASHING}.{buffer}"][-1] -= 1
        return tensors

    assert buffer in check.refusal(edited(tiny_model("qwen4_exp"), tmp_path / "model", change))


def test_full_tuning_keeps_the_layout_and_leaves_the_indexer(check, tiny_model):
    model = tiny_model("qwen4_exp")
    before = stored(model)
    after = stored(check.train(model, "--method", "full", "--weight-decay", 0.5))
    table = {name for name in before if HASHING in name}
    assert {name for name in after if HASHING in name} == table
    for name in table | {name for name in before if ".indexer." in name}:
        assert after[name].dtype == before[name].dtype
        assert torch.equal(after[name], before[name]) != (".shard_" in name), name


def test_rows_around_the_budget(job, tiny_model):
    """With 18 tokens before its last, a row is the first to leave out a group."""
    model = tiny_model("qwen4")
    reference = tiny_models.load(model)
    for row in random_rows(model, (18, 19, 20)):
        runs.assert_log_probabilities_match(job(model, [row]).log_probabilities(), reference, [row])


def test_ties_go_to_the_earlier_group(check, tiny_model, monkeypatch):
    """With one head, half of the scores are 0."""
    stable = functools.partial(modeling_qwen4.select_topk_indices, deterministic=True)
    monkeypatch.setattr(modeling_qwen4, "select_topk_indices", stable)
    model = tiny_model("qwen4", indexer_n_heads=1, indexer_budget=24, indexer_compress_ratio=2)
    check.agrees(tiny_models.load(model), model)


def test_the_choice_of_keys_matters_to_the_tiny_model(check, tiny_model, tmp_path):
    model = tiny_model("qwen4")
    dense = edited(model, tmp_path / "dense", indexer_budget=300)
    check.agrees(tiny_models.load(dense), dense)
    with pytest.raises(AssertionError):
        check.agrees(tiny_models.load(dense), model)


@pytest.mark.parametrize(
    ("wrapper", "family"),
    [("qwen4", "qwen4"), ("qwen4_exp", "qwen4_exp"), ("qwen4_moe", "qwen4_exp")],
)
def test_inside_a_vision_model(check, tiny_model, tmp_path, wrapper, family):
    text = tiny_models.load(tiny_model(family))
    settings = text.config.to_dict() | {"model_type": f"{wrapper}_text"}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    config = transformers.AutoConfig.for_model(
        wrapper,
        text_config=settings,
        vision_config=vision | {"out_hidden_size": CONFIGS[family]["hidden_size"]},
    )
    whole = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path / "model")
    check.agrees(whole.eval(), tmp_path / "model")


IMPOSSIBLE = [
    ("hc_count", 1),
    ("hc_count", 65),
    ("output_gate_type", "gelu"),
    ("indexer_n_heads", ABSENT),
    ("indexer_kv_heads", 2),
    ("indexer_budget", 16),
    ("indexer_head_dim", 10),
    ("ple_layer_ids", [2]),
    ("ple_layer_ids", [0]),
    ("ple_layer_ids", [4]),
    ("ple_layer_ids", list(range(17))),
    ("ple_embed_dim", 40),
    ("ple_layer_multipliers", [1, 3]),
    ("ngram_size", 1),
    ("ngram_vocab_size_base", 2**30),
    ("eos_token_id", None),
]


@pytest.mark.parametrize(("key", "value"), IMPOSSIBLE, ids=[key for key, _ in IMPOSSIBLE])
def test_impossible_settings_are_refused_by_name(check, tiny_model, tmp_path, key, value):
    model = edited(tiny_model("qwen4_exp"), tmp_path / "model", **{key: value})
    assert f"'{key}' is" in check.refusal(model)
