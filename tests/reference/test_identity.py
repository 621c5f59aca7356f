"""Which models pass for the one that an adapter was trained on."""

import json
import subprocess

import gguf_models
import llama_cpp_programs
import numpy as np
import pytest
import safetensors.torch
import tiny_models
import torch
from edited_models import edited
from llama_cpp_converter import convert, load
from test_quantized_folders import copy_with, edit_config, make_nf4

WIDE = {"hidden_size": 256, "num_attention_heads": 4, "head_dim": 64, "intermediate_size": 512}
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture
def identities(build_dir):
    def run(*models):
        command = [build_dir / "tests" / "identity_tool", *models]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    return run


@pytest.fixture
def assert_same(identities):
    """Each model passes for each of the others."""

    def check(*models):
        for model, found in zip(models, identities(*models), strict=True):
            assert not any(found["differences"]), (model, found["differences"])

    return check


@pytest.fixture
def difference(identities):
    """What two models differ in, which is the same whichever was recorded."""

    def find(left, right):
        forth, back = identities(left, right)
        assert forth["differences"][1] == back["differences"][0]
        return forth["differences"][1]

    return find


def changed(model, target, change):
    """A copy with `change(name, tensor)` in place of each tensor."""
    return edited(model, target, lambda tensors: {k: change(k, v) for k, v in tensors.items()})


def with_new_rows(model, target, module, rows):
    def change(name, tensor):
        if name == f"{module}.weight":
            tensor[rows] = tensor[rows].roll(1, -1)
        return tensor

    return changed(model, target, change)


def merged(model, target, size, dtype):
    """With a low-rank change, of this share of their size, to the queries and values alone."""
    torch.manual_seed(0)

    def change(name, tensor):
        if name.endswith(("q_proj.weight", "v_proj.weight")):
            update = torch.randn(len(tensor), 4) @ torch.randn(4, tensor.shape[1])
            tensor = tensor.float() + update * (size * tensor.float().norm() / update.norm())
        return tensor.to(dtype)

    return changed(model, target, change)


def importance_matrix(model, path):
    """Very uneven, as real ones are."""
    gguf = load("gguf")
    random = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_array("imatrix.datasets", ["none"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for tensor in gguf.GGUFReader(model).tensors:
        if tensor.name.startswith("blk.") and len(tensor.shape) == 2:
            importance = random.lognormal(0, 1.5, (1, int(tensor.shape[0])))
            writer.add_tensor(f"{tensor.name}.in_sum2", importance.astype(np.float32))
            writer.add_tensor(f"{tensor.name}.counts", np.ones((1, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def wide(convertible):
    return convertible("llama", dtype=torch.bfloat16, **WIDE)


@pytest.fixture
def quantized(wide, tmp_path):
    """llama-quantize's file of `wide` or of a changed copy."""

    def run(folder, kind, *flags):
        name = f"{folder.name}-{kind}-{len(flags)}"
        floats = wide.converted("bf16")
        if folder != wide.folder:
            floats = convert(folder, tmp_path / f"{name}-floats.gguf", "bf16", wide.pre)
        return llama_cpp_programs.quantize(floats, tmp_path / f"{name}.gguf", kind, *flags)

    return run


@pytest.mark.parametrize("family", gguf_models.FAMILIES)
def test_a_family_is_the_same_in_each_form(convertible, assert_same, tmp_path, family):
    model = convertible(family)
    bf16 = changed(model.folder, tmp_path / "bf16", lambda _, tensor: narrowed(tensor, "bfloat16"))
    f16 = changed(model.folder, tmp_path / "f16", lambda _, tensor: narrowed(tensor, "float16"))
    assert_same(model.folder, model.converted(), bf16, f16, f"{model.folder}@nf4")


def narrowed(tensor, name):
    return tensor.to(getattr(torch, name)) if tensor.is_floating_point() else tensor


def test_every_quantisation_is_the_same_model(wide, quantized, assert_same, tmp_path):
    importance = ("--imatrix", importance_matrix(wide.converted("bf16"), tmp_path / "imatrix.gguf"))
    kinds = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_K_S", "Q4_0", "Q4_1", "IQ4_XS", "Q2_K")
    files = [quantized(wide.folder, kind) for kind in kinds]
    files += [quantized(wide.folder, kind, *importance) for kind in ("Q4_K_M", "Q4_0", "Q3_K_M")]
    assert_same(wide.folder, f"{wide.folder}@nf4", wide.converted("f16"), *files)


@pytest.mark.parametrize(
    ("family", "sizes", "kind"),
    [
        ("deepseek_v3", gguf_models.BLOCKS_OF_LATENTS, "Q4_0"),
        ("qwen3_5_moe", gguf_models.RUNNABLE_HYBRID | gguf_models.BLOCKS_OF_EXPERTS, "MXFP4_MOE"),
    ],
)
def test_quantised_experts_are_the_same_model(
    convertible, assert_same, tmp_path, family, sizes, kind
):
    model = convertible(family, **sizes)
    file = llama_cpp_programs.quantize(model.converted(), tmp_path / "small.gguf", kind)
    assert_same(model.folder, file)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_bitsandbytes_nf4_is_the_same_model(tiny_model, assert_same, tmp_path, family):
    model = tiny_model(family)
    with torch.compiler.set_stance("force_eager"):
        folder, _ = make_nf4(tmp_path, model, bnb_4bit_use_double_quant=True)
    assert_same(model, folder)


def test_fp8_is_the_same_model(wide, quantized, assert_same, tmp_path):
    tensors = safetensors.torch.load_file(wide.folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        scale = tensors[name].float().abs().max() / 448
        tensors[name] = (tensors[name].float() / scale).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scale
    folder = copy_with(wide.folder, tmp_path / "fp8", tensors)
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": None})
    assert_same(wide.folder, folder, quantized(wide.folder, "Q4_K_M"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_merged_adapter_is_another_model_in_any_float_type(wide, difference, tmp_path, dtype):
    tuned = merged(wide.folder, tmp_path / "tuned", 0.001, dtype)
    assert "layers.0.self_attn.q_proj" in difference(wide.folder, tuned)


@pytest.mark.parametrize(("kind", "size"), [("Q8_0", 0.02), ("Q4_K_M", 0.25)])
def test_a_quantised_merge_is_another_model(wide, quantized, difference, tmp_path, kind, size):
    tuned = merged(wide.folder, tmp_path / "tuned", size, torch.bfloat16)
    assert "_proj" in difference(wide.folder, quantized(tuned, kind))


def test_one_quantiser_shows_a_change_below_its_noise(wide, quantized, difference, tmp_path):
    tuned = merged(wide.folder, tmp_path / "tuned", 0.03, torch.bfloat16)
    assert "q_proj" in difference(quantized(wide.folder, "Q4_0"), quantized(tuned, "Q4_0"))


def test_a_norm_shows_full_tuning_in_any_quantisation(wide, quantized, difference, tmp_path):
    def change(name, tensor):
        if name == "model.norm.weight":
            tensor[100] *= 1.01
        return tensor

    tuned = changed(wide.folder, tmp_path / "tuned", change)
    found = difference(quantized(wide.folder, "Q4_K_M"), quantized(tuned, "Q2_K"))
    assert found == "the weights of 'model.norm' differ"


@pytest.mark.parametrize("module", ["model.embed_tokens", UP])
def test_three_changed_rows_are_noticed(wide, quantized, difference, tmp_path, module):
    other = with_new_rows(wide.folder, tmp_path / "other", module, [130, 131, 200])
    expected = f"the weights of '{module}' differ"
    assert difference(wide.folder, other) == expected
    assert difference(wide.folder, quantized(other, "Q8_0")) == expected
    assert difference(quantized(wide.folder, "Q4_K_M"), quantized(other, "Q4_K_M")) == expected


def test_one_row_of_a_model_that_is_only_sampled(tiny_model, identities, tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 32_000, "vocab_size": 20_000}
    model = tiny_model("llama", dtype=torch.bfloat16, num_hidden_layers=2, **sizes)
    rows = {UP: 12_345, "model.layers.0.mlp.down_proj": 95, "model.embed_tokens": 19_999}
    others = [with_new_rows(model, tmp_path / name, name, [row]) for name, row in rows.items()]

    def one_value(name, tensor):
        if name == f"{UP}.weight":
            tensor[9_000, 64] += 1
        return tensor

    found = identities(model, *others, changed(model, tmp_path / "value", one_value), model)
    assert found[0]["differences"][1:4] == [f"the weights of '{name}' differ" for name in rows]
    assert len({entry["digest"] for entry in found}) == 5


@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe", "qwen3_5"])
def test_other_weights_or_shapes_are_another_model(tiny_model, difference, family):
    assert "modules differ" in difference(tiny_model(family), tiny_model(family, seed=1))
    other = tiny_model("llama", vocab_size=tiny_models.vocabulary(tiny_model(family)))
    assert "other layers" in difference(tiny_model(family), other)


def test_dropped_padding_rows_change_nothing(tiny_model, assert_same, tmp_path):
    model = tiny_model("llama")
    size = tiny_models.vocabulary(model) - 8

    def cut(tensors):
        return {
            name: tensor[:size] if "embed_tokens" in name or "lm_head" in name else tensor
            for name, tensor in tensors.items()
        }

    assert_same(model, edited(model, tmp_path / "cut", cut, vocab_size=size))


def test_stored_identities_keep_their_meaning(tiny_model, identities, tmp_path):
    """A change to what is sampled needs a new version of the text."""

    def count(name, tensor):
        values = (torch.arange(tensor.numel()) * 7 + len(name)) % 61 - 30
        return values.reshape(tensor.shape) / 64

    (found,) = identities(changed(tiny_model("qwen3_moe"), tmp_path / "counted", count))
    assert found["identity"].startswith("1:6af7be4c0995f56c:")
