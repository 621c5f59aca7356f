"""A slot's bytes, computed from an adapter's file."""

import torch
from edited_models import load
from safetensors.torch import load_file

MAX_RANK = 9


def aligned(region):
    raw = region.contiguous().view(torch.uint8).numpy().tobytes()
    return raw + bytes(-len(raw) % 64)


def expected_slot(model, adapter, dtype):
    factors = load_file(adapter / "adapter_model.safetensors")
    slot = b""
    for name, layer in load(model).named_modules():
        if not name.endswith("_proj"):
            continue
        a = torch.zeros(MAX_RANK, layer.in_features, dtype=dtype)
        b = torch.zeros(layer.out_features, MAX_RANK, dtype=dtype)
        if (own := factors.get(f"base_model.model.{name}.lora_A.weight")) is not None:
            a[: len(own)] = own
            b[:, : len(own)] = factors[f"base_model.model.{name}.lora_B.weight"]
        slot += aligned(a) + aligned(b)
    return slot + bytes(64)
