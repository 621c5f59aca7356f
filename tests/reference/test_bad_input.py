"""Bad input and bad luck get a clear error and lose nothing."""

import json
import re
import resource
import shutil
import signal

import pytest
import safetensors.torch
import torch
import training_runs as runs
from tiny_models import random_rows
from training_runs import STEADY, metrics, saved_steps

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def own(job, tiny_model, tmp_path):
    """A job whose model is a copy, free to be damaged."""
    model = shutil.copytree(tiny_model("mistral"), tmp_path / "model")
    return job(model, random_rows(model, (5, 21, 2, 13, 12, 8)))


def assert_refused(job, *flags, naming, **options):
    """Training is refused as wrong input, in these words, before it makes its folder."""
    process = job.run("refused", *flags, status=2, **options)
    assert [word for word in naming if word not in process.stderr] == [], process.stderr
    assert process.stdout == ""
    assert not (job.folder / "refused").exists()
    return process.stderr


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, edit):
    tensors = safetensors.torch.load(path.read_bytes())
    edit(tensors)
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


@pytest.mark.parametrize("kept", [0, 5, 300, 100_000, -1])
def test_cut_off_weights(own, kept):
    path = own.model / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    assert_refused(own, naming=[str(path)])


def test_tensor_whose_shape_and_bytes_disagree(own):
    path = own.model / "model.safetensors"
    path.write_bytes(path.read_bytes().replace(b"[331,54]", b"[332,54]", 1))
    assert_refused(own, naming=[str(path), "lm_head.weight"])


def test_tensor_of_another_shape_than_the_configs(own):
    edit_tensors(own.model / "model.safetensors", lambda t: t.update({UP: torch.ones(82, 54)}))
    assert_refused(own, naming=[UP, "82", "83"])


def test_missing_tensor(own):
    edit_tensors(own.model / "model.safetensors", lambda tensors: tensors.pop(UP))
    assert_refused(own, naming=[UP])


def test_missing_shard(own, tiny_model):
    own.model = shutil.copytree(tiny_model("mistral", shard_size="100KB"), own.folder / "sharded")
    shard = max(own.model.glob("*.safetensors"))
    shard.unlink()
    assert_refused(own, naming=[shard.name])


def test_unknown_architecture(own):
    edit_json(own.model / "config.json", model_type="zebra", architectures=["ZebraForCausalLM"])
    assert_refused(own, naming=["config.json", "zebra", "mistral"])


def test_adapter_of_another_model(own, tiny_model, tiny_adapter):
    own.adapter = tiny_adapter(tiny_model("smollm2"))
    assert_refused(own, naming=["adapter_model.safetensors", "_proj"])


def test_unknown_target(own):
    assert_refused(own, "--targets", "q_proj,c_attn", naming=["c_attn", "v_proj"])


def test_unknown_instruction_set(own):
    assert_refused(own, env={"GRAFT_ISA": "avx3"}, naming=["GRAFT_ISA", "avx3", "avx2"])


@pytest.mark.parametrize(
    "flags",
    [
        "--batch-size 0",
        "--steps 0",
        "--rank 0",
        "--lr -1",
        "--lr nan",
        "--dropout 1",
        "--clip -1",
        "--betas 0.9,1",
        "--micro-tokens 0",
        "--save-every 0",
        "--eval-fraction 1",
        "--eval-every 2",
        "--rank 4 --method full",
        "--epochs 2 --steps 3",
        "--resume --overwrite",
    ],
)
def test_flags_that_cannot_work(own, flags):
    assert_refused(own, *flags.split(), naming=[flags.split()[0]])


@pytest.mark.parametrize("field", ["input_ids", "labels"])
@pytest.mark.parametrize("token", [331, -7, 2**32 + 5])
def test_token_outside_the_vocabulary(graft, job, own, field, token):
    own.rows[4][field][-1] = token
    bad = job(own.model, own.rows)
    assert re.search(r"rows\.jsonl\D+5\b", assert_refused(bad, naming=[str(token)]))
    assert str(token) in graft("eval", bad.model, bad.data, status=2).stderr


def test_broken_last_line_is_found_before_training_or_skipped(own):
    clean = own.train("clean", "--steps", 2)
    with own.data.open("a") as data:
        data.write('{"input_ids": [1, 2,\n')
    message = assert_refused(own, "--steps", 2, naming=["--skip-bad-rows"])
    assert re.search(r"rows\.jsonl\D+7\b", message)
    runs.assert_same_run(own.train("run", "--steps", 2, "--skip-bad-rows"), clean)


def test_refused_overwrite_leaves_the_old_run(own):
    run = own.train("run")
    before = runs.snapshot(run)
    own.run("run", "--overwrite", "--memory-limit", "1MB", status=2)
    own.run("run", "--overwrite", "--eval-data", own.folder / "absent.jsonl", status=2)
    assert runs.snapshot(run) == before


@pytest.mark.parametrize("flags", [(), ("--overwrite",)])
def test_base_model_is_never_the_output(own, flags):
    before = runs.snapshot(own.model)
    own.run("model", "--method", "full", *flags, status=2)
    assert runs.snapshot(own.model) == before


@pytest.mark.parametrize("flags", [(), ("--overwrite",), ("--resume",)])
def test_files_that_no_run_wrote_are_left_alone(own, flags):
    other = shutil.copytree(own.model, own.folder / "other")
    before = runs.snapshot(other)
    message = own.run("other", *flags, status=2).stderr
    assert "config.json" in message and "--overwrite" not in message
    assert runs.snapshot(other) == before


def test_a_run_too_short_to_learn_says_so(own):
    assert "nothing will be learnt" in own.run("one").stderr
    assert "--epochs" in own.run("three", "--batch-size", 2).stderr
    assert "warning" not in own.run("asked", "--steps", 3).stderr


def announced_plan(process):
    found = re.search(
        r"at most ([\d.]+) MB, with micro-batches of (\d+) tokens\D+(\d+)", process.stderr
    )
    return float(found[1]), int(found[2]), int(found[3])


def test_less_memory_means_smaller_passes_then_recomputing_then_shorter_rows(job, tiny_model):
    model = tiny_model("mistral", num_hidden_layers=12, intermediate_size=600)
    long = job(model, random_rows(model, [130] * 4))
    step = ("--steps", 1, "--overwrite", *STEADY)

    def within(megabytes, **options):
        return long.run("run", *step, "--memory-limit", f"{megabytes}MB", **options)

    roomy, tokens, recomputed = announced_plan(long.run("run", *step))
    assert (tokens, recomputed) == (512, 0)
    assert announced_plan(within(roomy - 1))[1:] == (256, 0)
    small = announced_plan(long.run("run", *step, "--micro-tokens", 130))[0]
    assert 0 < announced_plan(within(small - 1))[2] < 12
    least = announced_plan(long.run("run", *step, "--micro-tokens", 130, "--checkpointing", "on"))
    limit = ("--memory-limit", f"{least[0] - 0.2}MB")
    advice = long.run("run", *step, *limit, status=2).stderr.partition("in this much with")[2]
    length = re.search(r"--max-length (\d+)", advice)[1]
    long.run("run", *step, *limit, "--max-length", length)


def test_a_resumed_run_needs_no_more_memory_and_can_do_with_less(job, tiny_model):
    model = tiny_model("mistral", dtype=torch.bfloat16, intermediate_size=3000)
    full = job(model, random_rows(model, [100] * 6))
    flags = ("--method", "full", "--resume", *STEADY)
    fresh = announced_plan(full.run("run", *flags, "--steps", 1))
    assert announced_plan(full.run("run", *flags, "--steps", 2)) == fresh
    tighter = full.run("run", *flags, "--steps", 3, "--memory-limit", f"{fresh[0] - 1}MB")
    assert announced_plan(tighter)[1] < fresh[1]
    assert "--micro-tokens changes" in tighter.stderr


def test_run_that_cannot_fit_is_refused_with_what_would(own):
    message = assert_refused(own, "--memory-limit", "1MB", naming=["--memory-limit"])
    needed = re.search(r"needs\D*([\d.]+ [kMG]B)", message)
    own.train("run", "--memory-limit", needed[1])


def test_loss_that_is_not_finite_keeps_the_last_good_save(job, own):
    poisoned = 77
    embedding = "model.embed_tokens.weight"
    edit_tensors(own.model / "model.safetensors", lambda t: t[embedding][poisoned].fill_(torch.nan))
    rows = [{"input_ids": [1, token, 3, 4]} for token in (10, 11, 12, poisoned, 13)]
    sick = job(own.model, rows)
    flags = ("--batch-size", 1, "--no-shuffle", *STEADY)
    message = sick.run("run", *flags, "--save-every", 2, status=1).stderr
    assert "step 4" in message and "finite" in message

    run = sick.folder / "run"
    assert saved_steps(run) == [2]
    assert len(metrics(run)) == 3
    assert runs.result_bytes(run) == runs.result_bytes(sick.train("good", *flags, "--steps", 2))


@pytest.mark.parametrize("steps", [1, 5])
def test_weights_that_overflow_are_never_saved(own, steps):
    flags = ("--method", "full", "--optimizer", "sgd", "--lr", 1e30, "--weight-decay", 1e30)
    message = own.run("run", *flags, *STEADY, "--steps", steps, "--save-every", 1, status=1).stderr
    assert "finite" in message
    assert list((own.folder / "run").rglob("*.safetensors")) == []


def disk_with_room_for(size):
    """Makes writes fail once a file has `size` bytes, as they do on a full disk."""

    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    return limit


@pytest.mark.parametrize("victim", ["adapter_model.safetensors", "optimizer.safetensors"])
def test_full_disk_keeps_the_last_save(own, victim):
    run = own.train("run", *STEADY, "--steps", 2)
    result, save = runs.result_bytes(run), runs.snapshot(run / "saves")
    full = disk_with_room_for((run / "saves" / "step-2" / victim).stat().st_size - 1)
    message = own.run("run", *STEADY, "--steps", 4, "--resume", status=1, preexec_fn=full).stderr
    assert str(run) in message and "File too large" in message
    assert runs.result_bytes(run) == result
    assert runs.snapshot(run / "saves") == save
    assert list(run.rglob("*.partial")) == []

    own.train("run", *STEADY, "--steps", 4, "--resume")
    runs.assert_same_run(run, own.train("straight", *STEADY, "--steps", 4))


def test_full_disk_under_the_log_is_an_error(own):
    full = disk_with_room_for(8000)
    assert "metrics.jsonl" in own.run("run", "--steps", 200, status=1, preexec_fn=full).stderr


@pytest.mark.parametrize("name", ["optimizer.safetensors", "adapter_model.safetensors"])
def test_damaged_save_is_named_and_never_resumed_from(own, name):
    run = own.train("run", *STEADY, "--steps", 3, "--save-every", 2)
    path = run / "saves" / "step-3" / name
    path.write_bytes(path.read_bytes()[:-9])
    message = own.run("run", *STEADY, "--steps", 5, "--resume", status=2).stderr
    assert str(path) in message and f"remove {path.parent}" in message

    shutil.rmtree(path.parent)
    own.train("run", *STEADY, "--steps", 5, "--resume")
    runs.assert_same_run(run, own.train("straight", *STEADY, "--steps", 5))
