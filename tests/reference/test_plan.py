"""`graft plan`, against runs and against sums made by hand."""

import json
import re
import shutil

import pytest
import tiny_models
from training_runs import metrics

LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
PARAMETERS_70B = 70_553_706_496


@pytest.fixture
def plan(graft):
    return lambda *arguments: json.loads(graft("plan", *arguments, "--json").stdout)


@pytest.fixture
def large(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    return tmp_path


@pytest.mark.parametrize(
    "layout",
    [
        "--ranks 1",
        "--ranks 4 --method full",
        "--ranks 4 --quantize q8_0 --use-orig-params",
        "--ranks 4 --method full --shard hybrid --shard-group 2",
        "--ranks 2 --shard grad-op",
        "--ranks 2 --tensor-parallel 2 --checkpointing on",
        "--ranks 2 --pipeline-parallel 2",
        "--ranks 2 --expert-parallel 2 --method full",
    ],
)
def test_a_plan_from_the_config_is_that_of_the_run(plan, job, tiny_model, tmp_path, layout):
    sizes = {"hidden_size": 64, "num_hidden_layers": 6, "num_experts": 8}
    model = tiny_model("qwen3_moe", **sizes)
    (bare := tmp_path / "bare").mkdir()
    shutil.copy(model / "config.json", bare)
    flags = (*layout.split(), "--batch-size", 8, "--max-length", 200, "--micro-tokens", 200)
    planned = plan(bare, *flags, "--precision", "f32")["layout"]

    rows = tiny_models.random_rows(model, [200] * 8)
    process = job(model, rows).run("run", *flags, "--steps", 2, "--threads", 1)
    megabytes = float(re.search(r"at most ([\d.]+) MB", process.stderr)[1])
    assert planned["peak_bytes"] == pytest.approx(megabytes * 1e6, abs=1e6)
    received = metrics(tmp_path / "run")[-1].get("received_bytes", 0)
    assert sum(planned["received_bytes"].values()) == pytest.approx(received, rel=0.1)


def test_the_fullest_stage_may_be_any(plan, tiny_model):
    model = tiny_model("qwen3", num_hidden_layers=7, layer_types=None, intermediate_size=4096)
    flags = ("--method", "full", "--ranks", 6, "--pipeline-parallel", 6, "--max-length", 4)
    planned = plan(model, *flags)["layout"]
    block = 3 * 54 * 4096
    assert planned["at_rest_bytes"] > 2 * 16 * block


def test_full_sharding_of_a_large_model(plan, large):
    flags = ("--method", "full", "--device", "cuda", "--device-memory", "80GB", "--batch-size", 64)
    planned = plan(large, *flags, "--ranks", 64, "--ranks-per-node", 8)
    assert planned["parameters"] == planned["trained_parameters"] == PARAMETERS_70B
    layout = planned["layout"]
    assert layout["at_rest_bytes"] == pytest.approx(16 * PARAMETERS_70B / 64, rel=1e-3)
    # Two gathers in bf16, and the gradient in f32.
    assert layout["received_bytes"]["shards"] == pytest.approx(8 * PARAMETERS_70B, rel=0.05)
    assert planned["suggested"]["fits"] and planned["suggested"]["peak_bytes"] <= 80e9

    block = (PARAMETERS_70B - 2 * 128256 * 8192) / 80
    unlimited = plan(large, *flags, "--ranks", 64, "--no-limit-all-gathers")["layout"]
    more = unlimited["in_transit_bytes"] - layout["in_transit_bytes"]
    assert more == pytest.approx(2 * 78 * block, rel=1e-3)


def test_a_cluster_that_is_too_small_gets_no_suggestion(graft, plan, large):
    flags = (large, "--method", "full", "--ranks", 8, "--device-memory", "80GB")
    planned = plan(*flags)
    assert not planned["layout"]["fits"] and planned["suggested"] is None
    assert "No layout fits" in graft("plan", *flags).stdout


def test_a_split_is_refused_with_those_that_would_do(graft, large):
    errors = graft("plan", large, "--ranks", 48, "--tensor-parallel", 6, status=2).stderr
    assert "It can be 1, 2, 4, 8, 16\n" in errors
