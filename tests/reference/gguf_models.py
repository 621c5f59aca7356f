"""Tiny models that GGUF can describe, and GGUF files through the `gguf` package."""

import json

import numpy as np
import tiny_models
import torch
from llama_cpp_converter import convert, load
from tiny_tokenizers import add_tokenizer

_SLIDING, _FULL = "sliding_attention", "full_attention"


def rope(kind="default", base=700.0, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": base, **settings}}


_PLAIN_YARN = rope("yarn", factor=4.0, original_max_position_embeddings=128)
_LATENT = {
    "rms_norm_eps": 1e-6,
    "attention_bias": False,
    "rope_parameters": _PLAIN_YARN["rope_parameters"] | {"mscale": 0.7, "mscale_all_dim": 0.7},
}

# What must change in tiny_models.CONFIGS for the converter to lose nothing.
CHANGES = {
    "llama": {"vocab_size": 331},
    "smollm2": rope("linear", factor=2.5),
    "mistral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False} | _PLAIN_YARN,
    "qwen3": {"use_sliding_window": False, "layer_types": None},
    "gpt2": {"n_ctx": 300, "n_inner": None, "scale_attn_by_inverse_layer_idx": False},
    "smollm3": {"use_sliding_window": False},
    "phi3": {},
    "glm4": {},
    "gemma": rope(base=10000.0),
    "gemma2": {"vocab_size": 331, "query_pre_attn_scalar": 14} | rope(base=10000.0),
    "gemma3": {"num_hidden_layers": 6, "sliding_window_pattern": 6, "query_pre_attn_scalar": 14},
    "gemma4": {},
    "mixtral": {"sliding_window": None},
    "qwen2_moe": {"use_sliding_window": False, "decoder_sparse_step": 1, "mlp_only_layers": []}
    | {"num_hidden_layers": 2},
    "qwen3_moe": {"use_sliding_window": False, "mlp_only_layers": []},
    "gpt_oss": {"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
    # The published configs name their scores, which the converter goes by.
    "deepseek_v2": _LATENT | {"scoring_func": "softmax"},
    "deepseek_v3": _LATENT | {"scoring_func": "sigmoid"},
    "glm4_moe": {},
    "minimax_m2": {"scoring_func": "sigmoid", "rotary_dim": 12},
    "llama4": {
        "num_hidden_layers": 4,
        "moe_layers": None,
        "interleave_moe_layer_step": 2,
        "no_rope_layer_interval": 4,
        "attention_chunk_size": 8192,
        "floor_scale": 8192,
        "attn_scale": 0.1,
    },
    "gemma4_moe": {},
    "qwen3_next": {"mlp_only_layers": []},
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "qwen4_exp": {},
}
FAMILIES = tuple(CHANGES)

# What llama.cpp's programs need beyond that. They are older than the converter, and know neither a
# YaRN that does not truncate nor the delta rule in any but the usual layers.
RUNNABLE = {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 16}
RUNNABLE_GPT_OSS = RUNNABLE | _PLAIN_YARN
RUNNABLE_HYBRID = RUNNABLE | {
    "num_hidden_layers": 4,
    "layer_types": None,
    "attention_bias": False,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
# llama-quantize needs rows of whole blocks.
BLOCKS_OF_EXPERTS = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
BLOCKS_OF_LATENTS = {
    "hidden_size": 96,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}


class Convertible:
    """A tiny model's folder, with a tokenizer, and the converter's files of it."""

    def __init__(self, place, family, **options):
        self.place = place
        self.folder = tiny_models.make_model(place / "model", family, **CHANGES[family] | options)
        self.pre = add_tokenizer(self.folder, family)

    def converted(self, outtype="f32", *, joins=True):
        path = self.place / f"{outtype}{'' if joins else '-apart'}.gguf"
        return path if path.exists() else convert(self.folder, path, outtype, self.pre, joins=joins)


def metadata(path):
    """Each key's types and value."""
    fields = load("gguf").GGUFReader(path).fields
    return {
        key: (field.types, field.contents())
        for key, field in fields.items()
        if not key.startswith("GGUF.")
    }


def tensors(path):
    return {tensor.name: tensor for tensor in load("gguf").GGUFReader(path).tensors}


def rewrite(source, target, keys=None, changed=None):
    """Copies a file. `keys` and `changed` give values and arrays to add, or None to leave out."""
    gguf = load("gguf")
    entries = metadata(source)
    for key, value in (keys or {}).items():
        items = value if isinstance(value, list) else [value]
        kind = [] if value is None else [gguf.GGUFValueType.get_type(items[0])]
        entries[key] = ([gguf.GGUFValueType.ARRAY] * isinstance(value, list) + kind, value)
    writer = gguf.GGUFWriter(target, entries.pop("general.architecture")[1])
    for key, (types, value) in entries.items():
        if value is not None:
            writer.add_key_value(key, value, types[0], types[1] if len(types) > 1 else None)
    stored = {name: (t.data, t.tensor_type) for name, t in tensors(source).items()}
    for name, value in (stored | (changed or {})).items():
        if value is not None:
            data, kind = value if isinstance(value, tuple) else (value, None)
            writer.add_tensor(name, np.asarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def dequantized_folder(path, original, target):
    """Saves `original`, a Llama or a Qwen, with the values of its GGUF file."""
    gguf = load("gguf")
    config = json.loads((original / "config.json").read_text())
    is_llama = config["model_type"] == "llama"
    architecture = gguf.MODEL_ARCH.LLAMA if is_llama else gguf.MODEL_ARCH.QWEN3
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    stored = tensors(path)
    model = tiny_models.load(original)
    for name, weight in model.named_parameters():
        tensor = stored[names.get_name(name, (".weight", ".bias"))]
        values = torch.tensor(gguf.quants.dequantize(tensor.data, tensor.tensor_type))
        if is_llama and name.split(".")[-2] in ("q_proj", "k_proj"):
            pairs = values.reshape(-1, config["head_dim"] // 2, 2, *values.shape[1:])
            values = pairs.transpose(1, 2)
        weight.data = values.reshape(weight.shape).contiguous()
    model.save_pretrained(target)
    return target
