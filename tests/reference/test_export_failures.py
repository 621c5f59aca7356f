"""An export appears whole or not at all, and replaces nothing unasked."""

import json
import os
import resource
import shutil
import signal
import struct
import subprocess
import time
from pathlib import Path

import pytest
import torch
from edited_models import edited
from exports import make_adapter

FORMATS = ["gguf", "hf", "gguf-adapter"]


@pytest.fixture(scope="module")
def model(source):
    return source("llama").folder


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    return make_adapter(tmp_path_factory.mktemp("adapter"), model)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def limited(kind, amount):
    return lambda: resource.setrlimit(kind, (amount, amount))


def hollow_model(folder, vocabulary, hidden):
    """Nearly all of it is its embedding, and all of it a hole in the file, which reads as zeros."""
    folder.mkdir()
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": 32}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 32}
    config = {"model_type": "llama", "tie_word_embeddings": True} | sizes | heads
    (folder / "config.json").write_text(json.dumps(config))
    inward = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]
    block = (
        {name: [32, hidden] for name in [*inward, "mlp.gate_proj", "mlp.up_proj"]}
        | {name: [hidden, 32] for name in ["self_attn.o_proj", "mlp.down_proj"]}
        | {name: [hidden] for name in ["input_layernorm", "post_attention_layernorm"]}
    )
    shapes = {f"layers.0.{name}": shape for name, shape in block.items()}
    header, end = {}, 0
    for name, shape in (shapes | {"norm": [hidden], "embed_tokens": [vocabulary, hidden]}).items():
        begin, end = end, end + 2 * torch.Size(shape).numel()
        entry = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, end]}
        header[f"model.{name}.weight"] = entry
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    return folder


@pytest.mark.parametrize("kind", FORMATS)
def test_a_failed_write_leaves_nothing_and_keeps_an_earlier_export(
    export, model, adapter, tmp_path, kind
):
    output = tmp_path / "new/folders/out"
    cut = {"preexec_fn": limited(resource.RLIMIT_FSIZE, 20_000), "status": 1}
    assert "File too large" in export(model, kind, adapter=adapter, output=output, **cut).stderr
    assert contents(tmp_path) == {}

    export(model, kind, adapter=adapter, output=output)
    earlier = contents(tmp_path)
    assert "--overwrite" in export(model, kind, adapter=adapter, output=output, status=2).stderr
    export(model, kind, "--overwrite", "--type", "f16", adapter=adapter, output=output, **cut)
    assert contents(tmp_path) == earlier
    export(model, kind, "--overwrite", "--type", "f16", adapter=adapter, output=output)
    assert contents(tmp_path).keys() == earlier.keys() and contents(tmp_path) != earlier


def bytes_written(process):
    lines = Path(f"/proc/{process.pid}/io").read_text().splitlines()
    return int(dict(line.split(": ") for line in lines)["wchar"])


@pytest.mark.parametrize("kind", ["gguf", "hf"])
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_leaves_nothing(build_dir, export, model, tmp_path, kind, sent):
    large = hollow_model(tmp_path / "large", 1 << 18, 4096)
    place = tmp_path / "place"
    place.mkdir()
    command = [build_dir / "graft", "export", large, "-o", place / "out", "--format", kind]
    process = subprocess.Popen([*command, "--threads", "1"], stderr=subprocess.PIPE, text=True)
    while bytes_written(process) < 1 << 20:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)
    process.send_signal(sent)
    messages = process.communicate()[1]
    if sent == signal.SIGINT:
        assert process.returncode == 130 and "nothing was written" in messages
    elif kind == "hf":
        # A killed process cannot remove its hidden folder, so the next export does.
        assert not (place / "out").exists()
        shutil.rmtree(export(model, kind, output=place / "next").output)
    assert contents(place) == {}


def test_memory_does_not_grow_with_a_tensor(export, tmp_path):
    # In f32 the embedding takes five times the limit.
    large = hollow_model(tmp_path / "large", 1 << 15, 2048)
    cap = limited(resource.RLIMIT_DATA, 50 << 20)
    process = export(large, "gguf", "--type", "f16", "--threads", 2, preexec_fn=cap)
    assert process.output.stat().st_size > 1 << 27
    assert "has no tokenizer" in process.stderr and process.facts["modelfile"] is None
    process.output.unlink()


@pytest.mark.parametrize("kind", ["gguf", "hf"])
def test_free_space_is_checked_first(export, tmp_path, kind):
    hidden = 1 << 16
    rows = shutil.disk_usage(tmp_path).free // (2 * hidden)
    large = hollow_model(tmp_path / "large", rows, hidden)
    # Without the check, the limit would end it before the disk fills.
    cap = limited(resource.RLIMIT_FSIZE, 1 << 20)
    assert "make room" in export(large, kind, "--type", "f32", status=1, preexec_fn=cap).stderr
    assert list(tmp_path.iterdir()) == [large]
    shutil.rmtree(large)


def test_inputs_are_never_replaced(export, source, adapter, tmp_path):
    model = shutil.copytree(source("llama").folder, tmp_path / "model")
    file = Path(shutil.copy(source("llama").gguf, tmp_path))
    adapter = shutil.copytree(adapter, tmp_path / "adapter")
    (tmp_path / "link").symlink_to(model)
    other = shutil.copytree(adapter, tmp_path / "other")
    before = contents(tmp_path)
    for base, kind, output, message in [
        (model, "hf", tmp_path / "link", "never replaced"),
        (model, "hf", adapter, "never replaced"),
        (model, "hf", other, "holds an adapter"),
        (model, "hf", file, "needs a folder"),
        (model, "gguf", model / "model.safetensors", "never replaced"),
        (model, "gguf", adapter / "adapter_model.safetensors", "never replaced"),
        (model, "gguf", other, "is a folder"),
        (model, "gguf", file / "inside.gguf", "is not a folder"),
        (file, "gguf", file, "never replaced"),
        (file, "gguf-adapter", file, "never replaced"),
    ]:
        process = export(base, kind, "--overwrite", adapter=adapter, output=output, status=2)
        assert message in process.stderr, output
    assert contents(tmp_path) == before
    os.mkfifo(tmp_path / "pipe")
    assert "pipe" in export(model, "gguf", "--overwrite", output=tmp_path / "pipe", status=2).stderr
    assert (tmp_path / "pipe").is_fifo()


def test_each_model_keeps_its_own_modelfile(export, model, tmp_path):
    def modelfile(name, *flags, **options):
        return export(model, "gguf", *flags, output=tmp_path / name, **options)

    assert modelfile("first.gguf").facts["modelfile"] == str(tmp_path / "Modelfile")
    assert modelfile("second.gguf").facts["modelfile"] == str(tmp_path / "second.Modelfile")
    (tmp_path / "first.gguf").unlink()
    edited_text = (tmp_path / "Modelfile").read_text() + "PARAMETER temperature 0\n"
    (tmp_path / "Modelfile").write_text(edited_text)
    assert "Modelfile exists" in modelfile("first.gguf", status=2).stderr
    modelfile("second.gguf", "--overwrite")
    assert (tmp_path / "Modelfile").read_text() == edited_text


@pytest.mark.parametrize(
    ("kind", "value", "flags", "message"),
    [
        *[(kind, float("nan"), [], "layers.1.mlp.up_proj' are not all finite") for kind in FORMATS],
        ("hf", 1e7, ["--type", "f16"], "layers.1.mlp.up_proj.weight': it holds"),
        ("gguf", 1e12, ["--type", "q8_0"], "tensor 'blk.1.ffn_up.weight'"),
    ],
)
def test_values_that_cannot_be_written(
    export, model, adapter, tmp_path, kind, value, flags, message
):
    def spoil(tensors):
        tensors["base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"][7, 2] = value
        return tensors

    spoilt = edited(adapter, tmp_path / "spoilt", spoil)
    assert message in export(model, kind, *flags, adapter=spoilt, status=2).stderr
    assert list(tmp_path.iterdir()) == [spoilt]


@pytest.mark.parametrize(
    ("kind", "flags", "status", "message"),
    [
        ("hf", ["--type", "q8_0"], 2, "use --format gguf"),
        ("gguf-adapter", [], 2, "needs --adapter"),
        ("gguf", ["--shard-size", "1GB"], 2, "--shard-size has no effect"),
        ("gguf", ["--chat-template-kwargs", '{"mood": 1}'], 0, "`mood` in --chat-template-kwargs"),
        ("hf", ["--recompute", "as-forward"], 0, "--recompute has no effect"),
        ("gguf", ["--recompute", "as-forward"], 0, "--recompute has no effect"),
    ],
)
def test_flags_without_effect(export, model, kind, flags, status, message):
    process = export(model, kind, *flags, status=status)
    assert message in process.stderr
    assert process.output.exists() == (status == 0)
