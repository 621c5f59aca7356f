"""The training verbs, against PyTorch and PEFT."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import tiny_models
import torch
import training_runs as runs
import transformers
from tiny_models import EXPERT_FAMILIES, FAMILIES, random_rows

CHATS = [{"prompt": f"what is {n}?", "completion": "the answer " * (n + 1)} for n in range(6)]
# More tokens than any one micro-batch takes.
MANY = (200, 250, 31, 240) * 4


@pytest.fixture
def api(build_dir, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(build_dir / "python"))
    return importlib.import_module("graft")


@pytest.fixture
def folder(tiny_model):
    return tiny_model("qwen3", tokenizer=True)


@pytest.fixture
def model(api, folder):
    with api.Model(folder, precision="f32", quiet=True) as opened:
        yield opened


def tangled(logprobs):
    """Not linear, and each row's gradient depends on all the others."""
    means = torch.stack([row.mean() for row in logprobs])
    return -torch.nn.functional.logsigmoid(means - means.roll(1)).mean() + logprobs[0].exp().sum()


def with_autograd(loss):
    def fn(logprobs):
        tensors = [torch.tensor(row, requires_grad=True) for row in logprobs]
        value = loss(tensors)
        return value.item(), torch.autograd.grad(value, tensors)

    return fn


def taken_gradient(policy, model, adapter, path):
    """Found from one large step of SGD."""
    norm = policy.optim_step(lr=runs.RATE, optimizer="sgd", clip=0).grad_norm
    policy.save(path)
    before, after = (runs.weights(tiny_models.load(model, own)) for own in (adapter, path))
    gradient = {name: (before[name] - after[name]) / runs.RATE for name in before}
    assert norm == pytest.approx(runs.norm(gradient), rel=1e-4)
    return gradient


def expected_gradient(model, adapter, rows, loss):
    reference = tiny_models.load(model, adapter)
    value = loss(tiny_models.log_probabilities(reference, rows))
    value.backward()
    return value.item(), {
        name: (torch.zeros_like(weight) if weight.grad is None else weight.grad).double()
        for name, weight in runs.trained(reference).items()
    }


def cross_entropy(logprobs):
    return -torch.cat(logprobs).mean()


@pytest.mark.parametrize(
    ("family", "lengths", "config"),
    [
        ("qwen3", (7, 131, 2, 70), {}),
        ("qwen3", MANY, {}),
        ("gemma2", (7, 40, 2), {}),
        ("qwen3_moe", (7, 40, 2), {"experts": True}),
        ("llama", (7, 40, 2), {"target_modules": ("embed_tokens", "q_proj", "lm_head")}),
        ("llama", (7, 40, 2), {"modules_to_save": ("norm",), "target_modules": ("v_proj",)}),
    ],
)
def test_a_custom_loss_gives_pytorchs_gradient(
    api, tiny_model, tiny_adapter, tmp_path, family, lengths, config
):
    base = tiny_model(family)
    adapter, rows = tiny_adapter(base, **config), random_rows(base, lengths)
    policy = api.Model(base, precision="f32").load_adapter(adapter)
    threads = []

    def loss(logprobs):
        threads.append(threading.current_thread())
        return with_autograd(tangled)(logprobs)

    scores = policy.logprobs(rows)
    result = policy.forward_backward(rows, loss=loss)
    assert threads == [threading.current_thread()]
    for logprobs in (scores, result.logprobs):
        actual = [torch.tensor(row) for row in logprobs]
        runs.assert_log_probabilities_match(actual, tiny_models.load(base, adapter), rows)
    value, expected = expected_gradient(base, adapter, rows, tangled)
    assert result.loss == pytest.approx(value, abs=1e-4)
    runs.assert_tensors_match(taken_gradient(policy, base, adapter, tmp_path / "a"), expected)


def check_three_adapters(api, base, tiny_adapter, tmp_path, *, experts, **options):
    model = api.Model(base, precision="f32", **options)
    adapters = [tiny_adapter(base, r=r, seed=r, experts=experts and r != 8) for r in (2, 8, 5)]
    rows = [random_rows(base, (9 + n, 30, 2), seed=n) for n in range(3)]
    losses = [cross_entropy, tangled, cross_entropy]
    policies = [model.load_adapter(adapter) for adapter in adapters]
    results = model.forward_backward(
        dict(zip(policies, rows, strict=True)),
        loss=dict(zip(policies, (None, with_autograd(tangled), None), strict=True)),
    )
    for n, policy in enumerate(policies):
        value, expected = expected_gradient(base, adapters[n], rows[n], losses[n])
        assert results[policy].loss == pytest.approx(value, abs=1e-4)
        actual = taken_gradient(policy, base, adapters[n], tmp_path / str(n))
        runs.assert_tensors_match(actual, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_three_adapters_in_a_micro_batch_each_train_as_alone(
    api, tiny_model, tiny_adapter, tmp_path, family
):
    experts = family in EXPERT_FAMILIES
    check_three_adapters(api, tiny_model(family), tiny_adapter, tmp_path, experts=experts)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5"])
def test_three_adapters_on_a_gpu(build_dir, gpu, tiny_model, tmp_path, family):
    # The emulated driver must be there when a process starts.
    script = f"""
import graft, pathlib, test_policy, tiny_models
place = pathlib.Path({str(tmp_path)!r})
def adapter(base, **config):
    return tiny_models.make_adapter(place / f"start-{{config['r']}}", base, **config)
base = pathlib.Path({str(tiny_model(family))!r})
test_policy.check_three_adapters(graft, base, adapter, place, experts=True, device={gpu[1]!r})
"""
    path = f"{build_dir / 'python'}:{Path(__file__).parent}"
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": path}, check=True
    )


def test_the_verbs_give_the_commands_bytes(api, job, folder, model, tmp_path):
    flags = ("--steps", 4, "--batch-size", 2, "--no-shuffle", "--rank", 4, "--lr", 0.01)
    run = job(folder, CHATS).train("run", *flags, *runs.STEADY)
    policy = model.new_adapter(rank=4)
    for rows, logged in zip(runs.batches(CHATS, 2, 4), runs.metrics(run), strict=True):
        assert policy.forward_backward(rows).loss == pytest.approx(logged["loss"])
        assert policy.optim_step(lr=0.01).grad_norm == pytest.approx(logged["grad_norm"])
    policy.save(tmp_path / "own")
    assert runs.result_bytes(tmp_path / "own") == runs.result_bytes(run)
    assert api.Model(tmp_path / "own", precision="f32").evaluate(CHATS) == policy.evaluate(CHATS)


def test_calls_add_up_their_gradients(model, folder, tiny_adapter, tmp_path):
    adapter, rows = tiny_adapter(folder), random_rows(folder)
    policy = model.load_adapter(adapter)
    policy.forward_backward(rows[:2])
    policy.sample(["what is 1?"], max_tokens=3)
    with pytest.raises(ZeroDivisionError):
        policy.forward_backward(rows, loss=lambda _: 1 / 0)
    policy.forward_backward(rows[2:])
    _, expected = expected_gradient(
        folder, adapter, rows, lambda own: cross_entropy(own[:2]) + cross_entropy(own[2:])
    )
    runs.assert_tensors_match(taken_gradient(policy, folder, adapter, tmp_path / "a"), expected)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_samples_come_from_the_new_weights_under_a_warm_prefix_cache(
    api, tiny_model, tiny_adapter, tmp_path, family
):
    base = tiny_model(family, tokenizer=True)
    policy = api.Model(base, precision="f32").load_adapter(tiny_adapter(base))
    # Several pages of the KV cache.
    prompts = ["the user asks a question " * 30, "what is 1?"]
    earlier = None
    for step in range(2):
        groups = policy.sample(prompts, n=3, max_tokens=5, seed=step)
        samples = [sample for group in groups for sample in group]
        assert [len(group) for group in groups] == [3, 3] and len(samples[0].prompt_ids) > 128
        policy.save(tmp_path / str(step))
        rows = [
            {
                "input_ids": s.prompt_ids + s.token_ids,
                "labels": [-100] * len(s.prompt_ids) + s.token_ids,
            }
            for s in samples
        ]
        now = tiny_models.load(base, tmp_path / str(step))
        runs.assert_log_probabilities_match([torch.tensor(s.logprobs) for s in samples], now, rows)
        if earlier:
            stale = tiny_models.log_probabilities(earlier, rows)[0].detach().numpy()
            assert np.abs(stale - samples[0].logprobs).max() > 0.01
        earlier = now
        result = policy.forward_backward(samples)
        for row, sample in zip(result.logprobs, samples, strict=True):
            np.testing.assert_allclose(row, sample.logprobs, atol=1e-4)
        policy.optim_step(lr=0.05)


def test_each_call_draws_anew_unless_it_has_a_seed(model):
    policy = model.new_adapter()

    def draws(**options):
        return [s.token_ids for s in policy.sample(["hi"], n=4, max_tokens=8, **options)[0]]

    assert draws() != draws()
    first, second = (model.new_adapter().sample(["hi"], max_tokens=16)[0][0] for _ in range(2))
    assert first.token_ids != second.token_ids
    assert draws(seed=0) == draws(seed=0) != draws(seed=1)
    assert len(set(map(tuple, draws()))) == 4


def test_rewards_alone_teach_a_model(model):
    policy = model.new_adapter(rank=8, targets=["all-linear", "lm_head"])
    means = []
    for step in range(20):
        (samples,) = policy.sample(["hi"], n=32, max_tokens=4, seed=step)
        rewards = np.array([np.mean(np.array(s.token_ids) % 4 == 3) for s in samples])
        advantages = rewards - rewards.mean()

        def reinforce(logprobs, advantages=advantages):
            pairs = list(zip(advantages, logprobs, strict=True))
            return -sum(a * row.sum() for a, row in pairs), [
                np.full_like(row, -a) for a, row in pairs
            ]

        policy.forward_backward(samples, loss=reinforce)
        policy.optim_step(lr=0.02)
        means.append(rewards.mean())
    assert means[0] < 0.5 and means[-1] > 0.8


def test_a_row_without_trained_tokens_keeps_its_place(api, model):
    rows = [{"input_ids": [1, 2, 3], "labels": labels} for labels in ([-100] * 3, [-100, 2, 3]) * 2]
    with pytest.warns(api.GraftWarning):
        result = model.new_adapter().forward_backward(rows)
    assert [len(row) for row in result.logprobs] == [0, 2, 0, 2]


def test_a_saved_adapter_knows_its_base_and_its_prompt(api, folder, tmp_path):
    policy = api.Model(folder, system="be brief").new_adapter()
    policy.forward_backward(CHATS)
    policy.optim_step(lr=0.05)
    for _ in range(2):
        policy.save(tmp_path / "own")
    assert api.Model(tmp_path / "own").evaluate(CHATS) == policy.evaluate(CHATS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "own")
    chat = [{"role": "user", "content": "hi"}]
    assert "be brief" in tokenizer.apply_chat_template(chat, tokenize=False)


def briefly(*turns):
    roles = ("system", "user", "assistant")
    return [{"role": r, "content": c} for r, c in zip(roles, ("be brief", *turns), strict=False)]


@pytest.mark.parametrize("source", ["rows", "samples", "another's samples"])
def test_a_saved_adapter_keeps_the_system_message_that_it_learnt_under(model, tmp_path, source):
    policy = model.new_adapter()
    if source == "rows":
        policy.forward_backward([{"messages": briefly("hi", "the answer")}])
    else:
        sampler = policy if source == "samples" else model.new_adapter()
        policy.forward_backward(sampler.sample([briefly("hi"), briefly("why?")], max_tokens=2))
    policy.sample(["just to see"], max_tokens=2)
    policy.optim_step()
    policy.save(tmp_path / "own")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "own")
    chat = [{"role": "user", "content": "hi"}]
    assert "be brief" in tokenizer.apply_chat_template(chat, tokenize=False)


@pytest.mark.parametrize("options", [{"raw": True}, {"prompt_template": "what is {n}?"}])
def test_a_saved_adapter_is_prompted_as_its_samples_were(api, model, tmp_path, options):
    policy = model.new_adapter()
    row = {"prompt" if "raw" in options else "n": "1"}
    [samples] = policy.sample([row], **options, max_tokens=2, seed=0)
    policy.forward_backward(samples)
    policy.optim_step()
    policy.save(tmp_path / "own")

    def scores(runner, prompt):
        return runner.generate_many([prompt], max_tokens=4, logprobs=True)[0].logprobs

    expected = pytest.approx(scores(policy, {"input_ids": samples[0].prompt_ids}), abs=1e-4)
    assert scores(api.Model(tmp_path / "own", precision="f32", quiet=True), row) == expected
    assert scores(policy, "1") != expected


def test_samples_are_rows_in_any_container_and_are_announced_once(api, folder, capsys):
    with api.Model(folder, precision="f32").new_adapter() as policy:
        groups = policy.sample(iter(["hi", "why?"]), n=np.int64(2), max_tokens=3, seed=0)
        flat = [sample for group in groups for sample in group]
        for rows, count in ((groups, 4), (iter(flat), 4), (flat[0], 1)):
            found = policy.forward_backward(rows).logprobs
            for row, sample in zip(found, flat[:count], strict=True):
                np.testing.assert_allclose(row, sample.logprobs, atol=1e-4)
    assert capsys.readouterr().err.count("rows: ") == 1
    with pytest.raises(api.InputError, match="adapter is closed"):
        policy.optim_step()


def test_logprobs_that_are_not_numbers_are_refused(api, folder, tmp_path):
    damaged = tiny_models.load(folder)
    damaged.model.norm.weight.data[0] = torch.nan
    damaged.save_pretrained(tmp_path / "damaged")
    policy = api.Model(tmp_path / "damaged", precision="f32").new_adapter()
    with pytest.raises(api.Error, match="not numbers"):
        policy.logprobs(random_rows(folder))


def test_misuse_is_named(api, model, folder, tiny_adapter, job):
    policy = model.new_adapter()
    run = job(folder, CHATS).train("run", "--steps", 2, "--save-every", 1)
    checkpoint = min((run / "saves").iterdir())
    closed = model.new_adapter()
    closed.close()

    def with_loss(loss):
        return lambda: policy.forward_backward(CHATS, loss=loss)

    refusals = {
        "call forward_backward first": policy.optim_step,
        "^rank": lambda: model.new_adapter(rank=0),
        "^lr": lambda: policy.optim_step(lr=-1),
        'no effect with optimizer="sgd"': lambda: policy.optim_step(optimizer="sgd", eps=1),
        "two things": with_loss(lambda _: 1.0),
        "for 1 rows, not 6": with_loss(lambda rows: (0, rows[:1])),
        "row 1 a gradient of the shape": with_loss(lambda rows: (0, [row[1:] for row in rows])),
        "not finite": with_loss(lambda rows: (0, [row * np.nan for row in rows])),
        "cannot call the model": with_loss(lambda _: policy.logprobs(CHATS)),
        "must be a function": with_loss(0),
        "the same adapters": lambda: model.forward_backward({policy: CHATS}, loss={}),
        "cannot take skip_bad_rows": lambda: policy.sample(["hi"], skip_bad_rows=True),
        "a run's checkpoints": lambda: policy.save(checkpoint),
        "run's checkpoints": lambda: policy.save(f"{checkpoint}/"),
        "among a run's": lambda: policy.save(checkpoint / "inside" / "it"),
        "list of prompts": lambda: policy.sample(briefly("hi")),
        "not of messages": lambda: policy.generate_many(briefly("hi")),
        "n must be": lambda: policy.sample(["hi"], n=0),
        "row 2": lambda: policy.logprobs([CHATS[0], {"prompt": "only"}]),
        "choose another folder": lambda: policy.save(run),
        "another folder": lambda: policy.save(folder),
        "has an adapter already": api.Model(folder, tiny_adapter(folder)).new_adapter,
        "this model's adapters": lambda: api.Model(folder).forward_backward({policy: CHATS}),
        "adapter is closed": lambda: closed.logprobs(CHATS),
    }
    for words, call in refusals.items():
        with pytest.raises(api.InputError, match=words):
            call()
    assert policy.forward_backward(CHATS).loss > 0
    model.close()
    with pytest.raises(api.InputError, match="model is closed"):
        policy.optim_step()


@pytest.mark.parametrize("start", ["lora", "full", "saved modules"])
def test_the_reports_samples_load_nothing_again(api, folder, tiny_adapter, tmp_path, page, start):
    base, output = shutil.copytree(folder, tmp_path / "base"), tmp_path / "run"
    adapter = tiny_adapter(folder, modules_to_save=("norm",)) if start == "saved modules" else None

    def hide_the_weights(_):
        base.rename(tmp_path / "hidden")
        for path in output.glob("*model.safetensors"):
            path.rename(tmp_path / path.name)

    method = "full" if start == "full" else "lora"
    options = {"steps": 1, "lr": 0.05, "warmup": 0, "precision": "f32", "init_adapter": adapter}
    api.train(
        base, CHATS, output, method=method, report_samples=1, on_step=hide_the_weights, **options
    )
    page.goto((output / "report.html").as_uri())
    prompt, _, before, after = page.locator("td").all_text_contents()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tiny_models.greedy(tiny_models.load(folder, adapter), tokenizer.encode(prompt), 12)
    text = tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\ufffd").replace("\0", "")
    assert before.startswith(text) and after != before


def test_every_caller_has_stops_penalties_grammars_and_logprobs(graft, model, folder):
    (plain,) = model.generate_many(["what is 1?"], max_tokens=40, logprobs=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "what is 1?"}]
    prompt = tokenizer.encode(
        tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    )
    row = {"input_ids": prompt + plain.token_ids, "labels": [-100] * len(prompt) + plain.token_ids}
    reference = tiny_models.load(folder)
    runs.assert_log_probabilities_match([torch.tensor(plain.logprobs)], reference, [row])

    stop = next(letter for letter in plain.text[3:] if letter.isascii() and letter.isprintable())
    assert model.generate(chat, max_tokens=40, stop=[stop]) == plain.text.partition(stop)[0]

    (varied,) = model.generate_many(["what is 1?"], max_tokens=40, repetition_penalty=5)
    expected = reference.generate(
        torch.tensor([prompt]), max_new_tokens=40, do_sample=False, repetition_penalty=5.0
    )
    assert varied.token_ids == expected[0, len(prompt) :].tolist()[: len(varied.token_ids)]
    assert varied.token_ids != plain.token_ids

    schema = {"enum": ["yes", "no"]}
    (samples,) = model.new_adapter().sample(["hi"], n=8, json_schema=schema, seed=0)
    assert {json.loads(sample.text) for sample in samples} <= {"yes", "no"}
    answer = graft("generate", folder, "hi", "--json-schema", json.dumps(schema)).stdout
    assert json.loads(answer) in schema["enum"]
