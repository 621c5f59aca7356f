"""Whole runs on a GPU, against transformers and PEFT and against the CPU."""

import json

import pytest
import sharded_runs as sharded
import tiny_models
import training_runs as runs
from test_parity import MANY_BATCHES, check_bf16_against_autocast, smoothed
from tiny_models import EXPERT_FAMILIES, FAMILIES, random_rows

KINDS = {"dense": "qwen3", "experts": "qwen3_moe", "hybrid": "qwen3_5_moe"}
each_kind = pytest.mark.parametrize("family", KINDS.values(), ids=KINDS.keys())


@pytest.fixture
def gpu_job(gpu, graft, tmp_path, tiny_model, tiny_adapter):
    def on_gpu(*arguments, **options):
        return graft(*arguments, *(() if "--device" in arguments else gpu), **options)

    def build(family, lora, lengths=(7, 70, 2), **config):
        model = tiny_model(family, **config)
        adapter = tiny_adapter(model, experts=family in EXPERT_FAMILIES) if lora else None
        return runs.Job(on_gpu, tmp_path, model, random_rows(model, lengths), adapter)

    return build


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_pytorchs_gradient(gpu_job, family):
    job = gpu_job(family, lora=FAMILIES.index(family) % 2 == 0)
    runs.assert_tensors_match(
        job.gradient("run"), runs.reference_gradient(job.reference(), job.rows)
    )
    loss = tiny_models.mean_loss(job.reference(), job.rows).item()
    assert runs.metrics(job.folder / "run")[0]["loss"] == pytest.approx(loss, abs=1e-4)


@each_kind
@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
def test_steps_match_the_cpus(gpu_job, family, lora):
    job = gpu_job(family, lora, sharded.LENGTHS, rms_norm_eps=0.05)
    flags = ("--checkpointing", "on", "--eval-data", job.data)
    flags += ("--router-aux-loss", 0.1) if family in EXPERT_FAMILIES else ()
    flags += ("--dropout", 0.1) if lora and family not in EXPERT_FAMILIES else ()
    comparison = sharded.Comparison(job, "--device", "cpu", *flags)
    comparison.check("--device cuda", sharded.CLIPPED if lora else sharded.ADAMW)


@each_kind
def test_bf16_is_as_accurate_as_autocast(gpu_job, family):
    """Heads of this size go through the tensor cores."""
    job = gpu_job(family, True, MANY_BATCHES, head_dim=32, **smoothed(family))
    check_bf16_against_autocast(job)


@pytest.mark.parametrize(
    ("family", "kind", "sizes"),
    [
        ("llama", "q4_k", {"hidden_size": 768, "intermediate_size": 256, "vocab_size": 99}),
        ("qwen3_moe", "nf4", {"hidden_size": 64, "moe_intermediate_size": 96}),
        ("gpt_oss", "q8_0", {"hidden_size": 64, "intermediate_size": 96}),
    ],
)
def test_quantised_weights(gpu_job, family, kind, sizes):
    job = gpu_job(family, True, **sizes)
    on_cpu = job.gradient("cpu", "--quantize", kind, "--device", "cpu")
    runs.assert_tensors_match(job.gradient("gpu", "--quantize", kind), on_cpu)


@pytest.mark.parametrize(
    "family", [*KINDS.values(), "deepseek_v3", "gpt_oss", "gemma4", "qwen4_exp"]
)
def test_greedy_answers(gpu_job, family):
    job = gpu_job(family, True)
    prompts = [row["input_ids"] for row in job.rows]
    data = tiny_models.write_jsonl(
        job.folder / "prompts.jsonl", [{"input_ids": p} for p in prompts]
    )
    flags = ("--adapter", job.adapter, "--max-tokens", 8, "--precision", "f32", "--json")
    lines = job.graft("generate", job.model, "--input", data, *flags).stdout.splitlines()
    answers = [json.loads(line)["token_ids"] for line in lines]
    reference = job.reference()
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer and answer == tiny_models.greedy(reference, prompt, 8)[: len(answer)]


@pytest.mark.parametrize("limits", [(), ("--top-k", 9, "--top-p", 0.9)], ids=["all", "limited"])
def test_a_seed_gives_the_cpus_answers(gpu_job, limits):
    job = gpu_job("qwen3", False)
    rows = [{"input_ids": row["input_ids"]} for row in job.rows]
    data = tiny_models.write_jsonl(job.folder / "prompts.jsonl", rows)
    flags = ("--input", data, "--max-tokens", 6, "--precision", "f32", "--json")

    def answers(*more):
        return job.graft("generate", job.model, *flags, "--temperature", 2, *limits, *more).stdout

    assert answers("--seed", 1) == answers("--seed", 1, "--device", "cpu") != answers("--seed", 2)


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
def test_offloading(gpu_job, lora):
    job = gpu_job("qwen3_moe", lora, sharded.LENGTHS, num_hidden_layers=5)
    sharded.Comparison(job, "--device", "cpu").check("--device cuda --offload-to-cpu")


def test_a_resumed_run_has_the_same_bytes(gpu_job):
    job = gpu_job("qwen3", True, head_dim=32)
    flags = ("--precision", "bf16", "--batch-size", 2, "--lr", 1e-2, *runs.STEADY)
    job.train("halves", *flags, "--steps", 2)
    halves = job.train("halves", *flags, "--steps", 4, "--resume")
    runs.assert_same_run(halves, job.train("whole", *flags, "--steps", 4))
