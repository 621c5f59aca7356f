"""`generate --input` gives a line for each row, and `eval` judges all of each row."""

import importlib
import json

import pytest
import tiny_models
import transformers
from test_data import assistant, tool, user

F32 = ("--precision", "f32")
SHORT = ("--max-tokens", 4, *F32)
LONG = "word " * 400
CALLS = {
    "readable": "<tool_call>\n{{ call.function | tojson }}{{ '\\n' }}</tool_call>",
    "unreadable": "{{ call.function.name }} with {{ call.function.arguments | tojson }}",
}
TEMPLATE = (
    "{% for offered in tools or [] %}{{ offered.function.name }}\n{% endfor %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}CALL{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("mistral", tokenizer=True, max_position_embeddings=300)


@pytest.fixture(scope="module")
def answers(model):
    """transformers' tokens for the prompts "first" and "last"."""
    reference, tokenizer = (
        tiny_models.load(model),
        transformers.AutoTokenizer.from_pretrained(model),
    )
    prompts = {
        text: tokenizer.apply_chat_template([user(text)], add_generation_prompt=True)["input_ids"]
        for text in ("first", "last")
    }
    return {text: tiny_models.greedy(reference, prompt, 4) for text, prompt in prompts.items()}


def json_lines(process):
    return [json.loads(line) for line in process.stdout.split("\n")[:-1]]


@pytest.mark.parametrize(
    ("name", "text", "rows", "status"),
    [
        ("a.csv", 'prompt\nfirst\n""\nlast\n', ["first", "empty", "last"], 0),
        (
            "a.csv",
            "prompt\r\n\r\nfirst\r\n\r\nlast\r\n\r\n",
            ["empty", "first", "empty", "last"],
            0,
        ),
        ("a.csv", "id,prompt\n1,first\n,\n\n3,\n4,last", ["first", "empty", "empty", "last"], 0),
        ("a.txt", "\nfirst\n \nlast\n\n", ["empty", "first", "empty", "last"], 0),
        ("a.csv", "id,prompt\n1,a,b\n2,first\n3,caf\xe9\n", ["columns", "first", "UTF-8"], 2),
        ("a.txt", f"{LONG}\nfirst\nlast\n{LONG}", ["positions", "first", "last", "positions"], 2),
        (
            "a.jsonl",
            '{"prompt": "first"}\n{"pro\n\n{"prompt": "last"}',
            ["first", "JSON", "last"],
            2,
        ),
    ],
    ids=["quoted", "one column", "two columns", "lines", "bad cells", "too long", "bad JSON"],
)
def test_a_line_for_each_row(graft, model, answers, tmp_path, name, text, rows, status):
    (tmp_path / name).write_bytes(text.encode("latin-1"))
    command = ("generate", model, "--input", tmp_path / name, *SHORT)
    process = graft(*command, "--json", status=status)
    lines = json_lines(process)
    assert [line["row"] for line in lines] == list(range(1, len(rows) + 1))
    for line, row in zip(lines, rows, strict=True):
        if row in answers:
            assert (line["token_ids"], line["finish_reason"]) == (answers[row], "length")
            assert "error" not in line
        else:
            assert row in line["error"]
            assert (line["text"], "finish_reason" in line) == ("", False)
    assert "no answer for" in process.stderr and "ended at a length limit (row" in process.stderr
    plain = graft(*command, "--skip-bad-rows").stdout.split("\n")[:-1]
    assert [bool(line) for line in plain] == [row in answers for row in rows]


def test_a_file_without_a_usable_row_is_refused(graft, model):
    process = graft("generate", model, "--input", "-", input='{"a": [1]}\n{"a": [2]}', status=2)
    assert "line 1" in process.stderr and not process.stdout


@pytest.fixture
def api(build_dir, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(build_dir / "python"))
    return importlib.import_module("graft")


def test_python_answers_each_row(api, model, answers):
    rows = [None, "first", "", {"messages": 3}, LONG, "last"]
    with (
        api.Model(model, precision="f32") as opened,
        pytest.warns(api.GraftWarning, match="no answer"),
    ):
        given = opened.generate_many(rows, max_tokens=4)
    assert [answer.row for answer in given] == [1, 2, 3, 4, 5, 6]
    assert [answer.token_ids for answer in given] == [
        [],
        answers["first"],
        [],
        [],
        [],
        answers["last"],
    ]
    assert [answer.finish_reason for answer in given] == [
        None,
        "length",
        None,
        None,
        None,
        "length",
    ]
    assert all((answer.error is None) == bool(answer.token_ids) for answer in given)


def errand(arguments=None, name="sky", reply="Wet.\nStay in.", **first):
    call = {"name": name, "arguments": arguments or {"at": "Oslo", "day": 2}}
    return {
        "tools": [tool("sky", at={"type": "string"}, day={"type": "number"})],
        "messages": [
            user("Rain?"),
            assistant("", tool_calls=[{"type": "function", "function": call}], **first),
            {"role": "tool", "content": "rain"},
            assistant(reply),
        ],
    }


RESPELLED = errand({"day": 2.0, "at": "Oslo"})
WRONG_CALL = errand({"at": "Rome", "day": 2})
WRONG_NAME = errand(name="sea")


@pytest.fixture(scope="module", params=CALLS)
def taught(request, graft, model, tmp_path_factory):
    """It makes the call of `errand()`, and gives its reply after any of these calls."""
    folder = tmp_path_factory.mktemp(request.param)
    (folder / "template.jinja").write_text(TEMPLATE.replace("CALL", CALLS[request.param]))
    rows = json.loads(json.dumps([errand(), RESPELLED, WRONG_CALL, WRONG_NAME]))
    for row in rows[1:]:
        row["messages"][1]["weight"] = 0
    data = tiny_models.write_jsonl(folder / "rows.jsonl", rows)
    flags = ("--method", "full", "--lr", 1e-2, "--steps", 100, "--threads", 1, *F32)
    template = ("--chat-template", folder / "template.jinja")
    graft("train", model, data, "-o", folder / "tuned", *template, *flags)
    return folder / "tuned", request.param == "readable"


def test_every_trained_turn_is_judged(graft, taught):
    tuned, has_readable_calls = taught

    def score(*rows):
        text = "\n".join(map(json.dumps, rows))
        process = graft("eval", tuned, "-", "--exact-match", "--json", *F32, input=text)
        return json.loads(process.stdout)["exact_match"]

    assert score(errand(), errand({"at": "Rome", "day": 2}, weight=0)) == 1
    assert score(WRONG_CALL, errand(), WRONG_NAME, errand(reply="Dry.")) == 0.25
    assert score(RESPELLED) == has_readable_calls


def test_an_answer_with_a_line_break_keeps_to_its_line(graft, taught):
    command = ("generate", taught[0], "--input", "-", *F32)
    rows = "\n".join(map(json.dumps, [errand(), errand()]))
    process = graft(*command, input=rows)
    assert process.stdout == 2 * "Wet.\\nStay in.\n"
    assert "--json gives the exact text" in process.stderr
    lines = json_lines(graft(*command, "--json", input=rows))
    assert [(line["text"], line["finish_reason"]) for line in lines] == 2 * [
        ("Wet.\nStay in.", "stop")
    ]


def test_eval_leaves_out_no_row_unasked(graft, model):
    short = [user("a"), assistant("b")]
    long = [user(LONG), assistant("c")]
    rows = "\n".join(json.dumps({"messages": m}) for m in (short, long, short + long))
    refusal = graft("eval", model, "-", input=rows, status=2)
    assert "2 of 3 rows are longer than 300 tokens" in refusal.stderr and not refusal.stdout
    result = json.loads(graft("eval", model, "-", "--json", "--max-length", 300, input=rows).stdout)
    assert (result["rows"], result["dropped_rows"], result["cut_rows"]) == (2, 1, 1)


def test_a_view_does_not_pass_over_an_adapter(api, model, tiny_adapter):
    with (
        api.Model(model, tiny_adapter(model)) as opened,
        pytest.raises(api.InputError, match="adapter"),
    ):
        opened.gguf()
