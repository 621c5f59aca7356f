"""Files as Ollama's converter and some publishers write them, against their original folders."""

import json

import peft
import pytest
import tiny_models
import torch
from gguf_models import metadata, rewrite
from llama_cpp_converter import convert
from test_configs import load_wrapper, make_wrapper
from test_gguf_view import assert_same_file
from tiny_tokenizers import CORPUS, add_tokenizer
from training_runs import assert_log_probabilities_match
from transformers import AutoTokenizer

FLAT_KEYS = ["rope.freq_base", "rope.freq_base_swa", "rope.scaling.type", "rope.scaling.factor"]


@pytest.mark.parametrize(
    ("blocks", "full", "added"),
    [
        (34, {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}, {"mm.tokens_per_image": 9}),
        (
            26,
            {"rope_type": "default", "rope_theta": 5e5},
            {
                "rope.global.freq_base": 5e5,
                "rope.local.freq_base": 1e4,
                "final_logit_softcapping": 30.0,
            },
        ),
    ],
)
def test_ollamas_gemma_3(job, convertible, tmp_path, blocks, full, added):
    ropes = {
        "full_attention": full,
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    settings = {"rms_norm_eps": 1e-6, "final_logit_softcapping": None, "rope_parameters": ropes}
    model = convertible("gemma3", num_hidden_layers=blocks, **settings)
    keys = dict.fromkeys([*FLAT_KEYS, "attention.layer_norm_rms_epsilon"]) | added
    file = rewrite(
        model.converted(), tmp_path / "blob", {f"gemma3.{k}": v for k, v in keys.items()}
    )
    run = job(file, tiny_models.random_rows(model.folder, (40,)))
    assert_log_probabilities_match(
        run.log_probabilities(), tiny_models.load(model.folder), run.rows
    )


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("gemma2", {"add_space_prefix": None}),
        ("gemma4", {"add_bos_token": False}),
        ("gemma4", {"model": "llama", "pre": "gemma4", "add_space_prefix": None, "scores": "ids"}),
        ("mistral", {"scores": "ids"}),
    ],
)
def test_tokenizers_give_the_originals_ids(graft, convertible, tmp_path, family, keys):
    model = convertible(family, vocab_size=420, vocab_size_per_layer_input=420)
    if "scores" in keys:
        count = len(metadata(model.converted())["tokenizer.ggml.tokens"][1])
        keys = keys | {"scores": [float(place) for place in range(count)]}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    file = rewrite(model.converted(), tmp_path / "blob", keys)
    texts = [text for text in CORPUS if text.strip()][:20]
    rows = tiny_models.write_jsonl(tmp_path / "rows.jsonl", [{"text": text} for text in texts])
    lines = graft("data", file, rows, "--json").stdout.splitlines()
    tokenizer = AutoTokenizer.from_pretrained(model.folder)
    assert [json.loads(line)["input_ids"][:-1] for line in lines] == tokenizer(texts).input_ids


def wrappers_file(convertible, tmp_path, kind, family, positions):
    text = convertible(family, max_position_embeddings=positions)
    wrapper = make_wrapper(tmp_path / "wrapper", kind, text.folder)
    file = convert(wrapper, tmp_path / "m.gguf", "f32", add_tokenizer(wrapper, family))
    return wrapper, file, tiny_models.random_rows(text.folder)


@pytest.mark.parametrize("kind", ["gemma3", "gemma4", "llama4", "qwen3_5", "qwen3_5_moe"])
def test_an_adapter_from_a_wrappers_file_works_on_the_original(job, convertible, tmp_path, kind):
    wrapper, file, rows = wrappers_file(convertible, tmp_path, kind, kind, 131072)
    run = job(file, rows)
    targets = "all-linear,experts" if kind == "qwen3_5_moe" else "all-linear"
    run.run("tuned", "--steps", 2, "--lr", 0.01, "--warmup", 0, "--targets", targets)
    untuned = run.log_probabilities()
    run.adapter = tmp_path / "tuned"
    tuned = run.log_probabilities()
    assert not torch.allclose(torch.cat(tuned), torch.cat(untuned), atol=0.01)
    reference = peft.PeftModel.from_pretrained(load_wrapper(wrapper), str(run.adapter))
    assert_log_probabilities_match(tuned, reference, run.rows)


def test_an_unusual_original_fails_in_peft_until_renamed(graft, job, convertible, tmp_path):
    wrapper, file, rows = wrappers_file(convertible, tmp_path, "gemma3", "gemma3", 512)
    run = job(file, rows)
    run.run("tuned", "--steps", 2, "--lr", 0.01, "--warmup", 0)
    with pytest.raises(ValueError, match="not found in the base model"):
        peft.PeftModel.from_pretrained(load_wrapper(wrapper), str(tmp_path / "tuned"))
    untuned = run.log_probabilities()
    run.adapter = tmp_path / "tuned"
    tuned = run.log_probabilities()
    assert not torch.allclose(torch.cat(tuned), torch.cat(untuned), atol=0.01)

    export = ("export", wrapper, "--adapter", run.adapter, "--format", "peft", "-o")
    graft(*export, tmp_path / "renamed")
    reference = peft.PeftModel.from_pretrained(load_wrapper(wrapper), str(tmp_path / "renamed"))
    assert_log_probabilities_match(tuned, reference, run.rows)
    assert "never replaced" in graft(*export, run.adapter, status=2).stderr


def test_unified_gemma_4_keeps_its_suppressed_tokens(graft, tiny_model, tmp_path):
    wrapper = make_wrapper(tmp_path / "wrapper", "gemma4_unified", tiny_model("gemma4_unified"))
    pre = add_tokenizer(wrapper, "gemma4")
    config = json.loads((wrapper / "config.json").read_text())
    del config["text_config"]["architectures"]
    (wrapper / "config.json").write_text(json.dumps(config))
    (wrapper / "generation_config.json").write_text('{"suppress_tokens": [7, 9]}')
    theirs = convert(wrapper, tmp_path / "theirs.gguf", "f32", pre)
    graft("export", wrapper, "--format", "gguf", "-o", tmp_path / "ours.gguf")
    assert "tokenizer.ggml.suppress_tokens" in metadata(theirs)
    assert_same_file(tmp_path / "ours.gguf", theirs)
