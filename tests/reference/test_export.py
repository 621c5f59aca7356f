"""Merged exports, against PEFT's merge and llama.cpp's converter and quantiser."""

import json
import shutil

import llama_cpp_programs
import numpy as np
import pytest
import torch
import transformers
from edited_models import edited, load
from exports import WIDE, GgufFile, finish, folder_tensors, make_adapter, merged_by_peft, rounding
from llama_cpp_converter import convert
from test_configs import load_wrapper, make_wrapper
from test_quantized_folders import make_fp8, make_nf4

ENDS = ["embed_tokens", "lm_head", "q_proj"]
# smollm2 and gpt2 tie their heads.
ADAPTERS = {
    "own ranks and scales": (
        "llama",
        {"use_rslora": True, "rank_pattern": {"k_proj": 11}, "alpha_pattern": {"[kv]_proj": 3}},
    ),
    "ends and biases": ("llama", {"target_modules": ENDS, "bias": "all"}),
    "saved modules": ("llama", {"target_modules": ENDS, "modules_to_save": ["k_proj", "norm"]}),
    "tied embedding alone": ("smollm2", {"target_modules": ["embed_tokens"]}),
    "saved tied head": ("smollm2", {"modules_to_save": ["lm_head"]}),
    "tie kept": ("smollm2", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "transposed weights": ("gpt2", {"target_modules": ["c_attn", "c_proj", "wpe"]}),
    "fused projections": ("phi3", {}),
    "norms with an offset": ("gemma3", {"target_modules": ENDS, "modules_to_save": ["q_norm"]}),
}


def logits(model):
    with torch.no_grad():
        return model(torch.arange(5, 300, 7)[None]).logits


@pytest.mark.parametrize(("family", "config"), ADAPTERS.values(), ids=ADAPTERS)
def test_a_merge_is_pefts(export, source, tmp_path, family, config):
    base = source(family)
    adapter = make_adapter(tmp_path / "adapter", base.folder, **config)
    merged = merged_by_peft(base.folder, adapter)
    theirs = shutil.copytree(base.folder, tmp_path / "theirs")
    merged.save_pretrained(theirs)
    converted = GgufFile(convert(theirs, tmp_path / "theirs.gguf", "f32", base.pre))
    expected = logits(load(base.folder, adapter))

    for model in (base.folder, base.gguf):
        folder = export(model, "hf", adapter=adapter).output
        ours = load(folder)
        assert ours.config.tie_word_embeddings == merged.config.tie_word_embeddings
        torch.testing.assert_close(ours.state_dict(), merged.state_dict(), rtol=0, atol=1e-6)
        torch.testing.assert_close(logits(ours), expected, rtol=0, atol=1e-4)

        file = GgufFile(export(model, "gguf", adapter=adapter).output)
        assert file.layout() == converted.layout()
        for name in file.tensors:
            np.testing.assert_allclose(file.values(name), converted.values(name), rtol=0, atol=1e-6)


def test_threads_and_instruction_sets_give_the_same_bytes(export, source, tmp_path):
    # The embedding takes two batches of blocks.
    base = source("smollm2", **WIDE, vocab_size=9001, num_hidden_layers=1)
    adapter = make_adapter(tmp_path / "adapter", base.folder, target_modules=ENDS)
    one = export(base.folder, "hf", "--threads", 1, adapter=adapter, env={"GRAFT_ISA": "portable"})
    many = export(base.folder, "hf", "--threads", 5, adapter=adapter)
    ours = folder_tensors(many.output)
    torch.testing.assert_close(ours, folder_tensors(one.output), rtol=0, atol=0)
    theirs = merged_by_peft(base.folder, adapter).state_dict()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)


@pytest.mark.parametrize("kind", ["f16", "bf16", "q8_0"])
def test_plain_types_are_the_converters(export, source, tmp_path, kind):
    base = source("llama", intermediate_size=83)
    theirs = GgufFile(convert(base.folder, tmp_path / "theirs.gguf", kind, base.pre))
    for model in (base.folder, base.gguf):
        ours = GgufFile(export(model, "gguf", "--type", kind).output)
        assert ours.layout() == theirs.layout()
        assert ours.bytes() == theirs.bytes()
        assert ours["general.file_type"] == theirs["general.file_type"]


SLIM = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
MIXES = {
    "untied": ("llama", WIDE | {"num_hidden_layers": 9, "num_key_value_heads": 1}),
    "tied, with rows that take no long blocks": ("smollm2", {}),
    "fused, with positions": ("gpt2", {}),
    "80 blocks": ("smollm2", SLIM | {"num_hidden_layers": 80, "intermediate_size": 32}),
    "per-layer inputs": ("gemma4", {"hidden_size_per_layer_input": 32, "global_head_dim": 32}),
}


@pytest.mark.parametrize(("family", "config"), MIXES.values(), ids=MIXES)
def test_mixes_are_llama_quantizes(export, source, tmp_path, family, config):
    base = source(family, **config)
    for kind in ("q4_0", "q4_k_m"):
        theirs = GgufFile(llama_cpp_programs.quantize(base.gguf, tmp_path / "theirs.gguf", kind))
        ours = GgufFile(export(base.folder, "gguf", "--type", kind).output)
        assert ours.layout() == theirs.layout()
        for key in ("general.file_type", "general.quantization_version"):
            assert ours[key] == theirs[key]
        exact = GgufFile(base.gguf)
        errors = [
            sum(np.square(file.values(name) - exact.values(name)).sum() for name in exact.tensors)
            for file in (ours, theirs)
        ]
        assert errors[0] <= errors[1]


@pytest.fixture(scope="module")
def wide(source, tmp_path_factory):
    """A model, an adapter, and the change that PEFT's merge makes to each tensor of its GGUF."""
    base = source("llama", **WIDE)
    folder = tmp_path_factory.mktemp("wide")
    adapter = make_adapter(folder / "adapter", base.folder, target_modules=["k_proj", "down_proj"])
    merged = shutil.copytree(base.folder, folder / "merged")
    merged_by_peft(base.folder, adapter).save_pretrained(merged)
    tuned, plain = (
        GgufFile(convert(merged, folder / "m.gguf", "f32", base.pre)),
        GgufFile(base.gguf),
    )
    changes = {name: tuned.values(name) - plain.values(name) for name in plain.tensors}
    return base, adapter, {name: change for name, change in changes.items() if change.any()}


# Between them these mixes have every block type that llama-quantize gives a dense model. The
# shares make changes of about a tenth of a step, but for the last, which needs new scales.
SHARES = [("q8_0", 0.004), ("q4_0", 0.06), ("q4_1", 0.06), ("q5_0", 0.03), ("q5_1", 0.03)]
SHARES += [("q2_k", 0.15), ("q4_k_m", 0.03), ("iq4_nl", 0.06), ("iq4_xs", 0.06), ("q5_k_m", 3)]


@pytest.mark.parametrize(("kind", "share"), SHARES)
def test_a_quantised_source_can_keep_its_types_and_the_change(export, wide, tmp_path, kind, share):
    base, adapter, changes = wide
    adapter = edited(adapter, tmp_path / "adapter", lora_alpha=7 * share)
    quantised = llama_cpp_programs.quantize(base.gguf, tmp_path / "base.gguf", kind)
    llama_cpp_programs.run("llama-gguf-split", "--split-max-tensors", 20, quantised, tmp_path / "s")
    own = ("--type", "source")
    process = export(min(tmp_path.glob("s-*")), "gguf", *own, "--threads", 3, adapter=adapter)
    before, ours = GgufFile(quantised), GgufFile(process.output)
    assert ours.layout() == before.layout()
    assert ours["general.file_type"] == before["general.file_type"]
    assert "split.count" not in ours
    assert {name for name, _ in ours.bytes().items() - before.bytes().items()} == changes.keys()
    again = export(quantised, "gguf", *own, "--threads", 1, adapter=adapter).output
    assert GgufFile(again).bytes() == ours.bytes()

    start, written = (
        np.concatenate([file.values(name).ravel() for name in changes]) for file in (before, ours)
    )
    change = share * np.concatenate([values.ravel() for values in changes.values()])
    lost, noise = rounding(start, start + change, written)
    assert process.facts["change_lost"] == pytest.approx(lost, abs=1e-3)
    assert process.facts["noise"] == pytest.approx(noise, rel=1e-3)
    # Only a weight at an end of its grid cannot follow, and with four levels many are.
    assert abs(lost) < (0.25 if kind == "q2_k" else 0.1)
    assert "rounding lost" in process.stderr
    assert ("warning: the fine-tune is weakened" in process.stderr) == (lost > 0.02)
    # A draw between two levels has at most three times the variance of rounding to nearest.
    plain = np.concatenate([GgufFile(base.gguf).values(name).ravel() for name in changes])
    if share < 1:
        assert np.square(written - start - change).sum() < 3 * np.square(start - plain).sum()
    else:
        assert noise < 0.1


def test_bf16_loses_a_small_change_and_f32_keeps_it(export, source, tmp_path):
    base = source("smollm2", dtype=torch.bfloat16)
    adapter = make_adapter(tmp_path / "adapter", base.folder, lora_alpha=0.02)
    process = export(base.folder, "hf", "--type", "bf16", adapter=adapter)
    written = folder_tensors(process.output)
    assert {tensor.dtype for tensor in written.values()} == {torch.bfloat16}
    sets = folder_tensors(base.folder), merged_by_peft(base.folder, adapter).state_dict(), written
    flat = [torch.cat([s[name].double().ravel() for name in written]).numpy() for s in sets]
    assert process.facts["change_lost"] == pytest.approx(rounding(*flat)[0], abs=1e-3)
    assert "warning: the fine-tune is weakened" in process.stderr

    process = export(base.folder, "hf", "--type", "f32", adapter=adapter)
    assert process.facts["change_lost"] == 0 and "warning" not in process.stderr
    assert json.loads((process.output / "config.json").read_text())["dtype"] == "float32"


def test_shards_open_in_transformers_and_replace_a_single_file(export, source):
    base = source("llama")
    folder = export(base.folder, "hf").output
    (folder / "notes.txt").write_text("mine")
    (folder / "special_tokens_map.json").write_text('{"eos_token": "stale"}')
    export(base.folder, "hf", "--shard-size", "60KB", "--overwrite", output=folder)
    shards = list(folder.glob("*.safetensors"))
    assert len(shards) > 3 and all("-of-" in shard.name for shard in shards)
    assert not (folder / "special_tokens_map.json").exists()
    assert [path.name for path in folder.glob("[n.]*")] == ["notes.txt"]
    expected = load(base.folder).state_dict()
    torch.testing.assert_close(load(folder).state_dict(), expected, rtol=0, atol=0)


TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end_of_text|>{% endfor %}"


def test_an_export_carries_the_adapters_template_and_end_token(export, source, tmp_path):
    base = source("llama")
    adapter = make_adapter(tmp_path / "adapter", base.folder)
    (adapter / "chat_template.jinja").write_text(TURNS)
    original = transformers.AutoTokenizer.from_pretrained(base.folder)
    end = original.convert_tokens_to_ids("<|end_of_text|>")
    for model in (base.folder, base.gguf):
        folder = export(model, "hf", adapter=adapter).output
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert tokenizer.chat_template == TURNS
        text = "the user's 2024 question<|eot_id|>"
        assert tokenizer(text).input_ids == original(text).input_ids
        assert set(load(folder).generation_config.eos_token_id) == {original.eos_token_id, end}

        file = GgufFile(export(model, "gguf", adapter=adapter).output)
        assert file["tokenizer.chat_template"] == TURNS
        assert file["tokenizer.ggml.eos_token_id"] == original.eos_token_id
        assert file["tokenizer.ggml.eot_token_id"] == end

    (tmp_path / "mine.jinja").write_text("!" + TURNS)
    flags = ("--chat-template", tmp_path / "mine.jinja")
    file = GgufFile(export(base.folder, "gguf", *flags, adapter=adapter).output)
    assert file["tokenizer.chat_template"] == "!" + TURNS


def test_a_gguf_keeps_metadata_of_every_type(export, source, tmp_path):
    original = GgufFile(source("qwen2").gguf)
    kinds = original.package.GGUFValueType
    writer = original.package.GGUFWriter(tmp_path / "odd.gguf", "qwen2")
    writer.add_custom_alignment(128)
    writer.data_alignment = 128
    for key, (types, value) in original.metadata().items():
        if key != "general.architecture":
            writer.add_key_value(key, value, types[0], types[-1])
    values = {kinds.FLOAT32: 0.1, kinds.FLOAT64: 0.1, kinds.BOOL: True, kinds.STRING: "é\0"}
    for bits in (8, 16, 32, 64):
        values |= {kinds[f"UINT{bits}"]: 2**bits - 2, kinds[f"INT{bits}"]: 1 - 2 ** (bits - 1)}
    for kind, value in values.items():
        writer.add_key_value(f"odd.one.{kind.name}", value, kind)
        writer.add_key_value(f"odd.three.{kind.name}", [value] * 3, kinds.ARRAY, kind)
    for name, tensor in original.tensors.items():
        writer.add_tensor(name, tensor.data)
    finish(writer)

    expected = GgufFile(tmp_path / "odd.gguf").metadata()
    del expected["general.alignment"]
    ours = GgufFile(export(tmp_path / "odd.gguf", "gguf").output)
    assert ours.metadata() == expected
    assert ours.bytes() == original.bytes()


@pytest.mark.parametrize(("kind", "family"), [("llava", "mistral"), ("gemma4", "gemma4")])
def test_a_vision_model_stays_whole(export, tiny_model, tmp_path, kind, family):
    model = make_wrapper(tmp_path / "model", kind, tiny_model(family))
    (model / "preprocessor_config.json").write_text("{}")
    adapter = make_adapter(tmp_path / "adapter", tiny_model(family))
    folder = export(model, "hf", adapter=adapter).output
    assert (folder / "preprocessor_config.json").exists()
    expected = load_wrapper(model)
    merged = merged_by_peft(tiny_model(family), adapter)
    expected.get_decoder().load_state_dict(merged.model.state_dict())
    ours = load_wrapper(folder).state_dict()
    torch.testing.assert_close(ours, expected.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("case", ["nf4", "nf4, transposed", "fp8"])
def test_a_quantised_folder_merges_as_its_dequantised_copy(export, source, tmp_path, case):
    # On the CPU, bitsandbytes misreads a row of 96 values, which ends inside a block.
    base = (
        source("gpt2") if "transposed" in case else source("qwen2", intermediate_size=128)
    ).folder
    with torch.compiler.set_stance("force_eager"):
        pair = make_fp8(tmp_path, base, [16, 32]) if case == "fp8" else make_nf4(tmp_path, base)
    quantised, plain = pair
    adapter = make_adapter(tmp_path / "adapter", plain)
    ours = load(export(quantised, "hf", "--type", "f32", adapter=adapter).output)
    theirs = merged_by_peft(plain, adapter)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-6)
    files = (export(model, "gguf", "--type", "bf16", adapter=adapter).output for model in pair)
    assert GgufFile(next(files)).bytes() == GgufFile(next(files)).bytes()


def test_a_quantised_vision_tower_is_decoded(export, tiny_model, tmp_path):
    model = make_wrapper(tmp_path / "model", "llava", tiny_model("mistral"))
    quantised, plain = make_fp8(tmp_path, model, [16, 32])
    assert any("vision" in name and "scale_inv" in name for name in folder_tensors(quantised))
    folder = export(quantised, "hf", "--type", "f32").output
    torch.testing.assert_close(folder_tensors(folder), folder_tensors(plain), rtol=0, atol=0)
    assert "quantization_config" not in (folder / "config.json").read_text()
