"""The reader and the writer against the safetensors package."""

import subprocess

import pytest
import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file, save_file

TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@pytest.fixture
def copy(build_dir, tmp_path):
    def run(source, *arguments):
        output = tmp_path / "copy.safetensors"
        command = [build_dir / "tests/safetensors_tool", source, output, *arguments]
        return output, subprocess.run(command, capture_output=True, text=True, check=False)

    return run


@pytest.fixture
def tensors():
    generator = torch.Generator().manual_seed(0)
    shapes = {"scalar": (), "empty": (3, 0), 'é "odd"\n': (3, 5, 7), "long": (131, 1001)}
    return {
        f"{name}.{type_name}": torch.randn(shape, generator=generator).to(dtype)
        for name, shape in shapes.items()
        for type_name, dtype in TYPES.items()
    }


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}])
def test_a_copy_has_the_packages_own_bytes(copy, tensors, tmp_path, metadata):
    source = tmp_path / "source.safetensors"
    save_file(tensors, source, metadata)
    output, result = copy(source)
    assert result.returncode == 0, result.stderr
    assert output.read_bytes() == source.read_bytes()


@pytest.mark.parametrize("type_name", TYPES)
def test_conversion_rounds_as_torch_does(copy, tensors, tmp_path, type_name):
    save_file(tensors, tmp_path / "source.safetensors")
    output, result = copy(tmp_path / "source.safetensors", type_name)
    assert result.returncode == 0, result.stderr
    assert_equal(load_file(output), {k: v.to(TYPES[type_name]) for k, v in tensors.items()})


def test_shards_written_by_huggingface_hub(copy, tensors, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    tensors = {name: tensor for name, tensor in tensors.items() if tensor.numel()}
    save_torch_state_dict(dict(tensors), folder, max_shard_size=300_000)
    assert len(list(folder.glob("*.safetensors"))) > 2
    output, result = copy(folder)
    assert result.returncode == 0, result.stderr
    assert_equal(load_file(output), tensors)


@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        (torch.float64, "F64"),
        (torch.complex64, "C64"),
        (torch.int64, "I64"),
        (torch.int32, "I32"),
        (torch.int16, "I16"),
        (torch.uint8, "U8"),
        (torch.bool, "BOOL"),
        (torch.float8_e4m3fn, "F8_E4M3"),
        (torch.float8_e5m2, "F8_E5M2"),
    ],
)
def test_other_types_open_and_are_refused_by_name_when_read(copy, tmp_path, dtype, name):
    save_file({"buffer": torch.ones(2, 3).to(dtype)}, tmp_path / "source.safetensors")
    _, result = copy(tmp_path / "source.safetensors")
    assert result.returncode == 2
    assert f"tensor 'buffer' is {name}, which is not supported" in result.stderr
