"""Holds a run on several ranks to that of one process, which other tests hold to PyTorch."""

import os
import shutil
import tempfile

import pytest
import safetensors.torch
import training_runs as runs
from training_runs import column, metrics

FIGURE_TOLERANCE = 1e-4
CHANGE_TOLERANCE = 1e-3

# With steps of 5 rows, the second has 2: uneven, and fewer than the ranks.
LENGTHS = (5, 61, 2, 33, 12, 9, 47)
STEPS = ("--steps", 5, "--batch-size", 5, "--micro-tokens", 48, "--threads", 1, *runs.STEADY)
SGD = ("--optimizer", "sgd", "--lr", 0.05, "--clip", 0)
CLIP = 0.1
CLIPPED = ("--optimizer", "sgd", "--lr", 0.5, "--clip", CLIP)
ADAMW = ("--lr", 1e-3, "--weight-decay", 0.1)

MPIRUN = ("mpirun", "--oversubscribe", "--mca", "pml", "ob1")
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
# One for each of pytest's workers, since an mpirun that ends removes it under one that starts.
SESSIONS = tempfile.TemporaryDirectory(prefix="mpi-")


def mpi_environment():
    return os.environ | AS_ROOT | {"OMPI_MCA_orte_tmpdir_base": SESSIONS.name}


def result(folder):
    (path,) = folder.glob("*model.safetensors")
    return {name: tensor.double() for name, tensor in safetensors.torch.load_file(path).items()}


def assert_figures_match(run, expected):
    ours, theirs = metrics(run), metrics(expected)
    for name in ("loss", "aux_loss", "eval_loss"):
        figures = [[step.get(name, 0) for step in log] for log in (ours, theirs)]
        assert figures[0] == pytest.approx(figures[1], abs=FIGURE_TOLERANCE), name
    norms = column(theirs, "grad_norm")
    assert column(ours, "grad_norm") == pytest.approx(norms, rel=FIGURE_TOLERANCE)
    for name in ("step", "lr", "samples", "tokens", "target_tokens"):
        assert column(ours, name) == column(theirs, name)


class Comparison:
    """A training_runs.Job, whose runs in one process are made once."""

    def __init__(self, job, *flags):
        self.job = job
        self.flags = (*STEPS, *(() if job.adapter else ("--method", "full")), *flags)
        self.alone = {}

    def one_process(self, *flags):
        if flags not in self.alone:
            self.alone[flags] = self.job.train(f"alone-{len(self.alone)}", *self.flags, *flags)
        return self.alone[flags]

    def changes(self, run):
        start = result(self.one_process("--lr", 0, "--optimizer", "sgd"))
        return {name: tensor - start[name] for name, tensor in result(run).items()}

    def on_ranks(self, layout, *flags):
        shutil.rmtree(self.job.folder / "ranks", ignore_errors=True)
        return self.job.train("ranks", *self.flags, *flags, *layout.split(), timeout=120)

    def check(self, layout, optimizer=CLIPPED, *flags):
        run = self.on_ranks(layout, *optimizer, *flags)
        expected = self.one_process(*optimizer, *flags)
        assert_figures_match(run, expected)
        if optimizer == CLIPPED:
            assert min(column(metrics(expected), "grad_norm")) > CLIP
        # AdamW gives a gradient that is all rounding a step of full size.
        if optimizer != ADAMW:
            runs.assert_tensors_match(self.changes(run), self.changes(expected), CHANGE_TOLERANCE)
        return run
