"""What the tests of `graft export` share: models with tokenizers, and readers of the results."""

import functools
import itertools
import json
import warnings

import numpy as np
import safetensors.torch
import tiny_models
import torch
from edited_models import load
from llama_cpp_converter import convert
from llama_cpp_converter import load as load_from_llama_cpp
from llama_cpp_programs import llama_server
from tiny_tokenizers import add_tokenizer

# llama.cpp runs only heads that fill the width, and blocks need rows of 32 or 256 values.
NARROW = {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 16, "intermediate_size": 96}
WIDE = {"hidden_size": 256, "num_attention_heads": 2, "head_dim": 128, "intermediate_size": 256}
PLAIN = {
    "llama": NARROW | {"vocab_size": 331},
    "smollm2": NARROW,
    "qwen2": NARROW | {"use_sliding_window": False},
    "gpt2": {"n_embd": 64, "n_head": 4, "n_inner": 256, "n_ctx": 300}
    | {"scale_attn_by_inverse_layer_idx": False},
    "gemma3": NARROW
    | {"num_hidden_layers": 6, "sliding_window_pattern": 6, "query_pre_attn_scalar": 16},
    "phi3": {"hidden_size": 96, "rope_parameters": {"rope_type": "default", "rope_theta": 700.0}},
}


class Source:
    """A tiny model that GGUF can describe, with its tokenizer and llama.cpp's conversion of it."""

    def __init__(self, folder, family, **options):
        self.folder = tiny_models.make_model(
            folder / "model", family, **PLAIN.get(family, NARROW) | options
        )
        self.pre = add_tokenizer(self.folder, family)

    @functools.cached_property
    def gguf(self):
        return convert(self.folder, self.folder.with_suffix(".gguf"), outtype="f32", pre=self.pre)


class Exporter:
    """Runs the command into a new path, and returns the process with `output` and `facts` added."""

    def __init__(self, graft, folder):
        self.graft = graft
        self.paths = (folder / "out" / f"export{number}" for number in itertools.count())

    def __call__(self, model, kind, *flags, adapter=None, output=None, status=0, **options):
        output = output or next(self.paths).with_suffix("" if kind == "hf" else ".gguf")
        flags += ("--adapter", adapter) if adapter else ()
        command = ("export", model, "-o", output, "--format", kind, "--json", *flags)
        process = self.graft(*command, status=status, **options)
        process.output = output
        process.facts = json.loads(process.stdout) if status == 0 else None
        return process


def make_adapter(folder, model, **config):
    with warnings.catch_warnings(action="ignore"):
        return tiny_models.make_adapter(folder, model, **config)


def merged_by_peft(model, adapter):
    """With a head of its own, since PEFT's merge would change a tied weight for both its users."""
    adapted = load(model, adapter)
    for module in adapted.modules():
        if isinstance(module, torch.nn.Embedding):
            module.weight = torch.nn.Parameter(module.weight.detach().clone())
    with warnings.catch_warnings(action="ignore"):
        merged = adapted.merge_and_unload()
    ends = merged.get_input_embeddings().weight, merged.get_output_embeddings().weight
    merged.config.tie_word_embeddings = torch.equal(*ends)
    if merged.config.tie_word_embeddings:
        merged.get_output_embeddings().weight = ends[0]
    return merged


def rounding(before, merged, written):
    """The share of the change that is lost, and the noise beside it, by least squares."""
    change, kept = (merged - before).ravel(), (written - before).ravel()
    share = change @ kept / (change @ change)
    return 1 - share, np.linalg.norm(kept - share * change) / np.linalg.norm(change)


def scores_in_llama_cpp(model, adapter, reference, folder):
    """The log-probabilities of its likeliest next tokens, and the reference's for the same."""
    prompt = list(range(5, 300, 17))
    exact = ("--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32")
    with llama_server(model, folder, *exact, *(("--lora", adapter) if adapter else ())) as server:
        # The server fails on an answer that is not UTF-8. The grammar leaves the scores.
        request = {"prompt": prompt, "n_predict": 1, "n_probs": 50, "grammar": "root ::= [a-z]+"}
        answer = server.ask("/completion", request)
    top = answer["completion_probabilities"][0]["top_logprobs"]
    with torch.no_grad():
        expected = reference(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    return torch.tensor([entry["logprob"] for entry in top]), expected[[e["id"] for e in top]]


def folder_tensors(folder):
    files = sorted(folder.glob("model*.safetensors"))
    return {k: v for file in files for k, v in safetensors.torch.load_file(file).items()}


class GgufFile:
    """A file as the `gguf` package reads it."""

    def __init__(self, path):
        self.package = load_from_llama_cpp("gguf")
        self.reader = self.package.GGUFReader(path)
        self.tensors = {tensor.name: tensor for tensor in self.reader.tensors}

    def __getitem__(self, key):
        return self.reader.fields[key].contents()

    def __contains__(self, key):
        return key in self.reader.fields

    def metadata(self):
        fields = self.reader.fields.items()
        return {k: (f.types, f.contents()) for k, f in fields if not k.startswith("GGUF.")}

    def layout(self):
        """Each tensor's type and its four sizes, of which a file need not state the last ones."""
        return {
            name: (tensor.tensor_type.name, [*tensor.shape.tolist(), 1, 1, 1][:4])
            for name, tensor in self.tensors.items()
        }

    def bytes(self):
        return {name: tensor.data.tobytes() for name, tensor in self.tensors.items()}

    def values(self, name):
        tensor = self.tensors[name]
        return self.package.dequantize(tensor.data, tensor.tensor_type).astype(np.float64)


def write_gguf(path, architecture, metadata, tensors):
    """`metadata` holds texts, floats and lists of integers."""
    writer = load_from_llama_cpp("gguf").GGUFWriter(path, architecture)
    for key, value in metadata.items():
        add = {str: writer.add_string, float: writer.add_float32, list: writer.add_array}
        add[type(value)](key, value)
    for name, values in tensors.items():
        writer.add_tensor(name, np.array(values, np.float32))
    finish(writer)
    return path


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
