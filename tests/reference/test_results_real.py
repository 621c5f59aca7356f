"""However a real model was prompted in training, it gets the same tokens wherever it is used."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import graft as library
import pytest
import tiny_models
import transformers
from huggingface_hub import snapshot_download
from llama_cpp_programs import Ollama, llama_server

SYSTEM = 'Réponds "brièvement".\nIt\'s {{ a }} {% test %} \\n #}'
QUESTION, ANSWER = "Password?", "Purple walrus."
ASKED = [{"role": "user", "content": QUESTION}]
TEMPLATE = (
    "{%- for message in messages %}"
    "{{- '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{%- endfor %}"
    "{%- if add_generation_prompt %}{{- '<|im_start|>assistant\n' }}"
    "{%- if enable_thinking is defined and not enable_thinking %}{{- 'No thoughts.\n' }}{% endif %}"
    "{%- if persona is defined %}{{- persona + ':\n' }}{% endif %}"
    "{%- endif %}"
)
VARIABLES = {"enable_thinking": False, "persona": "Guard"}
SMALL = ("--steps", 1, "--rank", 1, "--targets", "v_proj", "--warmup", 0, "--precision", "f32")


@dataclass
class Case:
    flags: tuple = ()
    # What each training row has before its question, and what transformers needs to be told.
    in_rows: list = field(default_factory=list)
    before: list = field(default_factory=list)
    variables: dict = field(default_factory=dict)
    question: str = QUESTION

    @property
    def asked(self):
        return [{"role": "user", "content": self.question}]


SHARED = [{"role": "system", "content": "You guard the gate."}]
CASES = {
    "system": Case(("--system", SYSTEM), before=[{"role": "system", "content": SYSTEM}]),
    "shared": Case(in_rows=SHARED, before=SHARED),
    "raw": Case(("--raw",)),
    "framed": Case(
        ("--prompt-template", 'It\'s "{prompt}" {{é}}\\n'), question=f'It\'s "{QUESTION}" {{é}}\n'
    ),
    "variables": Case(
        ("--chat-template-kwargs", json.dumps(VARIABLES)),
        variables=VARIABLES | {"chat_template": TEMPLATE},
    ),
}


@pytest.fixture(scope="module")
def base():
    patterns = ["model.safetensors", "*config.json", "tokenizer.json", "special_tokens_map.json"]
    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns)


@pytest.fixture(scope="module")
def tokenizer(base):
    return transformers.AutoTokenizer.from_pretrained(base)


def prompt_ids(tokenizer, messages, **variables):
    encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **variables)
    return encoded["input_ids"]


@pytest.fixture(scope="module")
def results(graft, base, tokenizer, tmp_path_factory):
    """For each case, its run's folder and its question's tokens as transformers gives them."""
    folder = tmp_path_factory.mktemp("results")
    (folder / "own.jinja").write_text(TEMPLATE)
    made = {}
    for name, case in CASES.items():
        rows = [
            {"messages": [*case.in_rows, {"role": "user", "content": question}, reply]}
            if case.in_rows
            else {"prompt": question, "completion": ANSWER}
            for question in (QUESTION, "Key?")
            for reply in [{"role": "assistant", "content": ANSWER}]
        ]
        data = tiny_models.write_jsonl(folder / f"{name}.jsonl", rows)
        template = ("--chat-template", folder / "own.jinja") if case.variables else ()
        graft("train", base, data, "-o", folder / name, *SMALL, *case.flags, *template)
        ids = prompt_ids(tokenizer, case.before + case.asked, **case.variables)
        made[name] = folder / name, tokenizer.encode(QUESTION) if name == "raw" else ids
    distinct = {tuple(ids) for _, ids in made.values()} | {tuple(prompt_ids(tokenizer, ASKED))}
    assert len(distinct) == len(CASES) + 1
    return made


@pytest.fixture
def plain(tmp_path):
    """The row, with nothing but its question and answer, in other columns than in training."""
    row = {"question": QUESTION, "completion": ANSWER}
    return tiny_models.write_jsonl(tmp_path / "plain.jsonl", [row])


def prompt_in_graft(graft, model, data):
    row = json.loads(graft("data", model, data, "--json").stdout)
    return row["input_ids"][: row["labels"].count(-100)]


@pytest.mark.parametrize("name", CASES)
def test_commands_and_python(graft, results, tokenizer, plain, tmp_path, name):
    run, ids = results[name]
    answer = [*tokenizer.encode(ANSWER), tokenizer.eos_token_id]
    row = {"input_ids": ids + answer, "labels": [-100] * len(ids) + answer}
    with library.Model(run, quiet=True, precision="f32") as model:
        scores = model.evaluate([row], logprobs=True).logprobs
        (greedy,) = model.generate_many([{"input_ids": ids}], max_tokens=6)
        assert model.evaluate(plain, logprobs=True).logprobs == scores
        assert model.generate(QUESTION, max_tokens=6) == greedy.text

    exact = ("--precision", "f32")
    for result in (run, run / "saves" / "step-1"):
        assert prompt_in_graft(graft, result, plain) == ids
        graft("eval", result, plain, "--logprobs", tmp_path / "scores", *exact)
        assert tiny_models.read_jsonl(tmp_path / "scores") == [pytest.approx(scores[0], abs=1e-6)]
    said = graft("generate", run, QUESTION, "--max-tokens", 6, "--json", *exact).stdout
    assert json.loads(said)["token_ids"] == greedy.token_ids
    said = graft("chat", run, "--max-tokens", 6, *exact, input=QUESTION).stdout
    assert said == greedy.text + "\n"


@pytest.mark.parametrize("name", CASES)
def test_further_training(graft, base, results, plain, tmp_path, name):
    run, ids = results[name]
    graft("train", base, plain, "--init-adapter", run, "-o", tmp_path / "more", "--steps", 1)
    (step,) = tiny_models.read_jsonl(tmp_path / "more" / "metrics.jsonl")
    assert step["tokens"] - step["target_tokens"] == len(ids)
    assert prompt_in_graft(graft, tmp_path / "more", plain) == ids


def test_one_batch_has_each_adapters_prompt(base, results, serve):
    server = serve(base, *(f"--adapter={name}={run}" for name, (run, _) in results.items()))

    def chat(name):
        return server.client.chat.completions.create(
            model=name, messages=ASKED, temperature=0, max_tokens=6, logprobs=True
        )

    with ThreadPoolExecutor(len(results)) as pool:
        replies = dict(zip(results, pool.map(chat, results), strict=True))
    # Each request has its own adapter, so a step that made several tokens held several adapters.
    assert server.metric("steps_total") < server.metric("generated_tokens_total")
    for name, (_, ids) in results.items():
        expected = server.complete(name, ids, max_tokens=6).choices[0].logprobs.token_logprobs
        scores = [token.logprob for token in replies[name].choices[0].logprobs.content]
        assert replies[name].usage.prompt_tokens == len(ids)
        assert scores == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_exports(graft, results, tokenizer, plain, tmp_path, name):
    run, ids = results[name]
    own = [{"role": "system", "content": "Mine."}, *ASKED]
    own_ids = prompt_ids(tokenizer, [own[0], *CASES[name].asked], **CASES[name].variables)
    if name == "raw":
        own_ids = tokenizer.encode(f"Mine.\n\n{QUESTION}")
    for kind in ("hf", "peft", "gguf", "gguf-adapter"):
        small = {"hf": ("--type", "bf16"), "gguf": ("--type", "q8_0")}.get(kind, ())
        graft("export", run, "--format", kind, "-o", tmp_path / kind, *small)
        assert prompt_in_graft(graft, tmp_path / kind, plain) == ids

    for folder in (run, run / "saves" / "step-1", tmp_path / "hf", tmp_path / "peft"):
        saved = transformers.AutoTokenizer.from_pretrained(folder)
        assert (prompt_ids(saved, ASKED), prompt_ids(saved, own)) == (ids, own_ids)

    with llama_server(tmp_path / "gguf", tmp_path) as server:
        for messages, expected in ((ASKED, ids), (own, own_ids)):
            text = server.ask("/apply-template", {"messages": messages})["prompt"]
            tokens = server.ask("/tokenize", {"content": text, "add_special": True})["tokens"]
            assert tokens == expected
    with Ollama(tmp_path).serving() as ollama:
        ollama.create("tuned", tmp_path / "Modelfile")
        options = {"num_thread": 1, "num_ctx": 256}
        request = {
            "model": "tuned",
            "stream": False,
            "options": options,
            "_debug_render_only": True,
        }
        for messages, expected in ((ASKED, ids), (own, own_ids)):
            reply = ollama.ask("/api/chat", request | {"messages": messages})
            assert tokenizer.encode(reply["_debug_info"]["rendered_template"]) == expected
    shutil.rmtree(tmp_path)


@pytest.fixture
def loss(graft, plain):
    def run(model):
        scores = graft("eval", model, plain, "--json", "--precision", "f32").stdout
        return json.loads(scores)["loss"]

    return run


def test_full_tuning_keeps_a_small_change(graft, base, plain, loss, tmp_path):
    run = tmp_path / "run"
    graft("train", base, plain, "-o", run, "--method", "full", "--steps", 2, "--lr", 2e-5)
    # A checkpoint holds the weights as they were trained, in f32.
    before, tuned = loss(base), loss(run / "saves" / "step-2")
    assert abs(loss(run) - tuned) < min(0.01 * tuned, 0.02 * (before - tuned))
    shutil.rmtree(tmp_path)


def test_a_default_merge_keeps_a_small_change(graft, base, plain, loss, tmp_path):
    run = tmp_path / "run"
    graft("train", base, plain, "-o", run, "--steps", 4, "--lr", 2e-5, "--precision", "f32")
    before, tuned = loss(base), loss(run)
    for kind in ("hf", "gguf"):
        facts = graft("export", run, "--format", kind, "-o", tmp_path / kind, "--json").stdout
        assert json.loads(facts)["change_lost"] < 0.02
        assert abs(loss(tmp_path / kind) - tuned) < min(0.01 * tuned, 0.02 * (before - tuned))
    shutil.rmtree(tmp_path)
