import contextlib
import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack

from graft import _native
from graft._data import Data, as_data
from graft._display import Display
from graft._keywords import ModelOptions, TrainOptions
from graft._model import Model
from graft._options import PathLike, anchored, as_keywords
from graft._worker import Worker

TASK = "Training"


@dataclass(frozen=True)
class Step:
    """One line of metrics.jsonl."""

    # Counts from 1.
    step: int
    # From before the update.
    loss: float
    # From before clipping.
    grad_norm: float
    lr: float
    # Rows.
    samples: int
    tokens: int
    target_tokens: int
    seconds: float
    eval_loss: float | None = None
    aux_loss: float | None = None


def read_step(line: str) -> Step:
    figures = json.loads(line)
    return Step(**{field.name: figures.get(field.name) for field in dataclasses.fields(Step)})


@dataclass(frozen=True)
class Run:
    """What `train` left in its folder."""

    # The base: a hub name, or an absolute path.
    model: PathLike
    # A subfolder of the output, if the run was stopped before it had overwritten another.
    output: Path
    # False if a callback stopped it. `resume=True` goes on from there.
    finished: bool
    # From the first, those before any resuming included.
    steps: list[Step] = field(repr=False)

    def load(self, *, quiet: bool = False, **options: Unpack[ModelOptions]) -> Model:
        """The result, as it was trained: on its base, and with its prompt."""
        return Model(self.output, quiet=quiet, **options)


def take_steps(
    training: _native.Training,
    worker: Worker,
    display: Display,
    on_step: Callable[[Step], object] | None,
) -> None:
    display.follow(TASK, training.steps_done(), training.total_steps())
    is_sound = True
    try:
        while training.steps_done() < training.total_steps():
            try:
                step = read_step(worker.run(training.step, display))
            except (RuntimeError, MemoryError):
                # The engine has failed, and its last good checkpoint must stay.
                is_sound = False
                raise
            speed = step.tokens / step.seconds
            display.advance(TASK, step.step, f"loss {step.loss:.4f}, {speed:.0f} tokens/s")
            if step.eval_loss is not None:
                display.notice(f"Step {step.step}: validation loss {step.eval_loss:.4f}")
            verdict = on_step(step) if on_step else None
            if verdict is not None and not verdict:
                break
    finally:
        display.close()
        if is_sound and 0 < (done := training.steps_done()) < training.total_steps():
            worker.run(training.save, display)
            display.notice(f"Stopped and saved at step {done}. resume=True goes on from there.")


def train(
    model: PathLike,
    data: Data,
    output: PathLike | None = None,
    *,
    eval_data: Data | None = None,
    on_step: Callable[[Step], object] | None = None,
    quiet: bool = False,
    **options: Unpack[TrainOptions],
) -> Run:
    """Fine-tunes `model` into the folder `output`, as `graft train` does.

    `data` is a path, a list of paths, a list of dicts, a `datasets.Dataset` or a table. `output` is
    by default the `config` file's, or else `graft-output`. `on_step` is called after each step, and
    stops the run by returning False. A run that it or Ctrl-C stops is saved first.
    """
    if output is None and not options.get("config"):
        output = "graft-output"
    keywords = as_keywords(options, TrainOptions, model=model, output=output)
    base, start = anchored(model), Path.cwd()
    training, worker, display = _native.Training(), Worker(), Display(quiet=quiet)
    try:
        held_out = (
            contextlib.nullcontext() if eval_data is None else as_data(eval_data, "eval_data")
        )
        with as_data(data, "rows") as rows, held_out as eval_rows:
            worker.run(lambda channel: training.open(channel, keywords, rows, eval_rows), display)
        take_steps(training, worker, display, on_step)
        finished = training.steps_done() == training.total_steps()
        worker.run(training.close, display)
    finally:
        display.close()
        worker.close(training.discard, wait=True)
    folder = start / training.output()
    with (folder / "metrics.jsonl").open(encoding="utf-8") as lines:
        return Run(base, folder, finished, [read_step(line) for line in lines])
