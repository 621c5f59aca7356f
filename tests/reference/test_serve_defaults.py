"""What a server does unasked: sampling, who shares a prefix, long prompts, and changed weights."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import tiny_models
import torch
import transformers
from edited_models import edit_json, load
from gguf_models import metadata, rewrite
from servers import ENDLESS

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
PROMPT = list(range(10, 150))
HELLO = [{"role": "user", "content": "the question"}]
SETTINGS = {"temperature": 0.5, "top_k": 20, "top_p": 0.75, "min_p": 0.25, "repetition_penalty": 2}


@pytest.fixture
def model(tiny_model):
    return tiny_model("mistral", tokenizer=True, max_position_embeddings=8192)


def tokens(served, name="base", route=TEXT, **options):
    prompt = {"prompt": PROMPT, "max_tokens": 24} if route == TEXT else {"messages": HELLO}
    usual = {"model": name, "seed": 1, "ignore_eos": True, "return_token_ids": True}
    status, answer = served.request(route, usual | prompt | options)
    assert status == 200, answer
    return answer["choices"][0]["token_ids"]


def test_sampling_comes_from_the_request_the_adapter_or_the_model(
    serve, graft, model, tiny_adapter, tmp_path
):
    tuned = shutil.copytree(model, tmp_path / "model")
    edit_json(tuned / "generation_config.json", SETTINGS | {"max_new_tokens": 5})
    adapter = tiny_adapter(model)
    own = shutil.copytree(adapter, tmp_path / "adapters" / "own")
    (own / "generation_config.json").write_text(json.dumps({"top_k": 1, "top_p": None}))
    plain = serve(model, f"--adapter=usual={adapter}")
    served = serve(tuned, f"--adapter=usual={adapter}", "--adapter-dir", own.parent)

    for name in ("base", "usual"):
        assert tokens(served, name) == tokens(plain, name, **SETTINGS) != tokens(plain, name)
    neutral = {"temperature": 1, "top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    assert tokens(served, **neutral) == tokens(plain)
    for left_out in SETTINGS:
        given = {name: value for name, value in neutral.items() if name != left_out}
        assert tokens(served, **given) == tokens(plain, **{left_out: SETTINGS[left_out]})
    greedy = load(model, adapter).generate(
        input_ids=torch.tensor([PROMPT]),
        attention_mask=torch.ones(1, len(PROMPT)),
        max_new_tokens=24,
        repetition_penalty=2.0,
    )[0, len(PROMPT) :]
    assert tokens(served, "own")[: len(greedy)] == greedy.tolist()
    assert len(tokens(served, route=CHAT)) == len(tokens(served, max_tokens=None)) == 5
    assert len(tokens(served, route=CHAT, max_tokens=9)) == 9

    edit_json(tuned / "generation_config.json", {"top_p": 3})
    refused = graft("serve", tuned, "--port", 0, status=2, timeout=60)
    assert "generation_config.json: `top_p` must be" in refused.stderr


def test_sampling_comes_from_a_gguf_files_metadata(serve, source, to_gguf, tmp_path):
    plain = to_gguf(source("llama").folder, "--type", "f32").output
    names = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
    keys = {f"general.sampling.{names.get(name, name)}": value for name, value in SETTINGS.items()}
    rewrite(plain, tmp_path / "tuned.gguf", keys)
    usual = serve(plain)
    assert tokens(serve(tmp_path / "tuned.gguf")) == tokens(usual, **SETTINGS) != tokens(usual)


def test_exports_keep_the_sampling_defaults(graft, source, to_gguf, tiny_adapter, tmp_path):
    def in_gguf(file):
        prefix = "general.sampling."
        return {k.removeprefix(prefix): v[1] for k, v in metadata(file).items() if prefix in k}

    def in_folder(model, kind, *flags):
        graft("export", model, "--format", kind, "-o", tmp_path / kind, "--overwrite", *flags)
        config = transformers.GenerationConfig.from_pretrained(tmp_path / kind)
        config.save_pretrained(tmp_path / "again")
        return {name: getattr(config, name) for name in SETTINGS if name in config.to_diff_dict()}

    folder = shutil.copytree(source("llama").folder, tmp_path / "model")
    adapter = shutil.copytree(tiny_adapter(source("llama").folder), tmp_path / "adapter")
    settings = SETTINGS | {"temperature": 0.7}
    edit_json(folder / "generation_config.json", settings)
    (adapter / "generation_config.json").write_text('{"top_k": 3}')
    own = ("--adapter", adapter)

    file = to_gguf(folder).output
    expected = {"temp": 0.7, "top_k": 20, "top_p": 0.75, "min_p": 0.25, "penalty_repeat": 2}
    assert in_gguf(file) == pytest.approx(expected)
    assert in_folder(file, "hf") == settings
    assert in_folder(folder, "hf", *own) == settings | {"top_k": 3}
    merged = to_gguf(file, *own, name="merged.gguf").output
    assert in_gguf(merged) == pytest.approx(expected | {"top_k": 3})
    graft("export", folder, *own, "--format", "gguf-adapter", "-o", tmp_path / "lora.gguf")
    assert in_folder(folder, "peft", "--adapter", tmp_path / "lora.gguf") == {"top_k": 3}

    (adapter / "generation_config.json").write_text('{"top_k": -1, "do_sample": false}')
    graft("export", folder, *own, "--format", "hf", "-o", tmp_path / "greedy")
    config = transformers.GenerationConfig.from_pretrained(tmp_path / "greedy")
    assert (config.top_k, config.do_sample) == (0, False)


def test_further_training_keeps_an_adapters_sampling(graft, source, tiny_adapter, tmp_path):
    base, run = source("llama").folder, tmp_path / "run"
    adapter = shutil.copytree(tiny_adapter(base), tmp_path / "adapter")
    (adapter / "generation_config.json").write_text('{"top_k": 3}')
    data = tiny_models.write_jsonl(tmp_path / "rows.jsonl", [{"text": "the question"}])
    graft("train", base, data, "--init-adapter", adapter, "-o", run, "--steps", 1)
    for folder in (run, run / "saves" / "step-1"):
        assert transformers.GenerationConfig.from_pretrained(folder).top_k == 3
    graft("train", base, data, "-o", run, "--steps", 1, "--overwrite")
    assert not (run / "generation_config.json").exists()


def test_a_schema_is_held_in_an_adapters_own_tokenizer(serve, model, tiny_adapter, tmp_path):
    adapter = shutil.copytree(tiny_adapter(model), tmp_path / "own")
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(adapter)
    described = json.loads((adapter / "tokenizer.json").read_text())
    ids = described["model"]["vocab"]
    ids["1"], ids["2"] = ids["2"], ids["1"]
    (adapter / "tokenizer.json").write_text(json.dumps(described))
    served = serve(model, f"--adapter=own={adapter}")
    form = {"type": "json_object", "schema": {"const": [1]}}
    for name in ("base", "own"):
        body = {"model": name, "messages": HELLO, "response_format": form, "temperature": 0}
        answer = served.request(CHAT, body)[1]
        assert json.loads(answer["choices"][0]["message"]["content"]) == [1]


def test_prefixes_are_shared_only_under_one_key_and_salt(serve, model):
    served = serve(model, env={"GRAFT_API_KEY": "user", "GRAFT_ADMIN_KEY": "admin"})

    def cached(key="user", prompt=PROMPT, **scope):
        body = {"model": "base", "prompt": prompt, "max_tokens": 1, **scope}
        status, answer = served.request(TEXT, body, {"Authorization": f"Bearer {key}"})
        assert status == 200, answer
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    scopes = [{}, {"key": "admin"}, {"user": "a"}, {"user": "b"}, {"safety_identifier": "c"}]
    scopes += [{"cache_salt": "a"}, {"cache_salt": "b"}, {"key": "admin", "cache_salt": "a"}]
    assert [cached(**scope) for scope in scopes] == [0] * len(scopes)
    assert [cached(**scope) for scope in scopes] == [128] * len(scopes)
    assert cached(cache_salt="a", user="new") == 128
    assert cached(cache_salt="new", user="a") == 0
    # Each takes several steps to read, and so meets the others under way.
    with ThreadPoolExecutor(4) as threads:
        hits = list(threads.map(lambda user: cached(prompt=[7] * 2000, user=user), "abcc"))
    assert hits[:2] == [0, 0] and sorted(hits[2:]) == [0, 1984]
    for salt in ("", 5):
        body = {"model": "base", "prompt": [1], "cache_salt": salt}
        error = served.refusal(TEXT, body, headers={"Authorization": "Bearer user"})
        assert error["param"] == "cache_salt"


def said(role, text):
    return {"role": role, "content": text}


@pytest.mark.parametrize(
    ("route", "make"),
    [
        (TEXT, lambda: {"prompt": "the" * 2_666_000}),
        (TEXT, lambda: {"prompt": [1] * 4_000_000}),
        (CHAT, lambda: {"messages": [said("user", "the question " * 615_000)]}),
        (CHAT, lambda: {"messages": [said("user", " " * 8_000_000)]}),
        (CHAT, lambda: {"messages": [said("user", "the" * 2000)] * 1300}),
    ],
    ids=["word", "ids", "words", "spaces", "messages"],
)
def test_huge_prompts_are_refused_within_the_memory_limit(serve, model, route, make):
    # The tiny model leaves about 130 MB of this for the program and its requests.
    served = serve(model, "--memory-limit", "150MB")
    body = json.dumps({"model": "base"} | make(), separators=(",", ":")).encode()
    with ThreadPoolExecutor(12) as threads:
        for error in threads.map(lambda _: served.refusal(route, body), range(12)):
            assert "more than 8192 tokens" in error["message"] or "JSON values" in error["message"]
    assert served.memory("VmHWM") < 150e6
    assert tokens(served)


def test_a_large_request_whose_prompt_fits_is_answered(serve, model, tmp_path):
    template = tiny_models.CHAT_TEMPLATE.replace(
        "message.content", "message.content.split('</think>')[-1] | trim"
    )
    (tmp_path / "trims.jinja").write_text(template)
    served = serve(model, "--chat-template", tmp_path / "trims.jinja")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    thought = said("assistant", f"<think>{'é?' * 200_000}</think>{' question' * 6000}")
    for messages in (
        [said("user", " " * 300_000 + "why" + "\n" * 300_000)],
        [*HELLO, thought, *HELLO],
        [said("user", " assistant" * 8100)],
    ):
        expected = tokenizer.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, return_dict=False
        )
        status, answer = served.request(
            CHAT, {"model": "base", "messages": messages, "max_tokens": 1}
        )
        assert (status, answer["usage"]["prompt_tokens"]) == (200, len(expected))


@pytest.mark.parametrize("change", ["overwritten", "cut", "streaming"])
def test_a_server_stops_when_its_weights_change(serve, model, tmp_path, change):
    weights = shutil.copytree(model, tmp_path / "model") / "model.safetensors"
    served = serve(weights.parent)

    def overwrite():
        with weights.open("r+b") as file:
            file.seek(-4096, os.SEEK_END)
            file.write(bytes(4096))

    if change == "streaming":
        with served.complete("base", [1], stream=True, n=8, **ENDLESS) as stream:
            next(stream)
            overwrite()
            with pytest.raises(openai.APIError, match="the model failed"):
                list(stream)
    else:
        tokens(served)
        overwrite() if change == "overwritten" else os.truncate(weights, 100)
        served.refusal(TEXT, {"model": "base", "prompt": PROMPT}, 500)
    assert served.process.wait(60) == 1
    assert str(weights) in served.log.read_text().splitlines()[-1]
