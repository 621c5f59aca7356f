"""`graft store`, and servers that read from it."""

import json
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny_models
import torch
import xxhash
from edited_models import edit_json, edited, load
from faulty_peers import content_hash
from safetensors.torch import load_file
from servers import ENDLESS, assert_greedy, eventually, keyless_environment
from slot_layout import MAX_RANK, expected_slot

PROMPT = list(range(10, 90))
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
PROVIDERS = pytest.mark.parametrize("provider", ["tcp", "shm"])
ALL_PROVIDERS = ["tcp", "tcp;ofi_rxm"]


@pytest.fixture
def model(tiny_model):
    return tiny_model("mistral", max_position_embeddings=200_000)


@pytest.fixture
def folder(model, tiny_adapter, tmp_path):
    for seed, name in enumerate("abc"):
        shutil.copytree(tiny_adapter(model, seed=seed, r=8 - 2 * seed), tmp_path / "shelf" / name)
    return tmp_path / "shelf"


@pytest.fixture
def check(model):
    def run(served, name, adapter):
        answer = served.complete(name, PROMPT)
        assert_greedy(load(model, adapter), PROMPT, answer.choices[0])
        return answer.system_fingerprint

    return run


@pytest.fixture
def slot(build_dir):
    def land(model, precision, provider, peer, *adapters, targets="all-linear", rank=MAX_RANK):
        tool = (build_dir / "tests" / "pull_tool", "bytes", model, precision, str(rank), targets)
        process = subprocess.run(
            [*tool, provider, peer.address, *adapters], capture_output=True, check=False
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    return land


def open_offer(peer, name, **options):
    body = {"protocol": 2, "name": name, "providers": ALL_PROVIDERS}
    return peer.request("/fabric/open", body, **options)


def in_type(dtype):
    return lambda factors: {name: value.to(dtype) for name, value in factors.items()}


@PROVIDERS
def test_a_pulled_slot_has_the_bytes_of_a_loaded_one(store, slot, model, tmp_path, provider):
    mixed = {"target_modules": ["q_proj", "down_proj"], "rank_pattern": {"1.mlp.down_proj": 1}}
    large = tiny_models.make_adapter(tmp_path / "large", model, r=MAX_RANK)
    small = tiny_models.make_adapter(tmp_path / "small", model, r=3, **mixed)
    shelf = tmp_path / "shelf"
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        edited(small, shelf / f"small-{dtype}", in_type(dtype))
        edited(large, shelf / f"large-{dtype}", in_type(dtype))
    peer = store(shelf, "--fabric", provider)
    for adapter in shelf.iterdir():
        for precision, held in (("auto", torch.bfloat16), ("f32", torch.float32)):
            pulled = slot(model, precision, provider, peer, large, adapter.name)
            assert pulled == expected_slot(model, adapter, held)
        assert pulled == slot(model, "f32", provider, peer, adapter)


@PROVIDERS
def test_so_has_one_of_experts_that_takes_many_reads(store, slot, tiny_model, tmp_path, provider):
    model = tiny_model("mixtral")
    adapter = tiny_models.make_adapter(tmp_path / "f32", model, experts=True, r=701)
    shelf = tmp_path / "shelf"
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        edited(adapter, shelf / str(dtype), in_type(dtype))
    peer = store(shelf, "--fabric", provider)
    options = {"targets": "all-linear,experts,router", "rank": 704}
    for each in shelf.iterdir():
        # More than the bounce buffer holds.
        assert (each / "adapter_model.safetensors").stat().st_size > 2 << 20
        pulled = slot(model, "auto", provider, peer, each.name, **options)
        assert any(pulled) and pulled == slot(model, "auto", provider, peer, each, **options)


def test_the_manifest_describes_the_files(store, model, tiny_adapter, tmp_path):
    source = tiny_adapter(model, target_modules=("q_proj",), modules_to_save=("norm",))
    adapter = edited(source, tmp_path / "shelf" / "a", in_type(torch.bfloat16))
    (adapter / "chat_template.jinja").write_text("«{{ messages }}»")
    manifest = open_offer(store(adapter.parent), "a")[1]["manifest"]
    assert manifest["config"] == (adapter / "adapter_config.json").read_text()
    assert manifest["templates"] == {"default": "«{{ messages }}»"}
    assert manifest["hash"] == content_hash(manifest)
    tensors, end = load_file(adapter / "adapter_model.safetensors"), 0
    for entry in manifest["tensors"]:
        values = tensors.pop(entry["name"])
        raw = values.view(torch.uint8).numpy().tobytes()
        module, _, half = entry["name"].removesuffix(".weight").partition(".lora_")
        assert entry == {
            "name": entry["name"],
            "module": module.removeprefix("base_model.model."),
            "kind": half or "whole",
            "type": "BF16",
            "shape": list(values.shape),
            "offset": end,
            "checksum": xxhash.xxh3_128_hexdigest(raw),
        }
        end += len(raw) + -len(raw) % 64
    assert not tensors and manifest["bytes"] == end


@PROVIDERS
def test_a_server_draws_on_its_peers(serve, store, model, folder, check, tmp_path, provider):
    other = tmp_path / "other"
    other.mkdir()
    shutil.move(folder / "c", other)
    shutil.copytree(folder / "b", other / "a")
    peers = [store(each, "--fabric", provider) for each in (folder, other)]
    flags = [part for peer in peers for part in ("--peer", peer.address)]
    served = serve(model, *flags, "--max-loras", 1, "--fabric", provider)
    assert [each.id for each in served.client.models.list()] == ["base", "a", "b", "c"]
    assert served.client.models.retrieve("c").id == "c"
    local = serve(model, "--adapter-dir", folder)
    versions = {check(served, name, (other if name == "c" else folder) / name) for name in "abca"}
    assert len(versions) == 3 and check(served, "base", None) not in versions
    assert check(local, "a", folder / "a") == check(served, "a", folder / "a")
    for name in ("d", "../other/c", "\0"):
        served.refusal("/v1/completions", {"model": name, "prompt": [1]}, 404)
    assert served.slots() == [("a", "serving")] and served.metric("lora_failed_loads_total") == 0

    assert served.request(UNLOAD, {"lora_name": "b"})[0] == 200
    served.refusal("/v1/completions", {"model": "b", "prompt": [1]}, 404)
    assert [each.id for each in served.client.models.list()] == ["base", "a", "c"]
    served.refusal(LOAD, {"lora_name": "d"}, 404)
    assert served.request(LOAD, {"lora_name": "b"})[0] == 200
    check(served, "b", folder / "b")


def test_many_requests_share_few_pulls(serve, store, model, tiny_adapter, tmp_path):
    names = [str(seed) for seed in range(7)]
    for name in names:
        shutil.copytree(tiny_adapter(model, seed=int(name)), tmp_path / "shelf" / name)
    peer = store(tmp_path / "shelf")
    for slots, most_loads in ((8, len(names)), (2, 4 * len(names))):
        served = serve(model, "--peer", peer.url, "--max-loras", slots)
        with ThreadPoolExecutor(4 * len(names)) as threads:
            answers = [(n, threads.submit(served.complete, n, PROMPT)) for n in 4 * names]
        for name in names:
            reference = load(model, tmp_path / "shelf" / name)
            for answer in (answer for asked, answer in answers if asked == name):
                assert_greedy(reference, PROMPT, answer.result().choices[0])
        assert len(names) <= served.metric("lora_loads_total") <= most_loads


def test_templates_and_whole_modules_travel_too(serve, store, source, tmp_path):
    model = source("llama").folder
    adapter = tiny_models.make_adapter(tmp_path / "shelf/a", model, modules_to_save=["lm_head"])
    (adapter / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }} ### ### {% endfor %}"
    )
    (adapter / "graft.json").write_text(json.dumps({"format": 1, "system": "Be brief."}))
    remote = serve(model, "--peer", store(adapter.parent).address)
    local = serve(model, f"--adapter=a={adapter}")
    body = {"messages": [{"role": "user", "content": "hello"}], "temperature": 0, "max_tokens": 4}
    ours, theirs, plain = (
        served.client.chat.completions.create(model=name, logprobs=True, **body)
        for served, name in ((remote, "a"), (local, "a"), (remote, "base"))
    )
    assert ours.choices == theirs.choices
    assert ours.usage.prompt_tokens == theirs.usage.prompt_tokens != plain.usage.prompt_tokens
    assert_greedy(load(model, adapter), PROMPT, remote.complete("a", PROMPT).choices[0])


def test_changed_folders_reach_the_server(serve, store, model, folder, check):
    peer = store(folder)
    served = serve(model, "--peer", peer.address)
    first = check(served, "a", folder / "a")
    with served.complete("a", [5, 6], stream=True, **ENDLESS) as stream:
        next(stream)
        # The same size and time of modification, as `cp -p` can leave them.
        config = folder / "a" / "adapter_config.json"
        before = config.stat()
        config.write_text(config.read_text().replace('"lora_alpha": 7', '"lora_alpha": 9'))
        os.utime(config, ns=(before.st_atime_ns, before.st_mtime_ns))
        eventually(lambda: served.slots() == [("a", "draining"), ("a", "serving")])
        assert {next(stream).system_fingerprint for _ in range(50)} == {first}
    second = check(served, "a", folder / "a")
    assert second != first

    kept = shutil.copytree(folder / "a", folder / "new")
    check(served, "new", kept)
    weights = folder / "a" / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    eventually(lambda: "The version before is offered" in peer.log.read_text())
    assert check(served, "a", kept) == second
    shutil.rmtree(folder / "a")
    tiny_models.make_adapter(folder / "a", model, r=65)
    eventually(lambda: "raise --max-lora-rank" in served.log.read_text())
    assert check(served, "a", kept) == second
    shutil.rmtree(folder / "b")
    served.refusal("/v1/completions", {"model": "b", "prompt": [1]}, 404)


def test_a_refusal_ends_with_its_cause(serve, store, model, folder, check, tmp_path):
    peer = store(folder)
    served = serve(model, "--peer", peer.address)
    first = check(served, "a", folder / "a")
    revision = open_offer(peer, "a")[1]["revision"]
    link = folder / "a" / "notes" / "outside"
    link.parent.mkdir()
    link.symlink_to(tmp_path)
    edit_json(folder / "a" / "adapter_config.json", {"lora_alpha": 9})
    eventually(lambda: "lies outside" in peer.log.read_text())
    assert open_offer(peer, "a")[1]["revision"] == revision
    link.unlink()
    eventually(lambda: "loaded a new version" in served.log.read_text())
    assert check(served, "a", folder / "a") != first
    assert served.metric("lora_loads_total") == 2
    assert peer.log.read_text().count("lies outside") == 1


def test_a_changed_record_is_offered(store, folder):
    peer = store(folder)
    (folder / "a" / "graft.json").write_text(json.dumps({"format": 1, "system": "Be brief."}))
    assert "Be brief." in open_offer(peer, "a")[1]["manifest"]["usage"]


def test_a_full_store_waits_for_a_read_to_end(serve, store, model, tiny_adapter, tmp_path):
    shelf, names = tmp_path / "shelf", [str(number) for number in range(12)]
    for name in names:
        shutil.copytree(tiny_adapter(model), shelf / name)
    size = (shelf / "0/adapter_model.safetensors").stat().st_size
    peer = store(shelf, "--memory-limit", int(1.5 * size))
    served = serve(model, "--peer", peer.address, "--max-loras", 4, "--peer-timeout", 60)
    with ThreadPoolExecutor(8) as threads:
        answers = threads.map(lambda name: served.complete(name, PROMPT), 4 * names)
        assert len({answer.system_fingerprint for answer in answers}) == 1

    open_offer(peer, "0")
    body = {"protocol": 2, "name": "1", "providers": ALL_PROVIDERS, "wait_ms": 100}
    assert "--memory-limit" in peer.refusal("/fabric/open", body, 503)["message"]


def read_only_bytes(process):
    """In anonymous mappings that can be read and not written."""
    lines = (line.split() for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines())
    spans = (line[0].split("-") for line in lines if line[1] == "r--p" and len(line) == 5)
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def test_a_store_keeps_to_its_budget(serve, store, model, check, tmp_path):
    shelf = tmp_path / "shelf"
    for seed in range(4):
        tiny_models.make_adapter(shelf / str(seed), model, seed=seed, r=64)
    size = (shelf / "0/adapter_model.safetensors").stat().st_size
    tiny_models.make_adapter(shelf / "huge", model, r=256)
    (shelf / "file.gguf").write_bytes(b"GGUF")
    edit_json(edited(shelf / "0", shelf / "dora") / "adapter_config.json", {"use_dora": True})
    peer = store(shelf, "--memory-limit", int(2.5 * size))
    for words in ("offering 6 adapters, with 2 in memory", "file.gguf is not", "'huge' takes"):
        assert words in peer.log.read_text()
    served = serve(model, "--peer", peer.address, "--max-loras", 1)
    for name in "32103":
        check(served, name, shelf / name)
        assert 1.9 * size < read_only_bytes(peer.process) < 2.5 * size
    for name, cause in (("huge", "--memory-limit"), ("dora", "use_dora")):
        assert cause in served.refusal("/v1/completions", {"model": name, "prompt": [1]})["message"]
    # Offers that stand hold their memory.
    assert [open_offer(peer, name)[0] for name in "012"] == [200, 200, 503]
    eventually(lambda: time.sleep(0.5) or open_offer(peer, "2")[0] == 200)


@PROVIDERS
def test_both_sides_sleep_when_idle(serve, store, model, folder, provider):
    peer = store(folder, "--fabric", provider)
    served = serve(model, "--peer", peer.address, "--fabric", provider)
    served.complete("a", PROMPT)

    def wakings(each):
        tasks = Path(f"/proc/{each.process.pid}/task").glob("*/status")
        lines = (line for task in tasks for line in task.read_text().splitlines())
        return sum(int(line.split()[1]) for line in lines if "ctxt_switches" in line)

    time.sleep(0.5)
    before = [(each.cpu_ticks(), wakings(each)) for each in (peer, served)]
    time.sleep(2.5)
    for each, (ticks, woken) in zip((peer, served), before, strict=True):
        assert each.cpu_ticks() - ticks <= 2 and wakings(each) - woken < 50


def test_keys(serve, store, model, folder, check, graft):
    peer = store(folder, env={"GRAFT_ADMIN_KEY": "admin", "GRAFT_API_KEY": "client"})
    for route in ("/fabric/open", "/fabric/list", "/fabric/close"):
        for headers in ({}, {"Authorization": "Bearer client"}):
            peer.refusal(route, {"protocol": 2, "name": "a"}, 401, headers=headers)
    admin = {"headers": {"Authorization": "Bearer admin"}}
    keys = {open_offer(peer, name, **admin)[1]["offer"]["key"] for name in "abc"}
    assert len(keys) == 3 and all(int(key, 16) >= 2**32 for key in keys)
    error = peer.refusal("/fabric/open", {"protocol": 3, "name": "a"}, **admin)
    assert "protocol version 3" in error["message"]

    stranger = serve(model, "--peer", peer.address, env={"GRAFT_ADMIN_KEY": "other"})
    error = stranger.refusal("/v1/completions", {"model": "a", "prompt": [1]}, 502)
    assert "GRAFT_ADMIN_KEY" in error["message"] and "other" not in error["message"]
    check(serve(model, "--peer", peer.address, env={"GRAFT_ADMIN_KEY": "admin"}), "a", folder / "a")
    unset = {"GRAFT_API_KEY": "", "GRAFT_ADMIN_KEY": ""}
    assert "--no-auth" in graft("store", folder, "--host", "0.0.0.0", status=2, env=unset).stderr


def test_what_cannot_work_is_named(serve, store, graft, model, folder):
    def refusal(*arguments, **options):
        return graft(*arguments, "--port", 0, status=2, **options).stderr

    assert "is itself an adapter" in refusal("store", folder / "a")
    assert "is not a folder" in refusal("store", folder / "missing")
    hidden = keyless_environment() | {"FI_PROVIDER": "shm"}
    assert "no provider" in refusal("store", folder, env=hidden)
    for address in ("ftp://host", "host:port", "user@host:1", "a b:1"):
        assert "HOST:PORT" in refusal("serve", model, "--peer", address)
    assert "--peer-timeout" in refusal("serve", model, "--peer-timeout", 0)

    ask = {"model": "a", "prompt": [1]}
    served = serve(model, "--peer", store(folder, "--fabric", "shm").address)
    assert "the same --fabric" in served.refusal("/v1/completions", ask, 502)["message"]
    chained = serve(model, "--peer", served.address)
    assert "takes a `graft store`" in chained.refusal("/v1/completions", ask, 502)["message"]
    peer = store(folder)
    for address, words in ((f"{peer.url}/v1", "path /v1"), (f"https://{peer.address}", "http://")):
        assert (
            words in serve(model, "--peer", address).refusal("/v1/completions", ask, 502)["message"]
        )
