"""Every layout that experts are saved in: reading it, quantising it, and writing it back."""

import json
import math
import re

import pytest
import tiny_models
import torch
import training_runs as runs
import transformers
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from edited_models import load
from safetensors.torch import load_file
from servers import assert_greedy
from test_quantized_folders import copy_with, edit_config
from transformers.integrations.finegrained_fp8 import _dequantize_fp8_weight
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

LENGTHS = (7, 40)
FUSED = re.compile(r"experts\.(gate_up|down)_proj$")
ONE_EXPERT = re.compile(r"experts\.\d+\.")
# Rows of whole blocks.
EVEN = {"hidden_size": 96, "intermediate_size": 64}
UNCHANGED = ("--method", "full", "--steps", 1, "--optimizer", "sgd", "--lr", 1e-30)


@pytest.fixture(scope="module", autouse=True)
def no_compiling():
    """bitsandbytes would spend many seconds in torch.compile."""
    with torch.compiler.set_stance("force_eager"):
        yield


def saved(model):
    files = model.glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def in_memory(model):
    """The tensors as transformers holds them, with experts fused."""
    return {name: tensor.clone() for name, tensor in tiny_models.load(model).state_dict().items()}


def with_weight_suffix(model):
    return {name + ".weight" * bool(FUSED.search(name)): t for name, t in in_memory(model).items()}


def as_linear_layers(model):
    """Experts that are stored [experts, in, out], one by one."""
    tensors = saved(model)
    for name in [name for name in tensors if FUSED.search(name)]:
        owner, _, kind = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for expert, weight in enumerate(tensors.pop(name)):
            for part, rows in zip(parts, weight.T.chunk(len(parts)), strict=True):
                tensors[f"{owner}.{expert}.{part}.weight"] = rows.contiguous()
    return tensors


def scores(job, model, *flags):
    return job(model, tiny_models.random_rows(model, LENGTHS)).log_probabilities(*flags)


@pytest.mark.parametrize(
    ("family", "options", "layout", "quantize"),
    [
        ("qwen3_moe", {}, in_memory, "nf4"),
        ("mixtral", EVEN, with_weight_suffix, "q8_0"),
        ("minimax_m2", {}, in_memory, "nf4"),
        ("llama4", {}, as_linear_layers, "nf4"),
        ("llama4", EVEN, as_linear_layers, "q4_k"),
    ],
)
def test_one_by_one_and_fused_are_the_same_model(
    job, tiny_model, tmp_path, family, options, layout, quantize
):
    model = tiny_model(family, **options)
    other = copy_with(model, tmp_path / "other", layout(model))
    assert {any(map(ONE_EXPERT.search, saved(each))) for each in (model, other)} == {True, False}
    for flags in ((), ("--quantize", quantize)):
        expected = scores(job, model, *flags)
        torch.testing.assert_close(scores(job, other, *flags), expected, rtol=0, atol=1e-5)


def through_nf4(weight):
    """Flat, since bitsandbytes' AVX-512 decoder misreads some rows that are no whole blocks."""
    return dequantize_4bit(*quantize_4bit(weight.flatten(), blocksize=64, quant_type="nf4"))


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss"])
def test_quantize_covers_experts_and_spares_what_decides(job, tiny_model, tmp_path, family):
    model = tiny_model(family)
    tensors = saved(model)
    for name, weight in tensors.items():
        if FUSED.search(name):
            tensors[name] = torch.stack([through_nf4(e.T).reshape(e.T.shape).T for e in weight])
        elif name.endswith(("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight")):
            tensors[name] = through_nf4(weight).reshape(weight.shape)
    work = job(model, tiny_models.random_rows(model, LENGTHS))
    reference = tiny_models.load(copy_with(model, tmp_path / "plain", tensors))
    actual = work.log_probabilities("--quantize", "nf4")
    runs.assert_log_probabilities_match(actual, reference, work.rows)


def to_fp8(name, weight, block=(16, 32)):
    """The tensors that stand for one weight, and its dequantised copy."""
    grid = [math.ceil(size / step) for size, step in zip(weight.shape[-2:], block, strict=True)]
    unit = weight.abs().max() / 448
    scales = unit * (0.5 + torch.rand(*weight.shape[:-2], *grid))
    codes = (weight / unit).clamp(-448, 448).to(torch.float8_e4m3fn)
    plain = _dequantize_fp8_weight(codes, scales, list(block), torch.float32)
    return {name: codes, name + "_scale_inv": scales}, plain


def to_fp8_without_blocks(name, weight):
    rows = weight.shape[-2] // (2 if name.endswith("gate_up_proj") else 1)
    return to_fp8(name, weight, (rows, weight.shape[-1]))


def to_nf4(name, weight):
    codes, state = quantize_4bit(weight, blocksize=64, quant_type="nf4", compress_statistics=True)
    parts = {f"{name}.{key}": value.clone() for key, value in state.as_dict(packed=True).items()}
    return {name: codes} | parts, dequantize_4bit(codes, state).reshape(weight.shape)


def to_mxfp4(name, weight):
    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
    plain = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {name + "_blocks": blocks, name + "_scales": scales}, plain


FP8 = {"quant_method": "fp8", "weight_block_size": [16, 32]}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
SCHEMES = {
    "fp8": ("deepseek_v3", {}, saved, to_fp8, FP8),
    "fp8-numbered": ("minimax_m2", {}, saved, to_fp8, FP8),
    "fp8-fused": ("qwen3_moe", {}, in_memory, to_fp8, FP8),
    "fp8-fused-one-scale": (
        "qwen3_moe",
        {},
        in_memory,
        to_fp8_without_blocks,
        FP8 | {"weight_block_size": None},
    ),
    "nf4": ("qwen2_moe", {}, saved, to_nf4, NF4),
    "mxfp4": ("gpt_oss", EVEN, saved, to_mxfp4, {"quant_method": "mxfp4"}),
}


@pytest.fixture(scope="module")
def quantized(tiny_model, tmp_path_factory):
    """A scheme's folder, and the copy that its own library dequantises."""
    built = {}

    def build(scheme):
        if scheme in built:
            return built[scheme]
        family, options, layout, encode, settings = SCHEMES[scheme]
        model = tiny_model(family, **options)
        torch.manual_seed(0)
        stored, plain = {}, layout(model)
        for name, weight in plain.items():
            parts = {name: weight}
            if FUSED.search(name) or ONE_EXPERT.search(name):
                parts, plain[name] = encode(name, weight)
            stored |= parts
        folder = tmp_path_factory.mktemp(scheme)
        edit_config(copy_with(model, folder / "stored", stored), quantization_config=settings)
        built[scheme] = folder / "stored", copy_with(model, folder / "plain", plain)
        return built[scheme]

    return build


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantised_experts_train_as_their_dequantised_copy_does_in_peft(
    graft, quantized, tiny_adapter, tmp_path, scheme
):
    stored, plain = quantized(scheme)

    def on_stored(*arguments):
        process = graft(*(stored if each == plain else each for each in arguments))
        assert "no use for" not in process.stderr

    rows = tiny_models.random_rows(plain, LENGTHS)
    work = runs.Job(on_stored, tmp_path, plain, rows, tiny_adapter(plain, experts=True))
    reference = work.reference()
    runs.assert_log_probabilities_match(work.log_probabilities(), reference, rows)
    expected = runs.reference_gradient(reference, rows)
    runs.assert_tensors_match(work.gradient("run"), expected)
    tensor = 3 if SCHEMES[scheme][0] == "deepseek_v3" else 2
    for ranks in [(3, "--use-orig-params"), (2 * tensor, "--tensor-parallel", tensor)]:
        runs.assert_tensors_match(work.gradient(f"on-{ranks[0]}", "--ranks", *ranks), expected)


@pytest.mark.parametrize("scheme", ["fp8", "fp8-fused", "mxfp4"])
def test_quantised_experts_are_served_as_their_dequantised_copy_answers(
    serve, quantized, tiny_adapter, scheme
):
    stored, plain = quantized(scheme)
    adapter = tiny_adapter(plain, experts=True)
    served = serve(stored, f"--adapter=a={adapter}")
    prompts = [row["input_ids"] for row in tiny_models.random_rows(plain, LENGTHS)]
    for name, reference in {"base": load(plain), "a": load(plain, adapter)}.items():
        choices = served.complete(name, prompts, extra_body={"ignore_eos": True}).choices
        for prompt, choice in zip(prompts, choices, strict=True):
            assert_greedy(reference, prompt, choice)


def assert_holds(folder, expected):
    torch.testing.assert_close(saved(folder), expected, rtol=0, atol=1e-20)
    _, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report


@pytest.mark.parametrize("family", [*tiny_models.EXPERT_FAMILIES, "qwen3_5"])
def test_a_folder_is_written_as_transformers_saves_it(graft, job, tiny_model, tmp_path, family):
    model = tiny_model(family)
    expected = saved(model)
    tensors = in_memory(model)
    if not any(name.endswith("lm_head.weight") for name in expected):
        del tensors["lm_head.weight"]
    fused = copy_with(model, tmp_path / "fused", tensors)
    assert_holds(
        job(fused, tiny_models.random_rows(model, (7,))).train("run", *UNCHANGED), expected
    )
    graft("export", model, "--format", "hf", "--shard-size", "100KB", "-o", tmp_path / "export")
    assert_holds(tmp_path / "export", expected)


@pytest.mark.parametrize("scheme", ["fp8", "mxfp4"])
def test_quantised_experts_are_written_in_bf16(job, quantized, scheme):
    stored, plain = quantized(scheme)
    expected = {
        name: tensor if name.endswith("e_score_correction_bias") else tensor.bfloat16()
        for name, tensor in saved(plain).items()
    }
    assert_holds(
        job(stored, tiny_models.random_rows(plain, (7,))).train("run", *UNCHANGED), expected
    )


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss", "gemma4_moe", "deepseek_v3"])
def test_weight_decay_reaches_what_it_does_in_transformers(job, tiny_model, family):
    model = tiny_model(family)
    work = job(model, tiny_models.random_rows(model, (7,)))
    flags = (*UNCHANGED, *runs.STEADY, "--weight-decay", 5e29)
    after = work.open(work.train("run", *flags)).state_dict()
    reference = work.reference()
    decayed = transformers.Trainer.get_decay_parameter_names(None, reference)
    before = reference.state_dict()
    expected = {name: tensor / 2 if name in decayed else tensor for name, tensor in before.items()}
    torch.testing.assert_close(after, expected)


@pytest.mark.parametrize(
    ("name", "declared", "spare"),
    [
        ("mtp.fc.weight", 0, True),
        ("model.layers.3.eh_proj.weight", 1, True),
        ("model.layers.4.eh_proj.weight", 1, False),
        ("model.layers.0.eh_proj.weight", 1, False),
    ],
)
def test_layers_that_guess_further_tokens_are_kept_without_a_warning(
    graft, tiny_model, tmp_path, name, declared, spare
):
    model = tiny_model("deepseek_v3")
    copy = copy_with(model, tmp_path / "model", saved(model) | {name: torch.ones(2, 3)})
    edit_config(copy, num_nextn_predict_layers=declared, num_mtp_layers=declared)
    process = graft("export", copy, "--format", "hf", "-o", tmp_path / "export")
    assert ("no use for" not in process.stderr) == spare
    assert (name in saved(tmp_path / "export")) == spare


def refusal(graft, model, folder, suffix, change):
    tensors = saved(model)
    name = min(name for name in tensors if name.endswith(suffix))
    original = tensors.pop(name)
    if change:
        tensors[name] = change(original).contiguous()
    return graft("inspect", copy_with(model, folder / "damaged", tensors), status=2).stderr


@pytest.mark.parametrize(
    ("family", "suffix", "change", "cause"),
    [
        ("qwen3_moe", "experts.0.gate_proj.weight", None, "has no tensor"),
        ("qwen3_moe", "experts.6.up_proj.weight", lambda w: w.T, "calls for [37, 54]"),
        ("mixtral", "block_sparse_moe.experts.4.w2.weight", None, "has no tensor"),
        ("gpt_oss", "experts.down_proj", None, "has no tensor"),
        ("gpt_oss", "experts.down_proj_bias", lambda bias: bias[1:], "calls for"),
        ("llama4", "experts.gate_up_proj", lambda w: w.mT, "calls for"),
        ("qwen4_exp", "shard_1.weight", lambda w: w[:, 1:], "calls for"),
        ("qwen4_exp", "shard_1.weight", None, "has no tensor"),
        ("qwen4_exp", "layer_multipliers", lambda values: values + 2, "config.json implies"),
    ],
)
def test_a_missing_or_misshapen_part_is_named(
    graft, tiny_model, tmp_path, family, suffix, change, cause
):
    message = refusal(graft, tiny_model(family), tmp_path, suffix, change)
    assert suffix in message
    assert cause in message


@pytest.mark.parametrize(
    ("scheme", "suffix", "change", "cause"),
    [
        ("mxfp4", "down_proj_scales", None, "no '_scales' beside it"),
        ("mxfp4", "down_proj_scales", lambda scales: scales[:, 1:], "96, 2] belongs"),
        ("mxfp4", "down_proj_blocks", lambda blocks: blocks.flatten(2), "blocks, 16] belongs"),
        ("fp8-fused", "experts.down_proj_scale_inv", lambda scales: scales[1:], "[7, 4, 2]"),
        ("fp8-fused", "experts.down_proj", lambda codes: codes[0], "for each expert"),
        ("fp8-fused", "experts.down_proj", lambda codes: codes.float(), "has scales"),
    ],
)
def test_scales_that_do_not_fit_are_refused(
    graft, quantized, tmp_path, scheme, suffix, change, cause
):
    assert cause in refusal(graft, quantized(scheme)[0], tmp_path, suffix, change)


def test_mxfp4_without_its_config_is_refused(graft, quantized, tmp_path):
    stored, plain = quantized("mxfp4")
    model = copy_with(plain, tmp_path / "model", saved(stored))
    assert "'quant_method' mxfp4" in graft("inspect", model, status=2).stderr


def test_a_table_of_ngrams_in_fp8_has_one_scale(job, tiny_model, tmp_path):
    model = tiny_model("qwen4_exp")
    stored, plain = saved(model), saved(model)
    for name in [name for name in stored if ".shard_" in name]:
        stored[name] = (stored[name] * 100).to(torch.float8_e4m3fn)
        stored[name.partition("shard_")[0] + "weight_scale"] = torch.tensor([0.02])
        plain[name] = stored[name].float() * 0.02
    work = job(copy_with(model, tmp_path / "fp8", stored), tiny_models.random_rows(model, LENGTHS))
    reference = tiny_models.load(copy_with(model, tmp_path / "plain", plain))
    runs.assert_log_probabilities_match(work.log_probabilities(), reference, work.rows)


def test_a_vision_model_keeps_its_style_of_names(graft, tiny_model, tmp_path):
    model = tiny_model("llama4")
    tower = {"vision_model.class_embedding": torch.ones(3)}

    def wrapped(tensors):
        return {f"model.language_model.{name}": tensor for name, tensor in tensors.items()} | tower

    copy = copy_with(model, tmp_path / "model", wrapped(as_linear_layers(model)))
    config = {"model_type": "llama4", "text_config": json.loads((copy / "config.json").read_text())}
    (copy / "config.json").write_text(json.dumps(config))
    graft("export", copy, "--format", "hf", "-o", tmp_path / "export")
    torch.testing.assert_close(saved(tmp_path / "export"), wrapped(saved(model)), rtol=0, atol=0)
