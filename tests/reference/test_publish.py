"""`graft train --publish`, into running servers."""

import contextlib
import shutil
import signal
import socket
import subprocess

import pytest
import tiny_models
from edited_models import load
from servers import ENDLESS, assert_greedy, eventually, keyless_environment
from training_runs import STEADY, metrics, result_bytes

PROMPT = list(range(10, 50))
QUICK = ("--lr", 3e-4, "--batch-size", 3, "--threads", 1, *STEADY)


@pytest.fixture
def model(tiny_model):
    return tiny_model("mistral", max_position_embeddings=200_000)


@pytest.fixture
def small(job, model):
    return job(model, tiny_models.random_rows(model))


@pytest.fixture
def start(build_dir, small):
    """Starts a run that goes on until it is stopped."""
    with contextlib.ExitStack() as running:

        def run(*flags, steps=10**6):
            log = small.folder / "train.log"
            arguments = small.arguments("run", *QUICK, "--steps", steps, *flags)
            with log.open("w") as errors:
                command = [str(part) for part in (build_dir / "graft", *arguments)]
                process = subprocess.Popen(command, stderr=errors, env=keyless_environment())
            running.callback(process.wait)
            running.callback(process.kill)
            process.log = log
            return process

        yield run


def step_of(served, name="run"):
    slots = served.request("/v1/lora_slots")[1]["data"]
    steps = (slot["step"] for slot in slots if (slot["name"], slot["state"]) == (name, "serving"))
    return next(steps, 0)


def steps_taken(run):
    log = run / "metrics.jsonl"
    return log.read_bytes().count(b"\n") if log.exists() else 0


def check(served, model, run, name="run"):
    answer = served.complete(name, PROMPT)
    assert_greedy(load(model, run), PROMPT, answer.choices[0])
    return answer.system_fingerprint


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.parametrize("provider", ["tcp", "shm"])
def test_the_last_version_outlives_its_trainer_and_its_slot(serve, small, model, provider):
    other = tiny_models.make_adapter(small.folder / "adapters" / "other", model)
    fabric = ("--fabric", provider)
    servers = [
        serve(model, *fabric, *f) for f in ((), ("--adapter-dir", other.parent, "--max-loras", 1))
    ]
    urls = ("--publish", servers[0].address, "--publish", f"{servers[1].url}/v1/")
    flags = (*QUICK, "--steps", 7)
    log = small.run("run", *flags, *urls, *fabric, "--publish-every", 2).stderr
    assert result_bytes(small.folder / "run") == result_bytes(small.train("alone", *flags))
    steps = metrics(small.folder / "run")
    assert [step["step"] for step in steps if "publish_seconds" in step] == [2, 4, 6, 7]
    shutil.rmtree(small.folder / "run")
    version = check(
        serve(model, f"--adapter=run={small.folder}/alone"), model, small.folder / "alone"
    )
    for served in servers:
        assert f"{served.url} serves step 7 as 'run' ({version})" in log
        assert step_of(served) == 7 and check(served, model, small.folder / "alone") == version
    served.complete("other", PROMPT)
    assert served.slots() == [("other", "serving")]
    assert [each.id for each in served.client.models.list()] == ["base", "other", "run"]
    assert check(served, model, small.folder / "alone") == version
    assert served.request("/v1/unload_lora_adapter", {"lora_name": "run"})[0] == 200
    served.refusal("/v1/completions", {"model": "run", "prompt": [1]}, 404)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("mistral", "--ranks 3"),
        ("mistral", "--ranks 4 --tensor-parallel 2 --pipeline-parallel 2"),
        ("mixtral", "--ranks 2 --expert-parallel 2 --use-orig-params --targets all-linear,experts"),
    ],
)
def test_a_sharded_run_publishes_what_it_saves(serve, job, tiny_model, family, layout):
    model = tiny_model(family, num_attention_heads=4, num_key_value_heads=2)
    sharded = job(model, tiny_models.random_rows(model))
    served = serve(
        model, *(("--lora-targets", "all-linear,experts") if "experts" in layout else ())
    )
    flags = (*QUICK, "--steps", 3, "--publish-every", 1, "--publish", served.url)
    run = sharded.train("out", *flags, "--publish-name", "run", *layout.split())
    from_disk = serve(model, f"--adapter=run={run}")
    assert check(served, model, run) == check(from_disk, model, run)


def test_a_run_on_gguf_publishes_to_the_folders_server(serve, job, source, to_gguf):
    model = source("llama").folder
    gguf = to_gguf(model, "--type", "f32").output
    servers = [serve(each) for each in (model, gguf)]
    urls = ",".join(served.url for served in servers)
    run = job(gguf, tiny_models.random_rows(model)).train("run", *QUICK, "--publish", urls)
    for served in servers:
        check(served, model, run)


def test_each_version_is_that_of_its_step(serve, small, model, start):
    served = serve(model)
    trainer = start("--publish", served.url, "--publish-every", 3)
    answers = {}

    def note_a_version():
        slots = served.request("/v1/lora_slots")[1]["data"]
        steps = {slot["system_fingerprint"]: slot["step"] for slot in slots}
        if step_of(served):
            answer = served.complete("run", PROMPT)
            if answer.system_fingerprint in steps:
                answers[steps[answer.system_fingerprint]] = answer
        return len(answers) == 2

    eventually(note_a_version)
    trainer.send_signal(signal.SIGINT)
    assert trainer.wait(60) == 130
    assert step_of(served) == len(metrics(small.folder / "run"))
    check(served, model, small.folder / "run")
    for step, answer in answers.items():
        assert step % 3 == 0
        run = small.train(f"to-{step}", *QUICK, "--steps", step)
        assert_greedy(load(model, run), PROMPT, answer.choices[0])


def test_servers_that_stall_or_die_stop_nobody(serve, small, model, start):
    healthy, frozen, port = serve(model), serve(model), free_port()
    trainer = start("--publish", f"{healthy.url},{frozen.url},127.0.0.1:{port}")
    eventually(lambda: step_of(frozen))
    frozen.process.send_signal(signal.SIGSTOP)
    eventually(lambda: f"cannot publish to {frozen.url}: no answer" in trainer.log.read_text())
    reached = steps_taken(small.folder / "run")
    eventually(lambda: step_of(healthy) > reached + 20)
    frozen.process.send_signal(signal.SIGCONT)
    late = serve(model, "--port", port)
    eventually(lambda: min(step_of(frozen), step_of(late)) > reached + 20)
    late.kill()
    again = serve(model, "--port", port)
    trainer.send_signal(signal.SIGINT)
    assert trainer.wait(60) == 130
    assert len({check(each, model, small.folder / "run") for each in (healthy, frozen, again)}) == 1


def test_a_restarted_server_gets_the_version_that_it_had(serve, small, model, start):
    small.run("run", *QUICK, "--steps", 2)
    first = serve(model)
    start("--publish", first.url, "--publish-every", 10**6, "--resume")
    eventually(lambda: step_of(first) == 2)
    first.kill()
    second = serve(model, "--port", first.port)
    eventually(lambda: step_of(second) == 2)


def test_an_absent_server_gets_a_warning_and_later_the_adapter(serve, small, model):
    port = free_port()
    flags = (*QUICK, "--steps", 2, "--publish", f"127.0.0.1:{port}")
    log = small.run("run", *flags, "--publish-timeout", 0.5).stderr
    assert "has not confirmed step 2: no connection" in log and "--resume" in log
    served = serve(model, "--port", port)
    assert "serves step 2" in small.run("run", *flags, "--resume").stderr
    check(served, model, small.folder / "run")


@pytest.mark.parametrize("ranks", [1, 2], ids=["alone", "sharded"])
def test_a_signal_ends_the_last_wait(serve, model, start, ranks):
    frozen = serve(model)
    frozen.process.send_signal(signal.SIGSTOP)
    trainer = start("--publish", frozen.url, "--publish-timeout", 3600, "--ranks", ranks, steps=2)
    eventually(lambda: "Waiting up to" in trainer.log.read_text())
    trainer.send_signal(signal.SIGINT)
    assert trainer.wait(60) == 0
    log = trainer.log.read_text()
    assert "has not confirmed step 2" in log and "Saving the steps" not in log


def test_a_server_logs_each_runs_first_version(serve, small, model, tiny_adapter):
    served = serve(model, f"--adapter=run={tiny_adapter(model)}")
    flags = (*QUICK, "--steps", 4, "--publish-every", 1, "--overwrite", "--publish")
    for runs in (1, 2):
        small.run("run", *flags, served.url)
        log = served.log.read_text()
        assert log.count("a trainer publishes 'run'") == runs and log.count("in place of") == 1
    check(served, model, small.folder / "run")
    route = "/v1/chat/completions"
    assert f"path {route}" in small.run("run", *flags, served.url + route).stderr


def test_a_version_waits_for_a_slot_that_streams_hold(serve, small, model):
    served = serve(model, "--max-loras", 1)
    flags = (*QUICK, "--publish", served.url, "--publish-name", "run", "--steps")
    with contextlib.ExitStack() as streams:
        for steps in (1, 2):
            small.run(f"to-{steps}", *flags, steps)
            next(streams.enter_context(served.complete("run", [5, 6], stream=True, **ENDLESS)))
        for steps in (3, 4):
            log = small.run(f"to-{steps}", *flags, steps, "--publish-timeout", 2).stderr
            assert "has not confirmed" in log
        assert step_of(served) == 2
    eventually(lambda: step_of(served) == 4)
    check(served, model, small.folder / "to-4")
    assert served.metric("lora_loads_total") == 3


def test_a_refusal_is_told_and_not_waited_for(serve, small, model, tiny_model):
    def publish(served, *flags, **options):
        forever = ("--publish-timeout", 3600, "--publish", served.url)
        return small.run(
            "run", *QUICK, "--overwrite", *forever, *flags, timeout=120, **options
        ).stderr

    served = serve(model, "--max-lora-rank", 16, env={"GRAFT_ADMIN_KEY": "admin"})
    admin = {"env": {"GRAFT_ADMIN_KEY": "admin"}}
    assert "GRAFT_ADMIN_KEY" in publish(served, env={"GRAFT_ADMIN_KEY": "other"})
    assert "the base model's name" in publish(served, "--publish-name", "base", **admin)
    assert "the same --fabric" in publish(served, "--fabric", "shm", **admin)
    assert "serves step" in publish(served, **admin)
    version = check(served, model, small.folder / "run")
    assert "raise --max-lora-rank" in publish(served, "--rank", 17, **admin)
    assert served.complete("run", PROMPT).system_fingerprint == version
    assert served.slots() == [("run", "serving")]
    assert "check that this is the model" in publish(serve(tiny_model("gpt2")))
    crowded = serve(model, "--max-lora-rank", 16384, "--memory-limit", "1GB", "--max-model-len", 64)
    assert "no slots for adapters" in publish(crowded)


def test_a_stranger_cannot_make_a_server_connect(serve, store, model, tmp_path):
    tiny_models.make_adapter(tmp_path / "shelf" / "a", model)
    peer = store(tmp_path / "shelf")
    request = {"protocol": 2, "name": "a", "providers": ["tcp", "tcp;ofi_rxm"]}
    body = peer.request("/fabric/open", request)[1] | {"name": "a", "step": 1}
    served = serve(
        model, "--peer-timeout", 1, env={"GRAFT_API_KEY": "client", "GRAFT_ADMIN_KEY": "admin"}
    )
    with socket.create_server(("127.0.0.1", 0)) as bystander:
        address = bytearray.fromhex(body["offer"]["address"])
        address[2:4] = bystander.getsockname()[1].to_bytes(2)
        misled = body | {"offer": body["offer"] | {"address": address.hex()}}
        for headers in ({}, {"Authorization": "Bearer client"}):
            served.refusal("/fabric/hello", {"protocol": 2}, 401, headers=headers)
            served.refusal("/fabric/publish", misled, 401, headers=headers)
        bystander.setblocking(False)
        with pytest.raises(BlockingIOError):
            bystander.accept()
        admin = {"headers": {"Authorization": "Bearer admin"}}
        served.refusal("/fabric/publish", misled, 502, **admin)
        bystander.accept()[0].close()
    assert (
        "version 3" in served.refusal("/fabric/publish", body | {"protocol": 3}, **admin)["message"]
    )
    assert served.request("/fabric/publish", body, **admin)[0] == 200


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--publish-every", 2), "without --publish"),
        (("--publish-name", "a"), "without --publish"),
        (("--fabric", "tcp"), "without --publish"),
        (("--publish", "127.0.0.1:1", "--method", "full"), "--method full makes none"),
        (("--publish", "127.0.0.1:1", "--publish-every", 0), "--publish-every must be"),
        (("--publish", "127.0.0.1:1", "--publish-name", "a\n"), "control characters"),
        (("--publish", "file:///etc"), "HOST:PORT"),
    ],
)
def test_wrong_flags(small, flags, message):
    assert message in small.run("run", *flags, status=2).stderr
    assert not (small.folder / "run").exists()
