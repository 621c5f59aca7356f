"""Adapters that come and go while the server runs."""

import contextlib
import http.client
import json
import math
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import tiny_models
import torch
from edited_models import edit_json, edited, load
from servers import ENDLESS, assert_greedy, eventually, next_logprobs

PROMPT = list(range(10, 160))
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture
def model(tiny_model):
    return tiny_model("mistral", max_position_embeddings=200_000)


@pytest.fixture
def folder(model, tiny_adapter, tmp_path):
    for seed, name in enumerate("abc"):
        shutil.copytree(
            tiny_adapter(model, seed=seed, r=8 - 2 * seed), tmp_path / "adapters" / name
        )
    return tmp_path / "adapters"


@pytest.fixture
def check(model):
    def run(served, name, adapter):
        answer = served.complete(name, PROMPT)
        assert_greedy(load(model, adapter), PROMPT, answer.choices[0])
        return answer.usage.prompt_tokens_details.cached_tokens

    return run


def hold(served, name):
    stream = served.complete(name, [5, 6], stream=True, **ENDLESS)
    next(stream)
    return stream


def test_the_least_recently_used_slot_is_reused(serve, model, folder, check):
    served = serve(
        model, "--adapter-dir", folder, "--max-loras", 2, f"--adapter=kept={folder / 'c'}"
    )
    assert "4 slots of rank 64 in F32" in served.log.read_text()
    assert [each.id for each in served.client.models.list()] == ["base", "a", "b", "c", "kept"]
    for name in "abac":
        check(served, name, folder / name)
        eventually(lambda: served.metric("sequences_running") == 0)
    assert served.slots() == [("a", "serving"), ("c", "serving"), ("kept", "serving")]
    # The cache goes by an adapter's content, and so outlives its slot.
    assert check(served, "b", folder / "b") == check(served, "kept", folder / "c") == 128


def test_requests_wait_for_a_slot_and_share_one_load(serve, model, folder, check):
    served = serve(model, "--adapter-dir", folder, "--max-loras", 1)
    with ThreadPoolExecutor(9) as threads:
        with hold(served, "a"):
            waiting = [threads.submit(served.complete, "b", PROMPT) for _ in range(8)]
            eventually(lambda: served.metric("lora_requests_waiting") == 8)
            # A later request for the busy adapter does not pass them.
            later = threads.submit(served.complete, "a", PROMPT)
            eventually(lambda: served.metric("lora_requests_waiting") == 9)
            check(served, "base", None)
        reference = load(model, folder / "b")
        for answer in waiting:
            assert_greedy(reference, PROMPT, answer.result().choices[0])
        assert_greedy(load(model, folder / "a"), PROMPT, later.result().choices[0])
    assert served.metric("lora_loads_total") == 3


@contextlib.contextmanager
def waiting_for(served, name):
    """A request that waits for a slot, and whose client leaves at the end."""
    before = served.metric("lora_requests_waiting")
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", served.port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps({"model": name, "prompt": [1]}))
        eventually(lambda: served.metric("lora_requests_waiting") == before + 1)
        eventually(lambda: "draining" in dict(served.slots()).values())
        yield


def test_an_adapter_serves_again_when_the_waiter_leaves(serve, model, folder):
    served = serve(model, "--adapter-dir", folder, "--max-loras", 1)
    with ThreadPoolExecutor() as threads, hold(served, "a"):
        with waiting_for(served, "b"):
            later = threads.submit(served.complete, "a", PROMPT)
            eventually(lambda: served.metric("lora_requests_waiting") == 2)
        assert later.result(60).choices
        with waiting_for(served, "b"):
            pass
        eventually(lambda: served.slots() == [("a", "serving")])
        assert (served.metric("lora_loads_total"), served.metric("lora_evictions_total")) == (1, 0)

        with waiting_for(served, "b"):
            assert served.request(UNLOAD, {"lora_name": "a"})[0] == 200
        eventually(lambda: served.metric("lora_requests_waiting") == 0)
        served.refusal("/v1/completions", {"model": "a", "prompt": [1]}, 404)
        assert served.slots() == [("a", "draining")]


def test_an_adapter_serves_again_when_the_waiter_gets_another_slot(serve, model, folder):
    served = serve(model, "--adapter-dir", folder, "--max-loras", 2)
    with hold(served, "a"), hold(served, "b") as other, waiting_for(served, "c"):
        other.close()
        eventually(lambda: served.slots() == [("a", "serving"), ("c", "serving")])


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_refused_adapter_takes_no_slot(serve, model, folder, is_busy):
    edited(
        folder / "b", folder / "nan", lambda factors: {n: f * math.nan for n, f in factors.items()}
    )
    (folder / "b" / "adapter_model.safetensors").write_text("x")
    (folder / "c" / "chat_template.jinja").write_text("{% if")
    model = shutil.copytree(model, folder.parent / "model")
    tiny_models.make_tokenizer().save_pretrained(model)
    served = serve(model, "--adapter-dir", folder, "--max-loras", 1)
    served.complete("a", [1])
    with hold(served, "a") if is_busy else contextlib.nullcontext():
        for name in ("b", "c", "nan"):
            served.refusal("/v1/completions", {"model": name, "prompt": [1]})
            served.refusal(LOAD, {"lora_name": "new", "lora_path": name})
        assert served.slots() == [("a", "serving")]


@pytest.mark.parametrize("change", ["weights", "scale", "template"])
def test_a_loaded_name_keeps_its_content_or_is_refused(serve, model, folder, check, change):
    model = shutil.copytree(model, folder.parent / "model")
    tiny_models.make_tokenizer().save_pretrained(model)
    served = serve(model, "--adapter-dir", folder, "--max-loras", 1)
    assert served.load("v1", "a")[0] == 200
    served.complete("a", [1])
    check(served, "v1", folder / "a")
    served.complete("c", [1])
    if change == "weights":
        shutil.copytree(folder / "b", folder / "a", dirs_exist_ok=True)
    elif change == "scale":
        edit_json(folder / "a" / "adapter_config.json", {"lora_alpha": 20})
    else:
        (folder / "a" / "chat_template.jinja").write_text("Hi" + tiny_models.CHAT_TEMPLATE)
    error = served.refusal("/v1/completions", {"model": "v1", "prompt": [1]})
    assert "load_inplace" in error["message"]
    # The folder's own name follows its files.
    check(served, "a", folder / "a")
    assert served.load("v1", "a", load_inplace=True)[0] == 200
    served.complete("c", [1])
    check(served, "v1", folder / "a")


def test_a_pipe_among_an_adapters_files_is_refused(serve, model, folder, check):
    os.mkfifo(folder / "b" / "run.json")
    os.mkfifo(folder / "pipe")
    (folder / "c" / "adapter_model.safetensors").unlink()
    (folder / "c" / "adapter_model.safetensors").symlink_to(folder / "pipe")
    served = serve(model, "--adapter-dir", folder)
    for path in ("b", "c", "pipe"):
        error = served.refusal(LOAD, {"lora_name": "new", "lora_path": path})
        assert "neither a folder nor a regular file" in error["message"]
    served.refusal("/v1/completions", {"model": "b", "prompt": [1]})
    check(served, "a", folder / "a")


@pytest.mark.parametrize("targets", ["all-linear", "index_qk_proj"])
def test_slots_cover_an_indexer(serve, tiny_model, tiny_adapter, tmp_path, targets):
    model = tiny_model("qwen4_exp")
    adapter = tiny_adapter(model, target_modules=("index_qk_proj",))
    folder = shutil.copytree(adapter, tmp_path / "adapters" / "a").parent
    served = serve(model, "--adapter-dir", folder, "--lora-targets", targets)
    assert_greedy(load(model, adapter), PROMPT, served.complete("a", PROMPT).choices[0])


@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_stream_ends_on_the_version_that_it_began_with(serve, model, folder, check, is_pinned):
    flags = [f"--adapter=a={folder / 'a'}"] * is_pinned
    served = serve(model, "--adapter-dir", folder, "--max-loras", 1, *flags)
    check(served, "a", folder / "a")
    with served.complete("a", [5, 6], stream=True, temperature=1, **ENDLESS) as stream:
        parts = [next(stream).choices[0]]
        assert served.load("a", "b", load_inplace=True)[0] == 200
        assert served.slots() == [("a", "draining"), ("a", "serving")]
        assert check(served, "a", folder / "b") == 0
        parts += [
            next(stream).choices[0]
            for _ in range(int(served.metric("generated_tokens_total")) + 100)
        ]
    # Two windows of 21 tokens are all that a token depends on.
    last = [part.token_ids[0] for part in parts[-100:]]
    table = next_logprobs(load(model, folder / "a"), last[:-1], len(parts) - 98)
    expected = table.gather(1, torch.tensor(last[1:])[:, None])[50:, 0]
    actual = torch.tensor([part.logprobs.token_logprobs[0] for part in parts[-49:]])
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    eventually(lambda: served.slots() == [("a", "serving")])


def test_a_new_scale_alone_gives_a_new_answer(serve, model, folder, check):
    served = serve(model, "--adapter-dir", folder)
    check(served, "a", folder / "a")
    edit_json(folder / "a" / "adapter_config.json", {"lora_alpha": 20})
    assert served.load("a", "a", load_inplace=True)[0] == 200
    assert check(served, "a", folder / "a") == 0


def test_names_are_loaded_and_unloaded(serve, model, folder, check, graft, convertible):
    served = serve(model, "--adapter-dir", folder, "--max-loras", 1)
    assert served.load("new", folder / "a")[0] == served.load("b", "b")[0] == 200
    check(served, "new", folder / "a")
    for name in ("new", "b", "c", "base"):
        assert name in served.refusal(LOAD, {"lora_name": name, "lora_path": "a"})["message"]
    for name in ("new", "b", "c"):
        assert served.request(UNLOAD, {"lora_name": name})[0] == 200
        served.refusal(UNLOAD, {"lora_name": name}, 404)
        with pytest.raises(openai.NotFoundError):
            served.complete(name, PROMPT)
    assert [each.id for each in served.client.models.list()] == ["base", "a"]
    assert served.load("c", "./a/../b")[0] == 200
    check(served, "c", folder / "b")

    graft(
        "export",
        model,
        "--adapter",
        folder / "c",
        "--format",
        "gguf-adapter",
        "-o",
        folder / "d.gguf",
    )
    check(served, "d", folder / "c")


def test_an_adapters_files_may_change_under_it(serve, model, tmp_path):
    adapter = tiny_models.make_adapter(tmp_path / "in" / "a", model, modules_to_save=["lm_head"])
    reference = load(model, shutil.copytree(adapter, tmp_path / "copy"))
    served = serve(model, "--adapter-dir", adapter.parent)
    served.complete("a", [1])
    (adapter / "adapter_model.safetensors").write_bytes(b"")
    assert served.load("a", "a", load_inplace=True)[0] == 400
    assert_greedy(reference, PROMPT, served.complete("a", PROMPT).choices[0])


def test_a_refused_adapter_leaves_the_old_one_serving(
    serve, model, folder, check, tiny_model, tiny_adapter, tmp_path
):
    def with_value(value, part):
        return lambda factors: {n: f * 0 + value if part in n else f for n, f in factors.items()}

    outside = shutil.copytree(folder / "b", tmp_path / "adapters-beside")
    (folder / "link").symlink_to(outside)
    (folder / "inner").mkdir()
    for file in outside.iterdir():
        (folder / "inner" / file.name).symlink_to(file)
    shutil.copytree(tiny_adapter(model, r=9), folder / "rank")
    shutil.copytree(tiny_adapter(model, target_modules=("lm_head",)), folder / "head")
    shutil.copytree(tiny_adapter(tiny_model("smollm2")), folder / "other")
    edited(folder / "b", folder / "nan", with_value(math.nan, "1.mlp.up_proj.lora_B"))
    edited(
        tiny_adapter(model, modules_to_save=("norm",)),
        folder / "inf",
        with_value(math.inf, "model.norm"),
    )
    causes = {
        str(outside): "outside --adapter-dir",
        "../adapters-beside": "outside --adapter-dir",
        "../missing": "outside --adapter-dir",
        "link": "outside --adapter-dir",
        "inner": "outside --adapter-dir",
        "missing": "there is no missing",
        "b\0": "zero byte",
        "rank": "rank 9",
        "head": "--lora-targets",
        "other": "the model it was trained on",
        "nan": "layers.1.mlp.up_proj' are not all finite",
        "inf": "finite",
    }
    served = serve(model, "--adapter-dir", folder, "--max-lora-rank", 8, "--max-loras", 1)
    check(served, "a", folder / "a")
    for path, cause in causes.items():
        body = {"lora_name": "a", "lora_path": path, "load_inplace": True}
        assert cause in served.refusal(LOAD, body)["message"]
    assert served.slots() == [("a", "serving")]
    check(served, "a", folder / "a")
    for name, status in {
        "link": 400,
        "inner": 400,
        "nan": 400,
        "../adapters-beside": 404,
        ".": 404,
    }.items():
        served.refusal("/v1/completions", {"model": name, "prompt": [1]}, status)


def test_an_adapter_that_overflows_fails_alone(serve, model, folder, check):
    edited(folder / "a", folder / "huge", lambda factors: {n: f * 1e30 for n, f in factors.items()})
    served = serve(model, "--adapter-dir", folder)
    with hold(served, "b") as beside:
        error = served.refusal("/v1/completions", {"model": "huge", "prompt": PROMPT}, 500)
        assert "not finite" in error["message"]
        for _ in range(int(served.metric("generated_tokens_total")) + 10):
            next(beside)
    check(served, "a", folder / "a")


def test_nothing_is_loaded_without_a_folder(serve, model, folder):
    body = {"lora_name": "a", "lora_path": str(folder / "a")}
    assert "--adapter-dir" in serve(model).refusal(LOAD, body)["message"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--adapter", "{}/a"), "NAME=DIR"),
        (("--adapter=x={}/a", "--adapter=x={}/b"), "given twice"),
        (("--adapter=x={}/a", "--max-lora-rank", "4"), "raise --max-lora-rank"),
        (("--adapter-dir", "{}/a"), "is itself an adapter"),
        (("--adapter-dir", "{}", "--lora-targets", "experts"), "names no linear layer"),
        (
            ("--adapter-dir", "{}", "--max-loras", "4000", "--memory-limit", "1GB"),
            "4001 adapter slots",
        ),
        (("--max-model-len", "200001"), "200000 positions"),
        (("--max-num-seqs", "0"), "--max-num-seqs must be"),
    ],
)
def test_wrong_flags(graft, model, folder, flags, cause):
    flags = [flag.format(folder) for flag in flags]
    assert (
        cause
        in graft(
            "serve", model, "--port", 0, "--precision", "f32", *flags, status=2, timeout=60
        ).stderr
    )
