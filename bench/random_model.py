"""Saves a model with transformers' initial weights, in bf16, from its config in JSON.

A third argument names a device to draw them on, which for billions of weights saves minutes.
"""

import json
import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

if __name__ == "__main__":
    config, folder, device = [*sys.argv[1:], "cpu"][:3]
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(config)))
    model.to(torch.bfloat16).save_pretrained(folder)
