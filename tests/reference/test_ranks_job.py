"""A job of several ranks: its saves, its signals, its failures and its refusals."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import sharded_runs as sharded
import tiny_models
import training_runs as runs
from sharded_runs import LENGTHS, MPIRUN, Comparison
from test_resume import ENDLESS, steps_logged, wait_until
from training_runs import metrics, saved_steps
from two_networks import FAR, NEAR, TwoNetworks

FLAGS = ("--batch-size", 5, "--micro-tokens", 48, "--threads", 1, "--lr", 1e-3, *runs.STEADY)
METHODS = {"lora": ("--targets", "all-linear,experts"), "full": ("--method", "full")}
each_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


@pytest.fixture
def small(job, tiny_model):
    model = tiny_model("qwen3_moe", tie_word_embeddings=True)
    return job(model, tiny_models.random_rows(model, LENGTHS))


@pytest.fixture
def start():
    """Starts a command in the background, and ends it with the test."""
    with contextlib.ExitStack() as stack:

        def launch(*command, **options):
            streams = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
            words = [str(part) for part in command]
            process = subprocess.Popen(words, env=sharded.mpi_environment(), **streams, **options)
            stack.enter_context(process)
            stack.callback(process.terminate)
            return process

        yield launch


def end_of(process):
    errors = process.communicate(timeout=120)[1]
    return process.returncode, errors


def children(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return [int(child) for task in tasks for child in (task / "children").read_text().split()]


@each_method
def test_a_run_resumes_on_any_layout(small, method):
    layouts = [
        "--ranks 3",
        "--ranks 4 --tensor-parallel 2 --pipeline-parallel 2",
        "",
        "--ranks 4 --expert-parallel 2 --use-orig-params",
        "--ranks 2 --shard none",
        "",
    ]
    for step, layout in enumerate(layouts, 1):
        process = small.run("run", *FLAGS, *method, "--steps", step, "--resume", *layout.split())
        assert ("the ranks change from" in process.stderr) == (step > 1)
    straight = small.train("straight", *FLAGS, *method, "--steps", len(layouts))
    sharded.assert_figures_match(small.folder / "run", straight)


@each_method
def test_each_rank_saves_its_own_shard_and_the_result_is_ordinary(small, method):
    run = small.train("run", *FLAGS, *method, "--steps", 2, "--ranks", 4)
    sizes = [path.stat().st_size for path in run.glob("saves/step-2/shard-*.safetensors")]
    values = sum(tensor.numel() for tensor in sharded.result(run).values())
    assert len(sizes) == 4
    assert 12 * values < sum(sizes) and max(sizes) < 0.3 * sum(sizes)
    alone = small.train("alone", *FLAGS, *method, "--steps", 2)
    assert {path.name for path in run.iterdir()} == {path.name for path in alone.iterdir()}
    losses = [tiny_models.mean_loss(small.open(each), small.rows).item() for each in (run, alone)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


@pytest.mark.parametrize("damage", ["missing", "short", "another rank's", "index"])
def test_a_damaged_shard_is_refused(small, damage):
    flags = (*FLAGS, "--method", "full", "--ranks", 2)
    shard = small.train("run", *flags, "--steps", 1) / "saves/step-1/shard-00001.safetensors"
    stored = shard.read_bytes()
    shard.unlink()
    if damage == "short":
        shard.write_bytes(stored[:-9])
    elif damage == "another rank's":
        shutil.copy(shard.with_name("shard-00000.safetensors"), shard)
    elif damage == "index":
        shard.write_bytes(stored.replace(rb"matrices\":[0,1]", rb"matrices\":[9,1]"))
    errors = small.run("run", *flags, "--steps", 2, "--resume", status=2).stderr
    assert "step-1" in errors and "If the checkpoint is damaged" in errors


@pytest.mark.parametrize(
    ("harm", "message"),
    [(signal.SIGKILL, "a rank was killed"), (signal.SIGSTOP, "has been silent for 3 s")],
    ids=["killed", "frozen"],
)
def test_a_lost_rank_ends_the_job_and_resuming_matches(small, start, build_dir, harm, message):
    flags = (*FLAGS, "--method", "full", "--ranks", 4, "--pipeline-parallel", 2)
    arguments = small.arguments("run", *flags, *ENDLESS, "--save-every", 3, "--rank-timeout", 3)
    run, process = small.folder / "run", start(build_dir / "graft", *arguments)
    wait_until(lambda: steps_logged(run) > 4, process)
    (mpirun,) = children(process.pid)
    ranks = children(mpirun)
    os.kill(ranks[2], harm)
    status, errors = end_of(process)
    assert status == 1 and message in errors
    deadline = time.monotonic() + 60
    while any(Path(f"/proc/{pid}/fd/0").exists() for pid in ranks):
        assert time.monotonic() < deadline, "a rank outlives its job"
        time.sleep(0.01)
    assert all(len(list(run.glob(f"saves/step-{n}/shard-*"))) == 4 for n in saved_steps(run))

    length = ("--steps", steps_logged(run) + 2)
    small.train("run", *flags, *length, "--resume")
    runs.assert_same_run(run, small.train("straight", *flags, *length))


def test_a_slow_rank_is_not_taken_for_a_lost_one(small, start, build_dir, tmp_path):
    # The second rank waits for its template for longer than the timeout.
    rows = [{"prompt": "the user asks", "completion": "it"}] * 2
    data = tiny_models.write_jsonl(tmp_path / "chat.jsonl", rows)
    model = tiny_models.make_model(tmp_path / "chat", "qwen3", tokenizer=True)
    os.mkfifo(late := tmp_path / "late.jinja")
    rank = (build_dir / "graft", "train", model, data, "-o", tmp_path / "run", "--rank-timeout", 2)
    process = start(*MPIRUN, "-n", 1, *rank, ":", "-n", 1, *rank, "--chat-template", late)
    with late.open("w") as template:
        time.sleep(4)
        template.write(tiny_models.CHAT_TEMPLATE)
    status, errors = end_of(process)
    assert status == 0, errors


def test_a_rank_that_never_starts_ends_the_job(small, start, build_dir):
    rank = (build_dir / "graft", *small.arguments("run", "--rank-timeout", 2))
    status, errors = end_of(start(*MPIRUN, "-n", 1, *rank, ":", "-n", 1, "sleep", 100))
    assert status == 1 and "did not all start in 10 s" in errors


def test_a_run_outlives_its_log_and_a_failed_save_is_no_stop(small, start, build_dir):
    flags = (*FLAGS, *ENDLESS, "--ranks", 2, "--eval-data", small.data, "--eval-every", 1)
    run, process = small.folder / "run", start(build_dir / "graft", *small.arguments("run", *flags))
    process.stderr.close()
    wait_until(lambda: steps_logged(run) > 150, process)
    (run / "saves").touch()
    process.send_signal(signal.SIGINT)
    assert process.wait(120) == 1


def test_signals_save_and_stop_all_ranks(small, start, build_dir):
    flags = (*FLAGS, "--method", "full", "--ranks", 2)
    run = small.folder / "run"
    process = start(build_dir / "graft", *small.arguments("run", *flags, *ENDLESS))
    wait_until(lambda: steps_logged(run) > 0, process)
    process.send_signal(signal.SIGUSR1)
    wait_until((run / "model.safetensors").exists, process)
    process.send_signal(signal.SIGINT)
    status, errors = end_of(process)
    assert status == 130 and errors.count("Stopped and saved") == 1
    assert saved_steps(run)[-1] == steps_logged(run)
    runs.assert_same_run(run, small.train("straight", *flags, "--steps", steps_logged(run)))


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ("--lr 0.5", "rank 1: --lr is 0.5, but 0.0002 on rank 0"),
        ("--steps 9", "rank 1: --steps is 9"),
        ("--shard none", "rank 1: --shard is"),
        ("--precision bf16", "differ in their precision"),
        ("--no-such-flag", "rank 1: graft train has no flag"),
        ("data", "differ in their data"),
        ("model", "differ in their model"),
        ("folder", "on a file system that they share"),
    ],
)
def test_ranks_that_disagree_stop_at_the_start(
    small, start, build_dir, tiny_model, difference, message
):
    first = [build_dir / "graft", *small.arguments("run")]
    second = first.copy()
    if difference == "data":
        second[3] = tiny_models.write_jsonl(small.folder / "other.jsonl", small.rows[::-1])
    elif difference == "model":
        second[2] = tiny_model("qwen3_moe", tie_word_embeddings=True, seed=1)
    elif difference == "folder":
        second[5] = small.folder / "elsewhere"
    else:
        second += difference.split()
    status, errors = end_of(start(*MPIRUN, "-n", 1, *first, ":", "-n", 1, *second))
    assert status == 2 and errors.count(message) == 1, errors
    assert steps_logged(small.folder / "run") == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ranks 4 --tensor-parallel 4", "does not divide the model's 6 heads. It can be 1, 2"),
        ("--ranks 3 --tensor-parallel 3", "2 KV heads divide the other. It can be 1\n"),
        ("--ranks 4 --pipeline-parallel 4", "only 3 blocks. It can be 1, 2"),
        ("--ranks 4 --expert-parallel 3", "It can be 1, 2, 4"),
        ("--ranks 4 --shard hybrid --shard-group 3", "It can be 1, 2, 4"),
        ("--ranks 2 --shard-group 2", "--shard hybrid"),
        ("--tensor-parallel 2", "start more ranks"),
        ("--ranks 2 --eval-data -", "save it as a file"),
        ("--ranks 2 --memory-limit 1MB", "this run needs"),
        ("--ranks 0", "--ranks"),
    ],
)
def test_what_cannot_run_is_refused_once_before_any_work(small, flags, message):
    errors = small.run("run", *flags.split(), status=2).stderr
    assert message in errors and errors.count("error:") == 1
    assert not (small.folder / "run").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--offload-to-cpu --device cpu", "nothing to move"),
        ("--shard none", "--shard has no effect"),
        ("--no-limit-all-gathers", "--no-limit-all-gathers has no effect"),
        ("--ranks 2 --shard hybrid", "has one group"),
        ("--ranks 3 --batch-size 2", "2 rows for 3 ranks"),
        # mpirun would take these two for its own.
        ("--ranks 2 --system : --chat-template-kwargs={}", "--system"),
    ],
)
def test_what_goes_unused_gets_one_warning(small, flags, message):
    lines = small.run("run", "--steps", 1, *flags.split()).stderr.splitlines()
    assert sum(line.startswith("warning") and message in line for line in lines) == 1


def test_a_job_does_not_use_the_session_folder_that_other_jobs_remove(small, tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    shared = temporary / f"ompi.{os.uname().nodename.partition('.')[0]}.{os.getuid()}"
    shared.symlink_to("gone")
    small.run("run", "--steps", 1, "--ranks", 2, env={"TMPDIR": str(temporary)})
    assert list(temporary.iterdir()) == [shared]


def test_divergence_ends_all_ranks_with_one_message(small):
    flags = ("--method", "full", "--optimizer", "sgd", "--lr", 1e30, "--clip", 0, "--steps", 5)
    errors = small.run("run", *flags, "--ranks", 2, status=1).stderr
    assert errors.count("not finite") == 1


def test_binding_that_leaves_cores_idle_is_pointed_out(small, start, build_dir):
    command = (build_dir / "graft", *small.arguments("run", "--steps", 1, "--overwrite"))
    for binding, warns in (("hwthread", len(os.sched_getaffinity(0)) > 1), ("none", False)):
        status, errors = end_of(start(*MPIRUN, "-n", 1, "--bind-to", binding, *command))
        assert status == 0 and ("--bind-to none" in errors) == warns


# How mpirun starts its daemon for the second "host".
FAR_SHELL = """#!/bin/sh
shift
exec ip netns exec far unshare --uts sh -c "hostname far; $*"
"""


def test_a_run_crosses_two_network_namespaces(small, start, build_dir, tmp_path):
    (agent := tmp_path / "far-shell").write_text(FAR_SHELL)
    agent.chmod(0o755)
    networks = TwoNetworks(tmp_path)
    hosts = ("--host", f"{NEAR}:2,{FAR}:2", "-n", 4, "--mca", "plm_rsh_agent", agent)
    comparison = Comparison(small, "--eval-data", small.data)
    flags = (*comparison.flags, *sharded.SGD, "--shard", "hybrid")
    graft = (build_dir / "graft", *small.arguments("far", *flags))
    mpirun = (*MPIRUN, *hosts, "--mca", "btl", "self,tcp", "--bind-to", "none")
    status, errors = end_of(start(*networks.prefix, *mpirun, *graft))
    assert status == 0, errors
    assert "4 data (in 2 shards)" in errors
    sharded.assert_figures_match(small.folder / "far", comparison.one_process(*sharded.SGD))
    gradient_bytes = (small.folder / "far/model.safetensors").stat().st_size
    assert networks.received_bytes() > 0.9 * len(metrics(small.folder / "far")) * gradient_bytes
