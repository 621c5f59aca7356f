"""Speed and memory on random weights of other shapes: experts, the delta rule and a long row."""

import dataclasses
import json
import math
import sys
from functools import partial
from typing import Any

import gpu
import quantized
import random_gguf
from harness import BENCH, Setup, measure, megabytes, report
from speed import RANK, TOKENS, Comparison, Options, Workload, flops_per_token

ATTENTION = "q_proj,k_proj,v_proj,o_proj"
COMMON = {
    "hidden_size": 512,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 32_000,
}
QWEN3_MOE = COMMON | {
    "model_type": "qwen3_moe",
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 256,
    "norm_topk_prob": True,
}
# Its feed-forward is as wide as the eight experts that a token takes above.
QWEN3_5 = COMMON | {
    "model_type": "qwen3_5_text",
    "intermediate_size": 2048,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


def linear_flops(inputs: int, outputs: int, *, lora: bool) -> int:
    """A frozen weight is in two products, and each of LoRA's factors in three."""
    return 2 * (2 * inputs * outputs + (3 * RANK * (inputs + outputs) if lora else 0))


def attention_flops(config: Any, *, gated: bool) -> float:
    hidden, size = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    widths = [(2 if gated else 1) * queries, keys, keys, queries]
    scores = 2 * 6 * queries * TOKENS / 2
    return float(scores + sum(linear_flops(hidden, width, lora=True) for width in widths))


def head_flops(config: Any) -> int:
    return linear_flops(config["hidden_size"], config["vocab_size"], lora=False)


def moe_flops(config: Any, *, lora: bool) -> float:
    hidden, width = config["hidden_size"], config["moe_intermediate_size"]
    expert = linear_flops(hidden, 2 * width, lora=lora) + linear_flops(width, hidden, lora=lora)
    block = attention_flops(config, gated=False) + config["num_experts_per_tok"] * expert
    return float(config["num_hidden_layers"] * block + head_flops(config))


def hybrid_flops(config: Any) -> float:
    """Counts the delta rule as the plain recurrence: three products forward and six backward."""
    hidden, size = config["hidden_size"], config["linear_key_head_dim"]
    keys = config["linear_num_key_heads"] * size
    values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    widths = [2 * keys + values, values, values]
    delta = 2 * 9 * size * values + sum(linear_flops(hidden, w, lora=True) for w in widths)
    mixers = sum(
        delta if kind == "linear_attention" else attention_flops(config, gated=True)
        for kind in config["layer_types"]
    )
    feed_forward = 3 * linear_flops(hidden, config["intermediate_size"], lora=True)
    return float(mixers + config["num_hidden_layers"] * feed_forward + head_flops(config))


def with_model(setup: Setup, config: dict[str, Any]) -> Setup:
    folder = setup.work / config["model_type"]
    measure([sys.executable, BENCH / "random_model.py", json.dumps(config), folder]).checked()
    return dataclasses.replace(setup, model=folder)


def experts(setup: Setup, options: Options) -> None:
    setup = with_model(setup, QWEN3_MOE)
    for lora in (False, True):
        targets = f"{ATTENTION},experts" if lora else ATTENTION
        report("LoRA on", targets)
        workload = Workload(partial(moe_flops, lora=lora), targets, ("grouped_mm", "eager"))
        Comparison(setup, options, {}, workload).run()


def hybrid(setup: Setup, options: Options) -> None:
    Comparison(with_model(setup, QWEN3_5), options, {}, Workload(hybrid_flops)).run()


def long_row(setup: Setup, options: Options) -> None:
    workload = Workload(partial(flops_per_token, tokens=2048), rows=1, tokens=2048)
    Comparison(with_model(setup, gpu.SHAPES["qwen3-0.6b"]), options, {}, workload).run()


def large_model(setup: Setup, shape: random_gguf.Shape = random_gguf.QWEN3_30B_A3B) -> None:
    setup = quantized.with_model(setup, "large-moe", shape, random_gguf.q4_k_m(shape))
    size = setup.model.stat().st_size
    report("Q4_K_M file", megabytes(size))
    data = setup.random_rows(2, TOKENS, shape.vocabulary)
    flags = ("--targets", ATTENTION, "--batch-size", 1, "--warmup", 0, "--overwrite")
    # Without a limit it would keep all activations, in whatever memory is free.
    limit = ("--memory-limit", f"{size // 10**6 + 2500}MB")
    arguments = ("train", setup.model, data, "-o", setup.work / "large-moe", *flags, *limit)
    finished = setup.graft(*arguments, sample_private=True)
    log = setup.metrics("large-moe")
    if not all(step["tokens"] == TOKENS and math.isfinite(step["loss"]) for step in log):
        raise SystemExit(f"The steps on {setup.model} were not whole, or had no finite loss.")
    report(
        f"attention LoRA on {TOKENS} tokens",
        f"peak {megabytes(finished.private_bytes)} private under a limit of the file and 2.5 GB, "
        f"{log[-1]['seconds']:.0f} s a step",
    )
    setup.model.unlink()
