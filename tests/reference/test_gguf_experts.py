"""GGUF's forms of experts, latent attention and the delta rule, beyond every family's tests."""

import gguf_models
import llama_cpp_programs
import numpy as np
import pytest
import tiny_models
import torch
from edited_models import edited
from exports import scores_in_llama_cpp
from gguf_models import (
    BLOCKS_OF_EXPERTS,
    BLOCKS_OF_LATENTS,
    RUNNABLE,
    RUNNABLE_GPT_OSS,
    RUNNABLE_HYBRID,
    rewrite,
)
from llama_cpp_converter import convert, load
from test_expert_folders import FP8, FUSED, ONE_EXPERT, to_fp8, to_mxfp4
from test_gguf_view import assert_same_file, stored
from training_runs import assert_log_probabilities_match

MANY_DECAYS = {"linear_num_value_heads": 256, "linear_value_head_dim": 1}


def decays(path):
    return gguf_models.tensors(path)["blk.0.ssm_a"].data


def test_decays_are_within_a_last_place_of_the_converters(to_gguf, convertible):
    model = convertible("qwen3_next", **MANY_DECAYS)
    ours = to_gguf(model.folder).output
    assert_same_file(ours, model.converted())
    logarithms = tiny_models.load(model.folder).model.layers[0].linear_attn.A_log
    assert decays(ours).tolist() == (-logarithms.double().exp()).float().tolist()


def test_recompute_reaches_the_decays_of_an_f16_model(job, view, to_gguf, convertible):
    model = convertible("qwen3_next", dtype=torch.float16, **MANY_DECAYS)
    reference = tiny_models.load(model.folder)
    exact = (-reference.model.layers[0].linear_attn.A_log.double().exp()).float().tolist()
    converted = decays(model.converted("f16")).tolist()
    assert converted != exact

    assert view(model.folder)["tensors"]["blk.0.ssm_a"]["values"] == converted
    assert view(model.folder, "as-forward")["tensors"]["blk.0.ssm_a"]["values"] == exact
    assert decays(to_gguf(model.folder, "--recompute", "as-forward").output).tolist() == exact

    for name, weight in reference.named_parameters():
        if name.endswith("A_log"):
            weight.data = weight.data.half().exp().float().log()
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            weight.data = (weight.data.half() + 1).float() - 1
    run = job(model.folder, tiny_models.random_rows(model.folder))
    as_converted = run.log_probabilities("--recompute", "as-converted")
    assert_log_probabilities_match(as_converted, reference, run.rows)
    run.model = model.converted("f16")
    assert torch.equal(torch.cat(run.log_probabilities()), torch.cat(as_converted))


def shipped_as(model, place, pattern, encode, settings):
    """A copy of the model with quantised experts, and the floats that they stand for."""
    torch.manual_seed(0)
    plain = {}

    def quantize(tensors):
        parts = {}
        for name, weight in tensors.items():
            own, plain[name] = {name: weight}, weight
            if pattern.search(name):
                own, plain[name] = encode(name, weight)
            parts |= own
        return parts

    shipped = edited(model.folder, place / "shipped", quantize, quantization_config=settings)
    return shipped, edited(model.folder, place / "plain", lambda _: plain)


def test_mxfp4_experts_keep_their_bits(file_job, to_gguf, convertible, tiny_adapter, tmp_path):
    model = convertible("gpt_oss", **RUNNABLE, intermediate_size=96, dtype=torch.bfloat16)
    shipped, plain = shipped_as(model, tmp_path, FUSED, to_mxfp4, {"quant_method": "mxfp4"})
    theirs = convert(shipped, tmp_path / "theirs.gguf", "bf16", model.pre)
    assert gguf_models.tensors(theirs)["blk.0.ffn_up_exps.weight"].tensor_type.name == "MXFP4"
    assert_same_file(to_gguf(shipped).output, theirs)
    job = file_job(theirs, plain, tiny_adapter(plain, experts=True))
    job.check_scores()
    job.check_gradient()


def test_fp8_experts_are_decoded_as_by_the_converter(to_gguf, convertible, tmp_path):
    model = convertible("deepseek_v3")
    shipped, _ = shipped_as(model, tmp_path, ONE_EXPERT, to_fp8, FP8)
    theirs = convert(shipped, tmp_path / "theirs.gguf", "bf16", model.pre)
    assert_same_file(to_gguf(shipped, "--type", "bf16").output, theirs)


@pytest.mark.parametrize(
    ("family", "options", "kind"),
    [
        ("qwen3_moe", {"hidden_size": 256, "moe_intermediate_size": 256}, "Q4_K_M"),
        ("qwen3_5_moe", RUNNABLE_HYBRID | BLOCKS_OF_EXPERTS, "Q5_0"),
        ("deepseek_v3", BLOCKS_OF_LATENTS, "Q8_0"),
    ],
)
def test_lora_on_quantised_experts(
    file_job, convertible, tiny_adapter, tmp_path, family, options, kind
):
    """Against the file as the gguf package decodes it. Every family's tests tie that to PEFT."""
    gguf = load("gguf")
    model = convertible(family, **options)
    file = llama_cpp_programs.quantize(model.converted(), tmp_path / "quantised.gguf", kind)
    tensors = gguf_models.tensors(file)
    assert tensors["blk.2.ffn_up_exps.weight"].tensor_type.name == kind[:4]
    floats = {name: gguf.quants.dequantize(t.data, t.tensor_type) for name, t in tensors.items()}
    results = []
    for each in (file, rewrite(file, tmp_path / "decoded.gguf", changed=floats)):
        run = file_job(each, model.folder, tiny_adapter(model.folder, experts=True))
        # Decoded, the file no longer says that its error is a quantiser's.
        flags = ("--allow-other-base",) * (each != file)
        results.append((run.log_probabilities(*flags), run.gradient(each.stem, *flags)))
    torch.testing.assert_close(*results, rtol=0, atol=1e-5)


def test_layers_that_guess_further_tokens(file_job, graft, to_gguf, convertible, tmp_path):
    model = convertible("qwen3_5")

    def with_drafts(tensors):
        block = {
            name.replace("model.layers.1.", "mtp.layers.0."): weight.clone()
            for name, weight in tensors.items()
            if name.startswith("model.layers.1.")
        }
        return tensors | block | {"mtp.fc.weight": torch.ones(54, 108)}

    folder = edited(model.folder, tmp_path / "drafts", with_drafts, mtp_num_hidden_layers=1)
    process = to_gguf(folder)
    assert "--no-mtp" in process.stderr
    without = convert(folder, tmp_path / "without.gguf", "f32", model.pre, joins=False)
    assert_same_file(process.output, without)

    file = convert(folder, tmp_path / "with.gguf", "f32", model.pre, drafts=True)
    assert "blk.3.nextn.eh_proj.weight" in stored(file)
    assert "no use" not in graft("inspect", file).stderr
    file_job(file, model.folder).check_scores()
    assert_same_file(to_gguf(file, name="again.gguf").output, file)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", RUNNABLE),
        ("qwen3_moe", RUNNABLE | {"attention_bias": False}),
        ("gpt_oss", RUNNABLE_GPT_OSS),
        ("deepseek_v3", {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4}),
        ("glm4_moe", RUNNABLE),
        ("qwen3_next", RUNNABLE_HYBRID),
        ("qwen3_5", RUNNABLE_HYBRID),
        ("qwen3_5_moe", RUNNABLE_HYBRID),
    ],
)
def test_llama_cpp_runs_an_export(to_gguf, convertible, tmp_path, family, options):
    folder = convertible(family, **options).folder
    file = to_gguf(folder).output
    actual, expected = scores_in_llama_cpp(file, None, tiny_models.load(folder), tmp_path)
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-3)


@pytest.mark.parametrize(
    ("family", "keys", "changed", "message"),
    [
        ("qwen3_moe", {"qwen3moe.expert_used_count": 8}, {}, "'num_experts_per_tok' is 8"),
        ("qwen3_moe", {}, {"blk.1.ffn_up_exps.weight": None}, "'blk.1.ffn_up_exps.weight'"),
        ("deepseek_v3", {"deepseek2.expert_group_count": 5}, {}, "'n_group' is 5"),
        ("deepseek_v2", {"deepseek2.expert_gating_func": 3}, {}, "expert_gating_func' is 3"),
        ("qwen3_5", {"qwen35.ssm.time_step_rank": 5}, {}, "ssm.time_step_rank' is 5"),
        ("qwen3_5", {}, {"blk.0.ssm_a": np.ones(6, np.float32)}, "a rate of decay is below zero"),
        ("qwen4_exp", {"qwen4exp.attention.compress_ratios": [0, 0, 0]}, {}, "one ratio above 0"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(
    graft, convertible, tmp_path, family, keys, changed, message
):
    file = rewrite(convertible(family).converted(), tmp_path / "m.gguf", keys, changed)
    assert message in graft("inspect", file, status=2).stderr
