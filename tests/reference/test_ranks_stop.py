"""What a job of several ranks leaves when it is stopped or killed."""

import os
import re
import signal
import subprocess
import time

import pytest
import tiny_models
import training_runs as runs
from sharded_runs import MPIRUN
from test_ranks_job import FLAGS, children, end_of, small, start  # noqa: F401
from test_resume import ENDLESS, steps_logged, wait_until
from training_runs import saved_steps

# ruff: noqa: F811


@pytest.mark.parametrize(
    "layout",
    ["--ranks 2 --shard none --method full", "--ranks 4 --pipeline-parallel 2"],
)
def test_one_ranks_signal_makes_all_give_the_step_up(job, tiny_model, start, build_dir, layout):
    model = tiny_model("smollm2")
    short, long = tiny_models.random_rows(model, (2, 500))
    # The second step has a million tokens, and so does not end.
    uneven = job(model, [short] * 2000 + [long] * 2000)
    flags = ("--batch-size", 2000, "--no-shuffle", "--threads", 1, *runs.STEADY, *layout.split())
    run = uneven.folder / "run"
    process = start(build_dir / "graft", *uneven.arguments("run", *flags))
    wait_until(lambda: steps_logged(run) >= 1, process)
    time.sleep(0.3)
    (mpirun,) = children(process.pid)
    os.kill(children(mpirun)[-1], signal.SIGTERM)
    status, errors = end_of(process)
    assert status == 130 and "Stopped and saved at step 1 " in errors
    runs.assert_same_run(run, uneven.train("straight", *flags, "--steps", 1))


@pytest.mark.parametrize("method", ["lora", "full"])
def test_ctrl_c_under_mpirun_saves_in_the_middle_of_a_pass(
    job, tiny_model, start, build_dir, method
):
    model = tiny_model("qwen3", max_position_embeddings=100_000)
    short, long = tiny_models.random_rows(model, (5, 60_000))
    # mpirun kills its ranks two seconds on, and the second step's one pass takes far longer.
    uneven = job(model, [short] * 2 + [long] * 2)
    flags = ("--batch-size", 2, "--no-shuffle", "--threads", 1, "--method", method, *runs.STEADY)
    flags += ("--max-length", 60_000)
    run = uneven.folder / "run"
    ranks = (*MPIRUN, "-n", 2, "--bind-to", "none")
    process = start(*ranks, build_dir / "graft", *uneven.arguments("run", *flags))
    wait_until(lambda: steps_logged(run) >= 1, process)
    process.send_signal(signal.SIGINT)
    assert "Stopped and saved" not in end_of(process)[1]
    assert saved_steps(run) == [1]
    straight = uneven.train("straight", *flags, "--steps", 1, "--ranks", 2)
    runs.assert_same_run(run, straight)
    for shard in straight.glob("saves/step-1/shard-*"):
        assert (run / shard.relative_to(straight)).read_bytes() == shard.read_bytes()


@pytest.mark.parametrize("killed", [True, False])
def test_a_stop_in_validation_saves_that_step_at_once(job, tiny_model, start, build_dir, killed):
    model = tiny_model("qwen3")
    own = job(model, tiny_models.random_rows(model, (5, 9)))
    held_out = tiny_models.random_rows(model, [500]) * (1000 if killed else 40)
    validation = tiny_models.write_jsonl(own.folder / "held-out.jsonl", held_out)
    flags = ("--threads", 1, *runs.STEADY, "--ranks", 2)
    arguments = own.arguments("run", *flags, *ENDLESS, "--eval-data", validation, "--eval-every", 3)
    run, process = own.folder / "run", start(build_dir / "graft", *arguments)
    wait_until(lambda: steps_logged(run) >= 2, process)
    time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    wait_until(lambda: saved_steps(run), process)
    if killed:
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
    assert end_of(process)[0] == 130
    log = runs.metrics(run)
    assert runs.column(log, "step") == list(range(1, saved_steps(run)[-1] + 1))
    assert [step["step"] for step in log if "eval_loss" in step] == (
        [] if killed else list(range(3, len(log) + 1, 3))
    )
    straight = own.train("straight", *flags, "--steps", len(log))
    assert runs.result_bytes(run / "saves" / f"step-{len(log)}") == runs.result_bytes(straight)


def test_the_card_is_of_the_step_that_the_model_is(small, start, build_dir):
    flags = (*FLAGS, "--method", "full", "--ranks", 2)
    run = small.train("run", *flags, "--steps", 2)
    model = runs.result_bytes(run)
    arguments = small.arguments("run", *flags, *ENDLESS, "--save-every", 1, "--resume")
    process = start(build_dir / "graft", *arguments)
    wait_until(lambda: steps_logged(run) > 4, process)
    (mpirun,) = children(process.pid)
    os.kill(children(mpirun)[0], signal.SIGKILL)
    end_of(process)
    assert runs.result_bytes(run) == model
    assert re.search(r"Steps \| (\d+)", (run / "README.md").read_text())[1] == "2"
    assert "This step is only in saves/" in (run / "report.html").read_text()


def test_a_save_in_shards_says_how_to_get_its_model(small, graft):
    flags = (*FLAGS, "--method", "full", "--ranks", 2)
    run = small.train("run", *flags, "--steps", 3, "--save-every", 2)
    (run / "model.safetensors").unlink()
    assert "--steps 3`" in graft("eval", run, small.data, status=2).stderr
    message = graft("eval", run / "saves" / "step-2", small.data, status=2).stderr
    copying, _, more_flags = re.findall("`(.*?)`", message)
    subprocess.run(copying, shell=True, cwd=small.folder, check=True)
    graft(
        "train",
        small.model,
        small.data,
        "--precision",
        "f32",
        *flags,
        *more_flags.split(),
        cwd=small.folder,
    )
    runs.assert_same_run(small.folder / "NEW", small.train("straight", *flags, "--steps", 2))
