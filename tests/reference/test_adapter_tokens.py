"""Adapters that replace single tokens' rows or resize the vocabulary, against PEFT."""

import json
import warnings

import peft
import pytest
import servers
import tiny_models
import torch
from edited_models import Checker, edited, load, without

TOKENS = [290, 7, 150]
MANY = list(range(100, 200))


@pytest.fixture
def check(graft, tmp_path):
    return Checker(graft, tmp_path)


def resized(model, change):
    base = load(model)
    if change:
        base.resize_token_embeddings(tiny_models.vocabulary(model) + change, mean_resizing=False)
    return base


def in_peft(model, adapter, change=0):
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(resized(model, change), str(adapter)).eval()


def make(folder, model, change=0, save="auto", **config):
    """Returns PEFT's model as it was when it was saved in `folder`."""
    torch.manual_seed(0)
    base = resized(model, change)
    if save is False:
        # As transformers starts them by default, but for a little noise.
        for end in base.get_input_embeddings(), base.get_output_embeddings():
            end.weight.data[-change:] = end.weight.data[:-change].mean(0)
    settings = {"task_type": "CAUSAL_LM", "r": 5, "target_modules": ["v_proj"]} | config
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(base, peft.LoraConfig(**settings))
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.data += 0.1 * torch.randn(weight.shape)
        adapted.save_pretrained(str(folder), save_embedding_layers=save)
    return adapted.eval()


def check_every_use(check, serve, model, adapter, reference, change, tokens):
    check.rows[1]["input_ids"] += tokens + tokens
    tiny_models.write_jsonl(check.data, check.rows)
    check.agrees(reference, model, adapter)

    prompt = [5, *tokens]
    prompts = tiny_models.write_jsonl(check.folder / "prompt.jsonl", [{"input_ids": prompt}])
    flags = ("--adapter", adapter, "--input", prompts, "--max-tokens", 4, "--precision", "f32")
    answer = check.graft("generate", model, *flags, "--json").stdout
    assert json.loads(answer)["token_ids"] == tiny_models.greedy(reference, prompt, 4)

    server = serve(model, "--adapter", f"tuned={adapter}")
    servers.assert_greedy(reference, prompt, server.complete("tuned", prompt).choices[0])
    servers.assert_greedy(load(model), [5, 6], server.complete("base", [5, 6]).choices[0])

    merged = check.folder / "merged"
    flags = ("--adapter", adapter, "--format", "hf", "--type", "f32")
    check.graft("export", model, "-o", merged, *flags)
    check.agrees(load(merged), model, adapter)

    continued = check.train(model, "--init-adapter", adapter, lr=1e-3)
    check.agrees(in_peft(model, continued, change), model, continued)
    with pytest.raises(AssertionError, match="not close"):
        check.agrees(reference, model, continued)


# smollm2 and gemma3 tie their heads, and gemma3 scales its embedding.
ROWS = {
    "embedding": ("mistral", TOKENS),
    "tied": ("smollm2", TOKENS),
    "scaled": ("gemma3", TOKENS),
    "both ends": ("mistral", {"embed_tokens": TOKENS, "lm_head": [7, 9]}),
    "tied ends apart": ("smollm2", {"embed_tokens": TOKENS, "lm_head": [7, 9]}),
    "many": ("smollm2", MANY),
}


@pytest.mark.parametrize(("family", "indices"), ROWS.values(), ids=ROWS)
def test_trainable_tokens(check, serve, tiny_model, tmp_path, family, indices):
    model = tiny_model(family)
    reference = make(tmp_path / "peft", model, trainable_token_indices=indices, use_rslora=True)
    check_every_use(check, serve, model, tmp_path / "peft", reference, 0, TOKENS)


@pytest.mark.parametrize(
    ("tensors", "indices", "cause"),
    [
        (without("trainable_tokens"), TOKENS, "lacks tensors"),
        (None, None, "left unused"),
        (None, [1, 2], "has shape [3, 54]"),
        (None, [1, 2, 1], "each once"),
        (None, [1, 2, -3], "token ids"),
    ],
)
def test_rows_and_indices_must_agree(check, tiny_model, tmp_path, tensors, indices, cause):
    model = tiny_model("mistral")
    make(tmp_path / "peft", model, trainable_token_indices=TOKENS)
    bad = edited(tmp_path / "peft", tmp_path / "bad", tensors, trainable_token_indices=indices)
    assert cause in check.refusal(model, bad)


ENDS = ["embed_tokens", "lm_head"]
# Tokens are counted from the new vocabulary's end.
RESIZED = {
    "frozen": ("mistral", 3, {}),
    "shrunk": ("smollm2", -4, {}),
    "saved ends": ("mistral", 3, {"modules_to_save": ENDS}),
    "saved tied embedding": ("smollm2", 3, {"modules_to_save": ENDS[:1]}),
    "pairs on the ends": ("smollm2", 40, {"target_modules": [*ENDS, "v_proj"]}),
    "new rows": ("smollm2", 2, {"trainable_token_indices": [-2, -1]}),
    "new rows alone": ("mistral", 3, {"trainable_token_indices": [-3, -1], "save": False}),
}


@pytest.mark.parametrize(("family", "change", "config"), RESIZED.values(), ids=RESIZED)
def test_a_resized_vocabulary(check, serve, tiny_model, tmp_path, family, change, config):
    model = tiny_model(family)
    size = tiny_models.vocabulary(model) + change
    if indices := config.get("trainable_token_indices"):
        config = config | {"trainable_token_indices": [size + index for index in indices]}
    reference = make(tmp_path / "peft", model, change, **config)
    tokens = [size - 1, size - 2]
    check_every_use(check, serve, model, tmp_path / "peft", reference, change, tokens)


def test_a_resized_vocabulary_on_a_gguf_file(check, serve, source, tmp_path):
    model = source("llama")
    size = tiny_models.vocabulary(model.folder) + 2
    adapter = tmp_path / "peft"
    reference = make(adapter, model.folder, 2, trainable_token_indices=[size - 2, size - 1])
    check.rows[1]["input_ids"] += [size - 1, size - 2]
    tiny_models.write_jsonl(check.data, check.rows)
    check.agrees(reference, model.gguf, adapter)
    for base, kind in (model.gguf, "hf"), (model.folder, "gguf"):
        merged = tmp_path / f"merged.{kind}"
        flags = ("--adapter", adapter, "--format", kind, "--type", "f32")
        check.graft("export", base, "-o", merged, *flags)
        check.agrees(reference, merged)
    refusal = check.graft("export", model.gguf, "-o", tmp_path / "no.gguf", *flags, status=2)
    assert "--format hf" in refusal.stderr
    check.graft("plan", model.folder, "--init-adapter", adapter)
    flags = ("--adapter", adapter, "--format", "gguf-adapter", "-o", tmp_path / "adapter.gguf")
    check.graft("export", model.gguf, *flags, status=2)

    server = serve(model.gguf, "--adapter", f"tuned={adapter}")
    asked = {"prompt": [5], "max_tokens": 1, "logit_bias": {str(size - 1): 100}}
    assert server.request("/v1/completions", asked | {"model": "tuned"})[0] == 200
    assert server.request("/v1/completions", asked | {"model": "base"})[0] == 400
