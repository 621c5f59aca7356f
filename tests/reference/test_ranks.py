"""Every layout of ranks gives the result of one process."""

import functools

import pytest
import sharded_runs as sharded
import tiny_models
import training_runs as runs
from sharded_runs import ADAMW, CLIPPED, LENGTHS, SGD, Comparison
from training_runs import column, metrics

HEADS = {"num_attention_heads": 12, "head_dim": 8, "num_hidden_layers": 4}
# Each splits 2, 3 and 4 ways. The first and the last have one key head for all ranks.
MODELS = {
    "dense": (
        "llama",
        HEADS
        | {"num_key_value_heads": 1, "hidden_size": 60, "vocab_size": 331}
        | {"tie_word_embeddings": True},
    ),
    "experts": ("qwen3_moe", HEADS | {"num_key_value_heads": 12}),
    "hybrid": (
        "qwen3_5_moe",
        HEADS
        # With less, the delta rule's norm magnifies rounding until one process, on two instruction
        # sets, differs from itself by more than the tolerance.
        | {"rms_norm_eps": 0.05, "num_key_value_heads": 1, "head_dim": 24}
        | {"linear_num_key_heads": 1, "linear_num_value_heads": 12}
        | {"layer_types": ("linear_attention", "full_attention") * 2},
    ),
}
KINDS = ("tensor", "expert", "pipeline")
LAYOUTS = [
    *(f"--ranks {n} --shard {how}" for n in (2, 3, 4) for how in ("full", "grad-op", "none")),
    "--ranks 4 --shard hybrid --shard-group 2",
    "--ranks 2 --use-orig-params",
    "--ranks 3 --use-orig-params --shard grad-op",
    "--ranks 3 --no-limit-all-gathers",
    "--ranks 4 --no-limit-all-gathers --use-orig-params --shard hybrid --shard-group 2",
    *(f"--ranks {n} --{kind}-parallel {n}" for n in (2, 3, 4) for kind in KINDS),
    *(f"--ranks 4 --{kind}-parallel 2" for kind in KINDS),
    "--ranks 4 --tensor-parallel 2 --pipeline-parallel 2",
    "--ranks 4 --tensor-parallel 2 --expert-parallel 2",
    "--ranks 4 --pipeline-parallel 2 --expert-parallel 2",
    "--ranks 4 --expert-parallel 2 --shard none",
]
CASES = [
    (m, layout) for m in MODELS for layout in LAYOUTS if m != "dense" or "expert" not in layout
]


@pytest.fixture(scope="module")
def compare(graft, tmp_path_factory, tiny_adapter):
    @functools.cache
    def model_of(name):
        family, config = MODELS[name]
        config = {k: list(v) if isinstance(v, tuple) else v for k, v in config.items()}
        return tiny_models.make_model(tmp_path_factory.mktemp(name), family, **config)

    @functools.cache
    def build(name, lora):
        model = model_of(name)
        adapter = tiny_adapter(model, experts=True) if lora else None
        rows = tiny_models.random_rows(model, LENGTHS)
        return Comparison(runs.Job(graft, tmp_path_factory.mktemp("runs"), model, rows, adapter))

    return build


@pytest.mark.parametrize(("model", "layout"), CASES)
def test_layout(compare, model, layout):
    # The methods take turns, so that each meets each optimizer.
    lora = CASES.index((model, layout)) % 2 == 0
    compare(model, lora).check(layout, CLIPPED)
    compare(model, not lora).check(layout, SGD)
    compare(model, lora).check(layout, ADAMW)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_all_four_kinds_at_once(compare, lora):
    layout = "--ranks 16 --tensor-parallel 2 --pipeline-parallel 2 --expert-parallel 2"
    compare("hybrid", lora).check(layout)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_ranks_without_experts_and_experts_without_tokens(job, tiny_model, tiny_adapter, lora):
    model = tiny_model("qwen3_moe", num_experts=3, num_experts_per_tok=1)
    adapter = tiny_adapter(model, experts=True) if lora else None
    rows = tiny_models.random_rows(model, (2, 2, 40, 3, 2, 2))
    Comparison(job(model, rows, adapter)).check("--ranks 4 --expert-parallel 4")


@pytest.mark.parametrize(
    "layout",
    [
        "--ranks 4 --tensor-parallel 2 --pipeline-parallel 2",
        "--ranks 4 --expert-parallel 2",
        "--ranks 3 --pipeline-parallel 3",
    ],
)
def test_recomputing_balancing_and_validating(compare, layout):
    comparison = compare("hybrid", False)
    flags = ("--checkpointing", "on", "--router-aux-loss", 0.5)
    comparison.check(layout, CLIPPED, *flags, "--eval-data", comparison.job.data, "--eval-every", 2)


@pytest.mark.parametrize(
    "layout", ["--ranks 3 --tensor-parallel 3", "--ranks 4 --tensor-parallel 2"]
)
def test_dropout_does_not_follow_the_layout(compare, layout):
    compare("dense", True).check(layout, CLIPPED, "--dropout", 0.3)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ("embed_tokens", "lm_head", "k_proj")},
        {"target_modules": ("v_proj",), "modules_to_save": ("lm_head", "embed_tokens", "norm")},
        # A row layer's bias is on one rank alone.
        {"target_modules": ("up_proj",), "layers_to_transform": 1, "bias": "all"},
        # The first stage then trains nothing.
        {"target_modules": ("o_proj",), "layers_to_transform": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "layout", ["--tensor-parallel 2 --pipeline-parallel 2", "--use-orig-params"]
)
def test_unusual_adapters(job, tiny_model, tmp_path, settings, layout):
    model = tiny_model("llama")
    settings = {k: list(v) if isinstance(v, tuple) else v for k, v in settings.items()}
    adapter = tiny_models.make_adapter(tmp_path / "adapter", model, **settings)
    rows = tiny_models.random_rows(model, LENGTHS)
    Comparison(job(model, rows, adapter)).check(f"--ranks 4 {layout}")


def test_bf16_gathers_half_the_bytes_for_the_same_products(compare):
    comparison = compare("experts", True)
    flags = (*SGD, "--precision", "bf16")
    run = comparison.on_ranks("--ranks 2", *flags)
    first, alone = metrics(run)[0], metrics(comparison.one_process(*flags))[0]
    assert first["loss"] == pytest.approx(alone["loss"], abs=sharded.FIGURE_TOLERANCE)
    in_f32 = metrics(comparison.on_ranks("--ranks 2", *SGD))[0]
    assert first["received_bytes"] < in_f32["received_bytes"]


def test_strategies_move_what_they_should(compare):
    def received(how):
        run = compare("dense", False).on_ranks(f"--ranks 2 {how}", *SGD)
        return sum(column(metrics(run), "received_bytes"))

    kept = received("--shard grad-op")
    assert received("--shard full") > kept > received("--shard none")
    assert received("--no-limit-all-gathers") == kept
