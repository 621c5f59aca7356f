"""Rows that begin alike get the gradient that PyTorch gives them one by one."""

import json
import random
import re

import pytest
import sharded_runs as sharded
import tiny_models
import training_runs as runs
from tiny_models import CONFIGS, EXPERT_FAMILIES, FAMILIES, NO_LABEL

APART = "--no-share-prefixes"


def branching_rows(model):
    """A tree of prefixes in no order, with twins, a row within another, and shared labels."""
    generator = random.Random(0)

    def draw(count):
        return generator.choices(range(3, tiny_models.vocabulary(model)), k=count)

    def row(prompt, answer):
        return {"input_ids": prompt + answer, "labels": [NO_LABEL] * len(prompt) + answer}

    system, document = draw(23), draw(50)
    twin = row(system + draw(4), draw(3))
    return [
        row(system + document + draw(5), draw(6)),
        twin,
        row(draw(7), draw(9)),
        row(system + document, draw(1)),
        row(system[:15], system[15:] + document[:9]),
        twin,
        row(system + document[:30] + draw(2), draw(40)),
        row(system, draw(1)),
    ]


@pytest.fixture
def branching(job, tiny_model, tiny_adapter):
    def build(family, lora, **config):
        model = tiny_model(family, **config)
        adapter = tiny_adapter(model, experts=family in EXPERT_FAMILIES) if lora else None
        return job(model, branching_rows(model), adapter)

    return build


def check_gradient(job, *flags):
    expected = runs.reference_gradient(job.reference(), job.rows)
    runs.assert_tensors_match(job.gradient("run", *flags), expected)
    (step,) = runs.metrics(job.folder / "run")
    assert step["tokens"] == sum(len(row["input_ids"]) for row in job.rows)
    assert step["loss"] == pytest.approx(
        tiny_models.mean_loss(job.reference(), job.rows).item(), abs=1e-4
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(branching, family):
    # An indexer with no keys to leave out.
    config = {"indexer_budget": 300} if "indexer_budget" in CONFIGS[family] else {}
    check_gradient(branching(family, lora=FAMILIES.index(family) % 2 == 1, **config))


@pytest.mark.parametrize("family", ["gemma4", "deepseek_v3", "qwen3_5"])
@pytest.mark.parametrize("flags", ["--checkpointing on --micro-tokens 100", "--device cuda"])
def test_however_it_runs(branching, request, family, flags):
    if "cuda" in flags:
        request.getfixturevalue("gpu")
    check_gradient(branching(family, lora=False), *flags.split())


def test_over_ranks(branching):
    layout = "--ranks 8 --tensor-parallel 2 --pipeline-parallel 2"
    sharded.Comparison(branching("qwen3", lora=True), "--micro-tokens", 200).check(layout)


def test_a_shared_token_is_computed_once_in_a_pass(branching):
    """A pipeline's first stage sends the next a row for each token that it computes."""
    job = branching("qwen3", lora=True)
    flags = ("--steps", 1, "--micro-tokens", 1000, "--ranks", 2, "--pipeline-parallel", 2)

    def received(name, *more):
        return runs.metrics(job.train(name, *flags, *more))[0]["received_bytes"]

    inputs = [row["input_ids"][:-1] for row in job.rows]
    distinct = len({tuple(ids[: end + 1]) for ids in inputs for end in range(len(ids))})
    hidden = json.loads((job.model / "config.json").read_text())["hidden_size"]
    saved = (received("apart", APART) - received("shared")) / (4 * hidden)
    # A row computes the tokens that predict its labels: here at most 23 that others have.
    assert distinct <= sum(map(len, inputs)) - saved <= distinct + 23


def test_a_memory_limit_or_a_pipeline_keeps_a_long_prefix_shared(job, tiny_model):
    model = tiny_model("qwen3", num_hidden_layers=8, layer_types=None, max_position_embeddings=4096)
    generator = random.Random(0)
    ids = range(3, tiny_models.vocabulary(model))
    document = generator.choices(ids, k=1500)
    answers = [generator.choices(ids, k=60) for _ in range(8)]
    rows = [{"input_ids": document + own, "labels": [NO_LABEL] * 1500 + own} for own in answers]
    work = job(model, rows)

    def plan(*flags):
        notices = work.run("run", "--steps", 1, "--overwrite", *flags).stderr
        found = re.search(r"at most (\d+) MB.*batches of (\d+) tokens\D+(\d+) of", notices)
        return [int(figure) for figure in found.groups()]

    # One pass over the step has this many tokens. Smaller ones would each repeat the document.
    distinct = 1499 + 8 * 60
    assert distinct <= plan()[1] < 1.25 * distinct
    assert plan("--ranks", 2, "--pipeline-parallel", 2)[1] >= distinct
    row_by_row, _, _ = plan("--micro-tokens", 1560)
    _, tokens, recomputed = plan("--memory-limit", f"{row_by_row}MB")
    assert tokens >= distinct
    assert 0 < recomputed < 8


@pytest.mark.parametrize(
    ("family", "flags"),
    [("qwen3", ("--dropout", 0.1)), ("qwen3_moe", ("--router-aux-loss", 0.1)), ("qwen4", ())],
)
def test_nothing_is_shared_where_it_would_change_the_result(branching, family, flags):
    job = branching(family, lora=True)
    runs.assert_same_run(job.train("run", *flags), job.train("apart", *flags, APART))


def test_a_resumed_run_goes_on_as_it_began(branching):
    job = branching("qwen3", lora=True)
    steady = ("--batch-size", 5, "--lr", 1e-2, *runs.STEADY)
    results = []
    for name, flags in (("shared", ()), ("apart", (APART,))):
        job.train(name, *steady, *flags, "--steps", 1)
        results.append(job.train(name, *steady, "--steps", 4, "--resume"))
        runs.assert_same_run(results[-1], job.train(f"{name}-whole", *steady, *flags, "--steps", 4))
    assert runs.result_bytes(results[0]) != runs.result_bytes(results[1])
