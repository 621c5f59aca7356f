"""`train --overwrite`: the old result stays until the new one is whole."""

import json
import os
import random
import shutil
import signal
import subprocess
import time

import pytest
import torch
import training_runs as runs
from test_resume import ENDLESS, start, steps_logged, wait_until  # noqa: F401
from training_runs import saved_steps

ROWS = [{"prompt": f"the user asks {n}", "completion": f"it answers {n}"} for n in range(4)]
QUICK = ("--batch-size", 2, "--threads", 1, *runs.STEADY)
OLD = (*QUICK, "--lr", 0.01, "--system", "old")
NEW = (*QUICK, "--lr", 0.02, "--system", "new")
FULL = ("--method", "full")
REPLACEMENT = "replacement.partial"


@pytest.fixture
def own(job, tiny_model):
    return job(tiny_model("qwen3", tokenizer=True), ROWS)


def visible(run):
    """The files that a reader finds under a run's names, through any links."""
    files = {}
    for folder, subfolders, names in os.walk(run, followlinks=True):
        subfolders[:] = [name for name in subfolders if name != REPLACEMENT and name[0] != "."]
        paths = (run / folder / name for name in names)
        files |= {str(path.relative_to(run)): path.read_bytes() for path in paths if path.exists()}
    return files


def timeless(files):
    """Without what differs between two runs of one command."""
    log = [json.loads(line)["loss"] for line in files["metrics.jsonl"].splitlines()]
    card = [line for line in files["README.md"].splitlines() if not line.startswith(b"| T")]
    return files | {
        "run.json": json.loads(files["run.json"]) | {"unix_time": 0},
        "metrics.jsonl": log,
        "README.md": card,
        "report.html": b"<dd>new</dd>" in files["report.html"],
        "events.out.tfevents.graft": len(files["events.out.tfevents.graft"]),
    }


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("saves", [(), ("--save-every", 1)], ids=["unsaved", "saved"])
def test_a_run_that_diverges_leaves_the_old_one(own, ranks, saves):
    run = own.train("run", *OLD, "--steps", 2)
    before = visible(run)
    wild = (
        *FULL,
        "--optimizer",
        "sgd",
        "--lr",
        1e3,
        "--weight-decay",
        1e3,
        "--steps",
        9,
        "--ranks",
        ranks,
    )
    errors = own.run("run", *QUICK, *wild, *saves, "--overwrite", status=1).stderr
    assert "the earlier result is as it was" in errors
    assert visible(run) == before
    assert (run / REPLACEMENT).exists() == bool(saves)

    # The old run's flags still go on with the old run, and another overwrite starts afresh.
    assert "after step 2" in own.run("run", *OLD, "--steps", 3, "--resume").stderr
    own.train("run", *NEW, "--steps", 1, "--overwrite", "--ranks", ranks)
    assert saved_steps(run) == [1] and not (run / REPLACEMENT).exists()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=lambda stop: stop.name)
def test_a_stopped_overwrite_resumes_and_only_then_replaces(own, start, stop):  # noqa: F811
    run = own.train("run", *OLD, *FULL, "--steps", 2)
    (run / "saves" / "mine").write_text("not the trainer's")
    before = visible(run)
    saves = ("--save-every", 3) if stop == signal.SIGKILL else ()
    process = start(*own.arguments("run", *NEW, *ENDLESS, *saves, "--overwrite"))
    wait_until(lambda: steps_logged(run / REPLACEMENT) > 3, process)
    process.send_signal(signal.SIGSTOP)
    assert "another run" in own.run("run", *NEW, "--overwrite", status=2).stderr
    process.send_signal(stop)
    process.send_signal(signal.SIGCONT)
    process.wait(120)
    assert visible(run) == before

    length = ("--steps", steps_logged(run / REPLACEMENT) + 2)
    assert "--lr" in own.run("run", *QUICK, *length, "--resume", status=2).stderr
    assert "Resuming after" in own.run("run", *NEW, *length, "--resume").stderr
    straight = own.train("straight", *NEW, *length)
    runs.assert_same_run(run, straight)
    assert sorted(os.listdir(run)) == sorted(os.listdir(straight))
    assert (run / "saves" / "mine").exists()


def kill_in_overwrite(command, run, delay, in_swap):
    """Kills it `delay` seconds after it has begun to write, or to swap. Gives the time since."""

    def has_begun():
        if in_swap:
            return any(name.startswith(".graft-staged") for name in os.listdir(run))
        return (run / REPLACEMENT).exists()

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not has_begun():
            time.sleep(0.0001)
        began = time.monotonic()
        if delay is not None:
            time.sleep(delay)
            process.kill()
    return time.monotonic() - began


@pytest.mark.parametrize(
    ("old", "new", "kills"),
    [(("--rank", 2), ("--rank", 3), 34), ((), FULL, 33), (FULL, (), 33)],
    ids=["lora-lora", "lora-full", "full-lora"],
)
def test_killed_at_any_moment_it_is_the_old_result_or_the_new(own, build_dir, old, new, kills):
    flags = (*NEW, *new, "--steps", 2, "--save-every", 1)
    run = own.train("run", *OLD, *old, "--steps", 3)
    original = shutil.copytree(run, own.folder / "original")
    command = [str(word) for word in (build_dir / "graft", *own.arguments("run", *flags))]

    def attempt(delay, in_swap):
        shutil.rmtree(run)
        shutil.copytree(original, run)
        return kill_in_overwrite([*command, "--overwrite"], run, delay, in_swap)

    def opened(folder):
        model = ("--adapter", folder) if (folder / "adapter_config.json").exists() else ()
        loss = own.graft("eval", own.model if model else folder, own.data, *model, "--json").stdout
        return json.loads(loss)["loss"], runs.weights(own.open(folder))

    spans = [attempt(None, in_swap) for in_swap in (False, True)]
    whole = [timeless(visible(folder)) for folder in (original, run)]
    expected = [opened(folder) for folder in (original, run)]
    chance, seen = random.Random(17), set()
    for kill in range(kills):
        in_swap = kill % 2 == 1
        attempt(chance.uniform(0, spans[in_swap]), in_swap)
        side = whole.index(timeless(visible(run)))
        # The bytes are known by now. What is left to differ is how the names lead to them.
        form = (
            side,
            any(path.is_symlink() for path in run.iterdir()),
            (run / REPLACEMENT).exists(),
        )
        if form in seen:
            continue
        seen.add(form)
        torch.testing.assert_close(opened(run), expected[side], rtol=0, atol=0)
        had_begun = side == 1 or (run / REPLACEMENT / "run.json").exists()
        own.train("run", *flags, "--resume" if had_begun else "--overwrite")
        assert timeless(visible(run)) == whole[1]
        assert not [path for path in run.rglob("*") if path.is_symlink() or "partial" in path.name]
    assert seen
