"""Every family and weight type can be split, and gets PyTorch's gradient when it is."""

import statistics

import pytest
import training_runs as runs
from sharded_runs import CLIPPED, LENGTHS, Comparison
from tiny_models import CONFIGS, EXPERT_FAMILIES, FAMILIES, random_rows

SPLIT = ("--threads", 1, "--micro-tokens", 70)


def tensor_ranks(family):
    config = CONFIGS[family]
    heads = config.get("num_attention_heads") or config["n_head"]
    return 3 if heads == 3 or config.get("num_key_value_heads") == 3 else 2


def check_gradient(job, *flags):
    expected = runs.reference_gradient(job.reference(), job.rows)
    runs.assert_tensors_match(job.gradient("run", *SPLIT, *flags, timeout=120), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_full_tuning_over_tensors_and_stages(job, tiny_model, family):
    model = tiny_model(family)
    ranks = tensor_ranks(family)
    layout = ("--ranks", 2 * ranks, "--tensor-parallel", ranks, "--pipeline-parallel", 2)
    check_gradient(job(model, random_rows(model)), *layout)


@pytest.mark.parametrize("family", FAMILIES)
def test_lora_over_tensors_shards_and_experts(job, tiny_model, tiny_adapter, family):
    model = tiny_model(family)
    ranks = tensor_ranks(family)
    experts = ("--expert-parallel", 2) if family in EXPERT_FAMILIES else ()
    adapter = tiny_adapter(model, experts=True)
    layout = ("--ranks", 2 * ranks, "--tensor-parallel", ranks, *experts)
    check_gradient(job(model, random_rows(model), adapter), *layout)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("phi3", {"num_attention_heads": 4, "hidden_size": 72}),
        ("minimax_m2", {"num_attention_heads": 4}),
        ("gemma4", {"num_attention_heads": 4}),
        ("qwen3_next", {"num_attention_heads": 4, "linear_num_value_heads": 8}),
    ],
)
def test_two_key_heads_on_four_ranks(job, tiny_model, tiny_adapter, family, config, lora):
    model = tiny_model(family, **config)
    adapter = tiny_adapter(model) if lora else None
    check_gradient(job(model, random_rows(model), adapter), "--ranks", 4, "--tensor-parallel", 4)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_next", "qwen3_5", "qwen4_exp"])
def test_gguf_files_are_split_in_their_own_order(file_job, convertible, tiny_adapter, family, lora):
    model = convertible(family)
    adapter = tiny_adapter(model.folder, experts=True) if lora else None
    job = file_job(model.converted(), model.folder, adapter)
    check_gradient(job, "--ranks", 6, "--tensor-parallel", 2 if family == "gpt_oss" else 6)


@pytest.mark.parametrize("first", ["--tensor-parallel", "--expert-parallel"])
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4_moe"])
def test_bf16_is_about_as_accurate_as_in_one_process(job, tiny_model, family, first):
    # Every expert is chosen, since one flipped choice would outweigh all rounding.
    model = tiny_model(
        family, **{"top_k_experts" if "gemma" in family else "num_experts_per_tok": 7}
    )
    work = job(model, random_rows(model))
    expected = runs.reference_gradient(work.reference(), work.rows)

    def error(name, *layout):
        gradient = work.gradient(name, *SPLIT, "--precision", "bf16", *layout)
        return statistics.median(runs.relative_errors(gradient, expected).values())

    assert error("ranks", "--ranks", 8, first, 2, "--pipeline-parallel", 2) < 2 * error("alone")


QUANTISED_LAYOUTS = ["--ranks 3", "--ranks 2 --tensor-parallel 2", "--ranks 4 --tensor-parallel 2"]


@pytest.mark.parametrize("layout", QUANTISED_LAYOUTS)
@pytest.mark.parametrize(
    ("family", "kind", "sizes"),
    [
        # A rank's columns start inside a block.
        ("llama", "q8_0", {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16}),
        ("llama", "q4_k", {"hidden_size": 768, "intermediate_size": 256, "vocab_size": 99}),
        # NF4's blocks run on from row to row, and a row may end in the middle of a byte.
        ("llama", "nf4", {}),
        ("qwen3_moe", "nf4", {"hidden_size": 64, "moe_intermediate_size": 96}),
        # Its experts are transposed on the way.
        ("gpt_oss", "q8_0", {"hidden_size": 64, "intermediate_size": 96}),
    ],
)
def test_each_rank_quantises_its_own_part(
    job, tiny_model, tiny_adapter, family, kind, sizes, layout
):
    model = tiny_model(family, **sizes)
    rows = random_rows(model, LENGTHS)
    comparison = Comparison(job(model, rows, tiny_adapter(model, experts=True)), "--quantize", kind)
    comparison.check(layout, CLIPPED)
