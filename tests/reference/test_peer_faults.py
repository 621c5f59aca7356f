"""Peers that fail while a server reads from them."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny_models
from edited_models import edit_json, edited, load
from faulty_peers import ControlProxy, content_hash, relay_reads
from openai.types import Completion
from servers import assert_greedy, eventually, keyless_environment
from two_networks import FAR, NEAR, TwoNetworks

PROMPT = list(range(10, 50))
RELOAD = ("/v1/load_lora_adapter", {"lora_name": "a", "load_inplace": True})
# Well inside an adapter of this rank, and past the first read.
RANK, MID_READ = 256, 800_000


@pytest.fixture
def model(tiny_model):
    return tiny_model("mistral")


@pytest.fixture
def shelf(model, tiny_adapter, tmp_path):
    for seed, name in enumerate("ab"):
        shutil.copytree(tiny_adapter(model, seed=seed, r=RANK), tmp_path / "shelf" / name)
    assert (tmp_path / "shelf/a/adapter_model.safetensors").stat().st_size > 2 * MID_READ
    return tmp_path / "shelf"


def kill(answer, peer):
    def change(data, _):
        peer.kill()
        raise ConnectionResetError

    relay_reads(answer, MID_READ, change)


def freeze(answer, peer):
    relay_reads(answer, MID_READ, lambda *_: peer.process.send_signal(signal.SIGSTOP))


def flip_a_byte(answer, _):
    def change(data, index):
        data[index] ^= 1
        return data

    relay_reads(answer, MID_READ, change)


def understate_a_shape(answer, _):
    manifest = answer["manifest"]
    manifest["tensors"][0]["shape"][0] -= 1
    manifest["hash"] = content_hash(manifest)


def overstate_consistently(answer, _):
    manifest = answer["manifest"]
    last = manifest["tensors"][-1]
    manifest["bytes"] += 4 * 1600 * last["shape"][1]
    last["shape"][0] += 1600
    manifest["hash"] = content_hash(manifest)


def claim_half_a_terabyte(answer, _):
    manifest = answer["manifest"]
    last = manifest["tensors"][-1]
    last["shape"], manifest["bytes"] = [2**37], last["offset"] + 2**39
    manifest["hash"] = content_hash(manifest)


def change_the_config(answer, _):
    manifest = answer["manifest"]
    manifest["config"] = manifest["config"].replace('"lora_alpha": 7', '"lora_alpha": 6')


FAULTS = {
    "killed": (kill, "a read failed"),
    "frozen": (freeze, "524 kB of "),
    "half a read": (lambda a, _: relay_reads(a, MID_READ, lambda *_: None), "nothing more came"),
    "flipped byte": (flip_a_byte, "does not match its checksum"),
    "small shape": (understate_a_shape, "sizes do not add up"),
    "small total": (lambda a, _: a["manifest"].update(bytes=64), "sizes do not add up"),
    "beyond the memory": (overstate_consistently, "a read failed"),
    "beyond any memory": (claim_half_a_terabyte, "is free"),
    "changed config": (change_the_config, "content hash"),
    "wrong memory key": (lambda a, _: a["offer"].update(key=16 * "1"), "memory key"),
    "short address": (lambda a, _: a["offer"].update(address="02"), "address"),
    "other protocol": (lambda a, _: a.update(protocol=3), "protocol version 3"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_costs_nothing_but_its_error(serve, store, model, shelf, fault):
    spoil, message = FAULTS[fault]
    flags = ("--max-lora-rank", RANK, "--peer-timeout", 1, "--max-loras", 2)
    for has_second_peer in (False, True):
        peer = store(shelf)
        with contextlib.closing(ControlProxy(peer)) as proxy:
            second = ("--peer", store(shelf).address) if has_second_peer else ()
            served = serve(model, "--peer", proxy.address, *second, *flags)
            before = served.complete("a", PROMPT)
            proxy.edit = lambda answer, peer=peer: spoil(answer, peer)
            if has_second_peer:
                answer = served.complete("b", PROMPT)
                assert_greedy(load(model, shelf / "b"), PROMPT, answer.choices[0])
                assert served.slots() == [("a", "serving"), ("b", "serving")]
                continue
            error = served.refusal(*RELOAD, 502)["message"]
            assert message in error and proxy.address in error
            assert served.slots() == [("a", "serving")]
            assert served.metric("lora_failed_loads_total") == 1
            after = served.complete("a", PROMPT)
            assert after.system_fingerprint == before.system_fingerprint
            assert_greedy(load(model, shelf / "a"), PROMPT, after.choices[0])
            if fault == "killed":
                continue
            proxy.edit = None
            peer.process.send_signal(signal.SIGCONT)
            assert_greedy(load(model, shelf / "b"), PROMPT, served.complete("b", PROMPT).choices[0])


@pytest.mark.parametrize("provider", ["tcp", "shm"])
def test_a_peer_that_dies_after_its_offer_and_comes_back(serve, store, model, shelf, provider):
    peer = store(shelf, "--fabric", provider)
    with contextlib.closing(ControlProxy(peer)) as proxy:
        flags = ("--fabric", provider, "--max-lora-rank", RANK, "--peer-timeout", 1)
        served = serve(model, "--peer", proxy.address, *flags)
        served.complete("a", PROMPT)
        proxy.edit = lambda _: peer.kill()
        assert proxy.address in served.refusal(*RELOAD, 502)["message"]
        for leftover in Path("/dev/shm").glob(f"{peer.process.pid}:*"):
            leftover.unlink()
        proxy.edit = None
        store(shelf, "--fabric", provider, "--port", peer.port)
        assert_greedy(load(model, shelf / "b"), PROMPT, served.complete("b", PROMPT).choices[0])


def test_a_frozen_peer_holds_up_no_other_load(serve, store, model, shelf, tmp_path):
    local = tiny_models.make_adapter(tmp_path / "local" / "c", model)
    peer = store(shelf)
    flags = ("--max-lora-rank", RANK, "--peer-timeout", 600, "--adapter-dir", local.parent)
    served = serve(model, "--peer", peer.address, *flags)
    peer.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(served.complete, "a", PROMPT)
        try:
            eventually(lambda: served.metric("lora_requests_waiting") == 1)
            assert_greedy(load(model, local), PROMPT, served.complete("c", PROMPT).choices[0])
            assert not waiting.done()
        finally:
            peer.process.send_signal(signal.SIGCONT)
        assert_greedy(load(model, shelf / "a"), PROMPT, waiting.result().choices[0])


def version_of(served):
    return served.complete("a", PROMPT).system_fingerprint


def test_a_slot_follows_the_first_peer_that_answers(serve, store, model, tiny_adapter, tmp_path):
    ours, theirs = (edited(tiny_adapter(model), tmp_path / shelf / "a") for shelf in "12")
    first, second = store(ours.parent), store(theirs.parent)
    served = serve(model, "--peer", first.address, "--peer", second.address)
    original = version_of(served)
    first.close()
    # Time to turn to the second, whose copy is the same.
    time.sleep(5)
    edit_json(theirs / "adapter_config.json", {"lora_alpha": 9})
    eventually(lambda: version_of(served) != original)
    assert_greedy(load(model, theirs), PROMPT, served.complete("a", PROMPT).choices[0])
    store(ours.parent, "--port", first.port)
    eventually(lambda: version_of(served) == original)
    edit_json(theirs / "adapter_config.json", {"lora_alpha": 11})
    (ours / "adapter_config.json").touch()
    time.sleep(5)
    assert version_of(served) == original and served.metric("lora_loads_total") == 3
    assert served.log.read_text().count("loaded a new version") == 2


@pytest.mark.parametrize("whole", [None, ("norm",)])
def test_a_refused_copy_gives_way_to_the_next(serve, store, model, tiny_adapter, tmp_path, whole):
    sound = edited(tiny_adapter(model, modules_to_save=whole), tmp_path / "sound" / "a")
    spoiled = edited(
        sound, tmp_path / "spoiled" / "a", lambda each: {n: v / 0 for n, v in each.items()}
    )
    first, second = store(spoiled.parent), store(sound.parent)
    served = serve(model, "--peer", first.address, "--peer", second.address)
    assert_greedy(load(model, sound), PROMPT, served.complete("a", PROMPT).choices[0])
    before = version_of(served)
    edit_json(sound / "adapter_config.json", {"lora_alpha": 9})
    eventually(lambda: version_of(served) != before)
    assert_greedy(load(model, sound), PROMPT, served.complete("a", PROMPT).choices[0])
    shutil.rmtree(sound)
    assert f"{first.url}: " in served.refusal(*RELOAD)["message"]


def test_a_frozen_peer_delays_one_listing(serve, store, model, shelf):
    peer = store(shelf)
    served = serve(model, "--peer", peer.address, "--peer-timeout", 1)

    def names():
        return [each.id for each in served.client.models.list()]

    peer.process.send_signal(signal.SIGSTOP)
    deadline = time.monotonic() + 30
    for _ in range(60):
        assert names() == ["base"] and time.monotonic() < deadline
    peer.process.send_signal(signal.SIGCONT)
    eventually(lambda: names() == ["base", "a", "b"])


def test_an_unknown_name_is_told_from_a_dead_peer(serve, store, model, shelf):
    dead, alive = store(shelf), store(shelf)
    served = serve(model, "--peer", dead.address, "--peer", alive.address)
    dead.kill()
    error = served.refusal("/v1/completions", {"model": "typo", "prompt": [1]}, 502)["message"]
    assert f"{dead.url}: no connection" in error and f"{alive.url}: it has none" in error


# The store and the trainers are far, and the servers near.
ACROSS = f"""
import json, os, subprocess, sys, urllib.request
graft, model, shelf, data, run, prompt = sys.argv[1:]
far = ["ip", "netns", "exec", "far"]
keyed = os.environ | {{"GRAFT_API_KEY": "key"}}
started = []

def start(command, env):
    started.append(subprocess.Popen(command, stdout=subprocess.PIPE, env=env))
    assert started[-1].stdout.readline().startswith(b"Listening")

def ask(name):
    body = {{"model": name, "prompt": json.loads(prompt), "temperature": 0, "logprobs": 0}}
    data = json.dumps(body | {{"return_token_ids": True}}).encode()
    headers = {{"Authorization": "Bearer key"}}
    request = urllib.request.Request("http://{NEAR}:8000/v1/completions", data, headers)
    return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({{}})).open(request))

try:
    start([*far, graft, "store", shelf, "--host", "0.0.0.0"], keyed)
    serve = [graft, "serve", model, "--host", "{NEAR}", "--precision", "f32"]
    start([*serve, "--peer", "{FAR}:8001", "--max-lora-rank", "{RANK}"], keyed)
    start([*serve, "--port", "8002", "--no-auth"], os.environ)
    train = [*far, graft, "train", model, data, "-o", run, "--steps", "3", "--lr", "0.01"]
    train += ["--publish", "{NEAR}:8000,{NEAR}:8002"]
    log = subprocess.run(train, env=keyed, capture_output=True, text=True, check=True).stderr
    print(json.dumps([ask("a"), ask("run"), log]))
finally:
    for process in started:
        process.terminate()
        process.wait()
"""


def test_adapters_cross_two_network_namespaces(build_dir, model, shelf, tmp_path):
    networks = TwoNetworks(tmp_path)
    data = tiny_models.write_jsonl(tmp_path / "rows.jsonl", tiny_models.random_rows(model))
    arguments = (build_dir / "graft", model, shelf, data, tmp_path / "run", json.dumps(PROMPT))
    process = subprocess.run(
        [*networks.prefix, sys.executable, "-c", ACROSS, *arguments],
        env=keyless_environment(),
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == 0, process.stderr
    *answers, log = json.loads(process.stdout)
    adapters = (shelf / "a", tmp_path / "run")
    for adapter, answer in zip(adapters, answers, strict=True):
        assert_greedy(load(model, adapter), PROMPT, Completion.construct(**answer).choices[0])
    sizes = [(adapter / "adapter_model.safetensors").stat().st_size for adapter in adapters]
    assert networks.received_bytes() > 0.95 * sum(sizes)
    assert f"{NEAR}:8002 has not confirmed step 3: a server without a key takes" in log
