"""A folder seen and exported as GGUF, against llama.cpp's converter."""

import gguf_models
import llama_cpp_programs
import numpy as np
import pytest
import safetensors.torch
import tiny_models
import torch
from edited_models import edited
from gguf_models import FAMILIES, rope
from test_configs import make_wrapper
from training_runs import assert_log_probabilities_match

TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# The other "general." keys are guessed from the model card and the folder's name.
GENERAL = {"architecture", "type", "file_type", "quantization_version"}
# What llama.cpp needs to run the same model as transformers.
FOLLOWED = {"phi3": {"sliding_window": None}, "smollm3": {"no_rope_layer_interval": 4}}


def described(path):
    return {
        key: value
        for key, value in gguf_models.metadata(path).items()
        if not key.startswith("general.") or key.removeprefix("general.") in GENERAL
    }


def stored(path):
    return {
        name: (tensor.tensor_type, tensor.shape.tolist(), tensor.data.tobytes())
        for name, tensor in gguf_models.tensors(path).items()
    }


def assert_same_file(actual, expected):
    assert described(actual) == described(expected)
    ours, theirs = stored(actual), stored(expected)
    assert ours.keys() == theirs.keys()
    for name in [name for name in theirs if name.endswith(".ssm_a")]:
        # PyTorch's exponential is not always the nearest f32, and differs between processors.
        assert ours[name][:2] == theirs[name][:2]
        decays = [np.frombuffer(file.pop(name)[2], np.float32) for file in (ours, theirs)]
        np.testing.assert_array_max_ulp(*decays, maxulp=1)
    assert [name for name in theirs if ours[name] != theirs[name]] == []


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_export_is_the_converters_file(to_gguf, convertible, family, kind):
    options = FOLLOWED.get(family, {}) | ({} if kind == "f32" else {"dtype": TYPES[kind]})
    model = convertible(family, **options)
    assert_same_file(to_gguf(model.folder).output, model.converted(kind, joins=False))


@pytest.mark.parametrize("kind", ["f16", "bf16", "q8_0"])
def test_other_types_are_the_converters(to_gguf, convertible, kind):
    # Rows of 83 values are no whole blocks, and fall back to f16.
    model = convertible("llama", hidden_size=96, head_dim=16)
    assert_same_file(to_gguf(model.folder, "--type", kind).output, model.converted(kind))


@pytest.mark.parametrize("family", ["llama", "gpt2", "phi3", "gemma3", "deepseek_v3", "qwen3_5"])
def test_a_gguf_file_goes_through_unchanged(to_gguf, convertible, family):
    file = convertible(family).converted()
    assert_same_file(to_gguf(file).output, file)


def test_a_stored_copy_of_a_tied_head_is_kept(to_gguf, tmp_path):
    model = gguf_models.Convertible(tmp_path, "qwen3")
    loaded = tiny_models.load(model.folder)
    state = {name: weight.clone() for name, weight in loaded.state_dict().items()}
    safetensors.torch.save_file(state, model.folder / "model.safetensors")
    assert "output.weight" in gguf_models.tensors(model.converted())
    assert_same_file(to_gguf(model.folder).output, model.converted())


def test_the_view_shows_the_converters_file_without_writing_it(view, convertible):
    model = convertible("llama", dtype=torch.float16)
    shown = view(model.folder)
    expected = gguf_models.tensors(model.converted("f16"))
    assert shown["tensors"].keys() == expected.keys()
    for name, tensor in expected.items():
        assert shown["tensors"][name] == {
            "type": tensor.tensor_type.name,
            "dimensions": tensor.shape.tolist(),
            "values": tensor.data.flatten().tolist(),
        }
    assert set(shown["keys"]) >= described(model.converted("f16")).keys()


def test_the_view_lists_a_vision_tower_and_leaves_it_out(view, convertible, tmp_path):
    text = convertible("gemma3")
    wrapper = make_wrapper(tmp_path / "wrapper", "gemma3", text.folder)
    shown = view(wrapper)
    names = safetensors.torch.load_file(wrapper / "model.safetensors")
    assert shown["unread"] == sorted(name for name in names if "language_model" not in name)
    assert shown["unread"]
    assert shown["tensors"].keys() == gguf_models.tensors(text.converted()).keys()


def test_a_tensor_stored_twice_is_refused(to_gguf, convertible, tmp_path):
    def twice(tensors):
        return tensors | {"norm.weight": tensors["model.norm.weight"].clone()}

    folder = edited(convertible("llama").folder, tmp_path / "twice", twice)
    assert "are the same weight" in to_gguf(folder, status=2).stderr


def test_recompute_on_an_f16_gemma(view, to_gguf, convertible):
    model = convertible("gemma2", dtype=torch.float16)
    name = "blk.0.ffn_norm.weight"
    as_converted = gguf_models.tensors(model.converted("f16"))[name].data.tolist()
    weight = tiny_models.load(model.folder).model.layers[0].pre_feedforward_layernorm.weight
    as_forward = (1 + weight).tolist()
    assert as_converted != as_forward

    assert view(model.folder)["tensors"][name]["values"] == as_converted
    assert view(model.folder, "as-forward")["tensors"][name]["values"] == as_forward
    exported = to_gguf(model.folder, "--recompute", "as-forward").output
    assert gguf_models.tensors(exported)[name].data.tolist() == as_forward


def test_eval_as_converted_scores_what_the_exported_file_will(job, convertible):
    model = convertible("gemma2", dtype=torch.float16)
    run = job(model.folder, tiny_models.random_rows(model.folder))
    as_forward = run.log_probabilities()
    as_converted = run.log_probabilities("--recompute", "as-converted")
    assert (torch.cat(as_forward) - torch.cat(as_converted)).abs().max() > 2e-4

    reference = tiny_models.load(model.folder)
    assert_log_probabilities_match(as_forward, reference, run.rows)
    for name, weight in reference.named_parameters():
        if name.endswith("norm.weight"):
            weight.data = (weight.data.half() + 1).float() - 1
    assert_log_probabilities_match(as_converted, reference, run.rows)
    run.model = model.converted("f16")
    assert torch.equal(torch.cat(run.log_probabilities()), torch.cat(as_converted))


@pytest.mark.parametrize(
    ("family", "changes", "key"),
    [
        ("llama", {"hidden_act": "gelu_new"}, "hidden_act"),
        ("qwen2", tiny_models.CONFIGS["llama"] | {"model_type": "qwen2"}, "rope_parameters"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gemma2", {"query_pre_attn_scalar": 9}, "query_pre_attn_scalar"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping"),
        ("gemma4", {"num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        ("smollm3", {}, "no_rope_layers"),
        ("deepseek_v3", rope("yarn", factor=4.0), "rope_parameters.mscale_all_dim"),
        ("qwen2_moe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("gpt_oss", {"swiglu_limit": 3.0}, "swiglu_limit"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("llama4", {"attn_scale": 0.4}, "attn_scale"),
        ("qwen4_exp", {"output_gate_type": "silu"}, "output_gate_type"),
        ("qwen4_exp", {"ple_layer_ids": [1, 3]}, "ple_layer_ids"),
    ],
)
def test_a_setting_that_gguf_would_lose_is_refused(to_gguf, convertible, family, changes, key):
    process = to_gguf(convertible(family, **changes).folder, status=2)
    assert f"'{key}' is" in process.stderr
    assert not process.output.exists()


@pytest.mark.parametrize(("family", "name"), [("mistral", "llama"), ("phi3", "phi3")])
def test_the_context_ends_with_a_lost_window(job, to_gguf, convertible, family, name):
    folder = convertible(family, sliding_window=40).folder
    file = to_gguf(folder).output
    assert gguf_models.metadata(file)[f"{name}.context_length"][1] == 40
    assert "PARAMETER num_ctx 40\n" in file.with_name("Modelfile").read_text()
    run = job(file, [{"input_ids": list(range(5, 45))}])
    assert_log_probabilities_match(run.log_probabilities(), tiny_models.load(folder), run.rows)


# llama.cpp reads these settings, though its converter leaves them out.
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma", rope()),
        ("gemma2", rope() | {"layer_types": ["full_attention", "sliding_attention"]}),
        ("gemma3", {"num_hidden_layers": 3, "sliding_window_pattern": 2}),
    ],
)
def test_unusual_settings_survive_an_export(job, to_gguf, convertible, family, changes):
    folder = convertible(family, **changes).folder
    run = job(to_gguf(folder).output, tiny_models.random_rows(folder))
    assert_log_probabilities_match(run.log_probabilities(), tiny_models.load(folder), run.rows)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma", rope(base=50.0)),
        ("gemma3", {"query_pre_attn_scalar": 16}),
        ("gemma4", {"global_head_dim": 32}),
        ("glm4", {}),
        ("qwen2", {}),
    ],
)
def test_llama_cpp_scores_an_export_as_transformers_scores_the_folder(
    to_gguf, convertible, tmp_path, family, changes
):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 16, "attention_bias": False}
    folder = convertible(family, **sizes, **changes).folder
    prompt = list(range(40, 90))
    with torch.no_grad():
        expected = tiny_models.load(folder)(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    # The server gives no probabilities with a token that is half a character.
    request = {"prompt": prompt, "n_predict": 1, "n_probs": 20, "grammar": 'root ::= "a"'}
    with llama_cpp_programs.llama_server(to_gguf(folder).output, tmp_path) as server:
        best = server.ask("/completion", request)["completion_probabilities"][0]["top_logprobs"]
    # llama.cpp's cache and its GELU table are f16.
    np.testing.assert_allclose(
        [token["logprob"] for token in best], expected[[token["id"] for token in best]], atol=0.02
    )
