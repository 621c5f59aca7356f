"""Folders that hold only a tokenizer, and what llama.cpp's converter and programs make of them."""

import json
import struct
import subprocess

import transformers
from llama_cpp_converter import convert, load
from tiny_tokenizers import CORPUS, add_tokenizer

transformers.logging.set_verbosity_error()

# By style of tokenizer: the model's type and class.
MODELS = {
    "llama": ("llama", "LlamaForCausalLM"),
    "llama2": ("llama", "LlamaForCausalLM"),
    "smollm2": ("llama", "LlamaForCausalLM"),
    "smollm3": ("smollm3", "SmolLM3ForCausalLM"),
    "mistral": ("mistral", "MistralForCausalLM"),
    "qwen2": ("qwen2", "Qwen2ForCausalLM"),
    "qwen3": ("qwen3", "Qwen3ForCausalLM"),
    "gpt2": ("gpt2", "GPT2LMHeadModel"),
    "gemma": ("gemma", "GemmaForCausalLM"),
    "gemma2": ("gemma2", "Gemma2ForCausalLM"),
    "gemma3": ("gemma3_text", "Gemma3ForCausalLM"),
    "gemma4": ("gemma4_text", "Gemma4ForCausalLM"),
    "phi3": ("phi3", "Phi3ForCausalLM"),
    "glm4": ("glm4", "Glm4ForCausalLM"),
}

# What each family asks of add_gguf_vocabulary.
LLAMA = {
    "sources": ["Pieces", "JsonAsPieces", "Merges"],
    "space_prefix": "FromConfig",
    "overrides": [
        {"if_size": 32016, "end_of_turn": 32010},
        {"if_size": 49152, "adds_begin": False},
    ],
}
END = "<|endoftext|>"
RECIPES = {
    **dict.fromkeys(["llama", "llama2", "smollm2", "smollm3", "mistral"], LLAMA),
    **{name: {"sources": ["Pieces", "Merges"]} for name in ["qwen2", "qwen3"]},
    "gpt2": {"sources": ["Merges"]},
    "gemma": {"sources": ["Pieces"], "space_prefix": "Off", "overrides": [{"end_of_turn": 107}]},
    "gemma2": {"sources": ["Pieces"], "space_prefix": "Off"},
    "gemma3": {"sources": ["Pieces", "Merges"], "space_prefix": "Off"},
    "gemma4": {
        "sources": ["JsonAsPiecesWithMerges"],
        "space_prefix": "Off",
        "overrides": [{"adds_begin": True}],
        "visible_tokens": ["<|tool_call>"],
    },
    "phi3": {"sources": ["MergesIfByteLevelClass", "PiecesAndJsonTokens"]},
    "glm4": {
        "sources": ["Merges"],
        "default_tokens": {"eos": END, "eot": "<|user|>", "unk": END, "bos": END},
        "preferred": ["glm4", "chatglm-bpe"],
    },
}
JSON = ("tokenizer.json",)
PIECES = ("tokenizer.model",)


def make_folder(folder, family, style=None, size=420, corpus=CORPUS, **options):
    """A config and a tokenizer in `style`, by default the family's. Returns `pre` for `convert`."""
    model_type, model_class = MODELS[family]
    config = transformers.AutoConfig.for_model(model_type, vocab_size=size, pad_token_id=None)
    extra = {"architectures": [model_class], "n_ctx": 64}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config.to_dict() | extra))
    return add_tokenizer(folder, style or family, corpus=corpus, **options)


def drop_keys(path, *keys):
    content = json.loads(path.read_text())
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in keys}))


def convert_vocabulary(folder, pre=None, output=None):
    return convert(folder, output or folder / "vocabulary.gguf", "f32", pre, ["--vocab-only"])


def read_metadata(path):
    """{key: [type, value]}, with an array's type of element. GGUFReader takes minutes for this."""
    data, place = path.read_bytes(), 16

    def number(code):
        nonlocal place
        [value] = struct.unpack_from("<" + code, data, place)
        place += struct.calcsize(code)
        return value

    def value(kind):
        nonlocal place
        if kind != 8:
            return number("BbHhIif?..Qqd"[kind])
        size = number("Q")
        place += size
        return data[place - size : place].decode()

    metadata = {}
    for _ in range(number("Q")):
        key, kind = value(8), number("I")
        if kind == 9:
            kind = number("I")
            metadata[key] = [kind, [value(kind) for _ in range(number("Q"))]]
        else:
            metadata[key] = [kind, value(kind)]
    return metadata


def write_metadata(path, metadata):
    """The reverse, for a file without tensors."""
    gguf = load("gguf")
    writer = gguf.GGUFWriter(path, "llama")
    for key, (number, value) in metadata.items():
        kind = gguf.GGUFValueType(number)
        kinds = (gguf.GGUFValueType.ARRAY, kind) if isinstance(value, list) else (kind,)
        writer.add_key_value(key, value, *kinds)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def run_tool(build_dir, name, *arguments, lines=(), status=0):
    """The lines of JSON that a test tool prints, or with another `status` its complaint."""
    process = subprocess.run(
        [build_dir / "tests" / name, *map(str, arguments)],
        input="\n".join(map(json.dumps, lines)).encode(),
        capture_output=True,
        check=False,
    )
    assert process.returncode == status, process.stderr.decode()
    if status:
        return process.stderr.decode()
    return [json.loads(line) for line in process.stdout.splitlines()]
