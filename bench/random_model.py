"""Saves a model with transformers' initial weights, in bf16, from its config in JSON."""

import json
import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

if __name__ == "__main__":
    config, folder = sys.argv[1:]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(config)))
    model.to(torch.bfloat16).save_pretrained(folder)
