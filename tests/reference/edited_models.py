"""Edited copies of models and adapters, and the check that Graft and transformers agree on them."""

import json
import shutil
import warnings

import safetensors.torch
import tiny_models
import torch

ABSENT = object()


def absent(*keys):
    return dict.fromkeys(keys, ABSENT)


def old_rope(scaling):
    return {"rope_parameters": ABSENT, "rope_theta": 900.0, "rope_scaling": scaling}


def edit_json(path, changes):
    merged = json.loads(path.read_text()) | changes
    path.write_text(
        json.dumps({key: value for key, value in merged.items() if value is not ABSENT})
    )


def edited(source, target, tensors=None, **changes):
    """Copies a model or adapter, changing its config and passing its tensors through a function."""
    shutil.copytree(source, target)
    kind = "adapter_" if (target / "adapter_config.json").exists() else ""
    edit_json(target / f"{kind}config.json", changes)
    if tensors is not None:
        weights = tensors(safetensors.torch.load_file(source / f"{kind}model.safetensors"))
        safetensors.torch.save_file(weights, target / f"{kind}model.safetensors", {"format": "pt"})
    return target


def renamed(old, new):
    return lambda tensors: {name.replace(old, new, 1): value for name, value in tensors.items()}


def without(part):
    return lambda tensors: {name: value for name, value in tensors.items() if part not in name}


def load(model, adapter=None):
    with warnings.catch_warnings(action="ignore"):
        return tiny_models.load(model, adapter)


class Checker:
    """Runs Graft on two rows whose ids fit every tiny model."""

    def __init__(self, graft, folder):
        self.graft = graft
        self.folder = folder
        ids = torch.randint(3, 300, (90,), generator=torch.Generator().manual_seed(0)).tolist()
        self.rows = [{"input_ids": ids[:81]}, {"input_ids": ids[81:]}]
        self.data = tiny_models.write_jsonl(folder / "rows.jsonl", self.rows)

    def evaluate(self, model, adapter, *flags, status=0):
        if adapter is not None:
            flags += ("--adapter", adapter)
        return self.graft("eval", model, self.data, "--precision", "f32", *flags, status=status)

    def agrees(self, reference, model, adapter=None):
        """Compares each token's log-probability, and returns Graft's messages."""
        file = self.folder / "logprobs.jsonl"
        process = self.evaluate(model, adapter, "--logprobs", file)
        actual = torch.cat([torch.tensor(row) for row in tiny_models.read_jsonl(file)])
        with torch.no_grad():
            expected = torch.cat(tiny_models.log_probabilities(reference, self.rows))
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
        return process.stderr

    def refusal(self, model, adapter=None):
        return self.evaluate(model, adapter, status=2).stderr

    def train(self, model, *flags, lr=0.01):
        output = self.folder / "trained"
        settings = ("--precision", "f32", "--steps", 2, "--lr", lr, "--warmup", 0)
        self.graft("train", model, self.data, "-o", output, *settings, *flags)
        return output
