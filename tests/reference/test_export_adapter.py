"""GGUF adapters: written as llama.cpp's converter writes them, and applied as it applies them."""

import json
import runpy
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from edited_models import Checker, load
from exports import GgufFile, make_adapter, scores_in_llama_cpp, write_gguf
from llama_cpp_converter import load as load_from_llama_cpp
from llama_cpp_source import llama_cpp_source

ENDS = ["embed_tokens", "lm_head", "q_proj", "k_proj"]
SCALES = {"use_rslora": True, "rank_pattern": {"k_proj": 11}, "alpha_pattern": {"[kv]_proj": 3}}


def convert_adapter(adapter, base, output, outtype="f32"):
    load_from_llama_cpp("gguf")
    flags = ["--base", base, "--outfile", output, "--outtype", outtype, adapter]
    with mock.patch.object(sys, "argv", ["convert", *map(str, flags)]):
        runpy.run_path(str(llama_cpp_source() / "convert_lora_to_gguf.py"), run_name="__main__")
    return output


@pytest.fixture
def check(graft, tmp_path):
    return Checker(graft, tmp_path)


@pytest.mark.parametrize(
    ("family", "config", "kind"),
    [
        ("llama", {"target_modules": ENDS}, "f32"),
        ("llama", {}, "q8_0"),
        ("qwen2", {"r": 1}, "f32"),
        ("phi3", {}, "bf16"),
    ],
)
def test_it_is_the_converters(export, source, check, tmp_path, family, config, kind):
    base = source(family)
    adapter = make_adapter(tmp_path / "adapter", base.folder, **config)
    converted = convert_adapter(adapter, base.folder, tmp_path / "theirs.gguf", kind)
    theirs = GgufFile(converted)
    for model in (base.folder, base.gguf):
        ours = GgufFile(export(model, "gguf-adapter", "--type", kind, adapter=adapter).output)
        assert ours.layout() == theirs.layout()
        assert ours.bytes() == theirs.bytes()
        for key in ("general.architecture", "general.type", "adapter.type", "adapter.lora.alpha"):
            assert ours[key] == theirs[key]
        if kind == "f32":
            check.agrees(load(base.folder, adapter), model, converted)
    again = GgufFile(export(base.gguf, "gguf-adapter", adapter=converted).output)
    for name in theirs.tensors:
        np.testing.assert_array_equal(again.values(name), theirs.values(name))


@pytest.mark.parametrize(
    ("family", "config"), [("llama", SCALES | {"target_modules": [*ENDS, "v_proj"]}), ("gpt2", {})]
)
def test_llama_cpp_applies_it_as_peft_does(export, source, check, tmp_path, family, config):
    base = source(family)
    adapter = make_adapter(tmp_path / "adapter", base.folder, **config)
    file = export(base.folder, "gguf-adapter", adapter=adapter).output
    actual, expected = scores_in_llama_cpp(base.gguf, file, load(base.folder, adapter), tmp_path)
    # llama.cpp looks GELU up in a table of f16.
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-3)

    trained = check.train(base.gguf, "--init-adapter", file, lr=1e-12)
    check.agrees(load(base.folder, trained), base.folder, adapter)


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("llama", {"modules_to_save": ["model.norm"]}, "the saved weight of 'model.norm'"),
        ("llama", {"bias": "all"}, "the bias of 'model.layers.0.self_attn.q_proj'"),
        ("smollm2", {"target_modules": ["embed_tokens"]}, "tied weight 'model.embed_tokens'"),
        ("smollm2", {"target_modules": ["lm_head"]}, "tied weight 'lm_head'"),
        ("gpt2", {"target_modules": ["wpe"]}, "'transformer.wpe'"),
    ],
)
def test_what_llama_cpp_would_not_apply_is_refused(
    export, source, tmp_path, family, config, message
):
    model = source(family).folder
    adapter = make_adapter(tmp_path / "adapter", model, **config)
    process = export(model, "gguf-adapter", adapter=adapter, status=2)
    assert message in process.stderr and "--format gguf" in process.stderr
    assert not process.output.exists()


A, B = "blk.1.attn_q.weight.lora_a", "blk.1.attn_q.weight.lora_b"
PAIR = {A: np.ones((3, 64)), B: np.ones((64, 3))}
KEYS = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 6.0}


@pytest.mark.parametrize(
    ("architecture", "keys", "tensors", "message"),
    [
        ("qwen2", {}, PAIR, "the model's is llama"),
        ("llama", {"general.type": "model"}, PAIR, "is not an adapter"),
        ("llama", {"adapter.type": "control_vector"}, PAIR, "only lora"),
        ("llama", {"adapter.alora.invocation_tokens": [1]}, PAIR, "activated LoRA"),
        ("llama", {"adapter.lora.alpha": float("inf")}, PAIR, "must be finite"),
        ("llama", {}, {A: PAIR[A]}, "lacks the other half"),
        ("llama", {}, PAIR | {A: np.ones((4, 64))}, "the model needs [3, 64]"),
        ("llama", {}, PAIR | {B: np.ones((2, 32, 3))}, "make no LoRA pair"),
        ("llama", {}, PAIR | {"output_norm.weight": np.ones(64)}, "would be left unused"),
        ("llama", {}, {k.replace("1", "2"): v for k, v in PAIR.items()}, "has no such layer"),
        ("llama", {}, {}, "holds no LoRA weights"),
    ],
)
def test_an_adapter_applies_whole_or_not_at_all(
    check, source, tmp_path, architecture, keys, tensors, message
):
    file = write_gguf(tmp_path / "bad.gguf", architecture, KEYS | keys, tensors)
    error = check.refusal(source("llama").folder, file)
    assert message in error and str(file) in error


def test_without_alpha_there_is_no_scale(export, source, tmp_path):
    base = source("llama")
    file = write_gguf(tmp_path / "bare.gguf", "llama", KEYS | {"adapter.lora.alpha": 0.0}, PAIR)
    merged = GgufFile(export(base.gguf, "gguf", adapter=file).output)
    name = "blk.1.attn_q.weight"
    np.testing.assert_allclose(merged.values(name), GgufFile(base.gguf).values(name) + 3, atol=1e-6)


def test_it_keeps_its_template_and_is_described(graft, export, source, tmp_path):
    base = source("llama")
    adapter = make_adapter(tmp_path / "adapter", base.folder, target_modules=["q_proj", "up_proj"])
    template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    (adapter / "chat_template.jinja").write_text(template)
    process = export(base.folder, "gguf-adapter", adapter=adapter)
    assert "--chat-template-file" in process.stderr
    merged = export(base.gguf, "gguf", adapter=process.output).output
    assert GgufFile(merged)["tokenizer.chat_template"] == template

    facts = json.loads(graft("inspect", process.output, "--json").stdout)
    of_folder = json.loads(graft("inspect", adapter, "--json").stdout)
    assert facts["targets"] == ["attn_q", "ffn_up"]
    assert (facts["rank"], facts["alpha"], facts["architecture"]) == (5, 7, "llama")
    for key in ("kind", "parameters", "dtype", "adapted_modules", "chat_template", "unread"):
        assert facts[key] == of_folder[key]
    assert GgufFile(export(process.output, "gguf").output)["tokenizer.chat_template"] == template
