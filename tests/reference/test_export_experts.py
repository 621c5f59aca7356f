"""Exports of models with experts and with layers that GGUF splits, joins or reorders."""

import functools
import shutil

import llama_cpp_programs
import numpy as np
import pytest
import safetensors.torch
import tiny_models
import torch
from edited_models import Checker, edit_json, edited, load
from exports import (
    GgufFile,
    folder_tensors,
    make_adapter,
    merged_by_peft,
    rounding,
    scores_in_llama_cpp,
    write_gguf,
)
from gguf_models import (
    BLOCKS_OF_EXPERTS,
    BLOCKS_OF_LATENTS,
    RUNNABLE,
    RUNNABLE_GPT_OSS,
    RUNNABLE_HYBRID,
)
from llama_cpp_converter import convert
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

FAMILIES = ["mixtral", "gpt_oss", "llama4", "deepseek_v3", "gemma4_moe", "qwen3_next", "qwen3_5"]
# What llama.cpp does not apply.
LEFT_OUT = {"deepseek_v3": ("_a_proj", "_b_proj", "_mqa"), "gemma4_moe": ("experts.down_proj",)}


@pytest.fixture
def check(graft, tmp_path):
    return Checker(graft, tmp_path)


class Tuned:
    """A model, an adapter on all its layers but `left_out`, and PEFT's merge of the two."""

    def __init__(self, place, base, left_out):
        self.place, self.base = place, base
        targets = tiny_models.lora_targets(load(base.folder), experts=True)
        if left_out:
            targets = {k: [n for n in v if not n.endswith(left_out)] for k, v in targets.items()}
        # Ranks that differ within the layers that GGUF joins.
        ranks = {"rank_pattern": {"in_proj_z": 3}, "alpha_pattern": {"in_proj_a": 2}}
        self.adapter = make_adapter(place / "adapter", base.folder, **targets, **ranks)
        # PEFT shortens long lists, to names that would mean more when it reads them back.
        edit_json(self.adapter / "adapter_config.json", targets)
        self.merged = merged_by_peft(base.folder, self.adapter)

    def converted(self, *, joins=True):
        folder = shutil.copytree(self.base.folder, self.place / "merged", dirs_exist_ok=True)
        self.merged.save_pretrained(folder)
        path = self.place / f"merged-{joins}.gguf"
        return GgufFile(convert(folder, path, "f32", self.base.pre, joins=joins))


@pytest.fixture(scope="module")
def tuned(convertible, tmp_path_factory):
    @functools.cache
    def build(base, left_out):
        return Tuned(tmp_path_factory.mktemp("tuned"), base, left_out)

    return lambda family, left_out=(), **options: build(convertible(family, **options), left_out)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_merge_is_pefts(export, tuned, family):
    case = tuned(family)
    for model in (case.base.folder, case.base.converted()):
        ours = load(export(model, "hf", adapter=case.adapter).output)
        torch.testing.assert_close(ours.state_dict(), case.merged.state_dict(), rtol=0, atol=1e-6)
        file = GgufFile(export(model, "gguf", "--threads", 3, adapter=case.adapter).output)
        theirs = case.converted(joins=model != case.base.folder)
        assert file.layout() == theirs.layout()
        for name in file.tensors:
            expected = theirs.values(name)
            np.testing.assert_allclose(file.values(name), expected, rtol=0, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapter_trains_on_a_gguf_as_on_its_folder(check, tuned, family):
    case = tuned(family)
    check.agrees(load(case.base.folder, case.adapter), case.base.converted(), case.adapter)
    flags = ("--init-adapter", case.adapter, "--optimizer", "sgd", "--overwrite")
    file = "adapter_model.safetensors"
    results = [
        safetensors.torch.load((check.train(model, *flags, lr=0.1) / file).read_bytes())
        for model in (case.base.folder, case.base.converted())
    ]
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3_5", {"modules_to_save": ["conv1d", "in_proj_qkv", "out_proj"]}),
        ("qwen3_next", {"modules_to_save": ["in_proj_qkvz"]}),
        ("deepseek_v3", {"modules_to_save": ["kv_b_proj", "gate"]}),
        ("gpt_oss", {"bias": "all"}),
    ],
)
def test_saved_modules_follow_a_ggufs_order(check, export, convertible, tmp_path, family, config):
    base = convertible(family)
    adapter = make_adapter(tmp_path / "peft", base.folder, target_modules=["o_proj"], **config)
    reference = load(base.folder, adapter)
    check.agrees(reference, base.converted(), adapter)
    again = check.train(base.converted(), "--init-adapter", adapter, lr=1e-12)
    check.agrees(load(base.folder, again), base.folder, adapter)
    check.agrees(reference, export(base.converted(), "gguf", adapter=adapter).output)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_gguf_adapter_holds_the_change_of_each_tensor(check, export, tuned, family):
    case = tuned(family, LEFT_OUT[family]) if family in LEFT_OUT else tuned(family)
    path = export(case.base.converted(), "gguf-adapter", adapter=case.adapter).output
    ours, plain, merged = GgufFile(path), GgufFile(case.base.converted()), case.converted()
    for name in plain.tensors:
        change = merged.values(name) - plain.values(name)
        if f"{name}.lora_a" in ours.tensors:
            a, b = ours.values(f"{name}.lora_a"), ours.values(f"{name}.lora_b")
            change -= (ours["adapter.lora.alpha"] / b.shape[-1] * b @ a).reshape(change.shape)
        np.testing.assert_allclose(change, 0, atol=1e-6, err_msg=name)
    assert {name.rpartition(".")[0] for name in ours.tensors} <= plain.tensors.keys()

    # It is read back as the same adapter, with the same ranks.
    back = export(case.base.folder, "peft", adapter=path).output
    check.agrees(load(case.base.folder, back), case.base.folder, case.adapter)
    shapes = [
        {name: value.shape for name, value in safetensors.torch.load_file(file).items()}
        for file in (folder / "adapter_model.safetensors" for folder in (back, case.adapter))
    ]
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", RUNNABLE),
        ("gpt_oss", RUNNABLE_GPT_OSS),
        ("qwen3_5_moe", RUNNABLE_HYBRID),
        ("qwen3_5", RUNNABLE_HYBRID),
        ("qwen3_next", RUNNABLE_HYBRID),
    ],
)
def test_llama_cpp_applies_it_as_peft_does(export, tuned, tmp_path, family, options):
    case = tuned(family, **options)
    file = export(case.base.folder, "gguf-adapter", adapter=case.adapter).output
    actual, expected = scores_in_llama_cpp(
        case.base.converted(joins=False), file, case.merged, tmp_path
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-3)


def test_gates_and_ups_with_factors_of_their_own_are_joined(export, convertible, tmp_path):
    base = convertible("mixtral")
    plain, generator, tensors = GgufFile(base.converted()), np.random.default_rng(0), {}
    ranks = {"0.ffn_gate_exps": 2, "0.ffn_up_exps": 3, "1.ffn_up_exps": 4}
    expected = {name: plain.values(name) for name in plain.tensors}
    for layer, rank in ranks.items():
        name = f"blk.{layer}.weight"
        experts, rows, cols = expected[name].shape
        a, b = (generator.normal(0, 0.1, (experts, *s)) for s in ((rank, cols), (rows, rank)))
        tensors |= {f"{name}.lora_a": a, f"{name}.lora_b": b}
        expected[name] += 6 / rank * b @ a
    keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 6.0}
    file = write_gguf(tmp_path / "adapter.gguf", "llama", keys, tensors)
    merged = GgufFile(export(base.folder, "gguf", adapter=file).output)
    for name, values in expected.items():
        np.testing.assert_allclose(merged.values(name), values, rtol=0, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("family", "target"),
    [
        ("deepseek_v2", "q_proj"),
        ("deepseek_v3", "q_a_proj"),
        ("deepseek_v3", "q_b_proj"),
        ("deepseek_v3", "kv_a_proj_with_mqa"),
        ("deepseek_v3", "kv_b_proj"),
        ("deepseek_v3", "lm_head"),
        ("gemma4_moe", "experts.down_proj"),
    ],
)
def test_what_llama_cpp_would_not_apply_is_refused(check, export, convertible, family, target):
    model = convertible(family).folder
    adapter = check.train(model, "--targets", target)
    error = export(model, "gguf-adapter", adapter=adapter, status=2).stderr
    assert f"{target}'" in error and "--format gguf" in error


LONG = {"hidden_size": 256, "num_attention_heads": 2, "head_dim": 32, "intermediate_size": 256}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", LONG | {"num_local_experts": 8, "head_dim": 128, "num_hidden_layers": 1}),
        ("deepseek_v3", BLOCKS_OF_LATENTS),
        ("qwen3_next", RUNNABLE_HYBRID | LONG | BLOCKS_OF_EXPERTS),
    ],
)
def test_mixes_are_llama_quantizes(export, convertible, tmp_path, family, options):
    base = convertible(family, **options)
    for kind in ("q4_0", "q4_k_m"):
        theirs = llama_cpp_programs.quantize(base.converted(), tmp_path / "theirs.gguf", kind)
        ours = export(base.folder, "gguf", "--type", kind).output
        assert GgufFile(ours).layout() == GgufFile(theirs).layout()


@pytest.fixture(scope="module")
def mxfp4(convertible, tmp_path_factory):
    """A model with experts in MXFP4, its decoded copy, an adapter and the converter's file."""
    place = tmp_path_factory.mktemp("mxfp4")
    base = convertible("gpt_oss", **RUNNABLE, intermediate_size=96, dtype=torch.bfloat16)
    generator = torch.Generator().manual_seed(0)
    packed, decoded = folder_tensors(base.folder), folder_tensors(base.folder)
    for name in [name for name in packed if name.endswith("_proj")]:
        experts, cols, rows = packed.pop(name).shape
        shape = (experts, rows, cols // 32)
        blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(121, 124, shape, generator=generator, dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        decoded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    scheme = {"quantization_config": {"quant_method": "mxfp4"}}
    model = edited(base.folder, place / "packed", lambda _: packed, **scheme)
    plain = edited(base.folder, place / "plain", lambda _: decoded)
    targets = {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}
    adapter = make_adapter(place / "adapter", plain, lora_alpha=1, **targets)
    return model, plain, adapter, convert(model, place / "model.gguf", "bf16", base.pre)


def test_a_merge_into_mxfp4_can_keep_its_type_and_the_change(export, mxfp4):
    model, plain, adapter, converted = mxfp4
    before = GgufFile(converted)
    wide = export(model, "gguf", "--type", "f32", adapter=adapter)
    assert wide.facts["change_lost"] == 0
    exact = GgufFile(wide.output)
    names = [n for n in before.tensors if n.endswith(("gate_exps.weight", "up_exps.weight"))]
    merged = merged_by_peft(plain, adapter).state_dict()
    for name in names:
        weight = merged[f"model.layers.{name.split('.')[1]}.mlp.experts.gate_up_proj"].mT
        expected = weight[:, 1::2] if "up_exps" in name else weight[:, ::2]
        np.testing.assert_allclose(exact.values(name), expected, rtol=0, atol=1e-6)

    for source in (model, converted):
        assert export(source, "gguf", adapter=adapter).facts["change_lost"] < 0.02
        process = export(source, "gguf", "--type", "source", adapter=adapter)
        ours = GgufFile(process.output)
        assert ours.layout() == before.layout()
        assert {name for name, _ in ours.bytes().items() - before.bytes().items()} == set(names)
        flat = [np.concatenate([f.values(n).ravel() for n in names]) for f in (before, exact, ours)]
        lost, _ = rounding(*flat)
        assert process.facts["change_lost"] == pytest.approx(lost, abs=1e-3)
        # An eighth of these weights lie at an end of their grid, and half of those cannot follow.
        assert abs(lost) < 0.12

        folder = export(source, "hf", "--type", "f32", adapter=adapter).output
        torch.testing.assert_close(load(folder).state_dict(), merged, rtol=0, atol=1e-6)
