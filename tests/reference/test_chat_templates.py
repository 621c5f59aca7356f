"""Real chat templates, rendered by the engine and by transformers."""

import importlib.util
import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from llama_cpp_source import template_files
from template_pair import TemplatePair

TRL_TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "documents": None}
AWKWARD = ' \u3000It\'s "ß" <b>&amp;</b>\r\n\t中文 👩‍👧 \\n {{ x }} \x01\x7f\u2028 \n'

# The tools and conversations are model-written.
WEATHER = {
    "name": "get_weather",
    "description": "Weather in a city's <centre> & 郊外.\nTwo lines.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Such as Zürich"},
            "unit": {"type": "string", "enum": ["°C", "°F"], "default": "°C"},
            "days": {"type": "integer", "minimum": 1, "maximum": 2**64 - 1, "nullable": True},
        },
        "required": ["city"],
    },
}
POINT = {"x": {"type": "number", "default": 1e-07}, "Open": {"type": "boolean", "default": False}}
ROUTE = {
    "name": "plan_route",
    "description": "Plans a route.",
    "parameters": {
        "properties": {
            "stops": {
                "type": "array",
                "description": "In order",
                "items": {"type": "object", "properties": POINT, "required": ["x"]},
            },
            "tags": {"type": "array", "items": {"type": "string"}},
            "start": {"type": "object", "description": "Where", "properties": POINT},
        },
        "type": "object",
    },
    "return": {"type": "string", "description": "The route"},
}
UNIONS = {
    "name": "search",
    "description": "",
    "parameters": {
        "type": "object",
        "properties": {
            "query": {"type": ["string", "null"], "description": "Words"},
            "limit": {"oneOf": [{"type": "integer"}, {"type": "string", "enum": ["all"]}]},
            "items": {"type": "array"},
        },
    },
}
TOOLS = [{"type": "function", "function": tool} for tool in (WEATHER, ROUTE)]
NESTED = {"stops": [{"x": 1.0, "Open": True}, {"x": -2.5e20}], "tags": [AWKWARD], "start": None}


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calls(*arguments, content="", **fields):
    made = [
        {"id": f"call0000{i}", "type": "function", "function": {"name": name, "arguments": given}}
        for i, (name, given) in enumerate(
            zip(["get_weather", "plan_route"], arguments, strict=False)
        )
    ]
    return say("assistant", content, tool_calls=made, **fields)


def result(content, index=0):
    return say("tool", content, name="get_weather", tool_call_id=f"call0000{index}")


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


SYSTEM, USER, ANSWER = say("system", "Be brief. "), say("user", "Hi"), say("assistant", " Hello\n")
THOUGHT = {"reasoning_content": "\nLet me see.\n", "thinking": "\nLet me see.\n"}
CONVERSATIONS = [
    {"messages": []},
    {"messages": [USER]},
    {"messages": [SYSTEM, USER, ANSWER]},
    {"messages": [say("user", AWKWARD), say("assistant", AWKWARD), say("user", ""), ANSWER, USER]},
    {"messages": [USER, USER, ANSWER, SYSTEM]},
    {"messages": [say("developer", AWKWARD), USER], "enable_thinking": False},
    {"messages": [USER, say("assistant", "<think>\nHm é\n</think>\n\nYes")] * 2},
    {
        "messages": [SYSTEM, *[USER, say("assistant", "Yes", **THOUGHT)] * 2],
        "enable_thinking": True,
        "reasoning_effort": "high",
    },
    {"messages": [say(role, parts("One ", AWKWARD)) for role in ("system", "user", "assistant")]},
    {"messages": [say("user", [{"type": "image"}, *parts("What?")]), say("assistant", parts("A"))]},
    {"messages": [USER], "tools": []},
    {"messages": [SYSTEM, USER], "tools": [{"type": "function", "function": UNIONS}]},
    {"messages": [USER, calls({"city": "Zürich", "days": 2}), result("12 °C")], "tools": TOOLS},
    {
        "messages": [
            *[SYSTEM, USER, calls({}, NESTED, content="Checking.")],
            *[result('{"a": 1}'), result(AWKWARD, 1), ANSWER, USER],
        ],
        "tools": TOOLS,
    },
    {
        "messages": [USER, calls(NESTED, content=None, **THOUGHT), result({"a": [1]})],
        "tools": TOOLS,
    },
    {"messages": [USER, calls('{"city": "Oslo"}'), result("cold"), ANSWER], "tools": [WEATHER]},
]
CASES = [
    {**TOKENS, "tools": None, **conversation, "add_generation_prompt": prompt}
    for conversation in CONVERSATIONS
    for prompt in (False, True)
]


@pytest.fixture(scope="module")
def pair(build_dir):
    with TemplatePair(build_dir) as both:
        yield both


def test_the_main_families_are_among_the_templates():
    families = {
        "llama3",
        "llama3_1",
        "qwen2_5",
        "qwen3",
        "mistral",
        "mistral_v2",
        "gemma",
        "gemma3",
    }
    assert families <= {path.stem for path in TRL_TEMPLATES.glob("*.jinja")}


@pytest.mark.parametrize("path", sorted(TRL_TEMPLATES.glob("*.jinja")), ids=lambda path: path.stem)
def test_trl_template(pair, path):
    assert pair.compare(path.read_text(encoding="utf-8"), CASES) >= 4


def test_llama_cpp_templates(pair, subtests):
    for path in sorted(template_files().glob("*.jinja")):
        with subtests.test(path.stem):
            pair.compare(path.read_text(encoding="utf-8"), CASES)


@pytest.mark.parametrize(
    "name",
    [
        "meta-llama-Llama-3.1-8B-Instruct",
        "Qwen-Qwen2.5-7B-Instruct",
        "Qwen-Qwen3-0.6B",
        "mistralai-Mistral-Nemo-Instruct-2407",
        "google-gemma-4-31B-it",
    ],
)
def test_tools_calls_and_results_are_printed(pair, name):
    source = (template_files() / f"{name}.jinja").read_text(encoding="utf-8")
    messages = [USER, calls({"city": "Oslo"}), result("12 °C")]
    case = {**TOKENS, "messages": messages, "tools": TOOLS, "add_generation_prompt": True}
    assert pair.compare(source, [case]) == 1
    [ours] = pair.render(source, [case])
    assert all(part in ours["text"] for part in ("plan_route", "Oslo", "12 °C"))


def test_smollm2_template(pair):
    config = json.loads(Path(hf_hub_download(SMOLLM2, "tokenizer_config.json")).read_bytes())
    assert pair.compare(config["chat_template"], CASES) >= 4
