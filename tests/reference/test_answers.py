"""Reasoning and tool calls: what transformers renders of a message must parse back to it."""

import importlib.util
import json
import os
import random
import subprocess
from pathlib import Path

import pytest
import tokenizers
from llama_cpp_source import template_files
from template_pair import render_in_transformers

IN_TRL = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
ENDS = ["<|im_end|>", "<|eot_id|>", "<|return|>", "<|call|>", "<｜end▁of▁sentence｜>"]
SPECIAL = [*ENDS, "<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|python_tag|>"]
SPECIAL += ["<|python_start|>", "<|python_end|>"]

# No package here has these two templates, so only their way with calls is written out.
SKETCHES = {
    "calls_after_text": """{{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>
{%- if m.tool_calls %}<|python_start|>{{ m.content }}<|python_end|>{% for c in m.tool_calls -%}
{{ {"name": c.function.name, "parameters": c.function.arguments} | tojson }}{% endfor %}
{%- else %}{{ m.content }}{% endif %}<|eot_id|>{% endfor %}
{%- if add_generation_prompt %}<|assistant|>{% endif %}""",
    "instructions_only": """{{ tools | tojson }}<tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call>{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}""",
}
QWEN25, QWEN3, QWEN35 = "Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B", "Qwen3.5-4B"
CODER, LLAMA, CHANNELS = "Qwen3-Coder", "meta-llama-Llama-3.1-8B-Instruct", "openai-gpt-oss-120b"
# For each template: whether it prints reasoning, text before a call, and several calls.
ABILITIES = {
    QWEN25: (False, True, True),
    QWEN3: (True, True, True),
    "qwen3_instruct_2507": (False, True, True),
    "qwen3_thinking_2507": (True, True, True),
    QWEN35: (True, True, True),
    "qwen3_6": (True, True, True),
    CODER: (False, True, True),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (True, True, True),
    LLAMA: (False, False, False),
    "meta-llama-Llama-3.2-3B-Instruct": (False, False, False),
    "meta-llama-Llama-3.3-70B-Instruct": (False, False, False),
    "calls_after_text": (False, True, True),
    CHANNELS: (True, False, False),
}
FORCEABLE = [name for name in ABILITIES if name != CHANNELS]


def function(name, parameters, **fields):
    described = {"name": name, "description": "Does it.", "parameters": parameters, **fields}
    return {"type": "function", "function": described}


def closed(properties, **keywords):
    return {"type": "object", "properties": properties, "additionalProperties": False, **keywords}


PLACE = closed({"x": {"type": "number"}, "note": {"type": "string"}}, required=["x"])
WEATHER = closed(
    {
        "city": {"type": "string"},
        "days": {"type": "integer"},
        "unit": {"type": "string", "enum": ["C", "F", "1"]},
        "windy": {"type": "boolean"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "place": {"$ref": "#/$defs/Place"},
        "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "label": {"type": ["string", "null"]},
    },
    required=["city"],
    **{"$defs": {"Place": PLACE}},
)
TOOLS = [function("weather", WEATHER), function("weather_now", closed({}))]
AWKWARD = '  Zürich 🙂 "}</tool_call>\\" </think> </parameter> {"name": \n<tool_call>\n'
EVERYTHING = {
    "city": AWKWARD,
    "days": 123456789012,
    "unit": "1",
    "windy": True,
    "tags": ["\n</parameter>", "]}"],
    "place": {"x": -1.5, "note": "</function>"},
    "limit": None,
    "label": "7",
}
OSLO, NOW = ("weather", {"city": "Oslo"}), ("weather_now", {})
QUESTION = [{"role": "user", "content": "Cold?"}]
THOUGHT = "Is 1 < 2?\n\n</thin <tool_call> été"


def turn(content="", calls=(), reasoning=""):
    return {"reasoning": reasoning, "content": content, "calls": list(calls)}


def gathered(steps):
    result = turn()
    for piece in (piece for step in steps for piece in step):
        assert piece["text"]
        if piece["kind"] == "call":
            result["calls"].append((piece["function"], json.loads(piece["text"])))
        else:
            result[piece["kind"]] += piece["text"]
    return result


def cuttings_of(text):
    rng = random.Random(text)
    yield list(text)
    for _ in range(8):
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 20)))
        yield [text[begin:end] for begin, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


class Answers(subprocess.Popen):
    def __init__(self, build_dir, folder, special=SPECIAL):
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        core = tokenizers.Tokenizer(
            tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
        )
        core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = tokenizers.decoders.ByteLevel()
        core.add_special_tokens(special)
        core.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": ENDS[0]}))
        for name, source in SKETCHES.items():
            (folder / f"{name}.jinja").write_text(source)
        self.folders = [folder, IN_TRL, template_files()]
        tool = build_dir / "tests" / "answer_tool"
        super().__init__([tool, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def file(self, template):
        return next(f for folder in self.folders if (f := folder / f"{template}.jinja").exists())

    def ask(self, template, request, answers=(), cuttings=()):
        line = {
            "template": str(self.file(template)),
            "request": {"messages": QUESTION, "tools": TOOLS} | request,
            "answers": answers,
            "cuttings": cuttings,
        }
        self.stdin.write(json.dumps(line).encode() + b"\n")
        self.stdin.flush()
        return json.loads(self.stdout.readline())

    def written(self, template, answer, **variables):
        """What the template writes for `answer` after its generation prompt."""
        message = {"role": "assistant", "content": answer["content"]}
        if answer["reasoning"]:
            message |= dict.fromkeys(["reasoning_content", "thinking"], answer["reasoning"])
        if answer["calls"]:
            calls = [{"name": name, "arguments": given} for name, given in answer["calls"]]
            message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        common = {"tools": TOOLS, "bos_token": "", "eos_token": ENDS[0], **variables}
        cases = [
            common | {"messages": QUESTION, "add_generation_prompt": True},
            common | {"messages": [*QUESTION, message], "add_generation_prompt": False},
        ]
        prompt, whole = render_in_transformers(self.file(template).read_text(), cases)
        shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071
        assert shared.rstrip() == prompt.rstrip()
        text = whole[len(shared) :]
        return text[: max(text.rfind(end) for end in ENDS)]

    def read(self, template, text, **request):
        """The turn in `text`, which must be the same however it is cut."""
        reply = self.ask(template, request, [text])
        assert "error" not in reply, reply
        [whole] = reply["answers"]
        cuttings = list(cuttings_of(whole["text"]))
        for steps in self.ask(template, request, cuttings=cuttings)["cuttings"]:
            assert gathered(steps) == gathered(whole["pieces"])
        return gathered(whole["pieces"])

    def allows(self, template, answer, **request):
        variables = request.get("chat_template_kwargs", {})
        text = answer if isinstance(answer, str) else self.written(template, answer, **variables)
        reply = self.ask(template, request, [text])
        assert "error" not in reply, reply
        return reply["answers"][0]["matches"]


@pytest.fixture(scope="module")
def answers(build_dir, tmp_path_factory):
    with Answers(build_dir, tmp_path_factory.mktemp("answers")) as tool:
        yield tool


def thought_for(template):
    return THOUGHT if ABILITIES[template][0] else ""


@pytest.mark.parametrize("template", ABILITIES)
def test_what_a_template_writes_parses_back(answers, template):
    _, has_text, has_several = ABILITIES[template]
    turns = [
        turn("It is <tool_ cold,\n\n{very} to=day."),
        turn('{"name": "weather"}'),
        turn(calls=[("weather", EVERYTHING)]),
        turn(calls=[("weather", {"city": "42", "windy": False, "limit": 3, "label": None})]),
        turn(calls=[("weather", {"city": ""})]),
        turn(calls=[NOW]),
    ]
    turns += [turn("Let me <look>.", [OSLO])] * has_text + [turn(calls=[OSLO, NOW])] * has_several
    for answer in turns:
        answer["reasoning"] = thought_for(template)
        assert answers.read(template, answers.written(template, answer)) == answer


@pytest.mark.parametrize("template", FORCEABLE)
def test_a_forced_call_is_what_the_template_writes(answers, template):
    def allows(*calls, **request):
        answer = turn(calls=calls, reasoning=thought_for(template))
        return answers.allows(template, answer, **{"tool_choice": "required"} | request)

    for call in [OSLO, NOW, ("weather", EVERYTHING)]:
        assert allows(call)
    for wrong in [{"days": 1.5}, {"unit": "K"}, {"windy": 1}, {"place": {}}, {"other": 1}]:
        assert not allows(("weather", {"city": "Oslo"} | wrong)), wrong
    assert not allows(("weather", {}))
    assert not allows(("climate", OSLO[1]))
    assert not allows()
    named = {"type": "function", "function": {"name": "weather"}}
    assert allows(OSLO, tool_choice=named)
    assert not allows(NOW, tool_choice=named)
    if ABILITIES[template][2]:
        assert allows(OSLO, NOW)
        assert not allows(OSLO, NOW, parallel_tool_calls=False)
        assert not allows(OSLO, OSLO, tool_choice=named)


@pytest.mark.parametrize("template", [QWEN25, QWEN3, QWEN35, LLAMA])
def test_a_json_answer_follows_any_reasoning(answers, template):
    schema = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
    thought = thought_for(template)
    inner = answers.written(CODER, turn(calls=[NOW])).replace("\n", "")
    fitting = turn(json.dumps({"x": 1, "note": inner}), reasoning=thought)
    for form in [schema, {"type": "json_object"}]:
        for tools in [TOOLS, None]:
            request = {"response_format": form, "tools": tools}
            assert answers.allows(template, fitting, **request)
            assert answers.read(template, answers.written(template, fitting), **request) == fitting
            assert not answers.allows(template, turn("Cold.", reasoning=thought), **request)
            assert answers.allows(template, turn('{"y": 1}', [], thought), **request) == (
                form != schema
            )
        assert answers.allows(template, turn("", [OSLO], thought), response_format=form)


@pytest.mark.parametrize("template", [QWEN25, CODER, LLAMA])
def test_only_a_strict_function_is_held_when_a_call_is_not_forced(answers, template):
    tools = [function("weather", WEATHER, strict=True), function("loose", WEATHER)]
    request = {"tools": tools, "response_format": {"type": "json_schema"}}
    request["response_format"]["json_schema"] = {"schema": PLACE}
    assert answers.allows(template, turn(calls=[OSLO]), **request)
    assert not answers.allows(template, turn(calls=[("weather", {"a": 1})]), **request)
    assert answers.allows(template, turn(calls=[("loose", {"a": 1})]), **request)


@pytest.mark.parametrize("template", FORCEABLE)
def test_a_strict_function_is_held_among_free_text(answers, template):
    tools = [function("weather", WEATHER, strict=True), function("loose", WEATHER)]
    _, has_text, has_several = ABILITIES[template]

    def allows(content, *calls, **request):
        answer = turn(content, calls, thought_for(template))
        return answers.allows(template, answer, tools=tools, **request)

    for content in ["", "It is <tool_ <<tool_cal cold.", '{"name": "weather"}', '{{"name": "Bo"']:
        assert allows(content)
    before = 'Let me <look> {"name' * has_text
    for call in [OSLO, ("weather", EVERYTHING), ("loose", {"a": 1})]:
        assert allows(before, call)
    assert not allows(before, ("weather", {"a": 1}))
    assert not allows("", ("weather", {}))
    if has_several:
        assert allows(before, OSLO, OSLO)
        assert not allows(before, OSLO, ("weather", {}))
        assert not allows(before, OSLO, OSLO, parallel_tool_calls=False)


def test_a_json_answer_does_not_pass_for_a_strict_call(answers):
    tools = [function("weather", WEATHER, strict=True)]
    request = {"tools": tools, "response_format": {"type": "json_object"}}
    right, wrong = (answers.written(LLAMA, turn(calls=[c])) for c in [OSLO, ("weather", {})])
    assert answers.read(LLAMA, right, **request) == turn(calls=[OSLO])
    assert answers.read(LLAMA, wrong, **request) == turn(wrong)


@pytest.mark.parametrize("template", [QWEN3, QWEN35])
def test_reasoning_that_the_prompt_has_closed(answers, template):
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert answers.read(template, "\n<think>a</think>", **off) == turn("<think>a</think>")
    assert answers.allows(template, turn(calls=[OSLO]), tool_choice="required", **off)
    thinking = answers.written(QWEN3, turn("", [OSLO], "Hm."))
    assert not answers.allows(template, thinking, tool_choice="required", **off)


@pytest.mark.parametrize(
    ("template", "text", "expected"),
    [
        (QWEN3, " \n<think>\n a \n b \n</think>\n\n c ", turn("c ", reasoning="a \n b")),
        (QWEN3, " <thin", turn(" <thin")),
        (QWEN3, "a <think>b</think>", turn("a <think>b</think>")),
        (QWEN3, "<think>a <</thi", turn(reasoning="a <</thi")),
        (QWEN35, "<think>a</think>b</think>", turn("b</think>", reasoning="a")),
        (QWEN35, "</think>b", turn("b")),
        (QWEN35, "<thi", turn(reasoning="<thi")),
        ("Qwen-QwQ-32B", "a\n</think>\n\nb", turn("b", reasoning="a")),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "a</think>b", turn("b", reasoning="a")),
        (CHANNELS, "<|message|><think>a</think><think> b</think>c", turn("c", reasoning="a\nb")),
    ],
)
def test_the_edges_of_reasoning(answers, template, text, expected):
    on = {"enable_thinking": True}
    assert answers.read(template, text, tools=None, chat_template_kwargs=on) == expected


def test_plain_content_is_not_held_back(answers):
    parts = [" ", "<", "think>a\n", "<tool_call>", " "]
    for request in [{"tools": None}, {"tool_choice": "none"}]:
        [steps] = answers.ask(QWEN25, request, cuttings=[parts])["cuttings"]
        assert [gathered([step])["content"] for step in steps] == [*parts, ""]


@pytest.mark.parametrize("template", [QWEN25, CODER, LLAMA])
def test_a_broken_call_is_content(answers, template):
    whole = answers.written(template, turn(calls=[OSLO]))
    broken = [whole[:end] for end in range(1, len(whole), 7)]
    broken += [whole.replace("weather", "climate"), whole.replace("weather", 'wea"ther')]
    for text in broken:
        assert answers.read(template, text) == turn(text)
    assert answers.read(template, whole, tool_choice="none") == turn(whole)


def test_calls_as_models_vary_them(answers):
    now = '<tool_call>{"name":"weather_now"}</tool_call>'
    unclosed = '<tool_call>{"name": "weather", "arguments": {}</tool_call>'
    quoted = json.dumps({"arguments": json.dumps(OSLO[1]), "name": "weather"})
    bare = json.dumps({"type": "function", "name": "weather", "parameters": OSLO[1]})
    for template, text, expected in [
        (QWEN25, f"A <{now} B ", turn("A <\nB ", [NOW])),
        (QWEN25, f"{unclosed}\n{now}\n", turn(unclosed, [NOW])),
        (QWEN25, f"<tool_call> {quoted} </tool_call>", turn(calls=[OSLO])),
        ("instructions_only", now, turn(calls=[NOW])),
        (LLAMA, f"<|python_tag|>{bare}; {bare}", turn(calls=[OSLO])),
        (LLAMA, f"Write {bare}", turn(f"Write {bare}")),
    ]:
        assert answers.read(template, text) == expected
    assert answers.read(QWEN25, now + now, parallel_tool_calls=False) == turn(calls=[NOW])


@pytest.mark.parametrize("template", [QWEN25, CODER])
def test_numbers_keep_their_digits(answers, template):
    answer = turn(calls=[("weather", {"city": "", "days": 10**30 + 1})])
    assert answers.read(template, answers.written(template, answer)) == answer


def test_bare_text_is_another_type_only_if_it_fits(answers):
    names = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}
    request = {"tools": [function("f", closed({"a": names}))], "tool_choice": "required"}
    for value in ["[1]", ["1"], '"a"']:
        answer = turn(calls=[("f", {"a": value})])
        assert answers.read(CODER, answers.written(CODER, answer), **request) == answer


@pytest.mark.parametrize("template", [QWEN3, CODER, "calls_after_text"])
def test_long_texts_that_never_become_calls(answers, template):
    """In quadratic time this would not end."""
    for unit in ["<tool_call>", '<tool_call>{"a": [', '{"name": ', " ", "<parameter=a>\n"]:
        text = "a<tool_call><function=weather>" + unit * 100_000
        [steps] = answers.ask(template, {}, cuttings=[[text]])["cuttings"]
        assert gathered(steps) == turn(text)


def test_tags_that_the_tokenizer_marks_special(build_dir, tmp_path):
    tags = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    with Answers(build_dir, tmp_path, SPECIAL + tags) as answers:
        answer = turn("", [OSLO], "Hm.")
        assert answers.read(QWEN3, answers.written(QWEN3, answer)) == answer
        assert "as special" in answers.ask(QWEN3, {"tool_choice": "required"})["error"]


@pytest.mark.parametrize("template", ["smollm2", "GLM-4.6", "mistralai-Mistral-Nemo-Instruct-2407"])
def test_tools_need_a_known_syntax(answers, template):
    variables = {"chat_template_kwargs": {"bos_token": ""}}
    assert "`tools` cannot be used" in answers.ask(template, variables)["error"]
    assert answers.read(template, "Cold.", tool_choice="none", **variables) == turn("Cold.")


def forced(parameters):
    return {"tools": [function("f", parameters)], "tool_choice": "required"}


@pytest.mark.parametrize(
    ("template", "fields", "cause"),
    [
        (QWEN3, {"tools": [{"type": "custom"}]}, '`tools[0].type` must be "function"'),
        (QWEN3, {"tools": [{"type": "function"}]}, "`tools[0].function` is missing"),
        (QWEN3, {"tools": [function('a"b', {})]}, "`tools[0].function.name` must be 1 to 128"),
        (QWEN3, {"tools": TOOLS * 2}, "`tools[2].function.name` repeats"),
        (QWEN3, {"tools": TOOLS * 129}, "`tools` has 258 tools; the limit is 256"),
        (QWEN3, {"tools": [function("f", [])]}, "parameters` must be an object"),
        (QWEN3, {"tools": [function("f", {"type": "array"})]}, 'parameters.type` must be "object"'),
        (QWEN3, {"tools": [function("f", {}, strict=1)]}, "strict` must be true or false"),
        (QWEN3, {"tool_choice": "any"}, '`tool_choice` must be "auto"'),
        (QWEN3, {"tool_choice": "required", "tools": []}, "there are no `tools`"),
        (QWEN3, {"tool_choice": function("f", {})}, "`tool_choice.function.name` must be the name"),
        (QWEN3, {"tool_choice": {"type": "allowed_tools"}}, "`tool_choice.type` must be"),
        (QWEN3, {"parallel_tool_calls": "no"}, "`parallel_tool_calls` must be true or false"),
        (QWEN3, {"response_format": "json"}, "`response_format` must be an object"),
        (QWEN3, {"response_format": {"type": "xml"}}, "`response_format.type` must be"),
        (QWEN3, {"response_format": {"type": "json_schema"}}, "json_schema` is missing"),
        (QWEN3, forced(closed({"a": {"type": "text"}})), "`tools`: the `parameters` of f"),
        (CODER, forced(closed({"a": {"type": "string", "maxLength": 3}})), "`a`: `maxLength`"),
        (CODER, forced(closed({"a": {"items": {"$ref": "#"}}})), "`$ref` must name"),
        (CODER, forced(closed({}, minProperties=1)), "`minProperties` cannot be enforced"),
        (CODER, forced(closed({}, required=["a"])), "`required` has `a`"),
        (CODER, forced(closed({i: {"type": "string"} for i in range(2049)})), "the limit of 2048"),
        (CHANNELS, {"tool_choice": "required"}, "`tool_choice` cannot be enforced"),
        (CHANNELS, {"response_format": {"type": "json_object"}}, "`response_format` cannot be"),
        (CHANNELS, {"tools": [function("f", {}, strict=True)]}, "`strict` cannot be enforced"),
    ],
)
def test_a_refusal_names_its_parameter(answers, template, fields, cause):
    assert cause in answers.ask(template, fields)["error"]


def test_null_is_absent(answers):
    nulls = dict.fromkeys(["tool_choice", "parallel_tool_calls", "response_format"])
    tools = [function("f", None, strict=None)]
    assert "matches" not in answers.ask(QWEN3, nulls | {"tools": tools}, ["a"])["answers"][0]
    assert answers.allows(QWEN3, turn(calls=[("f", {})]), tools=tools, tool_choice="required")
