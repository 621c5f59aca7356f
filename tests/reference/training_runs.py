"""Reads what `graft train` leaves behind, and does the same training in PyTorch."""

import contextlib

import pytest
import tiny_models
import torch
import transformers

LOG_PROBABILITY_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 1e-4
# A tensor's gradient counts as having at least this share of the whole gradient's norm, since one
# that nearly cancels keeps the rounding error of its terms.
GRADIENT_FLOOR = 1e-3

STEADY = ("--schedule", "constant", "--warmup", 0)
# One such step moves each weight by RATE times its gradient, far more than the weight's rounding.
RATE = 4096
GRADIENT_STEP = ("--optimizer", "sgd", "--lr", RATE, "--clip", 0, "--steps", 1, *STEADY)


class Job:
    """A model, rows and, optionally, the adapter to start from."""

    def __init__(self, graft, folder, model, rows, adapter=None):
        self.graft = graft
        self.folder = folder
        self.model = model
        self.rows = rows
        self.adapter = adapter
        self.data = tiny_models.write_jsonl(folder / "rows.jsonl", rows)

    def on_rows(self, name, rows):
        """The same start with other rows, in the folder `name`."""
        (self.folder / name).mkdir()
        return Job(self.graft, self.folder / name, self.model, rows, self.adapter)

    def arguments(self, name, *flags):
        start = ("--init-adapter", self.adapter) if self.adapter else ()
        precision = () if "--precision" in flags else ("--precision", "f32")
        return (
            "train",
            self.model,
            self.data,
            "-o",
            self.folder / name,
            *start,
            *precision,
            *flags,
        )

    def run(self, name, *flags, **options):
        """Trains into the folder `name` and returns the process."""
        return self.graft(*self.arguments(name, *flags), **options)

    def train(self, name, *flags, **options):
        """Trains into the folder `name` and returns that folder."""
        self.run(name, *flags, **options)
        return self.folder / name

    def reference(self):
        return tiny_models.load(self.model, self.adapter)

    def open(self, run):
        """A run's result, in PEFT or transformers."""
        if (run / "adapter_config.json").exists():
            return tiny_models.load(self.model, run)
        return tiny_models.load(run)

    def gradient(self, name, *flags, **options):
        """The gradient over all rows: of the adapter, or without one of the whole model."""
        method = () if self.adapter else ("--method", "full")
        step = (*GRADIENT_STEP, *method, "--batch-size", len(self.rows))
        after = weights(self.open(self.train(name, *step, *flags, **options)))
        before = weights(self.reference())
        assert after.keys() == before.keys()
        return {key: (before[key] - after[key]) / RATE for key in before}

    def log_probabilities(self, *flags, **options):
        path = self.folder / "logprobs.jsonl"
        adapter = ("--adapter", self.adapter) if self.adapter else ()
        precision = () if "--precision" in flags else ("--precision", "f32")
        arguments = (self.model, self.data, *adapter, *precision, *flags)
        self.graft("eval", *arguments, "--logprobs", path, **options)
        return [torch.tensor(row) for row in tiny_models.read_jsonl(path)]


def metrics(run):
    return tiny_models.read_jsonl(run / "metrics.jsonl")


def column(steps, name):
    return [step[name] for step in steps]


def result_bytes(folder):
    """The weights that a run's folder, or one of its saves, offers for use."""
    (path,) = folder.glob("*model.safetensors")
    return path.read_bytes()


def saved_steps(run):
    names = (path.name.removeprefix("step-") for path in run.glob("saves/step-*"))
    return sorted(int(name) for name in names if name.isdigit())


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_run(run, expected):
    """The same bytes, and the same log apart from what the steps cost."""
    costs = {"seconds": 0, "wait_seconds": 0, "received_bytes": 0}
    logs = [[step | costs for step in metrics(folder)] for folder in (run, expected)]
    assert logs[0] == logs[1]
    same_weights = result_bytes(run) == result_bytes(expected)
    assert same_weights


def trained(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def weights(model):
    return {name: weight.detach().double() for name, weight in trained(model).items()}


def norm(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()]).norm().item()


def reference_gradient(model, rows, *, autocast=False):
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16) if autocast else contextlib.nullcontext():
        loss = tiny_models.mean_loss(model, rows)
    loss.backward()
    # An indexer only makes choices, and so gets no gradient.
    return {
        name: (torch.zeros_like(weight) if ".indexer." in name else weight.grad).double()
        for name, weight in trained(model).items()
    }


def relative_errors(actual, expected):
    """Each tensor's error as a share of its own norm, or of the floor."""
    assert actual.keys() == expected.keys()
    floor = GRADIENT_FLOOR * norm(expected)
    return {
        name: (actual[name] - tensor).norm().item() / max(tensor.norm().item(), floor)
        for name, tensor in expected.items()
    }


def assert_tensors_match(actual, expected, tolerance=GRADIENT_TOLERANCE):
    errors = relative_errors(actual, expected)
    assert {name: error for name, error in errors.items() if not error <= tolerance} == {}


def assert_log_probabilities_match(actual, model, rows):
    with torch.no_grad():
        expected = tiny_models.log_probabilities(model, rows)
    torch.testing.assert_close(actual, expected, rtol=0, atol=LOG_PROBABILITY_TOLERANCE)


def batches(rows, size, steps):
    """The rows of each step, in file order. An epoch's last step may be short."""
    epoch = [rows[start : start + size] for start in range(0, len(rows), size)]
    return [epoch[step % len(epoch)] for step in range(steps)]


def reference_training(
    model,
    steps,
    *,
    lr,
    optimizer=torch.optim.AdamW,
    schedule="cosine",
    warmup=0,
    weight_decay=0.0,
    clip=1.0,
    **settings,
):
    """Trains `model` in place on the rows of each of `steps`, and returns what a run would log."""
    parameters = list(trained(model).values())
    groups = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": weight_decay},
        {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0.0},
    ]
    updater = optimizer(groups, lr=lr, **settings)
    name = "constant_with_warmup" if schedule == "constant" else schedule
    scheduler = transformers.get_scheduler(name, updater, warmup, len(steps))
    log = []
    for rows in steps:
        updater.zero_grad()
        loss = tiny_models.mean_loss(model, rows)
        loss.backward()
        grad_norm = torch.nn.utils.clip_grad_norm_(parameters, clip or float("inf"))
        rate = scheduler.get_last_lr()[0]
        log.append({"loss": loss.item(), "grad_norm": grad_norm.item(), "lr": rate})
        updater.step()
        scheduler.step()
    return log


def assert_logs_match(actual, expected):
    assert column(actual, "lr") == pytest.approx(column(expected, "lr"), rel=1e-9, abs=1e-15)
    assert column(actual, "loss") == pytest.approx(column(expected, "loss"), abs=1e-3)
    assert column(actual, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=1e-3)


class FileJob(Job):
    """Graft gets a GGUF file, and the references get the folder that it stands for."""

    def __init__(self, graft, place, file, folder, adapter=None):
        super().__init__(graft, place, file, tiny_models.random_rows(folder), adapter)
        self.original = folder

    def reference(self):
        return tiny_models.load(self.original, self.adapter)

    def open(self, run):
        return tiny_models.load(self.original, run) if self.adapter else tiny_models.load(run)

    def check_scores(self, *flags):
        assert_log_probabilities_match(self.log_probabilities(*flags), self.reference(), self.rows)

    def check_gradient(self, *flags):
        expected = reference_gradient(self.reference(), self.rows)
        assert_tensors_match(self.gradient("run", *flags), expected)
