"""Each family's numbers against transformers and PEFT: forward, backward and ten AdamW steps."""

import json
import math
from pathlib import Path

import pytest
import tiny_models
import torch
import training_runs as runs
from edited_models import edited
from tiny_models import EXPERT_FAMILIES, FAMILIES, random_rows

each_family = pytest.mark.parametrize("family", FAMILIES)
each_method = pytest.mark.parametrize("method", ["lora", "full"])
# "experts" is LoRA on all linear layers, the experts and the routers.
each_family_and_its_widest_methods = pytest.mark.parametrize(
    ("family", "method"),
    [
        (family, method)
        for family in FAMILIES
        for method in ("experts" if family in EXPERT_FAMILIES else "lora", "full")
    ],
)
TOP_K_KEYS = ("num_experts_per_tok", "top_k_experts")
# Two roundings' errors are compared by their sizes, which a few tokens would leave to chance.
MANY_TOKENS = (7, 131, 2, 70, 33, 250, 250, 250)
# However many tokens one gradient has, the error of a norm's 14 weights is left to chance.
BATCH_LENGTHS = (7, 2, 33, 200)
MANY_BATCHES = BATCH_LENGTHS * 7


def instruction_sets():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"avx2": "avx2", "avx512": "avx512bw", "avx512-bf16": "avx512_bf16"}
    return ["portable"] + [
        pytest.param(name, marks=pytest.mark.skipif(flag not in flags, reason=f"no {flag} here"))
        for name, flag in needs.items()
    ]


@pytest.fixture
def tiny_job(job, tiny_model, tiny_adapter):
    def build(family, method, lengths=(7, 131, 2, 70, 33), **options):
        model = tiny_model(family, **options)
        adapter = None if method == "full" else tiny_adapter(model, experts=method == "experts")
        return job(model, random_rows(model, lengths), adapter)

    return build


def check_forward_and_backward(job, **options):
    reference = job.reference()
    runs.assert_log_probabilities_match(job.log_probabilities(**options), reference, job.rows)
    expected = runs.reference_gradient(reference, job.rows)
    runs.assert_tensors_match(job.gradient("run", **options), expected)


def root_mean_square(values):
    return torch.as_tensor(values).square().mean().sqrt().item()


def bf16_errors(job, reference, **options):
    """Of each token's log-probability: Graft's, and autocast's."""
    with torch.no_grad():
        exact = torch.cat(tiny_models.log_probabilities(reference, job.rows))
        with torch.autocast("cpu", torch.bfloat16):
            theirs = torch.cat(tiny_models.log_probabilities(reference, job.rows))
    ours = torch.cat(job.log_probabilities("--precision", "bf16", **options))
    return ours - exact, theirs - exact


def bf16_gradient_errors(job, reference, **options):
    """Of each tensor's gradient, as a geometric mean over the batches: Graft's, and autocast's."""
    errors = []
    for first in range(0, len(job.rows), len(BATCH_LENGTHS)):
        batch = job.on_rows(f"from-{first}", job.rows[first : first + len(BATCH_LENGTHS)])
        exact = runs.reference_gradient(reference, batch.rows)
        ours = batch.gradient("run", "--precision", "bf16", **options)
        theirs = runs.reference_gradient(reference, batch.rows, autocast=True)
        errors.append([[*runs.relative_errors(side, exact).values()] for side in (ours, theirs)])
    return torch.tensor(errors).log().mean(0).exp()


def check_bf16_against_autocast(job, **options):
    reference = job.reference()
    ours, theirs = bf16_errors(job, reference, **options)
    # The lower bounds show that the products really were in bf16.
    assert 0.1 < root_mean_square(ours) / root_mean_square(theirs) <= 1.25

    ours, theirs = bf16_gradient_errors(job, reference, **options)
    assert 0.1 < root_mean_square(ours) / root_mean_square(theirs) <= 1.25
    assert ours.max() <= 1.25 * theirs.max()


@each_family
@each_method
def test_log_probabilities_and_gradients(tiny_job, family, method):
    check_forward_and_backward(tiny_job(family, method))


@pytest.mark.parametrize("family", EXPERT_FAMILIES)
def test_lora_on_experts_and_routers(tiny_job, family):
    check_forward_and_backward(tiny_job(family, "experts"))


@each_family_and_its_widest_methods
def test_ten_adamw_steps(tiny_job, family, method):
    job = tiny_job(family, method, lengths=(9, 75, 2, 30))
    flags = ("--lr", 2e-3, "--steps", 10, "--batch-size", 2, "--no-shuffle")
    run = job.train("run", "--method", "lora" if job.adapter else "full", *flags)

    reference = job.reference()
    expected = runs.reference_training(reference, runs.batches(job.rows, 2, 10), lr=2e-3, warmup=1)
    assert expected[8]["loss"] < expected[0]["loss"] - 0.1
    runs.assert_logs_match(runs.metrics(run), expected)
    result, wanted = (tiny_models.mean_loss(m, job.rows).item() for m in (job.open(run), reference))
    assert result == pytest.approx(wanted, abs=1e-3)


def smoothed(family):
    """Changes that leave no step or pole in the gradient.

    Rounding takes a few tokens across one on either side, and those few would decide a mean square.
    So every token takes all experts and sees all keys, and there is no clamp and no n-gram's gate.
    """
    config = tiny_models.CONFIGS[family]
    counts = {"num_experts", "num_local_experts", "n_routed_experts"} & config.keys()
    changes = {key: config[count] for count in counts for key in TOP_K_KEYS} | {
        "topk_group": config.get("n_group"),
        "indexer_budget": 300,
        "swiglu_limit": 7.0,
        "ple_layer_ids": None,
    }
    if family == "llama4":
        # Without RoPE a key's bias has no gradient, and so no relative error.
        changes["attention_bias"] = False
    return {key: value for key, value in changes.items() if key in config}


@each_family_and_its_widest_methods
def test_bf16_is_as_accurate_as_autocast(tiny_job, family, method):
    check_bf16_against_autocast(tiny_job(family, method, MANY_BATCHES, **smoothed(family)))


@pytest.mark.parametrize("prefix", [0, 40])
def test_bf16_where_keys_and_values_have_large_biases(
    job, tiny_model, tiny_adapter, tmp_path, prefix
):
    """They cancel in the scores' gradients, but only if the output's rounding is kept out."""

    def add_offsets(tensors):
        for name in filter(lambda name: name.endswith("c_attn.bias"), tensors):
            tensors[name] += torch.tensor([0, 16, 2]).repeat_interleave(len(tensors[name]) // 3)
        return tensors

    model = edited(tiny_model("gpt2"), tmp_path / "model", add_offsets)
    start = {"input_ids": [*range(prefix)], "labels": [tiny_models.NO_LABEL] * prefix}
    rows = [{key: start[key] + row[key] for key in row} for row in random_rows(model, MANY_BATCHES)]
    check_bf16_against_autocast(job(model, rows, tiny_adapter(model)))


@pytest.mark.parametrize("family", [family for family in FAMILIES if smoothed(family)])
def test_bf16_with_choices_is_as_accurate_on_most_tokens(tiny_job, family):
    job = tiny_job(family, "lora", MANY_TOKENS)
    ours, theirs = (errors.abs() for errors in bf16_errors(job, job.reference()))
    for share in (0.5, 0.9):
        assert 0.1 < ours.quantile(share) / theirs.quantile(share) <= 1.25


@pytest.mark.parametrize("family", ["phi3", "gemma4"])
@each_method
def test_gradients_however_the_work_is_cut(tiny_job, family, method):
    """One row is exactly as long as phi3's trained length, and one a token longer."""
    job = tiny_job(family, method, lengths=(66, 5, 67, 9, 12, 70))
    expected = runs.reference_gradient(job.reference(), job.rows)
    for name, tokens in (("together", 512), ("apart", 70)):
        flags = ("--checkpointing", "on", "--micro-tokens", tokens)
        runs.assert_tensors_match(job.gradient(name, *flags), expected)


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("gpt_oss", "experts"),
        ("deepseek_v3", "experts"),
        ("llama4", "full"),
        ("gemma4_moe", "full"),
        ("qwen3_next", "full"),
        ("qwen3_5_moe", "experts"),
    ],
)
def test_experts_and_memories_however_the_work_is_cut(tiny_job, family, method):
    """Rows end just before, on and after the edges of the delta rule's chunks."""
    job = tiny_job(family, method, lengths=(64, 2, 65, 3, 63, 129))
    expected = runs.reference_gradient(job.reference(), job.rows)
    for checkpointing, tokens in (("on", 512), ("off", 70)):
        flags = ("--checkpointing", checkpointing, "--micro-tokens", tokens)
        runs.assert_tensors_match(job.gradient(checkpointing, *flags), expected)


EDGES_OF_ROUTING = {
    "every expert": ("qwen3_moe", {"num_experts_per_tok": 7}),
    "every expert of the open groups": ("deepseek_v3", {"num_experts_per_tok": 6}),
    "one expert": ("qwen2_moe", {"num_experts": 1, "num_experts_per_tok": 1}),
    "one for each token": ("llama4", {"num_experts_per_tok": 1}),
    "more experts than tokens": ("mixtral", {"num_local_experts": 67}),
}


@pytest.mark.parametrize("method", ["experts", "full"])
@pytest.mark.parametrize(("family", "options"), EDGES_OF_ROUTING.values(), ids=EDGES_OF_ROUTING)
def test_edges_of_routing(tiny_job, family, options, method):
    check_forward_and_backward(tiny_job(family, method, lengths=(7, 2, 19), **options))


@pytest.mark.parametrize("method", ["experts", "full"])
def test_all_tokens_on_one_expert(job, tiny_model, tiny_adapter, tmp_path, method):
    def favour_one(tensors):
        bias = 2.0 * (torch.arange(12) == 4)
        return tensors | {name: bias.clone() for name in tensors if "correction_bias" in name}

    changes = {"num_experts_per_tok": 1, "norm_topk_prob": False}
    model = edited(tiny_model("glm4_moe"), tmp_path / "model", favour_one, **changes)
    adapter = tiny_adapter(model, experts=True) if method == "experts" else None
    crowded = job(model, random_rows(model), adapter)
    check_forward_and_backward(crowded)
    if method == "full":
        before, after = (
            runs.weights(m)["model.layers.1.mlp.experts.down_proj"]
            for m in (crowded.reference(), crowded.open(tmp_path / "run"))
        )
        assert (before != after).flatten(1).any(1).nonzero().tolist() == [[4]]


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("check", [check_forward_and_backward, check_bf16_against_autocast])
@pytest.mark.parametrize(
    ("family", "method"), [("qwen3", "lora"), ("gpt2", "full"), ("qwen3_5_moe", "experts")]
)
def test_each_instruction_set(tiny_job, family, method, check, isa):
    bf16 = {"lengths": MANY_BATCHES, **smoothed(family)}
    options = bf16 if check is check_bf16_against_autocast else {}
    check(tiny_job(family, method, **options), env={"GRAFT_ISA": isa})


@each_method
def test_sizes_beyond_one_cache_block(tiny_job, method):
    shape = {"hidden_size": 582, "intermediate_size": 1543, "num_hidden_layers": 1}
    job = tiny_job("llama", method, (1100, 270), max_position_embeddings=2048, **shape)
    check_forward_and_backward(job)


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sharded_half_precision_weights_lose_nothing_in_f32(tiny_job, family, dtype):
    job = tiny_job(family, "lora", dtype=dtype, shard_size="60KB")
    assert len(list(job.model.glob("*.safetensors"))) > 2
    check_forward_and_backward(job)


@pytest.mark.parametrize("family", ["mistral", "gpt2", "llama4", "qwen3_next"])
@each_method
def test_rows_that_begin_alike(job, tiny_model, tiny_adapter, family, method):
    model = tiny_model(family)
    prefix, *rows = random_rows(model, (40, 9, 30, 2, 17))
    untrained = [tiny_models.NO_LABEL] * 40
    rows = [
        {"input_ids": prefix["input_ids"] + row["input_ids"], "labels": labels + row["labels"]}
        for row, labels in zip(rows, [untrained] * 3 + [prefix["labels"]], strict=True)
    ]
    adapter = tiny_adapter(model) if method == "lora" else None
    check_forward_and_backward(job(model, [*rows, rows[0], prefix], adapter))


ADAPTERS = {
    "rslora": ("mistral", {"use_rslora": True}),
    "rank 1": ("mistral", {"r": 1}),
    "rank above the width": ("mistral", {"r": 67}),
    "patterns": (
        "qwen2",
        {
            "rank_pattern": {"q_proj": 3, "layers.1.mlp.up_proj": 18},
            "alpha_pattern": {"q_proj": 11, "down_proj": 2},
        },
    ),
    "some layers": ("qwen2", {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]}),
    "regular expression": ("gpt2", {"target_modules": r".*\.[02]\.(attn|mlp)\.c_proj"}),
    "embedding and head": ("mistral", {"target_modules": ["embed_tokens", "v_proj", "lm_head"]}),
    "tied head": ("smollm2", {"target_modules": ["o_proj", "lm_head"]}),
    "saved modules": ("mistral", {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "saved tied head": ("smollm2", {"modules_to_save": ["lm_head"]}),
    "saved norms": ("qwen3", {"modules_to_save": ["input_layernorm"]}),
    "scaled embedding": ("gemma2", {"target_modules": ["embed_tokens", "lm_head"]}),
    "saved norms with an offset": ("gemma3", {"modules_to_save": ["k_norm"]}),
    "per-layer embedding": ("gemma4", {"target_modules": ["embed_tokens_per_layer"]}),
    "shared keys": ("gemma4", {"target_modules": ["k_proj"], "layers_to_transform": [1, 2]}),
}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(("family", "config"), ADAPTERS.values(), ids=ADAPTERS)
def test_peft_adapters_are_applied_and_trained(job, tiny_model, tmp_path, family, config):
    model = tiny_model(family)
    adapter = tiny_models.make_adapter(tmp_path / "adapter", model, **config)
    check_forward_and_backward(job(model, random_rows(model, (7, 40)), adapter))


def test_eval_reports_the_mean_over_trained_tokens(graft, tiny_job):
    job = tiny_job("mistral", "lora")
    flags = ("--adapter", job.adapter, "--precision", "f32", "--json")
    report = json.loads(graft("eval", job.model, job.data, *flags).stdout)
    expected = torch.cat(tiny_models.log_probabilities(job.reference(), job.rows))
    loss = -expected.mean().item()
    assert report["loss"] == pytest.approx(loss, abs=1e-5)
    assert report["perplexity"] == pytest.approx(math.exp(loss), rel=1e-5)
    assert (report["rows"], report["target_tokens"]) == (len(job.rows), len(expected))
