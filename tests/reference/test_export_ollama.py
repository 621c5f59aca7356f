"""Ollama, given an export's Modelfile, writes the prompts that transformers writes."""

import shutil

import jinja2
import pytest
import tiny_models
import transformers
from edited_models import edit_json
from llama_cpp_programs import Ollama, llama_server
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
    ("Qwen-Qwen2.5-7B-Instruct", [], []),
    ("Qwen-Qwen3-0.6B", ["enable_thinking"], ["reasoning in earlier answers"]),
    ("meta-llama-Llama-3.2-3B-Instruct", [], ["the date"]),
    ("mistralai-Mistral-Nemo-Instruct-2407", [], []),
    ("Qwen3-Coder", [], ["tools"]),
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


def prompt(ollama, name, messages, **more):
    reply = chat(ollama, name, messages, _debug_render_only=True, **more)
    return reply["_debug_info"]["rendered_template"]


def tool(name, **properties):
    """Ollama 0.24 sorts the properties, as it does a call's arguments."""
    parameters = {"type": "object", "properties": dict(sorted(properties.items()))}
    parameters |= {"required": sorted(properties)[:1]} if properties else {}
    function = {"name": name, "description": f"Gives {name}: <a> & é", "parameters": parameters}
    return {"type": "function", "function": function}


def calls(*cities):
    functions = ({"name": "weather", "arguments": {"city": c, "days": [1, 2]}} for c in cities)
    made = [{"id": "call00001", "type": "function", "function": each} for each in functions]
    result = {"role": "tool", "content": '{"sky": "<grey>, wet"}', "tool_call_id": "call00001"}
    return [{"role": "assistant", "content": "", "tool_calls": made}, *[result] * len(cities)]


TOOLS = [
    tool(
        "weather",
        city={"type": "string", "description": 'Where, "{roughly}"', "enum": ["Oslo", "A\\B"]},
        days={"type": "array", "items": {"type": "integer"}},
    ),
    tool("time"),
]
WITH_TOOLS = [
    *CONVERSATIONS,
    conversation("u") + calls("Oslo"),
    conversation("su") + calls("A\\B", 'a, b: "c"'),
    conversation("su") + calls("Oslo") + calls("Bern") + conversation("uau")[1:],
]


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
    if "tools" in differences or "tools" not in template:
        return
    for messages in WITH_TOOLS:
        # Llama 3's template takes one call at a time.
        if "Llama" not in name or sum(len(m.get("tool_calls", ())) == 2 for m in messages) == 0:
            expected = tokenizer.apply_chat_template(messages, tools=TOOLS, **settings)
            assert prompt(ollama, "tiny", messages, tools=TOOLS) == expected


SYSTEM = 'Say "it\'s" {{ so }}\\n\né'
QUESTION = [{"role": "user", "content": "the question"}]
# The flags of training, and what transformers needs for the same prompt.
USES = {
    "system": (["--system", SYSTEM], {}),
    "variables": (
        ["--chat-template-kwargs", '{"enable_thinking": false}'],
        {"enable_thinking": False},
    ),
    "raw": (["--raw"], {}),
}


@pytest.mark.parametrize("use", USES)
def test_runtimes_prompt_as_training_did(ollama, graft, export, source, tmp_path, use):
    base, tuned = source("qwen2", max_position_embeddings=2048), tmp_path / "tuned"
    flags, variables = USES[use]
    template = template_files() / "Qwen-Qwen3-0.6B.jinja"
    flags = flags if use == "raw" else [*flags, "--chat-template", template]
    rows = [{"prompt": "the question", "completion": "the answer"}]
    data = tiny_models.write_jsonl(tmp_path / "rows.jsonl", rows)
    graft("train", base.folder, data, "-o", tuned, "--steps", 1, *flags)

    tokenizer = transformers.AutoTokenizer.from_pretrained(base.folder)
    settings = {"chat_template": template.read_text(), "add_generation_prompt": True} | variables
    default = [{"role": "system", "content": SYSTEM}] if use == "system" else []
    own = [{"role": "system", "content": "Mine"}, *QUESTION]
    cases = [
        (sent, tokenizer.apply_chat_template(meant, tokenize=False, **settings))
        for sent, meant in [(QUESTION, default + QUESTION), (own, own)]
    ]
    if use == "raw":
        cases = [(QUESTION, "the question")]

    merged, lora = export(tuned, "gguf"), export(tuned, "gguf-adapter")
    ollama.create("tuned", merged.facts["modelfile"])
    for messages, text in cases:
        assert prompt(ollama, "tuned", messages) == text
        assert chat(ollama, "tuned", messages)["prompt_eval_count"] == len(tokenizer.encode(text))
    advised = lora.stderr.partition("the base model with")[2].splitlines()[0].split()
    for model, more in [(merged.output, []), (base.gguf, advised)]:
        with llama_server(model, tmp_path, *more) as server:
            for messages, text in cases:
                request = {"messages": messages, "max_tokens": 1, "grammar": 'root ::= "a"'}
                assert server.ask("/apply-template", request)["prompt"] == text
                usage = server.ask("/v1/chat/completions", request)["usage"]
                assert usage["prompt_tokens"] == len(tokenizer.encode(text))


@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "microsoft-Phi-3.5-mini-instruct"])
def test_a_system_message_that_a_modelfile_cannot_hold(ollama, export, source, name):
    model = source("qwen2", max_position_embeddings=2048).folder
    system, template = 'Bonjour\u00a0!\r\n""" \u200c.', template_files() / f"{name}.jinja"
    process = export(model, "gguf", "--system", system, "--chat-template", template)
    ollama.create("odd", process.facts["modelfile"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    settings = {"chat_template": template.read_text(), "add_generation_prompt": True}
    for messages in CONVERSATIONS:
        default = [] if messages[0]["role"] == "system" else [{"role": "system", "content": system}]
        for tools in [{}, {"tools": TOOLS}] if "Qwen" in name else [{}]:
            expected = tokenizer.apply_chat_template(
                default + messages, tokenize=False, **settings, **tools
            )
            assert prompt(ollama, "odd", messages, **tools) == expected


def test_sampling_defaults(ollama, export, source, tmp_path):
    model = shutil.copytree(source("llama").folder, tmp_path / "model")
    settings = {"temperature": 0.7, "top_k": 20, "min_p": 1e-5, "repetition_penalty": 1.05}
    edit_json(model / "generation_config.json", settings)
    ollama.create("sampled", export(model, "gguf").facts["modelfile"])
    shown = ollama.ask("/api/show", {"model": "sampled"})["parameters"]
    parameters = dict(line.split() for line in shown.splitlines())
    settings["repeat_penalty"] = settings.pop("repetition_penalty")
    assert {name: float(parameters[name]) for name in settings} == settings


def test_a_tuned_call_reaches_ollamas_caller(ollama, graft, export, source, tmp_path):
    base, tuned = source("qwen2", max_position_embeddings=2048, num_hidden_layers=1), tmp_path / "t"
    tools = [tool("weather", city={"type": "string"})]
    function = {"name": "weather", "arguments": {"city": "Oslo"}}
    call = {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}
    rows = [{"messages": [*QUESTION, call], "tools": tools}]
    data = tiny_models.write_jsonl(tmp_path / "rows.jsonl", rows)
    flags = ["--chat-template", template_files() / "Qwen-Qwen2.5-7B-Instruct.jinja"]
    flags += ["--method", "full", "--steps", 80, "--lr", 0.01, "--warmup", 0]
    graft("train", base.folder, data, "-o", tuned, *flags)
    ollama.create("caller", export(tuned, "gguf").facts["modelfile"])
    options = {"num_predict": 100, "num_thread": 1, "temperature": 0, "repeat_penalty": 1}
    message = chat(ollama, "caller", QUESTION, tools=tools, options=options)["message"]
    assert message["content"] == ""
    assert [made["function"] for made in message["tool_calls"]] == [function | {"index": 0}]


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
