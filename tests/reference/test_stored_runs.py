"""Runs that an earlier build stored go on as PyTorch does from their start.

The folders in tests/stored never change. For a new format, add one by running this file:
python tests/reference/test_stored_runs.py tests/stored/format-N
"""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sharded_runs
import tiny_models
import training_runs as runs

ROOT = Path(__file__).parents[2]
FORMATS = sorted((ROOT / "tests" / "stored").iterdir())
SETTINGS = {"lr": 2e-3, "eps": 1e-4}
FLAGS = ("--lr", 2e-3, "--eps", 1e-4, "--batch-size", 2, "--no-shuffle", *runs.STEADY)
LORA, FULL = ("--init-adapter", "start"), ("--method", "full")
RUNS = {
    "lora": LORA,
    "full": FULL,
    "lora-ranks": (*LORA, "--ranks", 2),
    "full-ranks": (*FULL, "--ranks", 2),
}


def arguments(name, steps):
    flags = (*FLAGS, *RUNS[name], "--precision", "f32", "--steps", steps)
    return ("train", "model", "rows.jsonl", "-o", name, *flags)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("stored", FORMATS, ids=lambda folder: folder.name)
def test_a_stored_run_goes_on(graft, tmp_path, stored, name):
    folder = shutil.copytree(stored, tmp_path / "stored")
    before = runs.metrics(folder / name)
    resumed = graft(*arguments(name, 5), "--resume", cwd=folder, timeout=120)
    assert "Resuming after step 2" in resumed.stderr
    assert runs.metrics(folder / name)[:2] == before

    is_lora = name.startswith("lora")
    reference = tiny_models.load(folder / "model", folder / "start" if is_lora else None)
    start = runs.weights(reference)
    steps = runs.batches(tiny_models.read_jsonl(folder / "rows.jsonl"), 2, 5)
    expected = runs.reference_training(reference, steps, schedule="constant", **SETTINGS)
    runs.assert_logs_match(runs.metrics(folder / name), expected)

    result = tiny_models.load(*([folder / "model"] if is_lora else []), folder / name)
    changes = [
        {key: weight - start[key] for key, weight in runs.weights(model).items()}
        for model in (result, reference)
    ]
    runs.assert_tensors_match(*changes, 1e-3)


def store(folder):
    folder.mkdir()
    sizes = {"vocab_size": 23, "hidden_size": 12, "intermediate_size": 9, "head_dim": 4}
    model = tiny_models.make_model(folder / "model", "qwen2", num_hidden_layers=1, **sizes)
    start = tiny_models.make_adapter(folder / "start", model, r=2)
    config = start / "adapter_config.json"
    config.write_text(config.read_text().replace(str(model), "model"))
    (start / "README.md").unlink()
    tiny_models.write_jsonl(folder / "rows.jsonl", tiny_models.random_rows(model, (5, 21, 9, 13)))
    for name in RUNS:
        command = [str(part) for part in (ROOT / "build" / "graft", *arguments(name, 2))]
        subprocess.run(command, cwd=folder, env=sharded_runs.mpi_environment(), check=True)


if __name__ == "__main__":
    store(Path(sys.argv[1]).resolve())
