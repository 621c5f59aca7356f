"""Decoding against the gguf package, and quantising against llama-quantize and bitsandbytes.

The unit tests hold the vector decoders to the bits of the plain ones, which run here.
"""

import functools
import subprocess

import llama_cpp_converter
import llama_cpp_programs
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors import safe_open

gguf = llama_cpp_converter.load("gguf")

SEARCHED = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
SEARCHED += ["IQ4_NL", "IQ4_XS", "MXFP4"]
TYPES = ["Q8_0", *SEARCHED]
SHAPE = (128, 256)


@pytest.fixture(scope="module")
def tool(build_dir):
    def run(action, kind, array, status=0):
        command = [build_dir / "tests" / "quantize_tool", action, kind]
        process = subprocess.run(command, input=array.tobytes(), capture_output=True, check=False)
        assert process.returncode == status, process.stderr
        if status != 0:
            return process.stderr.decode()
        return np.frombuffer(process.stdout, np.uint8 if action == "encode" else np.float32)

    return run


@pytest.fixture(scope="module")
def samples():
    generator = np.random.default_rng(0)
    drawn = {
        "normal": generator.normal(0, 0.02, SHAPE),
        "heavy-tailed": 0.02 * generator.standard_t(3, SHAPE),
        "faint": generator.normal(0, 1e-5, SHAPE),
    }
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    with safe_open(path, "pt") as file:
        for name in ("embed_tokens", "layers.0.self_attn.q_proj", "layers.11.mlp.down_proj"):
            weight = file.get_slice(f"model.{name}.weight")[:100].float().numpy()
            drawn[name] = np.resize(weight, SHAPE)
    return {name: values.astype(np.float32) for name, values in drawn.items()}


@pytest.fixture(scope="module")
def llama_quantize(samples, tmp_path_factory):
    """Gives the blocks that it makes of each sample, in one type."""
    folder = tmp_path_factory.mktemp("samples")
    writer = gguf.GGUFWriter(folder / "f32.gguf", "llama")
    writer.add_block_count(len(samples))
    writer.add_context_length(16)
    writer.add_embedding_length(SHAPE[1])
    writer.add_feed_forward_length(SHAPE[0])
    writer.add_head_count(4)
    writer.add_layer_norm_rms_eps(1e-5)
    names = {f"blk.{block}.ffn_up.weight": name for block, name in enumerate(samples)}
    for tensor, name in names.items():
        writer.add_tensor(tensor, samples[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    @functools.cache
    def run(kind):
        output = folder / f"{kind}.gguf"
        flags = ("--tensor-type", f"ffn_up={kind}")
        llama_cpp_programs.quantize(folder / "f32.gguf", output, "Q8_0", *flags)
        tensors = gguf.GGUFReader(output).tensors
        assert {tensor.tensor_type.name for tensor in tensors} == {kind}
        return {names[tensor.name]: np.array(tensor.data).ravel() for tensor in tensors}

    return run


def dequantize(blocks, kind):
    with np.errstate(invalid="ignore", over="ignore"):
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])


def squared_error(blocks, kind, values):
    return np.square(dequantize(blocks, kind).astype(np.float64) - values.ravel()).sum()


def bits(values):
    return np.where(np.isnan(values), np.float32("nan"), values).view(np.uint32)


@pytest.mark.parametrize("kind", TYPES)
def test_decoding_gives_the_bits_of_the_gguf_package(tool, llama_quantize, kind):
    _, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    noise = np.random.default_rng(1).integers(0, 256, 3000 * size, np.uint8)
    fills = np.arange(256, dtype=np.uint8).repeat(size)
    blocks = np.concatenate([noise, fills, *llama_quantize(kind).values()])
    expected = dequantize(blocks, kind)
    np.testing.assert_array_equal(bits(tool("decode", kind, blocks)), bits(expected))


def test_q8_0_has_the_bytes_of_the_gguf_package(tool, samples):
    # With a largest value of 127 the scale is 1, so halves stay exactly between two codes.
    halves = np.arange(-124, 124).reshape(8, 31) + 0.5
    near_halves = np.nextafter(halves.astype(np.float32), 0)
    ties = np.pad(np.vstack([halves, near_halves]), ((0, 0), (0, 1)), constant_values=127)
    parts = [ties, np.zeros(32), np.full(32, -1e-30), *samples.values()]
    values = np.concatenate([part.ravel() for part in parts]).astype(np.float32)
    expected = gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0)
    np.testing.assert_array_equal(tool("encode", "Q8_0", values), expected)


@pytest.mark.parametrize("kind", SEARCHED)
def test_the_error_is_no_worse_than_llama_quantizes(tool, samples, llama_quantize, kind):
    ratios = {
        name: squared_error(tool("encode", kind, values), kind, values)
        / squared_error(llama_quantize(kind)[name], kind, values)
        for name, values in samples.items()
    }
    assert max(ratios.values()) <= 1, ratios


@pytest.mark.parametrize("kind", TYPES)
def test_quantising_again_loses_little_more(tool, samples, llama_quantize, kind):
    """A merge quantises weights that have moved only a little from their old grids."""
    blocks = llama_quantize(kind)["normal"]
    first = squared_error(blocks, kind, samples["normal"])
    values = dequantize(blocks, kind)
    assert squared_error(tool("encode", kind, values), kind, values) <= 0.15 * first


@pytest.mark.parametrize("kind", TYPES)
def test_flat_blocks_and_lone_values(tool, kind):
    lone = np.zeros(256)
    lone[77] = 3
    rows = np.array([np.zeros(256), np.full(256, 1e-42), np.full(256, 0.75), lone, -lone])
    rows = np.vstack([rows, -rows[2]]).astype(np.float32)
    decoded = dequantize(tool("encode", kind, rows), kind).reshape(rows.shape)
    assert not decoded[0].any()
    np.testing.assert_allclose(decoded[1], 0, atol=1e-5)
    # IQ4 has no code for zero, and one of 1 beside its largest of 127.
    np.testing.assert_allclose(decoded[2:], rows[2:], rtol=0.01, atol=0.03)


@pytest.mark.parametrize("kind", [*TYPES, "NF4"])
def test_values_that_a_type_cannot_hold_are_refused(tool, kind):
    values = np.ones(20 * 1024, np.float32)
    cases = {np.nan: "not a number", -np.inf: "infinite", 3e38: "too large"}
    if kind not in ("MXFP4", "NF4"):
        cases[-1e12] = "too large"
    for value, cause in cases.items():
        values[-3] = value
        message = tool("encode", kind, values, status=2)
        assert cause in message
        assert kind in message


@pytest.mark.parametrize("count", [1, 63, 20_001, 32_768])
def test_nf4_has_the_bytes_of_bitsandbytes(tool, samples, count):
    import torch
    from bitsandbytes.functional import quantize_4bit

    values = samples["heavy-tailed"].ravel()[:count].copy()
    values[128:192] = 0
    codes, state = quantize_4bit(torch.from_numpy(values), blocksize=64, quant_type="nf4")
    expected = codes.numpy().tobytes() + state.absmax.numpy().tobytes()
    assert tool("encode", "NF4", values).tobytes() == expected
