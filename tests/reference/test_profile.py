"""`graft train --profile`."""

import re

import pytest
import tiny_models
import torch
import training_runs as runs
from torch.utils.flop_counter import FlopCounterMode

ONE_STEP = ("--steps", 1, "--method", "full", "--checkpointing", "off")


def table(process):
    """Each operation's figures, from its calls on."""
    lines = process.stdout.split("Trained to")[0].splitlines()
    assert lines[0].split()[:3] == ["Operation", "Calls", "Seconds"]
    rows = (re.split(r"\s{2,}", line.replace("%", " ").strip()) for line in lines[1:])
    return {name: [float(figure) for figure in figures] for name, *figures in rows}


def products(rows):
    return 1e9 * sum(row[3] for name, row in rows.items() if name.startswith("matmul"))


@pytest.fixture
def one_row(job, tiny_model):
    def build(family):
        return job(tiny_model(family), [{"input_ids": list(range(3, 44))}])

    return build


def test_it_counts_the_products_that_pytorch_does(one_row):
    job = one_row("qwen3")
    rows = table(job.run("run", *ONE_STEP, "--profile"))
    model = job.reference()
    config = model.config
    with FlopCounterMode(display=False) as counter:
        model(torch.tensor([job.rows[0]["input_ids"][:-1]])).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    # A trained head's logits are computed twice.
    linear = counts[torch.ops.aten.mm] + counts.get(torch.ops.aten.addmm, 0)
    linear += 2 * 40 * config.hidden_size * config.vocab_size
    assert products(rows) == pytest.approx(linear, rel=1e-3)

    windows = [config.sliding_window if "sliding" in kind else 40 for kind in config.layer_types]
    keys = sum(min(seen, window) for seen in range(1, 41) for window in windows)
    pairs = keys * config.num_attention_heads
    assert rows["attention"][0] == config.num_hidden_layers
    assert rows["attention"][3] * 1e9 == pytest.approx(4 * pairs * config.head_dim, rel=1e-3)
    assert len(rows["attention backward"]) == 6, "with a rate and its share of the peak"
    shares = [row[2] if len(row) > 2 else row[1] for row in rows.values()]
    assert sum(shares) == pytest.approx(100, abs=0.05 * len(shares))


def test_the_last_feed_forward_leaves_out_a_long_prompt(job, tiny_model, tiny_adapter):
    model = tiny_model("qwen3")
    ids = list(range(3, 44))
    work = job(model, [{"input_ids": ids, "labels": [tiny_models.NO_LABEL] * 31 + ids[31:]}])
    reference = work.reference()
    config = reference.config
    with FlopCounterMode(display=False) as counter:
        reference(torch.tensor([ids[:-1]]), logits_to_keep=10).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    whole = counts[torch.ops.aten.mm] + counts.get(torch.ops.aten.addmm, 0)
    whole += 2 * 10 * config.hidden_size * config.vocab_size
    left_out = 2 * 30 * 3 * 3 * config.hidden_size * config.intermediate_size
    assert products(table(work.run("count", *ONE_STEP, "--profile"))) == pytest.approx(
        whole - left_out, rel=1e-3
    )

    # Only the last layer trains, so nothing before it takes a gradient.
    last = f"layers.{config.num_hidden_layers - 1}.mlp.down_proj"
    for index, adapter in enumerate([None, tiny_adapter(model, target_modules=(last,))]):
        work.adapter = adapter
        expected = runs.reference_gradient(work.reference(), work.rows)
        for checkpointing in ("on", "off"):
            actual = work.gradient(f"{index}-{checkpointing}", "--checkpointing", checkpointing)
            runs.assert_tensors_match(actual, expected)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_it_changes_no_result(one_row, request, device):
    if device == "cuda":
        request.getfixturevalue("gpu")
    job = one_row("qwen3_moe")
    flags = (*ONE_STEP, *runs.STEADY, "--device", device)
    rows = table(job.run("run", *flags, "--profile"))
    assert {"experts", "experts backward", "update", "outside operations"} <= rows.keys()
    assert len(rows["experts"]) == (6 if device == "cpu" else 5), "only a CPU's peak is measured"
    runs.assert_same_run(job.folder / "run", job.train("plain", *flags))


def test_the_first_rank_speaks_for_all(job, tiny_model):
    model = tiny_model("qwen3")
    flags = ("--steps", 1, "--ranks", 2, "--precision", "int8", "--profile")
    process = job(model, tiny_models.random_rows(model)).run("run", *flags)
    assert process.stdout.count("Operation") == 1
    assert "matmul, int8" in table(process)
