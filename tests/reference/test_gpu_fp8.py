"""`--precision fp8`, beside PyTorch with the same rounding."""

import json
import os

import pytest
import tiny_models
import torch
import training_runs as runs
from test_int8_training import error

FP8 = ("--precision", "fp8")


def rounded(x):
    """A power of two brings each row's largest value to between 128 and 256, for PyTorch's e4m3."""
    scale = torch.exp2(torch.frexp(x.abs().amax(-1, keepdim=True)).exponent - 8.0)
    return (x / scale).to(torch.float8_e4m3fn).to(x.dtype) * scale


class RoundedProduct(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.weight = weight
        return rounded(x) @ rounded(weight).T

    @staticmethod
    def backward(context, dy):
        return rounded(dy) @ rounded(context.weight.T).T, None


def with_rounding(model):
    for name, layer in model.named_modules():
        is_frozen = isinstance(layer, torch.nn.Linear) and not layer.weight.requires_grad
        if is_frozen and "lm_head" not in name:

            def forward(x, layer=layer):
                y = RoundedProduct.apply(x, layer.weight)
                return y if layer.bias is None else y + layer.bias

            layer.forward = forward
    return model


@pytest.fixture
def lora_job(gpu, graft, job, tiny_model, tiny_adapter):
    def build(family, width=144):
        # Ragged or narrow layers would stay in bf16.
        model = tiny_model(family, hidden_size=96, intermediate_size=width, head_dim=40)
        return job(model, tiny_models.random_rows(model, (40, 70)), tiny_adapter(model))

    if (
        os.environ.get("GRAFT_TEST_DEVICE") == "cuda"
        and torch.cuda.is_available()
        and torch.cuda.get_device_capability() != (9, 0)
    ):
        pytest.skip("this GPU is no Hopper")
    return build


# The tensor cores keep about 14 bits of FP8's sums, which would show first in Qwen3-8B's longest.
@pytest.mark.parametrize(("family", "width"), [("qwen2", 144), ("qwen3", 144), ("qwen3", 12288)])
def test_the_gradient_has_the_error_of_its_rounding(lora_job, family, width):
    job = lora_job(family, width)
    exact = runs.reference_gradient(job.reference(), job.rows)
    expected = error(runs.reference_gradient(with_rounding(job.reference()), job.rows), exact)
    assert 0.5 * expected < error(job.gradient("run", *FP8), exact) < 1.25 * expected
    assert error(job.gradient("bf16", "--precision", "bf16"), exact) < 0.5 * expected


def test_a_resumed_run_stays_in_fp8(lora_job):
    job = lora_job("qwen3")
    job.train("run", *FP8, *runs.STEADY, "--steps", 1)
    run = job.train("run", "--precision", "auto", *runs.STEADY, "--steps", 2, "--resume")
    runs.assert_same_run(run, job.train("whole", *FP8, *runs.STEADY, "--steps", 2))
    assert json.loads((run / "run.json").read_text())["chosen"]["precision"] == "fp8"
    moved = job.run(
        "run", "--precision", "auto", *runs.STEADY, "--steps", 3, "--resume", "--device", "cpu"
    )
    assert "in bf16 on cpu" in moved.stderr


def test_the_profile_names_it(lora_job):
    assert "matmul, fp8" in lora_job("qwen3").run("run", *FP8, "--steps", 1, "--profile").stdout


def test_where_it_would_do_nothing(lora_job, graft, monkeypatch):
    job = lora_job("qwen3")
    assert "is for a GPU" in job.run("cpu", *FP8, "--device", "cpu", status=2).stderr
    assert "is for a GPU" in graft("plan", job.model, *FP8, "--device", "cpu", status=2).stderr
    assert "is for training" in graft("eval", job.model, job.data, *FP8, status=2).stderr
    full = ("-o", job.folder / "full", "--method", "full", *FP8)
    assert "freezes no weight" in graft("train", job.model, job.data, *full, status=2).stderr
    monkeypatch.setenv("GRAFT_GPU_KERNELS", "portable")
    assert "needs an H100 or H200" in job.run("older", *FP8, status=2).stderr
    monkeypatch.setenv("GRAFT_GPU_KERNELS", "portabel")
    assert "is 'portabel'" in job.run("mistyped", "--device", "cuda", status=2).stderr
