"""Saves, signals and --resume: an interrupted run ends in the bytes of one that was not."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time

import pytest
import safetensors.torch
import tiny_models
import torch
import training_runs as runs
from tiny_models import random_rows
from training_runs import metrics, saved_steps

# Three steps an epoch, the last one short.
BATCH = ("--batch-size", 3, "--lr", 1e-3)
# Under this schedule a run that is stopped anywhere is the start of any longer one.
OPEN_ENDED = (*BATCH, "--schedule", "constant", "--warmup", 2)
ENDLESS = ("--steps", 10**6)
METHODS = {"lora": ("--dropout", 0.1), "full": ("--method", "full")}
each_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


@pytest.fixture
def small(job, tiny_model):
    """Its weights are stored in bf16, so full tuning cannot resume from its usable result."""
    model = tiny_model("smollm2", dtype=torch.bfloat16)
    return job(model, random_rows(model, (5, 21, 2, 13, 12, 8, 17)))


@pytest.fixture
def start(build_dir):
    """Starts the program in the background, and ends it with the test."""
    with contextlib.ExitStack() as stack:

        def launch(*arguments):
            command = [str(part) for part in (build_dir / "graft", *arguments, "--threads", 1)]
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL))
            stack.callback(process.kill)
            return process

        yield launch


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, "the run ended by itself"
        assert time.monotonic() < deadline, "the run hangs"
        time.sleep(0.0005)


def steps_logged(run):
    path = run / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def assert_resumes_exactly(job, run, *flags):
    length = ("--steps", steps_logged(run) + 2)
    job.train(run.name, *flags, *length, "--resume")
    runs.assert_same_run(run, job.train("straight", *flags, *length))


@each_method
def test_resuming_after_every_step(small, method):
    for step in range(1, 9):
        threads = ("--threads", 1 + step % 3)
        process = small.run("run", *OPEN_ENDED, *method, *threads, "--steps", step, "--resume")
        assert step == 1 or "warning" in process.stderr
    straight = small.train("straight", *OPEN_ENDED, *method, "--steps", 8)
    runs.assert_same_run(small.folder / "run", straight)


@each_method
@pytest.mark.parametrize("step", [5, 6])
def test_resuming_in_a_schedule_drops_what_was_logged_after_the_save(small, method, step):
    flags = (*BATCH, *method, "--epochs", 3, "--save-every", step, "--eval-data", small.data)
    straight = small.train("straight", *flags)
    assert saved_steps(straight) == [step, 9]

    run = shutil.copytree(straight, small.folder / "run")
    shutil.rmtree(run / "saves" / "step-9")
    next(run.glob("*model.safetensors")).unlink()
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 10, "lo')
    small.train("run", *flags, "--resume")
    runs.assert_same_run(run, straight)
    assert metrics(run)[:step] == metrics(straight)[:step], "steps before the save ran again"


def test_two_saves_are_kept_and_each_is_usable(small):
    run = small.train("run", *OPEN_ENDED, "--steps", 7, "--save-every", 2)
    assert sorted(path.name for path in (run / "saves").iterdir()) == ["step-6", "step-7"]
    shorter = small.train("shorter", *OPEN_ENDED, "--steps", 6)
    for save, result in [("step-6", shorter), ("step-7", run)]:
        opened = (runs.weights(small.open(folder)) for folder in (run / "saves" / save, result))
        torch.testing.assert_close(*opened, rtol=0, atol=0)


def test_resuming_a_finished_run_changes_nothing(small):
    straight = small.train("straight", *BATCH)
    small.train("run", *BATCH)
    runs.assert_same_run(small.train("run", *BATCH, "--resume"), straight)


def test_resuming_keeps_the_precision_that_was_chosen(small):
    flags = (*OPEN_ENDED, "--precision")
    small.train("run", *flags, "bf16", "--steps", 2)
    run = small.train("run", *flags, "auto", "--steps", 4, "--resume")
    runs.assert_same_run(run, small.train("straight", *flags, "bf16", "--steps", 4))


def test_folder_that_holds_a_run_is_replaced_only_on_request(small):
    run = small.train("run", *BATCH, "--steps", 6, "--save-every", 5)
    before = runs.snapshot(run)
    message = small.run("run", *BATCH, status=2).stderr
    assert "--resume" in message and "--overwrite" in message
    assert runs.snapshot(run) == before

    (run / "notes.txt").write_text("not the trainer's")
    small.train("run", *BATCH, "--method", "full", "--overwrite")
    runs.assert_same_run(run, small.train("straight", *BATCH, "--method", "full"))
    assert saved_steps(run) == [3]
    assert not (run / "adapter_config.json").exists()
    assert (run / "notes.txt").exists()


@pytest.mark.parametrize(
    "changed",
    ["--lr 0.5", "--batch-size 2", "--seed 1", "--rank 4", "--method full", "--schedule linear"],
)
def test_resuming_with_other_settings_is_refused(small, changed):
    run = small.train("run", "--steps", 2)
    before = runs.snapshot(run)
    message = small.run("run", "--steps", 4, "--resume", *changed.split(), status=2).stderr
    assert changed.split()[0].removeprefix("--") in message
    assert runs.snapshot(run) == before


def test_resuming_with_other_data_is_refused(small):
    run = small.train("run", "--steps", 2)
    before = runs.snapshot(run)
    small.rows[3]["input_ids"][0] ^= 1
    tiny_models.write_jsonl(small.data, small.rows)
    assert "data" in small.run("run", "--steps", 4, "--resume", status=2).stderr
    assert runs.snapshot(run) == before


def test_resuming_on_other_base_weights_is_refused(small, tiny_model):
    run = small.train("run", "--steps", 2)
    before = runs.snapshot(run)
    small.model = tiny_model("smollm2", dtype=torch.bfloat16, seed=1)
    assert "model" in small.run("run", "--steps", 4, "--resume", status=2).stderr
    assert runs.snapshot(run) == before


def change_last_value(file):
    """In place, and far past the first kilobyte of its tensor."""
    with file.open("r+b") as stream:
        size = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(size))
        places = [entry["data_offsets"] for name, entry in header.items() if name[0] != "_"]
        first, end = max(places, key=lambda place: place[1] - place[0])
        assert end - first > 2048
        stream.seek(8 + size + end - 2)
        stream.write(b"\x00\x3f")


@pytest.mark.parametrize("changed", ["model", "--init-adapter"])
def test_resuming_from_a_start_that_differs_in_one_value_is_refused(small, tiny_adapter, changed):
    small.adapter = tiny_adapter(small.model, r=16)
    run = small.train("run", "--steps", 2)
    # Copies will do, since it is the contents that count.
    small.model = shutil.copytree(small.model, small.folder / "base")
    small.adapter = shutil.copytree(small.adapter, small.folder / "start")
    small.train("run", "--steps", 3, "--resume")
    before = runs.snapshot(run)
    change_last_value(*(small.model if changed == "model" else small.adapter).glob("*.safetensors"))
    assert f"another {changed}" in small.run("run", "--steps", 4, "--resume", status=2).stderr
    assert runs.snapshot(run) == before


@pytest.mark.parametrize("flags", [(), ("--method", "full"), ("--ranks", 2)], ids=str)
def test_a_model_that_is_overwritten_stops_the_run(small, build_dir, flags):
    original = small.model
    small.model = shutil.copytree(original, small.folder / "base")
    run, file = small.folder / "run", small.model / "model.safetensors"
    flags = (*OPEN_ENDED, *flags, "--threads", 1)
    command = (build_dir / "graft", *small.arguments("run", *flags, *ENDLESS, "--save-every", 2))
    with subprocess.Popen(map(str, command), stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: steps_logged(run) > 2, process)
            with file.open("r+b") as stream:
                stream.seek(-4096, os.SEEK_END)
                stream.write(bytes(4096))
            errors = process.communicate(timeout=120)[1]
        finally:
            process.terminate()
    assert process.returncode == 1 and str(file) in errors

    shutil.copyfile(original / file.name, file)
    assert_resumes_exactly(small, run, *flags)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=lambda stop: stop.name)
def test_signal_saves_and_stops(small, start, stop):
    run = small.folder / "run"
    process = start(*small.arguments("run", *OPEN_ENDED, *ENDLESS))
    wait_until(lambda: steps_logged(run) >= 4, process)
    process.send_signal(stop)
    assert process.wait(120) == 130
    assert saved_steps(run) == [len(metrics(run))]
    small.open(run)
    assert_resumes_exactly(small, run, *OPEN_ENDED)


def test_signal_within_a_step_gives_that_step_up(job, tiny_model, start):
    model = tiny_model("smollm2")
    short, long = random_rows(model, (2, 500))
    # The second step has a million tokens, and so does not end.
    uneven = job(model, [short] * 2000 + [long] * 2000)
    flags = ("--batch-size", 2000, "--no-shuffle", *runs.STEADY)
    run = uneven.folder / "run"
    process = start(*uneven.arguments("run", *flags))
    wait_until(lambda: steps_logged(run) >= 1, process)
    time.sleep(0.3)
    process.terminate()
    assert process.wait(120) == 130
    assert saved_steps(run) == [1]
    runs.assert_same_run(run, uneven.train("straight", *flags, "--steps", 1))


def test_sigusr1_saves_and_goes_on(small, start):
    run = small.folder / "run"
    process = start(*small.arguments("run", *OPEN_ENDED, *ENDLESS))
    wait_until(lambda: steps_logged(run) >= 1, process)
    process.send_signal(signal.SIGUSR1)
    wait_until(lambda: saved_steps(run) and steps_logged(run) > saved_steps(run)[0] + 2, process)
    process.kill()
    process.wait()
    assert len(saved_steps(run)) == 1
    assert_resumes_exactly(small, run, *OPEN_ENDED)


def test_second_trainer_is_kept_out_of_a_live_run(small, start):
    process = start(*small.arguments("run", *OPEN_ENDED, *ENDLESS))
    wait_until(lambda: steps_logged(small.folder / "run") >= 1, process)
    process.send_signal(signal.SIGSTOP)
    for flag in ("--resume", "--overwrite"):
        small.run("run", *OPEN_ENDED, "--steps", 2, flag, status=2)


def kill_while_present(process, run, pattern):
    """Freezes the process to look, so that it is certain to die in that state."""
    stale = set(run.glob(pattern))

    def present():
        with contextlib.suppress(FileNotFoundError):
            return bool(set(run.glob(pattern)) - stale)

    def caught():
        if not present():
            return False
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        found = present()
        process.send_signal(signal.SIGKILL if found else signal.SIGCONT)
        return found

    wait_until(caught, process)
    assert process.wait() == -signal.SIGKILL


@each_method
def test_kill_9_during_saves_loses_nothing(small, start, method):
    run = small.folder / "run"
    flags = (*OPEN_ENDED, *method, "--save-every", 1)
    newest = []
    for pattern in [
        "saves/*.partial",
        ".graft-staged*/draft/*.partial" if "full" in method else "*model.safetensors*.partial",
        "saves/*.partial/*model.safetensors*",
        "saves/*.partial/optimizer.safetensors*",
    ]:
        process = start(*small.arguments("run", *flags, *ENDLESS, "--resume"))
        kill_while_present(process, run, pattern)
        assert saved_steps(run)[-1:] >= newest
        newest = saved_steps(run)[-1:]
        for path in [*run.glob("*.safetensors"), *run.glob("saves/*[0-9]/*.safetensors")]:
            assert safetensors.torch.load_file(path)
    assert newest
    assert_resumes_exactly(small, run, *OPEN_ENDED, *method)
    assert list(run.rglob("*.partial")) == []
