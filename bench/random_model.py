"""Saves a model with transformers' initial weights, in bf16, from its config in JSON.

A third argument names a device, for a dense model of billions of weights. They are then drawn there
in bf16, and saved by several threads.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

SHARDS = 64
WRITERS = 8


def save_shards(weights: dict[str, torch.Tensor], folder: Path) -> None:
    """save_pretrained would copy all of them to the host and then write them, on one thread."""
    files = {name: f"model-{i % SHARDS:05}.safetensors" for i, name in enumerate(weights)}

    def save(file: str) -> None:
        shard = {name: weights[name].detach().cpu() for name in files if files[name] == file}
        save_file(shard, folder / file, {"format": "pt"})

    with ThreadPoolExecutor(WRITERS) as writers:
        list(writers.map(save, set(files.values())))
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def main() -> None:
    config = AutoConfig.for_model(**json.loads(sys.argv[1]))
    folder = Path(sys.argv[2])
    torch.manual_seed(0)
    if len(sys.argv) == 3:
        AutoModelForCausalLM.from_config(config).to(torch.bfloat16).save_pretrained(folder)
        return
    with torch.device(sys.argv[3]):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.config.save_pretrained(folder)
    save_shards(dict(model.named_parameters()), folder)


if __name__ == "__main__":
    main()
