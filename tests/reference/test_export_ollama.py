"""Ollama, given an export's Modelfile, writes the prompts that transformers writes."""

import jinja2
import pytest
import transformers
from llama_cpp_programs import Ollama
from llama_cpp_source import template_files


def conversation(roles):
    names = {"s": "system", "u": "user", "a": "assistant"}
    return [
        {"role": names[role], "content": f' {n} is "{{{{ .System }}}}" <&> é\n'}
        for n, role in enumerate(roles)
    ]


CONVERSATIONS = [conversation(roles) for roles in ["u", "su", "uauau", "suauau"]]

# Its text is Go's syntax, a Modelfile's, and characters that a Modelfile loses.
AWKWARD = (
    '{% for m in messages %}{{ m.role }}{% raw %}{{ .Prompt }} {{{% endraw %}"""\n'
    'PARAMETER seed 1\n"""\n\\n\u00a0\u200d\x07`{{ m.content }}"{{ eos_token }}{% endfor %}'
    '{% if add_generation_prompt %}assistant """{% endif %}'
)
# A template of llama.cpp's collection, flags, and what the export must say it cannot keep.
TEMPLATES = [
    ("Qwen-Qwen2.5-7B-Instruct", [], ["tools"]),
    ("Qwen-Qwen3-0.6B", ["enable_thinking"], ["reasoning in earlier answers", "tools"]),
    ("meta-llama-Llama-3.2-3B-Instruct", [], ["the date", "tools"]),
    ("mistralai-Mistral-Nemo-Instruct-2407", [], ["tools"]),
    ("google-gemma-2-2b-it", [], []),
    ("microsoft-Phi-3.5-mini-instruct", [], []),
    (None, [], []),
]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with Ollama(tmp_path_factory.mktemp("ollama")).serving() as server:
        yield server


def chat(ollama, name, messages, **more):
    options = {"num_predict": 1, "num_thread": 1}
    request = {"model": name, "messages": messages, "stream": False, "options": options}
    return ollama.ask("/api/chat", request | more)


def prompt(ollama, name, messages):
    return chat(ollama, name, messages, _debug_render_only=True)["_debug_info"]["rendered_template"]


@pytest.mark.parametrize(("name", "switched_off", "differences"), TEMPLATES)
def test_real_templates(ollama, export, source, tmp_path, name, switched_off, differences):
    model = source("qwen2", max_position_embeddings=2048).folder
    template = (template_files() / f"{name}.jinja").read_text() if name else AWKWARD
    # This tokenizer has no begin token.
    template = template.replace("bos_token", "'<s>'")
    (tmp_path / "template.jinja").write_text(template)
    flags = ["--chat-template", tmp_path / "template.jinja"]
    flags += [f'--chat-template-kwargs={{"{variable}": false}}' for variable in switched_off]
    process = export(model, "gguf", *flags)
    said = process.stderr.partition("differs from the chat template in: ")[2].strip()
    kinds = [kind.partition(",")[0] for kind in said.split("; ") if kind]
    assert [
        kind for kind in kinds if kind != "a system message after the first turn"
    ] == differences

    ollama.create("tiny", process.facts["modelfile"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    settings = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
    settings |= dict.fromkeys(switched_off, False)
    for messages in CONVERSATIONS:
        try:
            expected = tokenizer.apply_chat_template(messages, **settings)
        except jinja2.TemplateError:
            assert messages[0]["role"] == "system"
            assert messages[0]["content"] in prompt(ollama, "tiny", messages)
        else:
            assert prompt(ollama, "tiny", messages) == expected


def test_one_begin_token_a_system_message_stops_and_context(ollama, export, source, tmp_path):
    model = source("llama").folder
    system = ' Say "yes"\nPARAMETER seed 1\n{{ .Prompt }}"'
    output = tmp_path / 'my "tuned" model.gguf'
    process = export(model, "gguf", "--system", system, output=output)
    assert "Modelfile" not in process.stderr
    ollama.create("begun", process.facts["modelfile"])
    shown = ollama.ask("/api/show", {"model": "begun"})
    assert shown["system"] == system
    parameters = sorted(line.split() for line in shown["parameters"].splitlines())
    assert parameters == [["num_ctx", "512"], ["stop", '"<|eot_id|>"']]

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    question = [{"role": "user", "content": "the question"}]
    whole = [{"role": "system", "content": system}, *question]
    ids = tokenizer.apply_chat_template(whole, add_generation_prompt=True)["input_ids"]
    assert chat(ollama, "begun", question)["prompt_eval_count"] == len(ids)


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ("{{ loop.index }}. {{ m.content }}", "in: several turns"),
        ("{{ m.content | upper }}", "in: a single question"),
        ("{{ m.content }}", "the <|begin_of_text|> that Ollama puts first"),
        ("{{ m.content }}, again: {{ m.content }}", "has no TEMPLATE"),
    ],
)
def test_an_unfaithful_modelfile_is_named(export, source, tmp_path, turn, message):
    template = tmp_path / "template.jinja"
    template.write_text("{% for m in messages %}" + turn + "{{ eos_token }}{% endfor %}")
    assert message in export(source("llama").folder, "gguf", "--chat-template", template).stderr
