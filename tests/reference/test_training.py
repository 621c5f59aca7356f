"""The trainer: update rules, the log, new adapters, dropout, validation and how work is cut."""

import json
import math
import shutil

import pytest
import safetensors.torch
import tiny_models
import tokenizers
import torch
import training_runs as runs
import transformers
from tiny_models import NO_LABEL, random_rows
from training_runs import column, metrics

LENGTHS = (5, 41, 2, 23, 12, 8, 17)


@pytest.fixture
def model(tiny_model):
    return tiny_model("qwen2")


@pytest.fixture
def lora(job, model, tiny_adapter):
    return job(model, random_rows(model, LENGTHS), tiny_adapter(model))


@pytest.fixture
def fresh(job, model):
    return job(model, random_rows(model, LENGTHS))


def targets(rows):
    return sum(label != NO_LABEL for row in rows for label in row["labels"][1:])


def change(after, before):
    return {name: weight - before[name] for name, weight in runs.weights(after).items()}


UPDATE_RULES = {
    "cosine": ("--warmup 0.3", {"warmup": 3}),
    "linear": ("--schedule linear --warmup 2", {"schedule": "linear", "warmup": 2}),
    "constant": ("--schedule constant --warmup 4", {"schedule": "constant", "warmup": 4}),
    "betas": ("--warmup 0 --betas 0.6,0.8", {"betas": (0.6, 0.8)}),
    "decay": ("--warmup 0 --weight-decay 3", {"weight_decay": 3.0}),
    "tight clip": ("--warmup 0 --clip 0.05", {"clip": 0.05}),
    "loose clip": ("--warmup 0 --clip 1000", {"clip": 1000}),
    "no clip": ("--warmup 0 --clip 0", {"clip": 0}),
    "sgd": (
        "--warmup 0 --optimizer sgd --weight-decay 0.5",
        {"optimizer": torch.optim.SGD, "weight_decay": 0.5, "lr": 0.05},
    ),
}


@pytest.mark.parametrize(("flags", "settings"), UPDATE_RULES.values(), ids=UPDATE_RULES)
def test_updates_follow_pytorch(fresh, flags, settings):
    # With the default epsilon, AdamW would blow the rounding of a vanishing gradient up to a step.
    settings = settings if "lr" in settings else settings | {"lr": 2e-3, "eps": 1e-4}
    rates = [
        part for key in ("lr", "eps") if key in settings for part in (f"--{key}", settings[key])
    ]
    order = ("--steps", 7, "--batch-size", 2, "--no-shuffle")
    run = fresh.train("run", "--method", "full", *order, *rates, *flags.split())

    reference = fresh.reference()
    start = runs.weights(reference)
    expected = runs.reference_training(reference, runs.batches(fresh.rows, 2, 7), **settings)
    runs.assert_logs_match(metrics(run), expected)
    runs.assert_tensors_match(change(fresh.open(run), start), change(reference, start), 1e-3)


def test_decay_reaches_both_lora_factors(lora):
    flags = ("--lr", 2e-3, "--eps", 1e-4, "--weight-decay", 3, "--steps", 2, *runs.STEADY)
    run = lora.train("run", *flags)
    reference = lora.reference()
    start = runs.weights(reference)
    settings = {"lr": 2e-3, "eps": 1e-4, "weight_decay": 3.0, "schedule": "constant"}
    runs.reference_training(reference, [lora.rows] * 2, **settings)
    runs.assert_tensors_match(change(lora.open(run), start), change(reference, start), 1e-3)


@pytest.mark.parametrize(("method", "rate"), [("lora", 2e-4), ("full", 2e-5)])
def test_defaults(job, model, method, rate):
    run = job(model, random_rows(model, [3] * (16 * 40 + 5))).train("run", "--method", method)
    log = metrics(run)
    assert column(log, "samples") == [16] * 40 + [5]
    cosine = [rate * (1 + math.cos(math.pi * step / 39)) / 2 for step in range(39)]
    assert column(log, "lr") == pytest.approx([0, rate / 2, *cosine], rel=1e-9)


def test_log_counts_each_step(lora):
    log = metrics(lora.train("run", "--epochs", 2, "--batch-size", 3, "--no-shuffle"))
    steps = runs.batches(lora.rows, 3, 6)
    assert column(log, "step") == [1, 2, 3, 4, 5, 6]
    assert column(log, "samples") == [3, 3, 1, 3, 3, 1]
    assert column(log, "tokens") == [sum(len(row["input_ids"]) for row in rows) for rows in steps]
    assert column(log, "target_tokens") == [targets(rows) for rows in steps]
    assert all(step["seconds"] > 0 and "eval_loss" not in step for step in log)


def test_each_epoch_takes_every_row_once_in_a_new_order(lora):
    def order(seed):
        run = lora.train(f"seed-{seed}", "--epochs", 2, "--batch-size", 1, "--seed", seed)
        lengths = column(metrics(run), "tokens")
        return tuple(lengths[:7]), tuple(lengths[7:])

    epochs = [*order(0), *order(1)]
    assert all(sorted(epoch) == sorted(LENGTHS) for epoch in epochs)
    assert len({*epochs, LENGTHS}) == 5


ALL_LINEAR = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
NEW_ADAPTERS = {
    "default": ("qwen2", "", 16, 2, ALL_LINEAR),
    "gpt2": ("gpt2", "--rank 3", 3, 2, {"c_attn", "c_proj", "c_fc"}),
    "rslora": ("qwen3", "--rank 9 --alpha 5 --rslora", 9, 5 / 3, ALL_LINEAR),
    "targets": ("llama", "--alpha 4 --targets v_proj,down_proj", 16, 0.25, {"v_proj", "down_proj"}),
}


@pytest.mark.filterwarnings("error::UserWarning:peft")
@pytest.mark.parametrize("case", NEW_ADAPTERS.values(), ids=NEW_ADAPTERS)
def test_new_adapter_starts_as_pefts_and_opens_there(job, tiny_model, case):
    family, flags, rank, scale, modules = case
    model = tiny_model(family)
    new = job(model, random_rows(model, LENGTHS))
    run = new.train("run", *runs.GRADIENT_STEP, *flags.split())
    assert isinstance(json.loads((run / "adapter_config.json").read_text())["target_modules"], list)

    adapted = new.open(run)
    layers = {name: layer for name, layer in adapted.named_modules() if hasattr(layer, "lora_A")}
    assert {name.split(".")[-1] for name in layers} == modules
    starts = []
    for layer in layers.values():
        assert (layer.r["default"], layer.scaling["default"]) == (rank, pytest.approx(scale))
        starts.append(layer.lora_A["default"].weight.flatten() * layer.in_features**0.5)
    # B starts at zero, so the first step leaves A as it was drawn: uniform within 1 / sqrt(inputs).
    assert torch.cat(starts).abs().max() <= 1 + 1e-6
    assert torch.cat(starts).std().item() == pytest.approx(3**-0.5, rel=0.05)
    assert len({start[0].item() for start in starts}) == len(starts)

    ours = {name: -b / runs.RATE for name, b in runs.weights(adapted).items() if "lora_B" in name}
    for name in ours:
        adapted.get_parameter(name).data.zero_()
    expected = runs.reference_gradient(adapted, new.rows)
    runs.assert_tensors_match(ours, {name: expected[name] for name in ours})


def test_full_tuning_keeps_updates_too_small_for_the_stored_type(job, tiny_model):
    model = tiny_model("smollm2", dtype=torch.bfloat16)
    full = job(model, random_rows(model, (30, 11)))
    run = full.train("run", "--method", "full", "--steps", 10, *runs.STEADY)
    expected = runs.reference_training(
        full.reference(), [full.rows] * 10, lr=2e-5, schedule="constant"
    )
    runs.assert_logs_match(metrics(run), expected)
    stored = safetensors.torch.load_file(run / "model.safetensors")
    assert stored.keys() == safetensors.torch.load_file(model / "model.safetensors").keys()


@pytest.mark.parametrize(
    ("family", "rate", "ranks", "dtype"),
    [
        ("qwen2", (), 1, torch.float32),
        ("qwen2", (), 2, torch.float32),
        ("smollm2", ("--lr", 2e-4), 1, torch.float16),
        ("qwen2", ("--lr", 0.1), 1, torch.bfloat16),
    ],
)
def test_a_tuned_model_has_the_narrowest_type_that_keeps_it(
    job, tiny_model, family, rate, ranks, dtype
):
    model = tiny_model(family, dtype=torch.bfloat16)
    full = job(model, random_rows(model, (30, 11)))
    flags = ("--method", "full", "--steps", 10, *runs.STEADY, *rate)
    alone = full.train("alone", *flags)
    run = alone if ranks == 1 else full.train("run", *flags, "--ranks", ranks)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(run, dtype="auto")
    assert loaded.dtype == dtype

    models = [tiny_models.load(folder) for folder in (model, alone / "saves" / "step-10", run)]
    before, exact, kept = (
        torch.cat([w.flatten() for w in runs.weights(m).values()]) for m in models
    )
    assert (kept - before) @ (exact - before) >= 0.98 * (exact - before).square().sum()
    losses = [tiny_models.mean_loss(each, full.rows).item() for each in models]
    assert losses[2] == pytest.approx(losses[1], rel=0.01)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_gradient_is_that_of_one_batch_however_it_is_cut(job, model, tiny_adapter, method):
    rows = random_rows(model, (2, 190, 3, 64, 9, 65, 2))
    cut = job(model, rows, tiny_adapter(model) if method == "lora" else None)
    expected = runs.reference_gradient(cut.reference(), rows)
    for tokens, checkpointing in [(1, "off"), (70, "on"), (200, "off"), (4096, "on")]:
        flags = ("--micro-tokens", tokens, "--checkpointing", checkpointing)
        runs.assert_tensors_match(cut.gradient(f"run-{tokens}", *flags), expected)


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize("method", ["--dropout 0.1", "--method full"])
def test_same_bytes_for_any_threads_and_checkpointing(job, tiny_model, method, precision):
    model = tiny_model("llama")
    same = job(model, random_rows(model, (150, 7, 90, 33, 201)))
    flags = (*method.split(), "--precision", precision, "--steps", 3, "--batch-size", 4)
    flags += ("--micro-tokens", 256, "--warmup", 0)
    expected = same.train("one", *flags, "--threads", 1, "--checkpointing", "off")
    for threads, checkpointing in [(2, "off"), (5, "off"), (1, "on")]:
        cut = ("--threads", threads, "--checkpointing", checkpointing)
        runs.assert_same_run(same.train(f"run-{threads}", *flags, *cut), expected)


def test_dropout_follows_the_seed_and_not_the_cut(lora):
    flags = ("--dropout", 0.3, "--no-shuffle")
    whole = lora.gradient("whole", *flags)
    cut = lora.gradient("cut", *flags, "--micro-tokens", 20, "--checkpointing", "on")
    runs.assert_tensors_match(cut, whole)
    assert (
        min(runs.relative_errors(lora.gradient("seed", *flags, "--seed", 1), whole).values()) > 0.1
    )


def test_dropout_changes_each_step_and_is_off_in_validation(lora):
    frozen = ("--optimizer", "sgd", "--lr", 1e-12, "--steps", 3, "--no-shuffle")
    run = lora.train("run", *frozen, "--dropout", 0.3, "--eval-data", lora.data, "--eval-every", 1)
    log = metrics(run)
    plain = tiny_models.mean_loss(lora.reference(), lora.rows).item()
    assert column(log, "eval_loss") == pytest.approx([plain] * 3, abs=1e-5)
    assert len({round(loss, 4) for loss in [plain, *column(log, "loss")]}) == 4
    assert json.loads((run / "adapter_config.json").read_text())["lora_dropout"] == 0.3


def test_dropout_masks_backward_as_it_did_forward(lora):
    """A small step lowers the loss under the same masks by the rate times the squared norm."""
    flags = ("--dropout", 0.5, "--optimizer", "sgd", "--lr", 1e-3, "--clip", 0, "--steps", 1)
    first = lora.train("first", *flags, *runs.STEADY)
    lora.adapter = first
    (before,), (after,) = metrics(first), metrics(lora.train("second", *flags, *runs.STEADY))
    slope = (before["loss"] - after["loss"]) / 1e-3
    assert slope == pytest.approx(before["grad_norm"] * after["grad_norm"], rel=0.01)


def test_dropout_is_as_unbiased_and_as_noisy_as_pefts(job, model, tmp_path):
    """While B is zero the gradient is linear in the masks, so copies of a row average them out."""
    adapter = tiny_models.make_adapter(tmp_path / "adapter", model, lora_dropout=0.25)
    path = adapter / "adapter_model.safetensors"
    tensors = safetensors.torch.load_file(path)
    safetensors.torch.save_file({k: t * ("lora_A" in k) for k, t in tensors.items()}, path)
    copies = job(model, random_rows(model, [12]) * 48, adapter)

    reference = copies.reference()
    exact = runs.reference_gradient(reference, copies.rows[:1])
    torch.manual_seed(0)
    theirs = runs.reference_gradient(reference.train(), copies.rows)
    ours = copies.gradient("run", "--dropout", 0.25)
    noise = [sum(runs.relative_errors(gradient, exact).values()) for gradient in (ours, theirs)]
    assert noise[0] == pytest.approx(noise[1], rel=0.15)


def test_validation_is_of_the_updated_weights_and_leaves_training_alone(lora, tmp_path):
    held_out = random_rows(lora.model, (30, 4, 19), seed=1)
    data = tiny_models.write_jsonl(tmp_path / "held-out.jsonl", held_out)
    flags = ("--lr", 5e-3, "--steps", 5, "--batch-size", 3, *runs.STEADY)
    run = lora.train("run", *flags, "--eval-data", data, "--eval-every", 2)
    losses = {step["step"]: step["eval_loss"] for step in metrics(run) if "eval_loss" in step}
    assert list(losses) == [2, 4, 5]
    expected = tiny_models.mean_loss(lora.open(run), held_out).item()
    assert losses[5] == pytest.approx(expected, abs=1e-5)
    same_weights = runs.result_bytes(run) == runs.result_bytes(lora.train("plain", *flags))
    assert same_weights


def test_held_out_rows_are_never_trained(job, model):
    rows = random_rows(model, range(3, 15))
    split = job(model, rows)
    run = split.train("run", "--eval-fraction", 0.25, "--epochs", 2, "--batch-size", 1)
    log = metrics(run)
    assert [step["step"] for step in log if "eval_loss" in step] == [9, 18]
    held_out = [row for row in rows if len(row["input_ids"]) not in column(log, "tokens")]
    assert len(held_out) == 3
    expected = tiny_models.mean_loss(split.open(run), held_out).item()
    assert log[-1]["eval_loss"] == pytest.approx(expected, abs=1e-5)


@pytest.fixture
def chat_model(tiny_model):
    """Its padding token is its end token, and its template has no generation block."""
    return tiny_model("qwen2", tokenizer=True)


def labelled(model, prompt, answer):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    core = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    head, tail = (core.encode(text, add_special_tokens=False).ids for text in (prompt, answer))
    assert tail[-1] == tokenizer.eos_token_id == tokenizer.pad_token_id
    return {"input_ids": head + tail, "labels": [NO_LABEL] * len(head) + tail}


def asked(question):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def assert_first_step_trained(run, model, sequences, rows):
    step = metrics(run)[0]
    assert (step["samples"], step["target_tokens"]) == (rows, targets(sequences))
    expected = tiny_models.mean_loss(tiny_models.load(model), sequences).item()
    assert step["loss"] == pytest.approx(expected, abs=1e-5)


def test_answers_are_trained_through_their_end_token(job, chat_model):
    pairs = {"what is the question": "it answers", "say it": "no"}
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in pairs.items()]
    sequences = [labelled(chat_model, asked(q), a + "<|im_end|>") for q, a in pairs.items()]
    assert_first_step_trained(job(chat_model, rows).train("run"), chat_model, sequences, 2)


def test_row_of_several_sequences_stays_in_one_step(job, chat_model, tmp_path):
    template = tmp_path / "forgetful.jinja"
    past_turns_lose_reasoning = "message.content if loop.last else message.content.split('|')[-1]"
    template.write_text(
        tiny_models.CHAT_TEMPLATE.replace("message.content", past_turns_lose_reasoning)
    )
    turns = zip(["user", "assistant"] * 2, ["one", "think|yes", "two", "again|no"], strict=True)
    row = {"messages": [{"role": role, "content": content} for role, content in turns]}
    flags = ("--chat-template", template, "--batch-size", 1, "--micro-tokens", 1)
    run = job(chat_model, [row]).train("run", *flags)
    sequences = [
        labelled(chat_model, asked("one"), "think|yes<|im_end|>"),
        labelled(chat_model, asked("one") + "yes<|im_end|>\n" + asked("two"), "again|no<|im_end|>"),
    ]
    assert len(metrics(run)) == 1
    assert_first_step_trained(run, chat_model, sequences, 1)
    assert transformers.AutoTokenizer.from_pretrained(run).chat_template == template.read_text()


def test_one_begin_token_in_training_and_in_generation(graft, job, chat_model, tmp_path):
    model = shutil.copytree(chat_model, tmp_path / "model")
    tokenizer = tiny_models.make_tokenizer()
    tokenizer.bos_token = "<|endoftext|>"
    tokenizer.chat_template = "{{ bos_token }}" + tiny_models.CHAT_TEMPLATE
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    tokenizer.save_pretrained(model)
    assert tokenizer("a")["input_ids"][0] == 0

    run = job(model, [{"prompt": "say it", "completion": "no"}]).train("run")
    sequence = labelled(model, "<|endoftext|>" + asked("say it"), "no<|im_end|>")
    assert_first_step_trained(run, model, [sequence], 1)

    flags = ("--max-tokens", 12, "--precision", "f32", "--json")
    answer = json.loads(graft("generate", model, "say it", *flags).stdout)
    prompt = sequence["input_ids"][: sequence["labels"].count(NO_LABEL)]
    assert answer["token_ids"] == tiny_models.greedy(tiny_models.load(model), prompt, 12)


def test_prompt_that_fills_the_length_is_dropped_and_counted(job, chat_model):
    long = {"prompt": "z" * 80, "completion": "no"}
    mixed = job(chat_model, [long, {"prompt": "say it", "completion": "no"}, long, long])
    process = mixed.run("run", "--max-length", 64)
    assert "dropped" in process.stderr and "3 " in process.stderr
    sequence = labelled(chat_model, asked("say it"), "no<|im_end|>")
    assert_first_step_trained(mixed.folder / "run", chat_model, [sequence], 1)

    assert (
        "--max-length" in job(chat_model, [long]).run("none", "--max-length", 64, status=2).stderr
    )
    assert not (mixed.folder / "none").exists()
