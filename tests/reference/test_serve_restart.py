"""What was published outlives the server."""

import os
import shutil
import stat
import time

import pytest
import tiny_models
from edited_models import load
from servers import assert_greedy
from training_runs import STEADY

PROMPT = list(range(10, 50))
HELLO = [{"role": "user", "content": "the question"}]


@pytest.fixture
def model(tiny_model):
    return tiny_model("mistral", tokenizer=True)


@pytest.fixture
def publish(job, model):
    """Trains for some steps, publishes that as 'run', and gives the process."""
    small = job(model, tiny_models.random_rows(model))

    def run(served, *flags, steps=2):
        usual = ("--lr", 3e-3, "--threads", 1, *STEADY, "--steps", steps, "--publish-name", "run")
        process = small.run(f"to-{steps}", *usual, "--overwrite", "--publish", served.url, *flags)
        process.folder = small.folder / f"to-{steps}"
        return process

    return run


def check(served, model, adapter):
    answer = served.complete("run", PROMPT)
    assert_greedy(load(model, adapter), PROMPT, answer.choices[0])
    return answer.system_fingerprint


def names(served):
    return [each.id for each in served.client.models.list()]


def test_the_last_version_answers_after_a_kill(serve, model, publish, state_home, tmp_path):
    def chat(served):
        answer = served.client.chat.completions.create(model="run", messages=HELLO, max_tokens=1)
        return answer.usage.prompt_tokens, answer.system_fingerprint

    first = serve(model)
    assert not state_home.exists()
    publish(first)
    template = tmp_path / "own.jinja"
    template.write_text("what to think: " + tiny_models.CHAT_TEMPLATE)
    run = publish(first, "--chat-template", template, steps=3).folder
    before = chat(first)
    first.kill()
    assert len(list(state_home.rglob("*.adapter"))) == 1
    assert stat.S_IMODE((state_home / "graft").stat().st_mode) == 0o700
    # With any port again, then with that one by its number, twice.
    port = 0
    for _ in range(3):
        again = serve(model, "--port", port)
        check(again, model, run)
        assert chat(again) == before
        assert again.request("/v1/lora_slots")[1]["data"][0]["step"] == 3
        port = again.port
        again.kill()
    last = serve(model, "--port", port)
    assert last.request("/v1/unload_lora_adapter", {"lora_name": "run"})[0] == 200
    last.kill()
    assert not list(state_home.rglob("*.adapter"))
    assert names(serve(model, "--port", port)) == ["base"]


def test_no_server_takes_anothers_adapters(serve, model, tiny_model, publish):
    first = serve(model)
    publish(first)
    twin = serve(model)
    assert names(twin) == ["base"]
    publish(twin)
    first.kill()
    twin.kill()
    unsure = serve(model)
    assert names(unsure) == ["base"] and "2 earlier servers" in unsure.log.read_text()
    other = serve(tiny_model("mistral", tokenizer=True, seed=1), "--port", first.port)
    assert names(other) == ["base"]
    other.close()
    assert names(serve(model, "--port", first.port)) == ["base", "run"]


def test_a_state_dir(serve, graft, model, publish, state_home, tmp_path):
    def refusal(*more):
        return graft("serve", model, "--port", 0, *flags, *more, status=2, timeout=60).stderr

    flags = ("--state-dir", tmp_path / "state")
    first = serve(model, *flags)
    run = publish(first).folder
    assert "another server is using" in refusal()
    first.kill()
    moved = serve(shutil.copytree(model, tmp_path / "moved"), *flags)
    check(moved, model, run)
    moved.close()
    assert not state_home.exists()

    (kept,) = (tmp_path / "state").rglob("*.adapter")
    assert f"remove {kept}" in refusal("--max-lora-rank", 1)
    whole = kept.read_bytes()
    for damaged in (whole[:-64], whole[:50], whole[:-500] + bytes(500)):
        kept.write_bytes(damaged)
        assert f"remove {kept}" in refusal()


def test_a_pinned_adapter_wins_only_if_it_changed_later(
    serve, model, publish, tiny_adapter, tmp_path
):
    def start(adapter, age):
        pinned = shutil.copytree(adapter, tmp_path / "pinned", dirs_exist_ok=True)
        os.utime(pinned / "adapter_model.safetensors", (time.time() - age,) * 2)
        return serve(model, f"--adapter=run={pinned}")

    old, new = tiny_adapter(model), tiny_adapter(model, seed=1)
    served = start(old, 60)
    run = publish(served).folder
    for adapter, age, expected in ((old, 0, run), (new, 3600, run), (new, 0, new), (old, 60, old)):
        served.kill()
        served = start(adapter, age)
        check(served, model, expected)


def test_a_trainer_hears_that_its_version_is_not_kept(serve, model, publish, state_home):
    state_home.write_text("no folder")
    served = serve(model)
    trainer = publish(served)
    assert "a restart would undo that" in trainer.stderr and "--state-dir" in trainer.stderr
    check(served, model, trainer.folder)
