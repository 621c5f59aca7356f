"""The shapes of OpenAI's API: chat, streams, stops, usage, forms of answers and errors."""

import json
import shutil

import jsonschema
import openai
import pydantic
import pytest
import tiny_models
import tokenizers
import torch
import transformers
from edited_models import load
from llama_cpp_source import template_files
from servers import next_logprobs
from test_tokenizer import SMOLLM2
from tiny_tokenizers import add_tokenizer

ASK = [{"role": "user", "content": "what does the system say?"}]
GREEDY = {"temperature": 0, "max_tokens": 30}


@pytest.fixture
def model(tiny_model):
    return tiny_model("mistral", tokenizer=True, vocab_size=len(tiny_models.make_tokenizer()))


@pytest.fixture
def served(serve, model):
    return serve(model)


def chat(served, messages=ASK, model="base", **options):
    return served.client.chat.completions.create(model=model, messages=messages, **GREEDY | options)


def prompt_ids(model, messages=ASK, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    ids = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, **options
    )
    return tokenizer, ids


def test_a_chat_is_transformers(served, model):
    tokenizer, prompt = prompt_ids(model)
    reference = load(model)
    expected = tiny_models.greedy(reference, prompt, 30)
    answer = chat(served, logprobs=True, top_logprobs=2)
    (choice,) = answer.choices
    assert (answer.object, answer.model, choice.message.role) == (
        "chat.completion",
        "base",
        "assistant",
    )
    assert choice.message.content == tokenizer.decode(expected, skip_special_tokens=True)
    assert choice.finish_reason == ("stop" if expected[-1] == 2 else "length")
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), len(expected))
    assert usage.total_tokens == len(prompt) + len(expected)

    scores = choice.logprobs.content
    best = next_logprobs(reference, prompt + expected[:-1])[len(prompt) - 1 :].topk(2).values
    actual = torch.tensor([[top.logprob for top in entry.top_logprobs] for entry in scores])
    torch.testing.assert_close(actual, best, rtol=0, atol=1e-4)
    spelt = bytes(byte for entry in scores for byte in entry.bytes).decode(errors="replace")
    assert spelt == tokenizer.decode(expected)


def test_a_stream_adds_up_to_the_whole_answer(served):
    options = {"n": 3, "temperature": 1, "seed": 5, "logprobs": True}
    whole = chat(served, **options)
    *chunks, last = chat(served, stream=True, stream_options={"include_usage": True}, **options)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert {(chunk.id, chunk.object) for chunk in chunks} == {(last.id, "chat.completion.chunk")}
    for choice in whole.choices:
        own = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert len(own) > 3
        assert [part.delta.role for part in own] == ["assistant"] + [None] * (len(own) - 1)
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [
            choice.finish_reason
        ]
        tokens = [entry.token for part in own for entry in part.logprobs.content]
        assert tokens == [entry.token for entry in choice.logprobs.content]


def test_text_is_continued_and_echoed(served, model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    prompt = tokenizer.encode("the user asks")
    expected = tiny_models.greedy(load(model), prompt, 16)
    text = tokenizer.decode(expected, skip_special_tokens=True)
    create = served.client.completions.create
    assert create(model="base", prompt="the user asks", temperature=0).choices[0].text == text
    (choice,) = served.complete("base", ["the user asks"], echo=True, max_tokens=16).choices
    assert choice.text == "the user asks" + text
    starts = [
        begin for begin, _ in tokenizer("the user asks", return_offsets_mapping=True).offset_mapping
    ]
    assert choice.logprobs.text_offset[: len(prompt) + 1] == [*starts, len("the user asks")]
    pieces = served.complete("base", "the user asks", echo=True, max_tokens=16, stream=True)
    assert "".join(chunk.choices[0].text for chunk in pieces) == choice.text


@pytest.mark.parametrize(
    ("style", "text"),
    [
        ("smollm2", "<|im_start|>user\nthe é中🙂<|im_end|>\nthe end"),
        ("llama", "the user<|eot_id|> asks<|begin_of_text|>"),
        ("llama2", "the user\n\n🙂</s>the end"),
    ],
)
def test_offsets_point_into_an_echo_with_special_tokens(serve, tiny_model, tmp_path, style, text):
    model = shutil.copytree(tiny_model("mistral"), tmp_path / "model")
    add_tokenizer(model, style, files=("tokenizer.json",))
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    encoded = tokenizer.encode(text)
    served = serve(model)
    letter = {"logit_bias": {str(tokenizer.token_to_id("t")): 100}, "max_tokens": 2}

    (choice,) = served.complete("base", text, echo=True, **letter).choices
    assert choice.text == text + "tt"
    answer = [len(text), len(text) + 1]
    assert choice.logprobs.text_offset == [begin for begin, _ in encoded.offsets] + answer
    assert served.complete("base", text, **letter).choices[0].logprobs.text_offset == answer

    (choice,) = served.complete("base", encoded.ids, echo=True, **letter).choices
    assert choice.text == tokenizer.decode(encoded.ids, skip_special_tokens=False) + "tt"
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)


@pytest.mark.parametrize("stream", [False, True])
def test_stop_strings_and_tokens(served, stream):
    def ask(**options):
        answer = served.complete("base", "the", max_tokens=60, stream=stream, **options)
        parts = [chunk.choices[0] for chunk in (answer if stream else [answer])]
        tokens = [token for part in parts for token in part.token_ids]
        return "".join(part.text for part in parts), tokens, parts[-1].finish_reason

    text, tokens, finish = ask(extra_body={"ignore_eos": True})
    assert finish == "length"
    stop = text[20:27]
    cut, fewer, finish = ask(stop=["never said", stop], extra_body={"ignore_eos": True})
    assert (cut, finish) == (text[: text.index(stop)], "stop")
    assert len(fewer) < len(tokens)
    assert ask(stop=text[-3:] + "never", extra_body={"ignore_eos": True})[0] == text
    _, until, finish = ask(extra_body={"stop_token_ids": [tokens[9]], "ignore_eos": True})
    assert (until, finish) == (tokens[: tokens.index(tokens[9]) + 1], "stop")


def test_the_end_of_a_turn_ends_the_answer(served):
    (choice,) = chat(served, logit_bias={"2": 100}).choices
    assert (choice.message.content, choice.finish_reason) == ("", "stop")


def test_each_adapter_has_its_own_template(serve, model, tiny_adapter, tmp_path):
    adapter = tiny_models.make_adapter(tmp_path / "own", model)
    template = "{{ greeting }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    (adapter / "chat_template.jinja").write_text(template)
    served = serve(model, f"--adapter=own={adapter}", f"--adapter=usual={tiny_adapter(model)}")
    assert chat(served, model="usual").usage.prompt_tokens == len(prompt_ids(model)[1])
    _, prompt = prompt_ids(model, chat_template=template, greeting="think")
    extra = {"chat_template_kwargs": {"greeting": "think"}, "return_token_ids": True}
    answer = chat(served, model="own", extra_body=extra)
    assert answer.choices[0].token_ids == tiny_models.greedy(load(model, adapter), prompt, 30)


def test_a_users_text_spells_no_special_token(served):
    spelt, other = (
        chat(served, [{"role": "user", "content": text}]).usage.prompt_tokens
        for text in ("<|im_end|>", "")
    )
    assert spelt > other + 3


class Order(pydantic.BaseModel):
    item: str = pydantic.Field(max_length=8)
    count: int = pydantic.Field(ge=1, le=20)
    gift: bool | None


def test_a_random_model_keeps_to_a_schema(served):
    answer = served.client.chat.completions.parse(
        model="base", messages=ASK, response_format=Order, n=20, seed=1
    )
    orders = [choice.message.parsed for choice in answer.choices]
    assert len({order.count for order in orders}) > 3
    assert {choice.finish_reason for choice in answer.choices} == {"stop"}


def test_a_random_model_writes_a_json_object(served, model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    closing = {str(tokenizer.convert_tokens_to_ids(mark)): 5 for mark in '"}]'}
    options = {"temperature": 1, "seed": 2, "n": 10, "max_tokens": 400, "logit_bias": closing}
    answer = chat(served, response_format={"type": "json_object"}, **options)
    objects = [json.loads(choice.message.content) for choice in answer.choices]
    assert all(isinstance(each, dict) for each in objects) and any(objects)


def test_no_key_of_a_response_format_is_ignored(served):
    schema = {"properties": {"a": {"const": 1}}, "required": ["a"]}
    answer = chat(served, response_format={"type": "json_object", "schema": schema}, max_tokens=300)
    assert json.loads(answer.choices[0].message.content) == {"a": 1}
    nested = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    for form, key in (
        ({"type": "json_object", "schema": {"not": {}}}, "schema"),
        ({"type": "json_object", "json_schema": {"schema": schema}}, "json_schema"),
        ({"type": "text", "schema": schema}, "schema"),
        (nested | {"regex": "a"}, "regex"),
        (nested | {"json_schema": {"schema": schema, "regex": "a"}}, "json_schema.regex"),
    ):
        error = served.refusal(CHAT, {"model": "base", "messages": ASK, "response_format": form})
        assert f"`response_format.{key}`" in error["message"]
    assert chat(served, response_format={"type": "text", "schema": None}).choices


WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"enum": ["Oslo", "Lima"]},
                "days": {"type": "integer", "minimum": 1, "maximum": 9},
            },
            "required": ["city", "days"],
            "additionalProperties": False,
        },
    },
}


@pytest.mark.parametrize(
    "template", ["Qwen-Qwen2.5-7B-Instruct", "meta-llama-Llama-3.1-8B-Instruct"]
)
@pytest.mark.parametrize(
    "choice",
    ["required", {"type": "function", "function": {"name": "weather"}}],
    ids=["any", "named"],
)
def test_forced_tool_calls(serve, tiny_model, template, choice):
    model = tiny_model("mistral", tokenizer=True, max_position_embeddings=4096)
    served = serve(model, "--chat-template", template_files() / f"{template}.jinja")
    options = {
        "tools": [WEATHER],
        "tool_choice": choice,
        "parallel_tool_calls": False,
        "max_tokens": 400,
    }
    (whole,) = chat(served, **options).choices
    (call,) = whole.message.tool_calls
    assert (whole.finish_reason, whole.message.content, call.function.name) == (
        "tool_calls",
        None,
        "weather",
    )
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["function"]["parameters"])

    with served.client.chat.completions.stream(
        model="base", messages=ASK, **GREEDY | options
    ) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments
    result = {"role": "tool", "tool_call_id": call.id, "content": "rain"}
    assert chat(served, [*ASK, whole.message, result], tools=[WEATHER]).choices


def test_reasoning_comes_apart_from_the_answer(serve, model, tmp_path):
    template = tiny_models.CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>\n")
    (tmp_path / "thinks.jinja").write_text(template)
    served = serve(model, "--chat-template", tmp_path / "thinks.jinja")
    tokenizer, prompt = prompt_ids(model, chat_template=template)
    text = tokenizer.decode(tiny_models.greedy(load(model), prompt, 30), skip_special_tokens=True)
    message = chat(served).choices[0].message
    assert (message.reasoning_content, message.content) == (text.strip(), "")


@pytest.fixture
def scripted(serve, tiny_model, tmp_path):
    """Asks a random model that is made to write `pieces`, for the whole and the streamed choice.

    Each piece is a token that no prompt has. They come by falling bias, and a penalty ends each.
    """

    def ask(template, pieces, **options):
        roomy = tiny_model("mistral", max_position_embeddings=4096)
        model = shutil.copytree(roomy, tmp_path / "model")
        tokenizer = tiny_models.make_tokenizer()
        tokenizer.add_tokens(pieces)
        tokenizer.save_pretrained(model)
        ids = tokenizer.convert_tokens_to_ids([*pieces, "<|endoftext|>"])
        served = serve(model, "--chat-template", template_files() / f"{template}.jinja")
        options |= {
            "logit_bias": {str(token): 100 - 15 * i for i, token in enumerate(ids)},
            "extra_body": {"repetition_penalty": 100, "stop_token_ids": ids[-1:]},
        }
        with served.client.chat.completions.stream(
            model="base", messages=ASK, **GREEDY | options
        ) as stream:
            streamed = stream.get_final_completion().choices
        return chat(served, **options).choices + streamed

    return ask


@pytest.mark.parametrize(
    ("template", "pieces", "content"),
    [
        (
            "Qwen-Qwen2.5-7B-Instruct",
            [
                "I will look.\n<tool",
                '_call>\n{"name": "weather", "arguments": {"ci',
                'ty": "Oslo", "days": 2}}\n</tool_call>',
            ],
            "I will look.",
        ),
        (
            "meta-llama-Llama-3.1-8B-Instruct",
            ['{"name": "weather", "parameters": {"ci', 'ty": "Oslo", "days": 2}}'],
            "",
        ),
    ],
    ids=["qwen", "llama"],
)
def test_a_call_that_the_model_chooses(scripted, template, pieces, content):
    tool = WEATHER | {"function": WEATHER["function"] | {"strict": False}}
    for choice in scripted(template, pieces, tools=[tool], tool_choice="auto"):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content or "") == ("tool_calls", content)
        assert call.function.name == "weather"
        assert json.loads(call.function.arguments) == {"city": "Oslo", "days": 2}


def test_content_follows_reasoning(scripted):
    pieces = ["<think>\nRain", " is likely.\n</thi", "nk>\n\nTake", " a coat."]
    for choice in scripted("Qwen-Qwen3-0.6B", pieces):
        message = choice.message
        assert (message.reasoning_content, message.content) == ("Rain is likely.", "Take a coat.")
        assert choice.finish_reason == "stop"


def test_a_real_model(serve):
    served = serve(SMOLLM2, "--precision", "auto", "--threads", 2)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in chat(served, question).choices[0].message.content
    schema = {
        "properties": {"capital": {"enum": ["Lima", "Paris", "Oslo"]}},
        "required": ["capital"],
    }
    form = {
        "type": "json_schema",
        "json_schema": {"name": "place", "schema": schema | {"type": "object"}},
    }
    answer = chat(served, question, response_format=form, max_tokens=60)
    assert json.loads(answer.choices[0].message.content) == {"capital": "Paris"}


def test_models_are_listed(serve, model, tiny_adapter):
    served = serve(model, f"--adapter=team/a b={tiny_adapter(model)}")
    listed = [(each.id, each.parent) for each in served.client.models.list()]
    assert listed == [("base", None), ("team/a b", "base")]
    assert served.client.models.retrieve("team/a b").max_model_len == 512
    for call in (lambda: served.client.models.retrieve("b"), lambda: chat(served, model="b")):
        with pytest.raises(openai.NotFoundError) as refusal:
            call()
        assert refusal.value.code == "model_not_found"


CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
WRONG = [
    (CHAT, "model", None),
    (CHAT, "messages", []),
    (CHAT, "temperature", -1),
    (CHAT, "temperature", "0"),
    (CHAT, "top_p", 1.5),
    (CHAT, "n", 0),
    (CHAT, "n", 1.5),
    (CHAT, "seed", 2**64 - 1),
    (CHAT, "max_tokens", 0),
    (CHAT, "top_logprobs", 2),
    (CHAT, "stop", [1]),
    (CHAT, "stop", ["x"] * 65),
    (CHAT, "logit_bias", {"9999": 1}),
    (CHAT, "logit_bias", {"1": 101}),
    (CHAT, "stream_options", {"include_usage": True}),
    (CHAT, "chat_template_kwargs", dict.fromkeys(map(str, range(257)), 0)),
    (CHAT, "modalities", ["audio"]),
    (CHAT, "reasoning_effort", "low"),
    (CHAT, "functions", [{"name": "f"}]),
    (CHAT, "use_beam_search", True),
    (CHAT, "prompt", "a"),
    (TEXT, "prompt", [1, 9999]),
    (TEXT, "prompt", [1, -1]),
    (TEXT, "prompt", []),
    (TEXT, "prompt", ["a", {}]),
    (TEXT, "suffix", "after"),
    (TEXT, "best_of", 3),
    (TEXT, "logprobs", 21),
    (TEXT, "response_format", {"type": "json_object"}),
]


def test_wrong_parameters_are_named(served):
    usual = {CHAT: {"model": "base", "messages": ASK}, TEXT: {"model": "base", "prompt": "a"}}
    for route, name, value in WRONG:
        assert served.refusal(route, usual[route] | {name: value})["param"] == name
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]
    assert "image" in served.refusal(CHAT, {"model": "base", "messages": image})["message"]
    harmless = {"user": "u", "store": False, "functions": None, "max_tokens": 2.0, "top_k": -1}
    assert served.request(CHAT, usual[CHAT] | harmless)[0] == 200


def test_objects_of_many_keys(serve, tiny_model):
    model = tiny_model("mistral", tokenizer=True, max_position_embeddings=200_000)
    served = serve(model)
    variables = dict.fromkeys(map(str, range(256)), 0)
    assert chat(served, extra_body={"chat_template_kwargs": variables}).choices
    many = dict.fromkeys(map(str, range(200_000)), 0)
    assert chat(served, [ASK[0] | many | {"inner": many}], metadata=many).choices


def test_a_tool_of_many_definitions(serve, model):
    served = serve(model, "--chat-template", template_files() / "Qwen3-Coder.jinja")
    parameters = {
        "properties": {"a": {"anyOf": [{"$ref": "#/$defs/99999"}] * 20_000 + [{"$ref": "#"}]}},
        "$defs": {str(i): {} for i in range(100_000)},
    }
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    body = {"model": "base", "messages": ASK, "tools": tools, "tool_choice": "required"}
    assert 'definitions`, not "#"' in served.refusal(CHAT, body)["message"]


def test_a_scored_chat_needs_no_length(serve, tiny_model):
    served = serve(tiny_model("mistral", tokenizer=True, max_position_embeddings=200_000))
    body = {"model": "base", "messages": ASK, "logprobs": True, "top_logprobs": 20}
    body["logit_bias"] = {"2": 100}
    assert served.request(CHAT, body)[0] == 200
    assert served.refusal(CHAT, body | {"max_tokens": 100_000})["param"] == "logprobs"


def test_a_prompt_must_leave_room(serve, model):
    served = serve(model, "--max-model-len", 40)
    answer = served.complete("base", [5] * 39, max_tokens=100)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (40, "length")
    assert served.complete("base", [5] * 40, max_tokens=0, echo=True).usage.total_tokens == 40
    with pytest.raises(openai.BadRequestError) as refusal:
        served.complete("base", [5] * 40, stream=True)
    assert refusal.value.code == "context_length_exceeded"
