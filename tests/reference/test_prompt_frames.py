"""A --prompt-template of one field goes around the user's messages, in every runtime."""

import json

import pytest
import tiny_models
import transformers
from llama_cpp_programs import Ollama, llama_server
from llama_cpp_source import template_files

ROW = {"text": "the question", "label": "the answer"}
COLUMNS = ("--completion-column", "label")
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "time",
            "description": "Gives it",
            "parameters": {"type": "object", "properties": {}},
        },
    }
]


def turns(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]


@pytest.fixture
def base(source):
    return source("qwen2", max_position_embeddings=2048).folder


@pytest.fixture
def train(graft, base, tmp_path):
    def run(rows, *flags, model=base, name="tuned"):
        data = tiny_models.write_jsonl(tmp_path / f"{name}.jsonl", rows)
        graft("train", model, data, "-o", tmp_path / name, "--steps", 1, *flags)
        return tmp_path / name

    return run


@pytest.fixture
def read(graft, base, tmp_path):
    """The text of a row, as Graft reads it for a model."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)

    def run(model, row, *flags):
        data = tiny_models.write_jsonl(tmp_path / "asked.jsonl", [row])
        lines = graft("data", model, data, "--json", *flags).stdout.splitlines()
        return tokenizer.decode(json.loads(lines[-1])["input_ids"])

    return run


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with Ollama(tmp_path_factory.mktemp("ollama")).serving() as server:
        yield server


@pytest.mark.parametrize(
    ("template", "prefix", "suffix"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", 'Sort "é" {{ it }}:\\ ', "\nIt's: "),
        ("microsoft-Phi-3.5-mini-instruct", "", "\nKind?"),
        ("google-gemma-2-2b-it", "\nQ: ", " \n"),
        (None, "Q: ", "\nA:"),
        (None, "", "\n"),
        (None, "<|im_start|>user\nSort: ", "<|im_end|>\n<|im_start|>assistant\n"),
    ],
)
def test_runtimes(ollama, train, read, export, base, tmp_path, template, prefix, suffix):
    def escaped(text):
        return text.replace("{", "{{").replace("}", "}}").replace("\\", "\\\\")

    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    flags = ["--prompt-template", f"{escaped(prefix)}{{text}}{escaped(suffix)}", *COLUMNS]
    if template:
        jinja = (template_files() / f"{template}.jinja").read_text().replace("bos_token", "'<s>'")
        (tmp_path / "own.jinja").write_text(jinja)
        flags += ["--chat-template", tmp_path / "own.jinja"]
    else:
        jinja = (
            "{% for m in messages %}{{ m.content }}"
            "{{ eos_token if loop.index is even }}{% endfor %}"
        )
        flags.append("--raw")
    run = train([ROW], *flags)

    def rendered(renderer, messages, **more):
        return renderer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, **more
        )

    def framed(text):
        return prefix + text + suffix

    # What is sent, and what the model must get.
    cases = [
        (turns("x"), turns(framed("x"))),
        (turns("one", "reply", "two"), turns(framed("one"), "reply", framed("two"))),
    ]
    if (prefix + suffix).strip():
        cases += [(turns(text),) * 2 for text in (framed("x"), f" {framed('x').strip()}\n")]
    if prefix.strip() and suffix.strip():
        cases.append((turns(prefix + "x"), turns(framed(prefix + "x"))))

    process = export(run, "gguf")
    ollama.create("tiny", process.facts["modelfile"])
    saved = transformers.AutoTokenizer.from_pretrained(run)
    request = {"model": "tiny", "stream": False, "_debug_render_only": True}
    with llama_server(process.output, tmp_path) as server:
        for sent, wanted in cases:
            expected = rendered(tokenizer, wanted, chat_template=jinja)
            answered = {"messages": [*sent, {"role": "assistant", "content": "the answer"}]}
            assert read(run, answered).startswith(expected + "the answer")
            assert rendered(saved, sent) == expected
            assert server.ask("/apply-template", {"messages": sent})["prompt"] == expected
            reply = ollama.ask("/api/chat", request | {"messages": sent})
            assert reply["_debug_info"]["rendered_template"] == expected
    if "tools" in jinja:
        sent, wanted = cases[1]
        reply = ollama.ask("/api/chat", request | {"messages": sent, "tools": TOOLS})
        expected = rendered(tokenizer, wanted, chat_template=jinja, tools=TOOLS)
        assert reply["_debug_info"]["rendered_template"] == expected


@pytest.mark.parametrize(("template", "framed"), [("Q: {text}", "Q: {}"), ("{text}\\n", "{}\n")])
def test_a_history_is_trained_as_a_chat_will_send_it(train, read, base, template, framed):
    row = ROW | {"history": [["one", "reply"]]}
    flags = ("--prompt-template", template, *COLUMNS)
    wanted = turns(framed.format("one"), "reply", framed.format("the question"), "the answer")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    expected = tokenizer.apply_chat_template(wanted, tokenize=False).rstrip()
    sent = {"messages": turns("one", "reply", "the question", "the answer")}
    assert read(base, row, *flags) == read(train([row], *flags), sent) == expected


def test_a_message_of_one_text_part(train, tmp_path):
    jinja = (
        "{% for m in messages %}{{ m.role }}: "
        "{{ m.content if m.content is string else m.content[0].text }}{{ eos_token }}{% endfor %}"
        "{{ 'assistant: ' if add_generation_prompt }}"
    )
    (tmp_path / "own.jinja").write_text(jinja)
    flags = ("--prompt-template", "Q: {text}", "--chat-template", tmp_path / "own.jinja")
    saved = transformers.AutoTokenizer.from_pretrained(train([ROW], *flags, *COLUMNS))
    sent = turns([{"type": "text", "text": "x"}])
    assert saved.apply_chat_template(sent, tokenize=False) == "user: Q: x" + saved.eos_token
    raw = transformers.AutoTokenizer.from_pretrained(
        train([ROW], *flags[:2], *COLUMNS, "--raw", name="raw")
    )
    assert raw.apply_chat_template(sent, tokenize=False) == "Q: x"


def test_what_wins_over_the_frame(graft, train, read, base, tmp_path):
    def pair(text):
        return {"prompt": text, "completion": "the answer"}

    run = train([ROW], "--prompt-template", "Q: {text}", *COLUMNS)
    plain, framed = read(base, pair("the question")), read(base, pair("Q: the question"))
    assert read(run, ROW) == read(run, pair("the question")) == framed
    assert read(run, pair("the question"), "--no-saved-prompt") == plain
    assert read(run, ROW, "--no-saved-prompt") == plain
    assert read(run, ROW, "--prompt-template", "{text}") == plain
    assert read(run, {"text": "a document"}) == read(base, {"text": "a document"})
    assert read(run, pair("x"), "--raw") == read(base, pair("x"), "--raw")

    more = train([pair("other")], model=run, name="more")
    assert read(more, pair("the question")) == framed
    files = [tiny_models.write_jsonl(tmp_path / "chat.jsonl", [{"messages": turns("a", "b")}])]
    files.append(tmp_path / "tuned.jsonl")
    graft("train", run, *files, "-o", tmp_path / "same", "--prompt-template", "Q: {text}")
    assert read(tmp_path / "same", pair("the question")) == framed
    changed = train([ROW], "--prompt-template", "New: {text}", model=run, name="changed")
    assert read(changed, pair("x")) == read(base, pair("New: x"))


@pytest.mark.parametrize(
    ("template", "rows"),
    [("{label}: {text}", []), ("Q: {text}", [{"messages": turns("free", "talk")}])],
)
def test_no_frame_unless_every_prompt_had_it(graft, train, read, base, tmp_path, template, rows):
    first = train([ROW], "--prompt-template", "Old: {text}", *COLUMNS, name="first")
    files = [
        tiny_models.write_jsonl(tmp_path / f"{i}.jsonl", [row])
        for i, row in enumerate([ROW, *rows])
    ]
    command = ("train", first, *files, "-o", tmp_path / "run", "--prompt-template", template)
    graft(*command, "--steps", 1)
    graft(*command, "--steps", 2, "--resume")
    asked = {"messages": turns("x", "y")}
    assert read(tmp_path / "run", asked) == read(base, asked)
    assert template in graft("generate", tmp_path / "run", "x", "--max-tokens", 1).stderr
