"""What needs a machine made to order: several GPUs, faulty ones, and a trace of their calls."""

import collections
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import training_runs as runs
from tiny_models import random_rows

CUDA = ("--device", "cuda")
KERNELS = Path(__file__).parents[2] / "src/backend/cuda/kernels"


@pytest.fixture
def work(emulated_gpu, job, tiny_model, tiny_adapter):
    model = tiny_model("qwen3")
    return job(model, random_rows(model, (20, 20, 20, 20)), tiny_adapter(model))


@pytest.fixture
def traced(emulated_gpu, tmp_path):
    """Runs an action, and counts the lines of its trace."""

    def run(action):
        path = tmp_path / "trace"
        path.write_text("")
        emulated_gpu(trace=path)
        action()
        return collections.Counter(path.read_text().splitlines())

    return run


@pytest.mark.parametrize("family", ["qwen3", "gemma4_moe", "qwen3_5_moe"])
def test_a_warm_step_allocates_nothing_and_waits_only_for_its_figures(
    traced, job, tiny_model, family
):
    model = tiny_model(family)
    work = job(model, random_rows(model, (20, 20)))

    def calls(steps):
        flags = ("--steps", steps, "--micro-tokens", 20, "--overwrite")
        return traced(lambda: work.train("run", *CUDA, *flags))

    step = calls(4) - calls(3)
    assert not any(call.startswith("allocate") for call in step)
    # Each pass's log-probabilities, behind its backward pass, and then the gradient's norm.
    assert (step["download pinned"], step["download pageable"]) == (2, 1)
    assert step["wait event"] == 3 and step["wait stream"] <= 2 and step["wait device"] == 0


def test_offloaded_blocks_travel_through_pinned_memory(traced, work):
    def calls(steps):
        flags = ("--steps", steps, "--offload-to-cpu", "--overwrite")
        return traced(lambda: work.train("run", *CUDA, *flags))

    step = calls(3) - calls(2)
    assert step["download pinned"] > 2
    assert step["upload pageable"] == step["download pageable"] == step["wait stream"] == 0


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe"])
def test_decoding_replays_a_graph(traced, graft, tiny_model, tmp_path, family):
    (tmp_path / "prompt.jsonl").write_text(json.dumps({"input_ids": list(range(10, 60))}))
    flags = (
        "--input",
        tmp_path / "prompt.jsonl",
        "--max-tokens",
        40,
        "--precision",
        "f32",
        "--json",
    )
    expected = graft("generate", tiny_model(family), *flags, "--device", "cpu").stdout
    answers = []
    calls = traced(
        lambda: answers.append(graft("generate", tiny_model(family), *flags, *CUDA).stdout)
    )
    assert answers == [expected]
    # The second page makes a list of its own, where the first was found among the others.
    assert calls["graph built"] <= 2
    assert calls["graph run"] >= len(json.loads(expected)["token_ids"]) - 5 > 10


def test_the_first_check_reaches_every_kernel(traced, work):
    def start(precision):
        return traced(lambda: work.log_probabilities(*CUDA, "--precision", precision))

    lists = "".join(path.read_text() for path in KERNELS.glob("*catalog.h"))
    catalog = set(re.findall(r"X\((\w+), \w+\)", lists)) | {"cublasLtMatmul"}
    launched = {call.split()[1] for call in start("f32") | start("bf16") if "launch" in call}
    assert launched == catalog


@pytest.mark.parametrize(
    ("kernel", "operations"),
    [
        ("hopper_flash_keys_128", "attention on packed rows"),
        ("dispatch", "experts"),
        ("update", "AdamW"),
    ],
)
def test_a_wrong_kernel_stops_the_run(emulated_gpu, graft, work, kernel, operations):
    emulated_gpu(broken=kernel, gpus=1)
    errors = work.run("run", "--precision", "bf16", status=1).stderr
    assert f"gives wrong results for: {operations}" in errors
    assert not (work.folder / "run/metrics.jsonl").exists()
    report = json.loads(graft("doctor", *CUDA, "--precision", "bf16", "--json", status=1).stdout)
    (wrong,) = (check["operations"] for check in report["checks"] if not check["passed"])
    assert wrong.startswith(operations) and not report["passed"]


def test_doctor_checks_every_device(emulated_gpu, graft):
    emulated_gpu(gpus=1)
    text = graft("doctor").stdout
    assert "GPU 0: emulated GPU, sm_90, 2.0 GB" in text and "WRONG" not in text
    assert re.findall(r"^(\w+) \(.*\) in (\w+),", text, re.MULTILINE) == [
        (device, precision) for precision in ("f32", "bf16") for device in ("cpu", "cuda")
    ]


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"gpus": 0}, "finds no GPU"),
        ({"architecture": 75}, "is sm_75, and graft needs sm_80"),
        ({"driver": 11080}, "is for CUDA 11.8"),
    ],
)
def test_a_gpu_that_cannot_be_used(emulated_gpu, graft, work, machine, message):
    emulated_gpu(**machine)
    assert message in work.run("asked", *CUDA, status=2).stderr
    assert message in graft("doctor", *CUDA, status=2).stderr
    errors = work.run("auto").stderr
    assert message in errors and "on cpu" in errors


def test_without_a_driver(graft, work, monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH")
    # ctypes' find_library would take the toolkit's stub for one.
    loading = [sys.executable, "-c", "import ctypes; ctypes.CDLL('libcuda.so.1')"]
    if subprocess.run(loading, capture_output=True, check=False).returncode == 0:
        pytest.skip("this machine has a driver")
    assert "needs NVIDIA's driver" in work.run("asked", *CUDA, status=2).stderr
    assert "GPU" not in work.run("auto").stderr
    assert "No GPU in use" in graft("doctor", "--precision", "f32").stdout


def test_too_little_memory(emulated_gpu, graft, job, tiny_model):
    model = tiny_model("qwen3", num_hidden_layers=16, layer_types=None, intermediate_size=16384)
    work = job(model, random_rows(model, (3, 4)))
    emulated_gpu(memory=200_000_000)
    errors = work.run("asked", *CUDA, status=2).stderr
    assert "of the GPU's memory" in errors and "--offload-to-cpu" in errors
    assert "leave too little" in work.run("auto").stderr
    assert "on cuda" in work.run("offloaded", "--offload-to-cpu", "--targets", "q_proj").stderr
    assert "the GPU's memory" in work.run("more", *CUDA, "--memory-limit", "9GB", status=2).stderr
    errors = graft("eval", model, work.data, *CUDA, status=1).stderr
    assert "is out of memory" in errors and "of 200 MB is free" in errors


def test_a_weight_decoded_in_parts_stays_in_fp8(emulated_gpu, job, tiny_model):
    model = tiny_model(
        "qwen3", hidden_size=256, intermediate_size=4096, num_hidden_layers=1, layer_types=None
    )
    work = job(model, random_rows(model, (140,)))
    flags = ("--precision", "fp8", "--quantize", "q8_0", *runs.STEADY, "--steps", 1)
    whole = work.train("whole", *flags)
    # A temporary may have a value for each 256 bytes of this.
    emulated_gpu(memory=200_000_000)
    runs.assert_same_run(work.train("parts", *flags), whole)


def test_the_plan_counts_each_short_rows_chunk(emulated_gpu, job, tiny_model):
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    heads |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    layers = {"num_hidden_layers": 2, "layer_types": None, "full_attention_interval": 2}
    model = tiny_model("qwen3_5", hidden_size=32, intermediate_size=32, **heads, **layers)
    work = job(model, random_rows(model, (9,) * 128))
    emulated_gpu(memory=110_000_000)
    work.train("run", *CUDA, "--precision", "bf16", "--steps", 1, "--batch-size", 128)


def test_ranks_need_a_gpu_each(emulated_gpu, work):
    emulated_gpu(gpus=1)
    assert "2 ranks have 1 GPU" in work.run("asked", *CUDA, "--ranks", 2, status=2).stderr
    assert "on cpu" in work.run("auto", "--ranks", 2).stderr


def test_a_broken_link_ends_the_job(emulated_gpu, work):
    emulated_gpu(link_fails=1)
    process = work.run("run", *CUDA, "--ranks", 2, "--steps", 10**6, status=1, timeout=120)
    assert "a transfer between GPUs failed" in process.stderr


def test_resuming_keeps_the_device(work):
    work.train("run", "--device", "cpu", "--steps", 1)
    assert "on cpu" in work.run("run", "--resume", "--steps", 2).stderr
    assert "--device changes to cuda" in work.run("run", "--resume", "--steps", 3, *CUDA).stderr
    assert "on cuda" in work.run("run", "--resume", "--steps", 4).stderr
    assert "on cuda" in work.run("fresh").stderr
