"""Models opened from the files of llama.cpp's converter and quantiser, against transformers."""

import json
import shutil

import bitsandbytes.functional as bnb
import gguf_models
import llama_cpp_programs
import numpy as np
import pytest
import tiny_models
import torch
import training_runs
from gguf_models import FAMILIES, rewrite, rope
from llama_cpp_converter import load
from training_runs import assert_log_probabilities_match

WIDE = {"hidden_size": 256, "num_attention_heads": 4, "head_dim": 64, "intermediate_size": 512}


@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapter_scores_and_trains_as_in_peft_on_the_original(
    file_job, convertible, tiny_adapter, family
):
    model = convertible(family)
    job = file_job(model.converted(), model.folder, tiny_adapter(model.folder, experts=True))
    job.check_scores()
    job.check_gradient()


@pytest.mark.parametrize("family", FAMILIES)
def test_full_tuning_gives_a_folder_that_transformers_opens(file_job, convertible, family):
    model = convertible(family)
    job = file_job(model.converted(), model.folder)
    job.check_gradient()
    # With the weights unchanged, the saved config must give the original's mathematics.
    still = tiny_models.load(job.train("still", "--method", "full", "--lr", 0, "--steps", 1))
    with torch.no_grad():
        scores = tiny_models.log_probabilities(still, job.rows)
    assert_log_probabilities_match(scores, job.reference(), job.rows)


@pytest.mark.parametrize("family", ["llama", "gemma4", "deepseek_v3", "qwen3_5_moe", "qwen4_exp"])
def test_greedy_answers_are_transformers(graft, convertible, tmp_path, family):
    model = convertible(family)
    prompt = list(range(40, 70))
    rows = tiny_models.write_jsonl(tmp_path / "prompt.jsonl", [{"input_ids": prompt}])
    flags = ("--input", rows, "--max-tokens", 12, "--precision", "f32", "--json")
    answer = json.loads(graft("generate", model.converted(), *flags).stdout)["token_ids"]
    assert answer == tiny_models.greedy(tiny_models.load(model.folder), prompt, 12)


def test_saved_modules_and_biases_follow_permuted_rows(file_job, convertible, tiny_adapter):
    model = convertible("llama")
    settings = {"target_modules": ("k_proj",), "modules_to_save": ("q_proj",), "bias": "lora_only"}
    job = file_job(model.converted(), model.folder, tiny_adapter(model.folder, **settings))
    job.check_scores()
    job.check_gradient()


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_run_on_permuted_rows_resumes_exactly(file_job, convertible, method):
    model = convertible("llama")
    job = file_job(model.converted(), model.folder)
    flags = ("--method", method, "--batch-size", 2, "--lr", 0.01, *training_runs.STEADY)
    job.train("halves", *flags, "--steps", 2)
    resumed = job.train("halves", *flags, "--steps", 4, "--resume")
    training_runs.assert_same_run(resumed, job.train("whole", *flags, "--steps", 4))


def test_the_released_scaling_of_llama_3_is_recognised(file_job, convertible):
    scaling = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    settings = rope("llama3", 500000.0, original_max_position_embeddings=8192, **scaling)
    model = convertible("llama", head_dim=64, max_position_embeddings=131072, **settings)
    run = file_job(model.converted(), model.folder).train("run", "--method", "full", "--steps", 1)
    saved = json.loads((run / "config.json").read_text())["rope_parameters"]
    assert saved.items() >= settings["rope_parameters"].items()


@pytest.mark.parametrize(
    ("family", "kind"),
    [("llama", "Q4_K_M"), ("llama", "Q2_K"), ("qwen3", "Q8_0"), ("qwen3", "IQ4_XS")],
)
def test_a_quantised_file_is_its_dequantised_model(
    file_job, convertible, tiny_adapter, tmp_path, family, kind
):
    model = convertible(family, attention_bias=family == "llama", **WIDE)
    file = llama_cpp_programs.quantize(model.converted(), tmp_path / "quantised.gguf", kind)
    folder = gguf_models.dequantized_folder(file, model.folder, tmp_path / "dequantised")
    job = file_job(file, folder, tiny_adapter(model.folder))
    job.check_scores()
    job.check_gradient()


@pytest.fixture
def shards(convertible, tmp_path):
    file = convertible("llama").converted()
    llama_cpp_programs.run("llama-gguf-split", "--split-max-tensors", 15, file, tmp_path / "m")
    paths = sorted(tmp_path.glob("m-*.gguf"))
    assert len(paths) == 3
    return paths


def test_any_shard_opens_a_split_model(file_job, convertible, shards):
    for shard in shards[0], shards[2]:
        file_job(shard, convertible("llama").folder).check_scores()


def test_a_missing_renamed_or_swapped_shard_is_named(graft, shards, tmp_path):
    alone = shutil.copy(shards[0], tmp_path / "alone.gguf")
    assert "shards must keep their names" in graft("inspect", alone, status=2).stderr
    shutil.copy(shards[1], shards[2])
    assert "appears twice" in graft("inspect", shards[0], status=2).stderr
    shards[1].unlink()
    assert f"{shards[1]} is missing" in graft("inspect", shards[0], status=2).stderr


def test_version_2_and_a_name_without_an_ending(file_job, convertible, tmp_path):
    model = convertible("qwen2")
    content = model.converted().read_bytes()
    blob = tmp_path / "sha256-0123"
    blob.write_bytes(content[:4] + (2).to_bytes(4, "little") + content[8:])
    file_job(blob, model.folder).check_scores()


def test_a_folder_of_gguf_files_lists_them(graft, shards):
    assert shards[0].name in graft("inspect", shards[0].parent, status=2).stderr


def test_gemma_4_without_its_optional_scales(file_job, convertible, tmp_path):
    model = convertible("gemma4")
    scales = {f"blk.{block}.layer_output_scale.weight": None for block in range(6)}
    job = file_job(rewrite(model.converted(), tmp_path / "m.gguf", changed=scales), model.folder)
    reference = job.reference()
    for layer in reference.model.layers:
        layer.layer_scalar.fill_(1)
    assert_log_probabilities_match(job.log_probabilities(), reference, job.rows)


def test_inspect_tells_types_and_unread_tensors(graft, convertible, tmp_path):
    source = convertible("qwen3", **WIDE).converted("q8_0")
    extra = {"v.patch_embd.weight": np.ones((2, 3, 4), np.float32), "stray": np.ones(3, np.int32)}
    process = graft("inspect", rewrite(source, tmp_path / "m.gguf", changed=extra), "--json")
    facts = json.loads(process.stdout)
    counts = {}
    for tensor in gguf_models.tensors(source).values():
        kind = tensor.tensor_type.name
        counts[kind] = counts.get(kind, 0) + tensor.n_elements
    assert (facts["format"], facts["family"], facts["dtype"]) == ("gguf", "qwen3", "Q8_0")
    assert facts["dtypes"] == counts
    assert facts["unread"] == ["stray", "v.patch_embd.weight"]
    assert facts["tokenizer"] and facts["chat_template"]
    assert "such as 'stray'" in process.stderr


@pytest.mark.parametrize(
    ("keys", "changed", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "'general.architecture' is \"mamba\", so the"),
        ({"llama.attention.clamp_kqv": 8.0}, {}, "'llama.attention.clamp_kqv' is 8, a setting"),
        ({"llama.attention.causal": False}, {}, "attention is causal"),
        ({"llama.expert_count": 8}, {}, "lacks the key 'llama.expert_used_count'"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "'llama.rope.scaling.type' is \"longrope\""),
        ({"llama.rope.scaling.factor": 2.0}, {}, "on top of rope_freqs.weight"),
        ({"llama.block_count": None}, {}, "lacks the key 'llama.block_count'"),
        ({"llama.block_count": 2**30}, {}, "'llama.block_count' is 1073741824"),
        ({"llama.block_count": "two"}, {}, "must be one whole number"),
        ({"llama.block_count": 3}, {}, "has no tensor 'blk.2.attn_norm.weight'"),
        ({"llama.feed_forward_length": [83, 84]}, {}, "the same size in every block"),
        ({"llama.feed_forward_length": 84}, {}, "the metadata calls for [84, 54]"),
        ({}, {"blk.1.ffn_up.scale": np.ones(1, np.float32)}, "'blk.1.ffn_up.scale' would be left"),
        ({"llama.attention.head_dim": 15}, {}, "must be the length of a key"),
        (
            {},
            {"blk.0.attn_q.weight": None, "blk.0.attn_qkv.weight": np.ones(2, np.float32)},
            "--fuse-qkv",
        ),
        ({}, {"rope_freqs.weight": np.zeros(7, np.float32)}, "must be above zero"),
        ({}, {"blk.0.attn_q.weight": np.ones((84, 54), np.int8)}, "has type I8"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(
    graft, convertible, tmp_path, keys, changed, message
):
    file = rewrite(convertible("llama").converted(), tmp_path / "m.gguf", keys, changed)
    assert message in graft("inspect", file, status=2).stderr


def test_an_unknown_quantisation_is_refused_by_name(graft, convertible, tmp_path):
    kind = load("gguf").GGMLQuantizationType.IQ2_XXS
    changed = {"blk.1.ffn_up.weight": (np.zeros((512, 66), np.uint8), kind)}
    file = rewrite(convertible("qwen3", **WIDE).converted(), tmp_path / "m.gguf", changed=changed)
    assert "'blk.1.ffn_up.weight' has type IQ2_XXS" in graft("inspect", file, status=2).stderr


def test_quantize_rounds_the_blocks_linear_layers(file_job, convertible, tiny_adapter, tmp_path):
    gguf = load("gguf")
    kind = gguf.GGMLQuantizationType.Q8_0
    original = convertible("qwen3", **WIDE).folder
    rounded = tiny_models.load(original)
    for name, weight in rounded.named_parameters():
        if name.endswith("proj.weight"):
            blocks = gguf.quants.quantize(weight.detach().numpy(), kind)
            weight.data = torch.tensor(gguf.quants.dequantize(blocks, kind))
    rounded.save_pretrained(tmp_path / "rounded")
    run = file_job(original, tmp_path / "rounded", tiny_adapter(original))
    run.check_scores("--quantize", "q8_0")
    run.check_gradient("--quantize", "q8_0")
    again = run.run("run", *training_runs.GRADIENT_STEP, "--batch-size", 5, "--resume", status=2)
    assert '--quantize "q8_0", not left out' in again.stderr


def test_quantize_says_what_it_could_not_do(file_job, graft, convertible):
    model = convertible("qwen3", **WIDE | {"intermediate_size": 96})
    job = file_job(model.folder, model.folder)
    assert "2 weights are held as Q5_0" in job.run("a", "--quantize", "q4_k", "--steps", 1).stderr
    assert "--method full" in job.run("b", "--quantize", "nf4", "--method", "full", status=2).stderr
    process = graft("eval", model.converted("q8_0"), job.data, "--quantize", "q4_k")
    assert "--quantize has no effect" in process.stderr


def test_quantize_nf4_is_bitsandbytes(file_job, convertible, tmp_path):
    original = convertible("qwen3", **WIDE).folder
    rounded = tiny_models.load(original)
    for name, weight in rounded.named_parameters():
        if name.endswith("proj.weight"):
            packed, state = bnb.quantize_4bit(weight.data, blocksize=64, quant_type="nf4")
            weight.data = bnb.dequantize_4bit(packed, state)
    rounded.save_pretrained(tmp_path / "rounded")
    file_job(original, tmp_path / "rounded").check_scores("--quantize", "nf4")


def test_int8_rounds_a_few_tokens_and_is_only_for_quantised_inference(job, graft, convertible):
    model = convertible("qwen3", **WIDE)
    run = job(model.converted("q8_0"), tiny_models.random_rows(model.folder, (6,)))
    exact, int8, auto = (
        run.log_probabilities("--precision", precision)[0] for precision in ("f32", "int8", "auto")
    )
    assert torch.equal(auto, int8)
    assert 1e-4 < (int8 - exact).abs().max() < 0.1
    assert "no effect" in graft("eval", model.folder, run.data, "--precision", "int8").stderr
