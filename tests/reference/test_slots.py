"""A slot's bytes, against a layout that is computed here from an adapter's file."""

import subprocess

import pytest
import tiny_models
import torch
from edited_models import edited, load
from slot_layout import MAX_RANK, expected_slot


@pytest.fixture
def pool(build_dir):
    def run(model, precision, *adapters, targets="all-linear", rank=MAX_RANK, status=0):
        command = [
            build_dir / "tests" / "slot_tool",
            model,
            precision,
            str(rank),
            targets,
            *adapters,
        ]
        process = subprocess.run(command, capture_output=True, check=False)
        assert process.returncode == status, process.stderr
        return process.stdout, process.stderr.decode()

    return run


def with_ties(factor):
    """Its first values lie half way between two of bf16, above an even and an odd one."""
    factor.view(-1)[:2] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])
    return factor


@pytest.mark.parametrize(("precision", "held"), [("auto", torch.bfloat16), ("f32", torch.float32)])
@pytest.mark.parametrize("source", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_small_adapter_after_a_large_one(
    pool, tiny_model, tiny_adapter, tmp_path, source, precision, held
):
    model = tiny_model("mistral")
    large = tiny_adapter(model, r=MAX_RANK)
    settings = {
        "target_modules": ["q_proj", "down_proj"],
        "r": 3,
        "rank_pattern": {"1.mlp.down_proj": 1},
    }
    small = edited(
        tiny_models.make_adapter(tmp_path / "f32", model, **settings),
        tmp_path / "small",
        lambda factors: {name: with_ties(value).to(source) for name, value in factors.items()},
    )
    for adapters in ([large], [large, small]):
        expected = expected_slot(model, adapters[-1], held)
        slots, places = pool(model, precision, *adapters)
        assert slots == bytes(len(expected)) + expected + bytes(len(expected))
    a, b = MAX_RANK * 54 * held.itemsize, 84 * MAX_RANK * held.itemsize
    assert places.split() == [str(size) for size in (0, a, a + -a % 64, b)]


def test_each_expert_has_a_padded_region(pool, tiny_model, tiny_adapter):
    model = tiny_model("mixtral")
    adapter = tiny_adapter(
        model, target_modules=("q_proj",), target_parameters=("experts.down_proj",)
    )
    slots, _ = pool(model, "f32", adapter, targets="q_proj,experts.down_proj")
    values = torch.frombuffer(bytearray(slots), dtype=torch.float32).view(3, -1)[1]

    def take(*shape):
        nonlocal values
        size = torch.Size(shape).numel()
        region, values = values[:size], values[size + -size % 16 :]
        return region.view(shape)

    merged, base = load(model, adapter).merge_and_unload(), load(model)
    for after, before in zip(merged.model.layers, base.model.layers, strict=True):
        take(MAX_RANK, 54), take(84, MAX_RANK)
        a, b = take(5, MAX_RANK, 37), take(5, 54, MAX_RANK)
        assert not a[:, 5:].any() and not b[..., 5:].any()
        change = after.mlp.experts.down_proj - before.mlp.experts.down_proj
        torch.testing.assert_close(7 / 5 * b @ a, change)


def test_what_does_not_fit_is_refused(pool, tiny_model, tiny_adapter, tmp_path):
    model = tiny_model("mistral")
    adapter = tiny_adapter(model)
    assert "above the limit of 4" in pool(model, "auto", adapter, rank=4, status=1)[1]
    assert "do not cover" in pool(model, "auto", adapter, targets="q_proj", status=1)[1]
    huge = edited(adapter, tmp_path / "huge", lambda f: {n: v * 0 + 3.4e38 for n, v in f.items()})
    assert "not all finite in BF16" in pool(model, "auto", huge, status=1)[1]
    assert pool(model, "f32", huge)[0]
