"""Awkward tiny models, adapters and rows, and what transformers and PEFT make of them.

No size is a multiple of a vector, no norm or bias has its initial value, windows are shorter than
the rows, and each family has its optional mechanisms switched on.
"""

import copy
import json
import random
import warnings

import peft
import tokenizers
import torch
import transformers
from packaging.version import Version

torch.set_num_threads(1)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# scripts/gpu-check may meet a PEFT that takes even the full name of a dense or shared feed-forward
# for the routed experts, and so would make and load another adapter than the one asked for.
if Version(peft.__version__) < Version("0.22"):
    from peft.utils import transformers_weight_conversion

    transformers_weight_conversion._convert_peft_config_moe = lambda config, model: None

NO_LABEL = -100

_ROTARY = {
    "vocab_size": 331,
    "hidden_size": 54,
    "intermediate_size": 83,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 14,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 700.0},
}

_SLIDING, _FULL = "sliding_attention", "full_attention"

# transformers wants a width that the heads divide. The caps are low enough to bend most values.
_GEMMA = _ROTARY | {"attention_bias": True, "pad_token_id": None}
_GEMMA2 = _GEMMA | {"sliding_window": 21, "final_logit_softcapping": 2.5}
_GEMMA4 = _GEMMA2 | {
    "global_head_dim": 22,
    "rope_parameters": {
        _SLIDING: {"rope_type": "default", "rope_theta": 90.0},
        _FULL: {"rope_type": "proportional", "rope_theta": 700.0, "partial_rotary_factor": 0.4},
    },
}
_GLM = _ROTARY | {"head_dim": 20, "pad_token_id": None}

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 700.0,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}
_QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
_DEEPSEEK_EXPERTS = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 19,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.7,
}
# YaRN's two rates differ, so that both the turned columns and the whole scores are scaled.
_LATENT = {key: value for key, value in _ROTARY.items() if key != "head_dim"} | {
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "kv_lora_rank": 22,
    "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 10,
    "v_head_dim": 17,
    "attention_bias": True,
    "rope_parameters": _YARN | {"mscale": 1.5, "mscale_all_dim": 0.7},
}
_LINEAR = "linear_attention"
_HYBRID = _ROTARY | {
    "num_hidden_layers": 3,
    "layer_types": [_LINEAR, _FULL, _LINEAR],
    "head_dim": 24,
    "attention_bias": True,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 19,
    "linear_value_head_dim": 11,
    "rope_parameters": _ROTARY["rope_parameters"] | {"partial_rotary_factor": 0.5},
}
_QWEN3_5 = _HYBRID | {
    "rope_parameters": _HYBRID["rope_parameters"]
    | {"mrope_section": [2, 2, 2], "mrope_interleaved": True},
}
# With few indexer heads many scores are 0, and PyTorch breaks ties in no stated order.
_QWEN4 = _QWEN3_5 | {
    "hc_count": 3,
    "hc_lowrank": 13,
    "indexer_n_heads": 9,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 26,
    "indexer_budget": 15,
    "indexer_compress_ratio": 3,
}

CONFIGS = {
    # The head works in slices of the vocabulary. The wavelengths (6 to 1,700 positions) fall in
    # all three bands of the RoPE scaling.
    "llama": _ROTARY
    | {
        "model_type": "llama",
        "vocab_size": 5003,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 700.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 56,
        },
    },
    "smollm2": _ROTARY
    | {
        "model_type": "llama",
        "hidden_size": 78,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "head_dim": 26,
        "tie_word_embeddings": True,
    },
    "mistral": _ROTARY | {"model_type": "mistral", "num_key_value_heads": 3, "sliding_window": 21},
    "qwen2": _ROTARY
    | {
        "model_type": "qwen2",
        "num_hidden_layers": 3,
        "use_sliding_window": True,
        "sliding_window": 67,
        "max_window_layers": 1,
    },
    "qwen3": _ROTARY
    | {
        "model_type": "qwen3",
        "num_attention_heads": 2,
        "head_dim": 70,
        "attention_bias": True,
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    # The dropouts keep their default of 0.1, which Graft must leave off.
    "gpt2": {
        "model_type": "gpt2",
        "vocab_size": 347,
        "n_positions": 300,
        "n_embd": 57,
        "n_inner": 91,
        "n_layer": 3,
        "n_head": 3,
        "layer_norm_epsilon": 1e-3,
        "scale_attn_by_inverse_layer_idx": True,
        "reorder_and_upcast_attn": True,
    },
    # The block without RoPE has the window, and must not get YaRN's sharper scores.
    "smollm3": _ROTARY
    | {
        "model_type": "smollm3",
        "num_hidden_layers": 3,
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 21,
        "pad_token_id": None,
        "rope_parameters": _YARN,
    },
    # RoPE turns 12 of 18 columns. Rows fall on both sides of the trained length.
    "phi3": {key: value for key, value in _ROTARY.items() if key != "head_dim"}
    | {
        "model_type": "phi3",
        "hidden_size": 108,
        "sliding_window": 45,
        "pad_token_id": None,
        "original_max_position_embeddings": 66,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 700.0,
            "partial_rotary_factor": 0.67,
            "short_factor": [1.0, 1.1, 1.3, 1.2, 1.7, 2.0],
            "long_factor": [1.5, 2.0, 3.1, 4.0, 6.3, 7.0],
        },
    },
    "glm": _GLM | {"model_type": "glm"},
    "glm4": _GLM | {"model_type": "glm4"},
    "gemma": _GEMMA | {"model_type": "gemma"},
    "gemma2": _GEMMA2
    | {
        "model_type": "gemma2",
        "vocab_size": 1601,
        "query_pre_attn_scalar": 9,
        "attn_logit_softcapping": 1.5,
    },
    "gemma3": _GEMMA2
    | {
        "model_type": "gemma3_text",
        "num_hidden_layers": 3,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 9,
        "rope_parameters": {
            _SLIDING: {"rope_type": "default", "rope_theta": 90.0},
            _FULL: {"rope_type": "linear", "rope_theta": 700.0, "factor": 2.5},
        },
    },
    # Block 1's keys have two later readers and block 2's one. Block 0's have none.
    "gemma4": _GEMMA4
    | {
        "model_type": "gemma4_text",
        "num_hidden_layers": 6,
        "layer_types": [_SLIDING, _SLIDING, _FULL, _SLIDING, _SLIDING, _FULL],
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 11,
        "vocab_size_per_layer_input": 331,
    },
    "gemma4_unified": _GEMMA4
    | {"model_type": "gemma4_unified_text", "layer_types": [_SLIDING, _FULL]},
    "mixtral": _ROTARY
    | {
        "model_type": "mixtral",
        "intermediate_size": 37,
        "num_local_experts": 5,
        "sliding_window": 21,
        # Like dropout, this must stay off.
        "router_jitter_noise": 0.1,
    },
    # Block 1 alone has experts, and block 0 alone the window.
    "qwen2_moe": _ROTARY
    | _QWEN_EXPERTS
    | {
        "model_type": "qwen2_moe",
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
        "shared_expert_intermediate_size": 45,
        "use_sliding_window": True,
        "sliding_window": 21,
        "max_window_layers": 2,
    },
    "qwen3_moe": _ROTARY
    | _QWEN_EXPERTS
    | {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "norm_topk_prob": True,
        "attention_bias": True,
        "use_sliding_window": True,
        "sliding_window": 45,
    },
    # The limit clamps about a third of the values.
    "gpt_oss": _ROTARY
    | {
        "model_type": "gpt_oss",
        "intermediate_size": 37,
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "sliding_window": 21,
        "swiglu_limit": 1.1,
        "swiglu_alpha": 1.5,
        "rope_parameters": _YARN | {"truncate": False},
    },
    "deepseek_v2": _LATENT
    | _DEEPSEEK_EXPERTS
    | {"model_type": "deepseek_v2", "q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": _LATENT | _DEEPSEEK_EXPERTS | {"model_type": "deepseek_v3", "q_lora_rank": 29},
    "glm4_moe": _GLM
    | _DEEPSEEK_EXPERTS
    | {"model_type": "glm4_moe", "attention_bias": True, "use_qk_norm": True},
    "minimax_m2": _GLM
    | {
        "model_type": "minimax_m2",
        "intermediate_size": 37,
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "rope_parameters": _ROTARY["rope_parameters"] | {"partial_rotary_factor": 0.6},
    },
    # Block 1 has no RoPE and no chunks. The others' norms nearly undo YaRN's factor.
    "llama4": _ROTARY
    | {
        "model_type": "llama4_text",
        "num_hidden_layers": 3,
        "intermediate_size": 37,
        "intermediate_size_mlp": 83,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "moe_layers": [1, 2],
        "no_rope_layer_interval": 2,
        "attention_chunk_size": 23,
        "floor_scale": 17,
        "attn_scale": 0.4,
        "attention_bias": True,
        "rope_parameters": _YARN,
    },
    "gemma4_moe": _GEMMA4
    | {
        "model_type": "gemma4_text",
        "layer_types": [_SLIDING, _FULL],
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 7,
        "top_k_experts": 3,
        "moe_intermediate_size": 37,
    },
    "qwen3_next": _HYBRID
    | _QWEN_EXPERTS
    | {"model_type": "qwen3_next", "mlp_only_layers": [1], "shared_expert_intermediate_size": 45},
    "qwen3_5": _QWEN3_5 | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
    "qwen3_5_moe": _QWEN3_5
    | _QWEN_EXPERTS
    | {
        "model_type": "qwen3_5_moe_text",
        "linear_conv_kernel_dim": 3,
        "shared_expert_intermediate_size": 45,
    },
    # RoPE turns all of attention's columns but not all of the indexer's.
    "qwen4": _QWEN4 | {"model_type": "qwen4_text", "rope_parameters": _YARN},
    # N-grams restart after the first end token, which is frequent in the rows.
    "qwen4_exp": _QWEN4
    | _QWEN_EXPERTS
    | {
        "model_type": "qwen4_exp_text",
        "shared_expert_intermediate_size": 45,
        "output_gate_type": "sigmoid",
        "eos_token_id": [330, 2],
        "ple_layer_ids": [3],
        "ple_embed_dim": 42,
        "ple_conv_kernel_size": 3,
        "heads_per_ngram": 3,
        "ngram_vocab_size_base": 30,
        "split_ngram_parts": 5,
        "seed": 77,
    },
}
FAMILIES = tuple(CONFIGS)
EXPERT_FAMILIES = tuple(
    name for name, config in CONFIGS.items() if any("experts" in key for key in config)
)

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def make_tokenizer():
    """A byte-level BPE of at most 320 tokens, SPECIAL_TOKENS first, that ends with <|im_end|>."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = byte_level(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    text = "the user asks a question and the assistant answers it; the system says what to think"
    core.train_from_iterator([text], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=CHAT_TEMPLATE,
    )


def has_reference(family):
    return CONFIGS[family]["model_type"] in transformers.CONFIG_MAPPING


def make_model(
    folder, family, *, dtype=torch.float32, tokenizer=False, shard_size="1GB", seed=0, **config
):
    """Saves a random model in `folder` and returns it. Other keywords change the config."""
    settings = {"bos_token_id": 1, "eos_token_id": 2} | copy.deepcopy(CONFIGS[family]) | config
    # A few initial values that are kept below are random.
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**settings)
    )
    generator = torch.Generator().manual_seed(seed)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.3, generator=generator)
        elif name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.1, generator=generator)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("wpe.weight"):
            # With smaller positions, greedy answers repeat one token and test little.
            weight.data = 0.5 * noise
        elif name == "model.norm.weight" and family.startswith("gemma"):
            # Factors of either sign, or the tied head would only repeat the last token.
            weight.data += noise - 1
        elif name.endswith("q_norm.weight") and family.startswith("gemma4"):
            # Nothing else scales the scores. With sharper ones, ten steps in f32 and in f64 part
            # ways in PyTorch itself.
            weight.data = (1 + 0.2 * noise) * len(weight) ** -0.5
        elif name.endswith("conv1d.weight"):
            weight.data = 0.5 * noise
        elif name.endswith("A_log"):
            # From heads that remember the whole row to heads that forget within a token or two.
            weight.data = torch.linspace(-6, 0.5, len(weight))[noise.argsort()]
        elif name.endswith("sinks"):
            weight.data = 1 + noise
        elif weight.dim() >= 2:
            # Large enough that attention is far from uniform and the activations bend.
            weight.data = noise * model.config.hidden_size**-0.5
        else:
            # Around its initial value: 0 for a bias, and 1 or 0 for a norm.
            weight.data = 0.2 * noise + weight.data
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    if tokenizer:
        make_tokenizer().save_pretrained(folder)
    return folder


def load(model, adapter=None, *, dtype=torch.float32):
    """The reference: eager attention and no dropout. An adapter's weights require gradients."""
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )
    config = loaded.config
    if config.model_type == "gpt_oss" and not hasattr(type(config), "swiglu_limit"):
        # An older transformers has the published values in its code, and ignores the config's.
        for layer in loaded.model.layers:
            layer.mlp.experts.alpha = config.swiglu_alpha
            layer.mlp.experts.limit = config.swiglu_limit
    if adapter is not None:
        loaded = peft.PeftModel.from_pretrained(loaded, str(adapter), is_trainable=True)
    return loaded.eval()


def lora_targets(base, experts):
    """What Graft calls all-linear, and with `experts` also its experts and router, in full names.

    PEFT's own all-linear and its short names reach the experts in some families.
    """
    names = [name for name, _ in base.named_parameters()]
    routers = [
        n for n in names if n.endswith((".gate.weight", ".router.weight", ".router.proj.weight"))
    ]
    fused = [n for n in names if n.endswith((".experts.gate_up_proj", ".experts.down_proj"))]
    if not fused:
        return {"target_modules": "all-linear"}
    modules = [
        name
        for name, module in base.named_modules()
        if type(module) is torch.nn.Linear
        and module is not base.get_output_embeddings()
        and (experts or f"{name}.weight" not in routers)
    ]
    parameters = [name for name in routers if name.removesuffix(".weight") not in modules] + fused
    return {"target_modules": modules, "target_parameters": parameters if experts else None}


def make_adapter(folder, model, *, seed=0, experts=False, **config):
    """Saves a random PEFT adapter, B not zero, in `folder`. Other keywords go to LoraConfig."""
    base = load(model)
    chosen = {"target_modules", "target_parameters"} & config.keys()
    targets = {} if chosen else lora_targets(base, experts)
    settings = {
        "task_type": "CAUSAL_LM",
        "r": 5,
        "lora_alpha": 7,
        "fan_in_fan_out": base.config.model_type == "gpt2",
        **targets,
    } | config
    adapted = peft.get_peft_model(base, peft.LoraConfig(**settings))
    generator = torch.Generator().manual_seed(seed + 1)
    for name, weight in adapted.named_parameters():
        if weight.requires_grad:
            noise = 0.1 * torch.randn(weight.shape, generator=generator)
            # In place, since a tied head shares its embedding's memory.
            weight.data.copy_(noise if "lora_" in name else weight.data + noise)
    with warnings.catch_warnings(action="ignore"):
        adapted.save_pretrained(str(folder))
    if isinstance(targets.get("target_modules"), list):
        # PEFT shortens long lists, to names that would mean more when it reads them back.
        file = folder / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | targets))
    return folder


def vocabulary(model):
    return json.loads((model / "config.json").read_text())["vocab_size"]


def random_rows(model, lengths=(7, 131, 2, 70, 33), *, seed=0):
    """Rows whose trained tokens start after a prompt, have gaps and include the last one."""
    size = vocabulary(model)
    generator = random.Random(seed)
    rows = []
    for length in lengths:
        # The first and the last id are frequent, to reach the edges of the embedding and head.
        ids = [
            generator.choice([0, size - 1, *generator.sample(range(size), 8)])
            for _ in range(length)
        ]
        prompt = generator.randint(1, max(1, length // 3))
        labels = [
            token if index >= prompt and generator.random() < 0.8 else NO_LABEL
            for index, token in enumerate(ids[:-1])
        ]
        rows.append({"input_ids": ids, "labels": [*labels, ids[-1]]})
    return rows


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def log_probabilities(model, rows):
    """For each row, run alone, a tensor with the log-probability of each trained token."""
    results = []
    for row in rows:
        labels = torch.tensor(row.get("labels", row["input_ids"]))[1:]
        logits = model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False).logits[0, :-1]
        trained = labels != NO_LABEL
        results.append(
            logits[trained].float().log_softmax(-1).gather(1, labels[trained, None])[:, 0]
        )
    return results


def mean_loss(model, rows):
    return -torch.cat(log_probabilities(model, rows)).mean()


def greedy(model, prompt, max_tokens):
    """The new tokens, with the end token if one is reached."""
    ids = torch.tensor([prompt])
    output = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_tokens,
        do_sample=False,
    )
    return output[0, len(prompt) :].tolist()
