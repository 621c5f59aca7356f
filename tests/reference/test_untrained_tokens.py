"""LoRA on a base model that never learnt the token that ends a turn."""

import json

import pytest
import safetensors.torch
import tiny_models
import torch
import training_runs as runs
import transformers
from edited_models import edited, load
from exports import make_adapter, scores_in_llama_cpp
from huggingface_hub import snapshot_download
from llama_cpp_programs import quantize
from servers import assert_greedy
from sharded_runs import CHANGE_TOLERANCE, assert_figures_match, result

END = "<|im_end|>"
MARKER = "<tool_call>"
NOTICE = "never learnt to write"
ANSWERS = {"one": "a", "two": "a", "three": "a", "four": "a"}
QUICK = ("--threads", 1, "--report-samples", 0)
FEW_STEPS = (*QUICK, *runs.STEADY, "--steps", 3)
each_head = pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def conversations(answers):
    return [{"messages": chat(*pair)} for pair in answers.items()]


def noise_like(rows):
    """Each row's length is about that of a tiny model's own."""
    return (
        torch.randn(rows.shape, generator=torch.Generator().manual_seed(1)) / rows.shape[1] ** 0.5
    )


def twins(distance):
    """As in real models, the tokens lie near the spare rows, which end the head."""

    def change(head, ids):
        head[-3:] = head[-1].clone()
        head[ids] = head[-1] + distance * noise_like(head[ids])

    return change


def zeros(head, ids):
    head[ids] = 0


def means(head, ids):
    head[ids] = head.mean(0)


NEAR_TWINS = twins(0.02)


@pytest.fixture
def base(job, source, tmp_path):
    """Makes a Job on a model whose rows for `tokens` are changed."""

    def make(change=NEAR_TWINS, tokens=(END, MARKER), tied=False, answers=ANSWERS):
        original = source("qwen2", tie_word_embeddings=tied).folder
        tokenizer = transformers.AutoTokenizer.from_pretrained(original)

        def edit(tensors):
            head = tensors["model.embed_tokens.weight" if tied else "lm_head.weight"]
            change(head, tokenizer.convert_tokens_to_ids(list(tokens)))
            return tensors

        made = job(edited(original, tmp_path / "base", edit), conversations(answers))
        made.tokenizer = tokenizer
        return made

    return make


def token_rows(job):
    """The job's conversations as transformers encodes them, trained up to the end of the turn."""
    rows = []
    for row in job.rows:
        messages = row["messages"]
        prompt = job.tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)
        prompt = prompt["input_ids"]
        answer = job.tokenizer.encode(messages[1]["content"] + END)
        labels = [tiny_models.NO_LABEL] * len(prompt) + answer
        rows.append({"input_ids": prompt + answer, "labels": labels})
    return rows


def changed_ids(run):
    """The rows of the head that the run's adapter changes."""
    tensors = safetensors.torch.load_file(run / "adapter_model.safetensors")
    a, b = (tensors.get(f"base_model.model.lm_head.lora_{x}.weight") for x in "AB")
    return set() if a is None else set((b @ a).any(1).nonzero().flatten().tolist())


def changed_tokens(job, run):
    return set(job.tokenizer.convert_ids_to_tokens(list(changed_ids(run))))


@each_head
def test_default_flags_learn_to_stop(base, graft, tied):
    job = base(twins(0), tied=tied)
    log = job.run("run", *QUICK, "--steps", 150).stderr
    run = job.folder / "run"
    assert f"{NOTICE} {END}, so its row" in log
    assert changed_tokens(job, run) == {END}
    reference, rows = job.open(run), token_rows(job)
    # With the head frozen, each of its four twins would be as likely as the end token.
    assert all(row[-1].exp() > 0.5 for row in tiny_models.log_probabilities(reference, rows))
    job.adapter = run
    runs.assert_log_probabilities_match(job.log_probabilities(), reference, rows)
    answer = graft("generate", job.model, "one", "--adapter", run, "--precision", "f32")
    assert answer.stdout.strip() == "a"


def test_steps_match_pytorch_with_b_frozen(base):
    job = base(tied=True)
    start = job.train("start", *QUICK, "--steps", 1, "--lr", 0)
    process = job.run("run", *FEW_STEPS, "--weight-decay", 0.5)
    reference = job.open(start)
    reference.get_output_embeddings().lora_B.requires_grad_(False)
    count = sum(weight.numel() for weight in runs.trained(reference).values())
    assert f"Training {count} parameters" in process.stderr
    rows = reference.get_output_embeddings().lora_A.default.weight

    def optimizer(groups, lr):
        groups[0]["params"] = [weight for weight in groups[0]["params"] if weight is not rows]
        own = {"params": [rows], "lr": 64 * lr, "weight_decay": 0}
        return torch.optim.AdamW([*groups, own], lr=lr)

    settings = {"lr": 2e-4, "schedule": "constant", "weight_decay": 0.5, "optimizer": optimizer}
    expected = runs.reference_training(reference, [token_rows(job)] * 3, **settings)
    runs.assert_logs_match(runs.metrics(job.folder / "run"), expected)
    before, after = (
        result(run)["base_model.model.lm_head.lora_B.weight"] for run in (start, job.folder / "run")
    )
    assert torch.equal(before, after)
    # Some readers know only one rank and one alpha.
    config = json.loads((start / "adapter_config.json").read_text())
    assert config["rank_pattern"] == config["alpha_pattern"] == {}


@pytest.mark.parametrize(
    ("change", "tokens", "answer", "expected"),
    [
        (zeros, [END], "a", {END}),
        (means, [END], "a", {END}),
        (NEAR_TWINS, [END, MARKER], f"{MARKER}a", {END, MARKER}),
        (NEAR_TWINS, ["<|im_start|>", MARKER], "a", set()),
        (NEAR_TWINS, ["a"], "a", set()),
        (twins(0.15), [END], "a", set()),
    ],
    ids=["zero", "mean", "marker", "only in prompts", "plain token", "learnt a little"],
)
def test_which_rows_are_trained(base, change, tokens, answer, expected):
    job = base(change, tokens, answers={f"one {MARKER}": answer})
    log = job.run("run", *FEW_STEPS).stderr
    assert changed_tokens(job, job.folder / "run") == expected
    assert (NOTICE in log) == bool(expected)


def test_rows_of_token_ids(base):
    job = base()
    run = job.on_rows("ids", token_rows(job)).train("run", *FEW_STEPS)
    assert changed_tokens(job, run) == {END}


def test_large_data_is_sampled_from_every_kind_of_row(base):
    job = base()
    end, marker = job.tokenizer.convert_tokens_to_ids([END, MARKER])
    large = job.on_rows("large", [{"input_ids": [5, end]}, {"input_ids": [5, marker]}] * 30_000)
    assert changed_tokens(job, large.train("run", *FEW_STEPS)) == {END, MARKER}


def test_named_targets(base):
    job = base()
    assert changed_tokens(job, job.train("q", *FEW_STEPS, "--targets", "q_proj")) == {END}
    log = job.run("head", *FEW_STEPS, "--targets", "q_proj,lm_head").stderr
    assert NOTICE not in log
    assert len(changed_ids(job.folder / "head")) == tiny_models.vocabulary(job.model)


def test_resuming_gives_the_same_bytes(base):
    job = base()
    flags = (*QUICK, *runs.STEADY, "--weight-decay", 0.1, "--dropout", 0.1)
    job.train("run", *flags, "--steps", 2)
    resumed = job.train("run", *flags, "--steps", 4, "--resume")
    runs.assert_same_run(resumed, job.train("straight", *flags, "--steps", 4))
    assert changed_tokens(job, resumed) == {END}


@pytest.mark.parametrize("rank", [1, 3])
def test_a_starting_adapter_gains_the_rows_that_it_lacks(base, rank):
    job = base()
    job.adapter = make_adapter(job.folder / "plain", job.model, r=rank, use_rslora=True)
    first = job.train("first", *FEW_STEPS)
    assert changed_tokens(job, first) == {END}

    job.adapter = first
    calls = job.on_rows("calls", conversations({"one": f"{MARKER}a"}))
    calls.tokenizer = job.tokenizer
    process = calls.run("run", *FEW_STEPS)
    assert f"{NOTICE} {MARKER}, so" in process.stderr
    assert changed_tokens(job, calls.folder / "run") == {END, MARKER}
    loss = tiny_models.mean_loss(calls.reference(), token_rows(calls)).item()
    assert runs.metrics(calls.folder / "run")[0]["loss"] == pytest.approx(loss, abs=1e-4)


@pytest.mark.parametrize(
    "layout", ["--ranks 3", "--ranks 4 --tensor-parallel 2 --pipeline-parallel 2"]
)
def test_ranks_train_what_one_process_does(base, layout):
    job = base(tied=True)
    flags = (*FEW_STEPS, "--optimizer", "sgd", "--lr", 0.01, "--weight-decay", 0.1)
    alone, ranks = job.train("alone", *flags), job.train("ranks", *flags, *layout.split())
    assert changed_tokens(job, ranks) == {END}
    assert_figures_match(ranks, alone)
    runs.assert_tensors_match(result(ranks), result(alone), CHANGE_TOLERANCE)


def test_a_gpu_trains_what_the_cpu_does(base, gpu):
    job = base()
    flags = (*FEW_STEPS, "--optimizer", "sgd", "--lr", 0.01)
    on_gpu = job.train("gpu", *flags, *gpu)
    assert changed_tokens(job, on_gpu) == {END}
    runs.assert_tensors_match(result(on_gpu), result(job.train("cpu", *flags)), CHANGE_TOLERANCE)


def test_a_server_takes_the_rows_unasked(base, serve):
    job = base(tied=True)
    waiting = serve(job.model)
    run = job.train("run", *FEW_STEPS, "--publish", waiting.url)
    assert changed_tokens(job, run) == {END}
    prompt = token_rows(job)[0]["input_ids"][:-1]
    for served in (waiting, serve(job.model, f"--adapter=run={run}")):
        assert_greedy(job.open(run), prompt, served.complete("run", prompt).choices[0])


@each_head
def test_exports_give_pefts_model(base, export, tied):
    job = base(tied=tied)
    run = job.train("run", *FEW_STEPS)
    reference, rows = job.open(run), token_rows(job)
    merged = load(export(job.model, "hf", adapter=run).output)
    runs.assert_log_probabilities_match(
        tiny_models.log_probabilities(merged, rows), reference, rows
    )

    files = [(export(job.model, "gguf", "--type", "f32", adapter=run).output, None)]
    if tied:
        refusal = export(job.model, "gguf-adapter", adapter=run, status=2).stderr
        assert "--format gguf" in refusal and "--targets" not in refusal
    else:
        adapter = export(job.model, "gguf-adapter", adapter=run).output
        files.append((export(job.model, "gguf", "--type", "f32").output, adapter))
        job.adapter = adapter
        assert changed_tokens(job, job.train("again", *FEW_STEPS)) == {END}
    for model, adapter in files:
        actual, expected = scores_in_llama_cpp(model, adapter, reference, job.folder)
        torch.testing.assert_close(actual, expected, rtol=0, atol=5e-3)
        # The end token need not be among llama.cpp's likeliest.
        job.model, job.adapter = model, adapter
        runs.assert_log_probabilities_match(job.log_probabilities(), reference, rows)


@pytest.mark.parametrize("kind", ["q8_0", "q4_0"])
def test_a_quantised_head(base, export, kind):
    job = base(twins(0.05), tied=True)
    whole = export(job.model, "gguf", "--type", "f32").output
    flags = ("--pure", "--token-embedding-type", kind)
    job.model = quantize(whole, job.folder / "quantised.gguf", kind, *flags)
    assert changed_tokens(job, job.train("run", *FEW_STEPS)) == {END}


@pytest.mark.parametrize(("name", "expected"), [("135M", {2}), ("135M-Instruct", set())])
def test_real_models(job, tmp_path, name, expected):
    patterns = ["model.safetensors", "*config.json", "tokenizer.json", "special_tokens_map.json"]
    model = snapshot_download(f"HuggingFaceTB/SmolLM2-{name}", allow_patterns=patterns)
    template = tmp_path / "chatml.jinja"
    template.write_text(tiny_models.CHAT_TEMPLATE)
    flags = (*QUICK, *runs.STEADY, "--steps", 1, "--chat-template", template)
    assert changed_ids(job(model, conversations({"Hi": "Hi"})).train("run", *flags)) == expected


def test_many_tokens_are_all_trained_or_refused(job, tiny_model, tmp_path):
    def edit(tensors):
        tensors["lm_head.weight"][-1100:] = 0
        return tensors

    original = tiny_model("mistral", tokenizer=True, vocab_size=2000)
    model = edited(original, tmp_path / "base", edit)
    rows = [{"input_ids": [5, *range(first, first + 100)]} for first in range(900, 2000, 100)]
    run = job(model, rows[-1:]).train("run", *FEW_STEPS)
    assert changed_ids(run) == set(range(1900, 2000))
    assert "--method full" in job(model, rows).run("more", *FEW_STEPS, status=2).stderr
