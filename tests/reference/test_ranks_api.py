"""Ranks through the C++ API, and shards that are kept off a device."""

import collections
import json
import math
import subprocess

import pytest
import safetensors.torch
import sharded_runs as sharded
import tiny_models
import torch
import training_runs as runs
from training_runs import column, metrics


@pytest.fixture
def tool(build_dir):
    def run(name, ranks, *arguments):
        launcher = (*sharded.MPIRUN, "-n", ranks) if ranks > 1 else ()
        command = [str(part) for part in (*launcher, build_dir / "tests" / name, *arguments)]
        options = {"env": sharded.mpi_environment(), "timeout": 120, "stdin": subprocess.DEVNULL}
        return subprocess.run(command, capture_output=True, text=True, check=False, **options)

    return run


def seen_by_ranks(tool, job, ranks, *arguments):
    process = tool("ranks_tool", ranks, job.model, job.data, job.folder / "run", *arguments)
    assert process.returncode == 0, process.stderr
    return [json.loads((job.folder / f"run/rank-{n}.json").read_text()) for n in range(ranks)]


def last_block_outputs(model, rows):
    outputs = []
    model.model.layers[-1].register_forward_hook(lambda _, __, output: outputs.append(output[0]))
    with torch.no_grad():
        tiny_models.log_probabilities(model, rows)
    # A row's last token predicts nothing, and is not run.
    return torch.cat([output[:-1] for output in outputs])


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma2"])
def test_shard_results_combine_to_pytorchs_step(tool, job, tiny_model, family):
    model = tiny_model(family)
    work = job(model, tiny_models.random_rows(model, (9, 30, 4)))
    first, second = seen_by_ranks(tool, work, 2, 2, "flat")
    assert first["shards"] == second["shards"]

    expected = torch.cat(tiny_models.log_probabilities(work.reference(), work.rows)).detach()
    labels = torch.tensor([label for row in work.rows for label in row["labels"] if label >= 0])
    in_second = labels >= math.ceil(tiny_models.vocabulary(model) / 2)
    for shard, own in zip(first["shards"], (~in_second, in_second), strict=True):
        assert shard["samples"] == own.sum() > 0
        assert shard["loss"] == pytest.approx(-expected[own].mean().item(), abs=1e-4)
        assert 0 < shard["grad_norm"] < first["combined"]["grad_norm"]

    norm = runs.norm(runs.reference_gradient(work.reference(), work.rows))
    assert first["combined"]["grad_norm"] == pytest.approx(norm, rel=1e-4)
    (logged,) = metrics(work.folder / "run")
    assert [logged[key] for key in ("loss", "grad_norm")] == [
        first["combined"][key] for key in ("loss", "grad_norm")
    ]
    outputs = last_block_outputs(work.reference(), work.rows).flatten()
    combined = torch.tensor(first["combined"]["partial_output"])
    torch.testing.assert_close(combined, outputs, rtol=1e-4, atol=1e-4)
    # A norm follows Gemma's sum, so its first shard has all of it.
    assert any(first["shards"][1]["partial_output"]) == (family != "gemma2")


def test_original_parameters_keep_their_names_and_are_cut_by_rows(tool, job, tiny_model):
    model = tiny_model("qwen3")
    work = job(model, tiny_models.random_rows(model))
    seen = [rank["parameters"] for rank in seen_by_ranks(tool, work, 3, 1, "rows")]
    for name, weight in work.reference().named_parameters():
        expected = [list(part.shape) for part in weight.tensor_split(3)]
        assert [rank[name] for rank in seen] == expected


def test_flat_parameters_are_one_even_buffer_for_each_block(tool, job, tiny_model):
    model = tiny_model("qwen3")
    work = job(model, tiny_models.random_rows(model))
    seen = [rank["parameters"] for rank in seen_by_ranks(tool, work, 3, 1, "flat")]
    assert all(list(rank) == ["outer", "block.0", "block.1"] for rank in seen)
    sizes = [rank["block.1"][0] for rank in seen]
    assert sum(sizes) == sum(p.numel() for p in work.reference().model.layers[1].parameters())
    # What differs is the padding that starts each tensor on a multiple of 32 values.
    assert max(sizes) - min(sizes) < 32 * len(list(work.reference().model.layers[1].parameters()))


def whole_tensors(folder):
    """From shards that only data parallelism cut, whose pieces follow one another."""
    pieces = collections.defaultdict(dict)
    for path in folder.iterdir():
        for key, values in safetensors.torch.load_file(path).items():
            name, first = key.split("@")
            if first.isdigit():
                pieces[name][int(first)] = values.double()
    return {name: torch.cat([own[first] for first in sorted(own)]) for name, own in pieces.items()}


@pytest.fixture
def on_device(tool, tmp_path_factory):
    def run(work, ranks, *arguments, offload="on", capacity=10**9):
        folder = tmp_path_factory.mktemp("shards")
        words = (work.model, work.data, *arguments, offload, capacity, folder)
        process = tool("offload_tool", ranks, *words)
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout), whole_tensors(folder)

    return run


@pytest.mark.parametrize(("ranks", "method"), [(1, "lora"), (2, "full"), (3, "lora"), (4, "full")])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "qwen3_5_moe"])
def test_offloading_gives_the_result_of_one_process(
    on_device, job, tiny_model, family, ranks, method
):
    model = tiny_model(family, rms_norm_eps=0.05)
    work = job(model, tiny_models.random_rows(model, sharded.LENGTHS))
    start = on_device(work, 1, method, "sgd", 0, 0, offload="off")[1]
    for optimizer, rate, clip in [("sgd", 0.05, 0), ("sgd", 0.5, 0.01), ("adamw", 1e-3, 1)]:
        figures, values = on_device(work, ranks, method, optimizer, rate, clip)
        flags = ("--method", method, "--optimizer", optimizer, "--lr", rate, "--clip", clip)
        expected = metrics(work.train("alone", *sharded.STEPS, *flags, "--overwrite"))
        assert figures["loss"] == pytest.approx(column(expected, "loss"), abs=1e-4)
        assert figures["grad_norm"] == pytest.approx(column(expected, "grad_norm"), rel=1e-4)
        if optimizer == "sgd":
            resident = on_device(work, 1, method, optimizer, rate, clip, offload="off")[1]
            changes = [{k: v - start[k] for k, v in end.items()} for end in (values, resident)]
            runs.assert_tensors_match(*changes, sharded.CHANGE_TOLERANCE)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_offloading_trains_on_a_device_that_cannot_hold_the_weights(
    on_device, job, tiny_model, method
):
    model = tiny_model("qwen3", num_hidden_layers=24, layer_types=None, intermediate_size=1024)
    work = job(model, tiny_models.random_rows(model, (3, 4, 2, 3, 2, 3, 4)))
    capacity = (model / "model.safetensors").stat().st_size * 3 // 4
    arguments = (work, 1, method, "adamw", 1e-3, 1)
    assert on_device(*arguments, capacity=capacity)[0] == on_device(*arguments, offload="off")[0]
    with pytest.raises(AssertionError, match=r"of the GPU.*Or use --offload-to-cpu"):
        on_device(*arguments, offload="off", capacity=capacity)
