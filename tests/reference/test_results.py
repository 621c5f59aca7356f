"""What a result's record holds, how its base is found and checked, and what wins over it."""

import json
import shutil
from pathlib import Path

import pytest
import tiny_models
import transformers
import trl

STORED = Path(__file__).parents[1] / "stored" / "format-1"
ASKED = [{"role": "user", "content": "the question"}]
PAIR = {"prompt": "the question", "completion": "the answer"}
ONE_STEP = ("--steps", 1, "--warmup", 0, "--precision", "f32")


def system(text, role="system"):
    return {"role": role, "content": text}


def conversation(*before, **fields):
    return {"messages": [*before, *ASKED, {"role": "assistant", "content": "the answer"}]} | fields


@pytest.fixture
def base(tiny_model):
    return tiny_model("llama", tokenizer=True)


@pytest.fixture
def other(tiny_model):
    return tiny_model("llama", tokenizer=True, seed=1)


@pytest.fixture
def train(graft, base, tmp_path):
    def run(rows, *flags, model=base, name="tuned", **options):
        data = tiny_models.write_jsonl(tmp_path / f"{name}.jsonl", rows)
        process = graft("train", model, data, "-o", tmp_path / name, *ONE_STEP, *flags, **options)
        return process if options.get("status") else tmp_path / name

    return run


@pytest.fixture
def prompt(graft, base, tmp_path):
    """The text before the answer, as Graft reads a row for a model."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)

    def read(model, row=PAIR, *flags, **options):
        data = tiny_models.write_jsonl(tmp_path / "asked.jsonl", [row])
        encoded = json.loads(graft("data", model, data, "--json", *flags, **options).stdout)
        start = next(i for i, label in enumerate(encoded["labels"]) if label != -100)
        return tokenizer.decode(encoded["input_ids"][:start])

    return read


def rendered(folder, messages, **variables):
    return transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False, **variables
    )


@pytest.mark.parametrize("method", ["lora", "full"])
def test_what_wins_over_the_saved_system_message(train, prompt, base, method):
    run = train([PAIR], "--system", "saved", "--method", method)
    assert prompt(run) == rendered(base, [system("saved"), *ASKED])
    assert prompt(run, conversation(system("own"))) == rendered(base, [system("own"), *ASKED])
    assert prompt(run, PAIR, "--system", "flag") == rendered(base, [system("flag"), *ASKED])
    assert prompt(run, PAIR, "--no-saved-prompt") == rendered(base, ASKED)

    again = train([PAIR], "--system", "later", model=run, name="again")
    assert prompt(again) == rendered(again, ASKED) == rendered(base, [system("later"), *ASKED])
    assert "saved" not in (again / "chat_template.jinja").read_text()
    inherited = train([PAIR], model=run, name="inherited")
    assert prompt(inherited) == rendered(inherited, ASKED) == prompt(run)


def test_only_what_all_rows_share_is_kept(train, prompt, base, tmp_path):
    template = tmp_path / "own.jinja"
    template.write_text("{{ a }}|{{ b }}|" + tiny_models.CHAT_TEMPLATE)
    rows = [
        conversation(system(f"secret {i}"), chat_template_kwargs={"a": "same", "b": f"secret {i}"})
        for i in range(2)
    ]
    run = train(rows, "--chat-template", template)
    assert prompt(run) == rendered(run, ASKED) == "same||" + rendered(base, ASKED)
    assert not [f for f in run.rglob("*") if f.is_file() and b"secret" in f.read_bytes()]


def test_validation_gets_the_shared_system_message(graft, train, tmp_path):
    held_out = tiny_models.write_jsonl(tmp_path / "held.jsonl", [PAIR])
    run = train(
        [conversation(system(text)) for text in ("shared", "shared ")], "--eval-data", held_out
    )
    (step,) = tiny_models.read_jsonl(run / "metrics.jsonl")
    spelt = tiny_models.write_jsonl(tmp_path / "spelt.jsonl", [conversation(system("shared"))])
    scored = json.loads(graft("eval", run, spelt, "--json", "--precision", "f32").stdout)
    assert step["eval_loss"] == pytest.approx(scored["loss"], rel=1e-5)


def test_a_raw_result_gives_its_template_back(train, prompt, base):
    run = train([PAIR], "--raw", "--method", "full")
    assert prompt(run) == prompt(run, conversation()) == rendered(run, ASKED) == "the question"
    assert prompt(run, PAIR, "--no-saved-prompt") == rendered(base, ASKED)


def test_raw_prompts_that_had_a_template_keep_it(train, prompt, base):
    templated = PAIR | {"prompt": rendered(base, ASKED)}
    run = train([templated], "--raw")
    assert prompt(run) == prompt(run, templated) == rendered(run, ASKED) == templated["prompt"]


def test_resuming_needs_no_flag_for_the_prompt(train, prompt, base):
    train([PAIR], "--system", "saved")
    run = train([PAIR], "--resume", "--steps", 2)
    assert prompt(run) == rendered(base, [system("saved"), *ASKED])


def test_defaults_in_real_templates(graft, base, tiny_adapter, tmp_path):
    """The saved template alone gives what the original gives when it is told everything."""
    text = 'It\'s "quoted", \\n {{ x }} {% y %} #}\r\n\tñ'
    variables = {"enable_thinking": False, "reasoning_effort": "high", "thinking": True}
    flags = ("--system", text, "--chat-template-kwargs", json.dumps(variables))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, bos_token="<|im_start|>")
    adapter, compared = tiny_adapter(base), 0

    def render(template, messages, **more):
        return tokenizer.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, tokenize=False, **more
        )

    for index, file in enumerate(sorted(Path(trl.__file__).parent.glob("chat_templates/*.jinja"))):
        if "training" in file.name:
            continue
        try:
            expected = render(file.read_text(), [system(text), *ASKED], **variables)
            own = render(file.read_text(), [system("own"), *ASKED], **variables)
        except Exception:
            continue
        if "quoted" not in expected or "strftime_now" in file.read_text():
            continue
        out = tmp_path / str(index)
        how = ("--format", "peft", "-o", out, "--chat-template", file, *flags)
        if graft("export", base, "--adapter", adapter, *how, status=None).returncode != 0:
            continue
        saved = (out / "chat_template.jinja").read_text()
        assert render(saved, ASKED) == expected, file.name
        assert render(saved, [system("own"), *ASKED]) == own, file.name
        compared += 1
    assert compared > 15


def test_columns(graft, train, prompt, base, tmp_path):
    row = {"a": "the", "b": "question", "gold": "the answer", "answer": "other", "image": "x"}
    flags = ("--prompt-template", "{a} {b}", "--completion-column", "gold")
    run = train([row], *flags, "--ignore-fields", "image")
    data = tmp_path / "tuned.jsonl"
    explicit = graft("eval", base, data, "--adapter", run, *flags, "--ignore-fields", "image")
    assert graft("eval", run, data).stdout == explicit.stdout
    assert graft("eval", run, data, "--completion-column", "answer").stdout != explicit.stdout
    for asked in (row, PAIR, conversation(a="metadata"), {"a": "the", "b": "question", "c": "x"}):
        assert prompt(run, asked) == rendered(base, ASKED)
    half = tiny_models.write_jsonl(tmp_path / "half.jsonl", [{"a": "the", "gold": "x"}])
    assert "`b`" in graft("eval", run, half, status=2).stderr


def test_the_base_is_found_after_a_move(graft, base, tmp_path):
    shutil.copytree(base, tmp_path / "project" / "models" / "small")
    data = tiny_models.write_jsonl(tmp_path / "rows.jsonl", [PAIR])
    home = {"HOME": str(tmp_path)}
    graft("train", "models/small", data, "-o", "runs/a", cwd=tmp_path / "project", env=home)
    run = tmp_path / "project" / "runs" / "a"
    assert str(tmp_path) not in (run / "graft.json").read_text()
    expected = graft("eval", base, data, "--adapter", run).stdout

    shutil.copytree(run, tmp_path / "alone")
    assert graft("eval", tmp_path / "alone", data, env=home).stdout == expected
    (tmp_path / "project").rename(tmp_path / "renamed")
    assert graft("eval", tmp_path / "renamed" / "runs" / "a", data, env=home).stdout == expected
    lost = graft("eval", tmp_path / "alone", data, env=home | {"HF_HUB_OFFLINE": "1"}, status=2)
    assert "its base was not found" in lost.stderr


def test_a_result_is_quantised_as_in_training(graft, train, tiny_model, tmp_path):
    wide = tiny_model("llama", tokenizer=True, hidden_size=192, intermediate_size=64)
    run, data = train([PAIR], "--quantize", "nf4", model=wide), tmp_path / "tuned.jsonl"
    named = ("eval", wide, data, "--adapter", run, "--json")
    scored = graft("eval", run, data, "--json").stdout
    assert scored == graft(*named, "--quantize", "nf4").stdout != graft(*named).stdout


def test_a_result_is_served_under_its_own_name(train, base, serve):
    run = train([PAIR], "--system", "saved")
    server = serve(run)
    assert [model.id for model in server.client.models.list()] == ["base", str(base)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    for name, messages in (("base", [system("saved"), *ASKED]), (str(base), ASKED)):
        reply = server.client.chat.completions.create(model=name, messages=ASKED, max_tokens=1)
        assert reply.usage.prompt_tokens == len(tokenizer.encode(rendered(base, messages)))


def test_a_publication_brings_its_prompt_and_its_base(graft, train, base, other, serve, tmp_path):
    server = serve(base)
    train([PAIR], "--system", "saved", "--publish", server.url)
    reply = server.client.chat.completions.create(model="tuned", messages=ASKED, max_tokens=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    expected = tokenizer.encode(rendered(base, [system("saved"), *ASKED]))
    assert reply.usage.prompt_tokens == len(expected)

    flags = ("--publish", server.url, "--publish-timeout", 5)
    data = tiny_models.write_jsonl(tmp_path / "rows.jsonl", [PAIR])
    refused = graft("train", other, data, "-o", tmp_path / "foreign", *flags, status=None)
    assert "is another model" in refused.stderr
    assert "foreign" not in [model.id for model in server.client.models.list()]


@pytest.mark.parametrize("made_by", ["graft", "peft"])
def test_another_base_is_refused(graft, train, base, other, tiny_adapter, serve, tmp_path, made_by):
    adapter = train([PAIR]) if made_by == "graft" else tiny_adapter(base)
    data = tiny_models.write_jsonl(tmp_path / "rows.jsonl", [PAIR])
    for command in (
        ("eval", other, data, "--adapter", adapter),
        ("export", other, "--adapter", adapter, "--format", "hf", "-o", tmp_path / "merged"),
        ("train", other, data, "--init-adapter", adapter, "-o", tmp_path / "more"),
    ):
        assert "is another model" in graft(*command, status=2).stderr
        graft(*command, "--allow-other-base")
    assert "another model" in graft("serve", other, f"--adapter=a={adapter}", status=2).stderr
    serve(other, f"--adapter=a={adapter}", "--allow-other-base")
    graft("export", base, "--format", "hf", "--type", "bf16", "-o", tmp_path / "copy")
    graft("eval", tmp_path / "copy", data, "--adapter", adapter)


def test_an_adapters_own_tokenizer(graft, base, tiny_adapter, serve, tmp_path):
    adapter = shutil.copytree(tiny_adapter(base), tmp_path / "adapter")
    own = transformers.AutoTokenizer.from_pretrained(base)
    own.add_tokens(["the question"])
    own.save_pretrained(adapter)
    ids = own.encode(rendered(base, ASKED))
    assert len(own) - 1 in ids
    data = tiny_models.write_jsonl(tmp_path / "rows.jsonl", [PAIR])
    graft("train", adapter, data, "-o", tmp_path / "more", *ONE_STEP)
    for kind in ("hf", "peft"):
        graft("export", adapter, "--format", kind, "-o", tmp_path / kind)
        saved = transformers.AutoTokenizer.from_pretrained(tmp_path / kind)
        assert saved.encode(rendered(base, ASKED)) == ids
    for result in (adapter, tmp_path / "more"):
        row = json.loads(graft("data", result, data, "--json").stdout)
        assert row["input_ids"][: len(ids)] == ids
    server = serve(base, f"--adapter=a={adapter}")
    reply = server.client.chat.completions.create(model="a", messages=ASKED, max_tokens=1)
    assert reply.usage.prompt_tokens == len(ids)
    flags = ("-o", tmp_path / "sent", "--publish", server.url, "--publish-timeout", 2, *ONE_STEP)
    assert "a tokenizer of its own" in graft("train", adapter, data, *flags, status=None).stderr


def test_results_of_the_first_release(graft, train, prompt, base, other, tmp_path):
    """They have no record and no defaults in their template, only run.json."""
    stored = shutil.copytree(STORED, tmp_path / "stored")
    rows = stored / "rows.jsonl"
    expected = graft("eval", stored / "model", rows, "--adapter", stored / "lora").stdout
    for result in (stored / "lora", stored / "lora" / "saves" / "step-2"):
        assert graft("eval", result, rows).stdout == expected
    refused = graft("eval", stored / "full", rows, "--adapter", stored / "lora", status=2)
    assert "is another model" in refused.stderr

    run = train([{"q": "the question", "r": "x"}], "--system", "old", "--prompt-column", "q")
    for folder in (run, run / "saves" / "step-1"):
        (folder / "graft.json").unlink()
        (folder / "chat_template.jinja").write_text(tiny_models.CHAT_TEMPLATE)
        asked = {"q": "the question", "question": "other", "answer": "x"}
        assert prompt(folder, asked) == rendered(base, [system("old"), *ASKED])
        graft("eval", other, tmp_path / "tuned.jsonl", "--adapter", folder, status=2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "graft.json"),
        ('{"format": 2}', "use a newer one"),
        ('{"format": 1, "system": 3}', "`system`"),
        ('{"format": 1, "stop-tokens": [-1]}', "`stop-tokens`"),
        ('{"format": 1, "raw": true}', "`raw`"),
    ],
)
def test_a_damaged_record_is_named(graft, base, tmp_path, text, cause):
    model = shutil.copytree(base, tmp_path / "model")
    (model / "graft.json").write_text(text)
    assert cause in graft("generate", model, "the", status=2).stderr


def test_two_adapters_are_refused(graft, train, base, tiny_adapter, tmp_path):
    run = train([PAIR])
    refused = graft("generate", run, "the", "--adapter", tiny_adapter(base), status=2)
    assert "is an adapter already" in refused.stderr
    assert (
        "merge it first" in train([PAIR], "--method", "full", model=run, name="b", status=2).stderr
    )


def test_rows_are_not_dropped_unasked(train, base):
    limit = json.loads((base / "config.json").read_text())["max_position_embeddings"]
    rows = [PAIR, PAIR | {"prompt": "x " * limit}]
    assert f"pass --max-length {limit}" in train(rows, status=2).stderr
    train(rows, "--max-length", limit)
    train(rows, "--resume", "--steps", 2)


@pytest.mark.parametrize("kind", ["nf4", "q4_k", "q8_0"])
def test_a_merge_starts_from_the_quantised_weights(graft, train, convertible, tmp_path, kind):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    model = convertible("llama", **sizes, num_attention_heads=4, num_key_value_heads=2).folder
    run = train([PAIR], "--quantize", kind, "--targets", "q_proj,down_proj", model=model)

    def scores(*model):
        flags = ("--logprobs", tmp_path / "scores", "--precision", "f32")
        graft("eval", *model, tmp_path / "tuned.jsonl", *flags)
        return tiny_models.read_jsonl(tmp_path / "scores")[0]

    trained = scores(run)
    assert scores(model, "--adapter", run) != pytest.approx(trained, abs=1e-3)
    for form in ("hf", "gguf"):
        graft("export", run, "--format", form, "-o", tmp_path / form)
        assert sum(scores(tmp_path / form)) == pytest.approx(sum(trained), rel=0.01)
        graft(
            "export", run, "--format", form, "-o", tmp_path / form, "--overwrite", "--type", "f32"
        )
        assert scores(tmp_path / form) == pytest.approx(trained, abs=1e-4)

    graft("export", run, "--format", "gguf", "--type", "q8_0", "-o", tmp_path / "small.gguf")
    twice = graft("generate", tmp_path / "small.gguf", "the", "--adapter", run, status=2)
    assert "has been merged into it" in twice.stderr


def test_an_open_result_outlives_its_folder(train, tmp_path):
    import graft

    run = train([PAIR], "--system", "saved")
    with graft.Model(run, quiet=True) as used, graft.Model(run, quiet=True) as waiting:
        expected = used.evaluate([PAIR])
        train([PAIR], "--raw", "--overwrite")
        assert waiting.evaluate([PAIR]) == expected
        used.export(tmp_path / "copy", "peft")
    assert graft.Model(tmp_path / "copy", quiet=True).evaluate([PAIR]) == expected


def test_the_right_one_of_several_bases_is_taken(graft, base, other, tmp_path):
    shutil.copytree(base, tmp_path / "a" / "model")
    data = tiny_models.write_jsonl(tmp_path / "rows.jsonl", [PAIR])
    graft("train", "model", data, "-o", "run", cwd=tmp_path / "a")
    expected = graft("eval", tmp_path / "a" / "run", data).stdout
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    shutil.copytree(other, tmp_path / "a" / "model", dirs_exist_ok=True)
    (tmp_path / "link").symlink_to(tmp_path / "b" / "run")
    assert graft("eval", tmp_path / "link", data).stdout == expected


def test_a_newer_adapter_in_the_folder_replaces_a_publication(train, base, serve, tmp_path):
    folder = tmp_path / "adapters"
    shutil.copytree(train([PAIR], name="old"), folder / "tuned")
    flags = ("--adapter-dir", folder, "--state-dir", tmp_path / "state")

    def version_after(change):
        change()
        server = serve(base, *flags)
        version = server.complete("tuned", [5]).system_fingerprint
        server.close()
        return version

    server = serve(base, *flags)
    train([PAIR], "--lr", 0.1, "--publish", server.url)
    published = server.complete("tuned", [5]).system_fingerprint
    server.close()
    weights = folder / "tuned" / "adapter_model.safetensors"
    assert version_after(weights.touch) == published
    newer = train([PAIR], "--lr", 0.01, name="new") / weights.name
    assert version_after(lambda: shutil.copy(newer, weights)) != published
