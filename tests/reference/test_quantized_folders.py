"""FP8 and bitsandbytes NF4 folders, against the copies that their own libraries dequantise."""

import functools
import json
import math
import shutil

import pytest
import sharded_runs
import tiny_models
import torch
import training_runs as runs
import transformers
from bitsandbytes.functional import QuantState, dequantize_4bit
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import _dequantize_fp8_weight

UP = "model.layers.1.mlp.up_proj.weight"
STATE = ".quant_state.bitsandbytes__nf4"


@pytest.fixture(scope="module", autouse=True)
def no_compiling():
    """bitsandbytes would spend many seconds in torch.compile."""
    with torch.compiler.set_stance("force_eager"):
        yield


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def copy_with(model, folder, tensors):
    shutil.copytree(model, folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def make_nf4(folder, model, **settings):
    """What transformers saves, and its dequantised copy."""
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", **settings
    )
    transformers.AutoModelForCausalLM.from_pretrained(
        model, quantization_config=config, dtype=torch.float32, device_map="cpu"
    ).save_pretrained(folder / "nf4")
    stored = load_file(folder / "nf4" / "model.safetensors")
    tensors = load_file(model / "model.safetensors")
    names = [name for name in tensors if name + STATE in stored]
    assert names
    for name in names:
        parts = {key: value for key, value in stored.items() if key.startswith(name + ".")}
        state = QuantState.from_dict(parts, torch.device("cpu"))
        values = dequantize_4bit(stored[name], state).reshape(state.shape)
        tensors[name] = (values.T if ".h." in name else values).contiguous()
    return folder / "nf4", copy_with(model, folder / "plain", tensors)


def make_fp8(folder, model, block, scale_type=torch.float32, **settings):
    """transformers quantises only on a GPU, but can dequantise here."""
    stored = load_file(model / "model.safetensors")
    plain = dict(stored)
    generator = torch.Generator().manual_seed(0)
    # One projection is left as it is, as `modules_to_not_convert` would.
    for name in [name for name in stored if "proj.weight" in name and "0.mlp.up" not in name]:
        weight = stored[name]
        grid = [
            math.ceil(size / step) for size, step in zip(weight.shape, block or (), strict=False)
        ]
        unit = weight.abs().max() / 448
        scales = (unit * (0.5 + torch.rand(grid, generator=generator))).to(scale_type)
        stored[name] = (weight / unit).clamp(-448, 448).to(torch.float8_e4m3fn)
        stored[name + "_scale_inv"] = scales
        if settings.get("activation_scheme") == "static":
            stored[name.replace("weight", "activation_scale")] = torch.tensor(1.0)
        plain[name] = _dequantize_fp8_weight(stored[name], scales, block, torch.float32)
    copy_with(model, folder / "fp8", stored)
    config = {"quant_method": "fp8", "weight_block_size": block, **settings}
    edit_config(folder / "fp8", quantization_config=config)
    return folder / "fp8", copy_with(model, folder / "plain", plain)


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    @functools.cache
    def build(case):
        folder = tmp_path_factory.mktemp(case)
        # Rows of 83 start in the middle of a byte, and no size is a multiple of a block.
        odd = tiny_model("qwen2", intermediate_size=83)
        match case:
            case "nf4":
                return make_nf4(folder, odd)
            case "nf4-double":
                # More than 256 blocks, so that the scales have several scales.
                wide = tiny_model("mistral", intermediate_size=701)
                return make_nf4(folder, wide, bnb_4bit_use_double_quant=True)
            case "nf4-as-floats":
                even = tiny_model("mistral", intermediate_size=84, num_key_value_heads=2)
                return make_nf4(folder, even, bnb_4bit_quant_storage=torch.float32)
            case "nf4-head":
                return make_nf4(folder, tiny_model("mistral"), llm_int8_skip_modules=["q_proj"])
            case "nf4-conv1d":
                return make_nf4(folder, tiny_model("gpt2"))
            case "fp8":
                return make_fp8(folder, odd, [16, 32])
            case "fp8-bf16-scales":
                return make_fp8(folder, odd, [25, 7], torch.bfloat16)
            case "fp8-one-scale":
                return make_fp8(folder, odd, None, activation_scheme="static")
            case "fp8-whole-blocks":
                return make_fp8(folder, tiny_model("mistral", intermediate_size=84), [6, 2])

    return build


NF4 = ["nf4", "nf4-double", "nf4-as-floats", "nf4-head", "nf4-conv1d"]
FP8 = ["fp8", "fp8-bf16-scales", "fp8-one-scale"]


@pytest.mark.parametrize("case", NF4 + FP8)
def test_scores_and_training_have_the_bits_of_the_dequantised_copy(job, folders, case):
    rows = tiny_models.random_rows(folders(case)[1], (7, 131, 33))
    results = []
    for model in folders(case):
        work = job(model, rows)
        process = work.run(model.name, "--steps", 2, "--batch-size", 3, "--lr", 0.01, *runs.STEADY)
        assert "no use for" not in process.stderr
        results.append((work.log_probabilities(), work.folder / model.name))
    (scores, run), (plain_scores, plain_run) = results
    torch.testing.assert_close(scores, plain_scores, rtol=0, atol=0)
    runs.assert_same_run(run, plain_run)


@pytest.mark.parametrize("case", NF4 + FP8)
def test_ranks_cut_and_gather_the_stored_type(job, folders, case):
    stored, plain = folders(case)
    rows = tiny_models.random_rows(plain, (7, 31, 33))
    tensor = 2 if case in ("nf4", "nf4-as-floats", *FP8) else 3
    flags = ("--steps", 2, "--lr", 0.01, "--threads", 1, *runs.STEADY)
    layout = ("--ranks", 2 * tensor, "--tensor-parallel", tensor)
    run = job(stored, rows).train("ranks", *flags, *layout)
    sharded_runs.assert_figures_match(run, job(plain, rows).train("alone", *flags))


@pytest.mark.parametrize("case", ["nf4-double", "nf4-conv1d", "fp8-whole-blocks"])
def test_scores_match_transformers_on_the_quantised_folder(job, folders, case):
    model, _ = folders(case)
    work = job(model, tiny_models.random_rows(model, (7, 70)))
    reference = work.reference()
    # bitsandbytes' kernel for such processors rounds to bf16, and takes only even sizes.
    for module in reference.modules():
        module.support_avx512bf16_for_cpu = False
    runs.assert_log_probabilities_match(work.log_probabilities(), reference, work.rows)


@pytest.mark.parametrize("case", ["nf4-double", "nf4-conv1d", "fp8"])
def test_full_tuning_starts_from_the_dequantised_weights_and_ends_in_bf16(job, folders, case):
    model, plain = folders(case)
    work = job(model, tiny_models.random_rows(model, (7, 33)))
    run = work.train("full", "--method", "full", "--steps", 1, "--optimizer", "sgd", "--lr", 1e-30)
    expected = load_file(plain / "model.safetensors")
    expected = {name: tensor.bfloat16() for name, tensor in expected.items()}
    torch.testing.assert_close(load_file(run / "model.safetensors"), expected, rtol=0, atol=0)
    assert "quantization_config" not in json.loads((run / "config.json").read_text())


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "GPTQ"),
        ({"quantization_config": {"quant_method": "awq"}}, "AWQ"),
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, "compressed-tensors"),
        ({"quantization_config": {"quant_method": "fbgemm_fp8"}}, "fbgemm_fp8"),
        ({"quantization_config": {"load_in_8bit": True}}, "bitsandbytes int8"),
        ({"quantization_config": {"load_in_4bit": True}}, "bitsandbytes fp4"),
        ({"quantization_config": {"bits": 4}}, "no 'quant_method'"),
        ({"quantization_config": {"bits": 4}, "quantization": {"bits": 4}}, "MLX"),
        ({"quantization": {"group_size": 64, "bits": 4}}, "MLX"),
    ],
)
def test_other_schemes_are_refused_by_name(graft, tiny_model, tmp_path, changes, name):
    model = shutil.copytree(tiny_model("mistral"), tmp_path / "model")
    edit_config(model, **changes)
    message = graft("inspect", model, status=2).stderr
    assert "config.json" in message
    assert name in message


def with_state(**changes):
    def change(state):
        text = json.dumps(json.loads(bytes(state.tolist())) | changes)
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    return change


@pytest.mark.parametrize(
    ("case", "suffix", "change", "cause"),
    [
        ("fp8", "_scale_inv", None, "_scale_inv' beside it"),
        ("fp8", "_scale_inv", lambda scales: scales.T, "blocks of [16, 32] call for [6, 2]"),
        ("fp8", "_scale_inv", lambda scales: scales.byte(), "is U8"),
        ("fp8", "", lambda weight: weight.float(), "has scales"),
        ("fp8", "", lambda weight: weight.to(torch.float8_e5m2), "F8_E5M2"),
        ("fp8", "", lambda weight: weight.flatten(), "not a matrix"),
        ("fp8", "", lambda weight: weight[:-1], "config.json calls for [83, 54]"),
        ("fp8-one-scale", "_scale_inv", lambda scales: scales.repeat(2), "1 values"),
        ("nf4", "", lambda weight: weight[:-1], "calls for 2241"),
        ("nf4", STATE, None, "nf4' beside it"),
        ("nf4", STATE, lambda state: state[:-1], STATE),
        ("nf4", STATE, lambda state: state.repeat(100), "at most 4096 bytes"),
        ("nf4", STATE, with_state(shape=[54, 83]), "config.json calls for [83, 54]"),
        ("nf4", STATE, with_state(shape=[2**40, 2**40]), "'shape'"),
        ("nf4", STATE, with_state(blocksize=0), "'blocksize'"),
        ("nf4", STATE, with_state(blocksize=63), "must be even"),
        ("nf4", STATE, with_state(blocksize=32), "141 values"),
        ("nf4", STATE, with_state(quant_type="fp4"), "must be nf4"),
        ("nf4", ".absmax", None, "absmax' beside it"),
        ("nf4", ".quant_map", lambda levels: levels.flip(0), "values of NF4"),
        ("nf4-double", ".nested_absmax", None, "nested_absmax' beside it"),
        ("nf4-double", ".nested_absmax", lambda scales: scales[:-1], "3 values"),
        ("nf4-double", ".nested_quant_map", lambda levels: levels[:-1], "256 values"),
        ("nf4-double", ".absmax", lambda codes: codes[:-1], "592 values"),
        ("nf4-double", STATE, with_state(nested_blocksize=None), "'nested_blocksize'"),
    ],
)
def test_parts_that_do_not_fit_are_refused(graft, folders, tmp_path, case, suffix, change, cause):
    model, _ = folders(case)
    tensors = load_file(model / "model.safetensors")
    original = tensors.pop(UP + suffix)
    if change:
        tensors[UP + suffix] = change(original).contiguous()
    message = graft("inspect", copy_with(model, tmp_path / "model", tensors), status=2).stderr
    assert UP in message
    assert cause in message


@pytest.mark.parametrize("case", ["fp8", "nf4", "nf4-as-floats"])
def test_quantised_tensors_without_their_config_are_refused(graft, folders, tmp_path, case):
    model = shutil.copytree(folders(case)[0], tmp_path / "model")
    edit_config(model, quantization_config=None)
    assert "proj.weight" in graft("inspect", model, status=2).stderr
