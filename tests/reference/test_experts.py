"""Training's flags for mixtures of experts: the balancing loss and the combine gradient's order."""

import pytest
import tiny_models
import torch
import training_runs as runs
from tiny_models import random_rows
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

FACTOR = 0.7


@pytest.fixture
def tiny_job(job, tiny_model, tiny_adapter):
    def build(family, method="full"):
        model = tiny_model(family)
        adapter = None if method == "full" else tiny_adapter(model, experts=method == "experts")
        rows = random_rows(model, (7, 45, 2, 30))
        # Tokens that predict nothing are still routed.
        rows[1]["labels"][-9:] = [tiny_models.NO_LABEL] * 9
        return job(model, rows, adapter)

    return build


def own_balancing_loss(model, ids):
    return model(input_ids=ids, output_router_logits=True, use_cache=False).aux_loss


def borrowed_balancing_loss(model, ids):
    """For the families to which transformers gives none."""
    logits = []
    hooks = [
        module.register_forward_hook(lambda _module, _input, output: logits.append(output[0]))
        for name, module in model.named_modules()
        if name.endswith("mlp.gate")
    ]
    model(input_ids=ids, use_cache=False)
    for hook in hooks:
        hook.remove()
    config = model.config
    return load_balancing_loss_func(
        tuple(logits), config.n_routed_experts, config.num_experts_per_tok
    )


@pytest.mark.parametrize(
    ("family", "method", "balancing_loss"),
    [
        ("qwen2_moe", "full", own_balancing_loss),
        ("qwen3_moe", "lora", own_balancing_loss),
        ("mixtral", "experts", own_balancing_loss),
        ("gpt_oss", "full", own_balancing_loss),
        ("deepseek_v3", "full", borrowed_balancing_loss),
    ],
)
def test_the_balancing_loss_is_taken_per_sequence(tiny_job, family, method, balancing_loss):
    job = tiny_job(family, method)
    reference = job.reference()
    plain = runs.reference_gradient(reference, job.rows)
    sequences = [torch.tensor([row["input_ids"]]) for row in job.rows]
    tokens = sum(ids.numel() for ids in sequences)
    aux = sum(balancing_loss(reference, ids) * ids.numel() for ids in sequences) / tokens
    loss = tiny_models.mean_loss(reference, job.rows)
    reference.zero_grad()
    (loss + FACTOR * aux).backward()
    expected = {name: weight.grad.double() for name, weight in runs.trained(reference).items()}
    assert max(runs.relative_errors(plain, expected).values()) > 100 * runs.GRADIENT_TOLERANCE

    cuts = {"whole": (), "cut": ("--micro-tokens", 45, "--checkpointing", "on")}
    for name, flags in cuts.items():
        runs.assert_tensors_match(job.gradient(name, "--router-aux-loss", FACTOR, *flags), expected)
        (step,) = runs.metrics(job.folder / name)
        assert step["aux_loss"] == pytest.approx(aux.item(), rel=1e-5)
        assert step["loss"] == pytest.approx(loss.item(), abs=1e-5)


def test_the_strategies_differ_in_rounding_and_leave_the_experts_alone(tiny_job):
    job = tiny_job("mixtral")
    default = job.gradient("default")
    serial, plane = (job.gradient(n, "--moe-combine-gradient", n) for n in ("serial", "plane"))
    runs.assert_tensors_match(plane, runs.reference_gradient(job.reference(), job.rows))
    assert all(torch.equal(default[name], serial[name]) for name in serial)
    assert "aux_loss" not in runs.metrics(job.folder / "default")[0]

    # Below the last block, what reaches the experts has come through a router.
    last = f"layers.{job.reference().config.num_hidden_layers - 1}.mlp."
    same = {
        name.split(last)[1]: torch.equal(serial[name], plane[name])
        for name in serial
        if last in name
    }
    assert same == {"gate.weight": False, "experts.gate_up_proj": True, "experts.down_proj": True}


def test_the_strategy_warns_where_the_input_is_weighted(tiny_job):
    job = tiny_job("llama4")
    flags = ("--method", "full", "--steps", 1, *runs.STEADY)
    warning = "--moe-combine-gradient has no effect"
    assert warning not in job.run("plain", *flags).stderr
    assert warning in job.run("plane", *flags, "--moe-combine-gradient", "plane").stderr
    runs.assert_same_run(job.folder / "plane", job.folder / "plain")


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("mistral", ("--router-aux-loss", 0.1), "has no experts"),
        ("mistral", ("--moe-combine-gradient", "serial"), "has no experts"),
        ("mixtral", ("--router-aux-loss", -1), "--router-aux-loss must be 0 or more"),
        ("mixtral", ("--moe-combine-gradient", "warp"), "serial|plane"),
        ("mixtral", ("--targets", "experts", "--dropout", 0.1), "dropout"),
    ],
)
def test_flags_that_cannot_apply_are_refused(tiny_job, family, flags, message):
    job = tiny_job(family)
    assert message in job.run("run", *flags, status=2).stderr
    assert not (job.folder / "run").exists()


@pytest.mark.parametrize(
    "start", [("--method", "full"), ("--targets", "all-linear,experts,router")]
)
@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss"])
def test_resuming_and_threads_change_no_byte(tiny_job, family, start):
    job = tiny_job(family)
    balance = ("--router-aux-loss", 0.01)
    flags = (*start, "--batch-size", 2, "--lr", 1e-3, "--weight-decay", 0.1, *runs.STEADY)
    whole = job.train("whole", *flags, *balance, "--steps", 4, "--threads", 1)
    job.train("parts", *flags, *balance, "--steps", 2, "--threads", 3)
    rest = (*flags, "--steps", 4, "--resume")
    assert "--router-aux-loss" in job.run("parts", *rest, status=2).stderr
    runs.assert_same_run(job.train("parts", *rest, *balance, "--threads", 2), whole)
