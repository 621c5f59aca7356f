"""Ranks on GPUs, which talk through NCCL, against one process on the CPU."""

import os

import pytest
import sharded_runs as sharded
import torch
import training_runs as runs
from tiny_models import random_rows

GPUS = torch.cuda.device_count() if os.environ.get("GRAFT_TEST_DEVICE") == "cuda" else 4


@pytest.mark.parametrize(
    ("layout", "lora"),
    [
        ("--ranks 2", True),
        ("--ranks 3", False),
        ("--ranks 2 --pipeline-parallel 2 --router-aux-loss 0.1", True),
        ("--ranks 4 --shard hybrid --shard-group 2", True),
        ("--ranks 2 --tensor-parallel 2", True),
        ("--ranks 3 --pipeline-parallel 3", False),
        ("--ranks 4 --expert-parallel 2 --pipeline-parallel 2", True),
        ("--ranks 4 --tensor-parallel 2 --offload-to-cpu", False),
    ],
)
def test_layout(gpu, job, tiny_model, tiny_adapter, layout, lora):
    if int(layout.split()[1]) > GPUS:
        pytest.skip("this machine has too few GPUs")
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 3}
    model = tiny_model("qwen3_moe", tie_word_embeddings=True, **sizes)
    adapter = tiny_adapter(model, experts=True) if lora else None
    work = job(model, random_rows(model, sharded.LENGTHS), adapter)
    layout, _, balance = layout.partition(" --router-aux-loss ")
    comparison = sharded.Comparison(work, "--device", "cpu", "--router-aux-loss", balance or 0)
    run = comparison.check(" ".join([*gpu, layout]))
    assert '"device": "cuda"' in (run / "run.json").read_text()
    assert all(step["received_bytes"] > 0 for step in runs.metrics(run))
