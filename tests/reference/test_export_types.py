"""With no --type, a merge is written in the narrowest type that keeps the fine-tune."""

import json

import llama_cpp_programs
import pytest
import torch
import transformers
from edited_models import edited
from exports import WIDE, GgufFile, folder_tensors, make_adapter, merged_by_peft, rounding


def flat(tensors, names):
    return torch.cat([tensors[name].double().ravel() for name in names]).numpy()


def type_of(folder):
    kinds = {tensor.dtype for tensor in folder_tensors(folder).values()}
    assert kinds == {transformers.AutoModelForCausalLM.from_pretrained(folder).dtype}
    return kinds.pop()


@pytest.mark.parametrize(
    ("family", "own", "alpha", "kind"),
    [
        ("smollm2", torch.bfloat16, 7, torch.bfloat16),
        ("smollm2", torch.bfloat16, 0.05, torch.float16),
        ("smollm2", torch.bfloat16, 0.002, torch.float32),
        ("smollm2", torch.float16, 0.002, torch.float32),
        # Its activations overflow f16.
        ("gemma3", torch.bfloat16, 0.05, torch.float32),
    ],
)
def test_a_folder(export, source, tmp_path, family, own, alpha, kind):
    base = source(family, dtype=own).folder
    adapter = make_adapter(tmp_path / "adapter", base, lora_alpha=alpha)
    process = export(base, "hf", adapter=adapter)
    assert type_of(process.output) == kind
    before, merged = folder_tensors(base), merged_by_peft(base, adapter).state_dict()
    sets = before, merged, folder_tensors(process.output)
    assert rounding(*(flat(tensors, before) for tensors in sets))[0] < 0.02
    assert process.stderr.startswith("writing the model in") == (kind != own)
    assert "the fine-tune is kept" in process.stderr and "warning" not in process.stderr


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "model.layers.1.mlp.up_proj.weight"])
def test_one_weight_beyond_f16_rules_it_out(export, source, tmp_path, name):
    def enlarge(tensors):
        tensors[name][77, 3] = 1e5
        return tensors

    base = source("smollm2", dtype=torch.bfloat16).folder
    large = edited(base, tmp_path / "large", enlarge)
    adapter = make_adapter(tmp_path / "adapter", large, lora_alpha=0.05)
    assert type_of(export(large, "hf", adapter=adapter).output) == torch.float32


@pytest.mark.parametrize("loud", [False, True])
def test_a_few_rows_neither_escape_the_sample_nor_hide_the_rest(export, source, tmp_path, loud):
    base = source("llama", **WIDE, dtype=torch.bfloat16).folder
    targets = ["lm_head", "up_proj"] if loud else ["lm_head"]
    adapter = make_adapter(tmp_path / "all", base, target_modules=targets, lora_alpha=0.002)

    def one_row(tensors):
        factor = tensors["base_model.model.lm_head.lora_B.weight"]
        factor[:30], factor[31:] = 0, 0
        factor *= 1e5 if loud else 1
        return tensors

    adapter = edited(adapter, tmp_path / "adapter", one_row)
    assert type_of(export(base, "hf", adapter=adapter).output) == torch.float32


@pytest.mark.parametrize(("alpha", "kind"), [(7, "Q8_0"), (0.2, "F16"), (0.002, "F32")])
def test_a_quantised_gguf_widens_only_what_changes(export, source, tmp_path, alpha, kind):
    base = source("llama", **WIDE)
    quantised = llama_cpp_programs.quantize(base.gguf, tmp_path / "base.gguf", "q4_k_m")
    targets = ["v_proj", "down_proj"]
    adapter = make_adapter(tmp_path / "a", base.folder, target_modules=targets, lora_alpha=alpha)
    before, ours = GgufFile(quantised), GgufFile(export(quantised, "gguf", adapter=adapter).output)
    plain, merged = folder_tensors(base.folder), merged_by_peft(base.folder, adapter).state_dict()
    changes = {
        f"blk.{block}.{short}.weight": (merged[name].double() - plain[name]).numpy()
        for block in range(
            json.loads((base.folder / "config.json").read_text())["num_hidden_layers"]
        )
        for short, long in [("attn_v", "self_attn.v_proj"), ("ffn_down", "mlp.down_proj")]
        for name in [f"model.layers.{block}.{long}.weight"]
    }
    assert {name for name, _ in ours.bytes().items() - before.bytes().items()} == changes.keys()
    assert {ours.layout()[name][0] for name in changes} == {kind}
    for name, change in changes.items():
        start = before.values(name)
        lost, noise = rounding(start, start + change, ours.values(name))
        assert lost < 0.02 and noise < 0.05
    assert export(quantised, "hf", adapter=adapter).facts["change_lost"] < 0.02
