"""The verbs that a training method is written in."""

import contextlib
import functools
import json
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, Unpack

from graft import _native
from graft._data import Data, as_data
from graft._errors import InputError
from graft._keywords import OptimizerOptions, SampleOptions, TrainedRowOptions
from graft._options import PathLike, as_keywords
from graft._runner import Prompt, Runner, as_rows

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt

Array: TypeAlias = "npt.NDArray[np.float32]"
# From each row's log-probabilities to the loss, and its gradient at each of them.
Loss: TypeAlias = Callable[[list[Array]], tuple[Any, Sequence[Any]]]
NO_LABEL = -100


@dataclass(frozen=True, eq=False)
class Sample:
    """One answer. As a row to train on, its `token_ids` are the trained tokens."""

    text: str
    finish_reason: Literal["stop", "length"]
    prompt_ids: list[int] = field(repr=False)
    # With the end token, if one was reached.
    token_ids: list[int] = field(repr=False)
    # The model's own for each of those, before the temperature and any other sampling option.
    logprobs: Array = field(repr=False)


Rows: TypeAlias = Data | Sample | Iterable[Sample | Sequence[Sample] | Mapping[str, Any]]


@dataclass(frozen=True, eq=False)
class ForwardResult:
    loss: float
    # One array for each row, of its trained tokens.
    logprobs: list[Array] = field(repr=False)


@dataclass(frozen=True)
class StepResult:
    # From before clipping.
    grad_norm: float


def as_array(values: Any) -> Array:
    import numpy as np

    return np.asarray(values, np.float32)


def plain_rows(rows: Iterable[Any]) -> Iterator[Any]:
    for row in rows:
        if isinstance(row, Sample):
            labels = [NO_LABEL] * len(row.prompt_ids) + row.token_ids
            yield {"input_ids": row.prompt_ids + row.token_ids, "labels": labels}
        elif isinstance(row, list | tuple) and row and all(isinstance(s, Sample) for s in row):
            yield from plain_rows(row)
        else:
            yield row


def open_rows(rows: Rows) -> contextlib.AbstractContextManager[_native.Data]:
    given: Any = [rows] if isinstance(rows, Sample) else rows
    if isinstance(given, list | tuple | Iterator):
        given = list(plain_rows(given))
    return as_data(given, "rows")


def answer_loss(loss: Loss, channel: _native.Channel) -> None:
    logprobs = [as_array(row) for row in channel.asked_logprobs()]
    shapes = [row.shape for row in logprobs]
    result = loss(logprobs)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise InputError("loss must return two things: the loss, and its gradient for each row")
    gradient = [as_array(row) for row in result[1]]
    if len(gradient) != len(shapes):
        raise InputError(f"loss gave a gradient for {len(gradient)} rows, not {len(shapes)}")
    for number, (row, shape) in enumerate(zip(gradient, shapes, strict=True), 1):
        if row.shape != shape:
            raise InputError(
                f"loss gave row {number} a gradient of the shape {row.shape}, not {shape}"
            )
    channel.answer_loss(float(result[0]), [row.tolist() for row in gradient])


def train_together(
    model: Runner,
    rows: Mapping["Policy", Rows],
    loss: Loss | Mapping["Policy", Loss | None] | None,
    options: Mapping[str, object],
) -> dict["Policy", ForwardResult]:
    keywords = as_keywords(options, TrainedRowOptions)
    if not isinstance(rows, Mapping) or any(
        not isinstance(policy, Policy) or policy._session is not model._session for policy in rows
    ):
        raise InputError("rows must be a mapping from this model's adapters to the rows of each")
    if isinstance(loss, Mapping) and loss.keys() != rows.keys():
        raise InputError("loss must name the same adapters as rows; None is cross-entropy")
    losses = [loss[policy] if isinstance(loss, Mapping) else loss for policy in rows]
    if not all(own is None or callable(own) for own in losses):
        raise InputError("loss must be a function, or None for cross-entropy")

    def on_loss(channel: _native.Channel, index: int) -> None:
        if (own := losses[index]) is not None:
            answer_loss(own, channel)

    with contextlib.ExitStack() as stack:
        tasks = [
            (policy._number, stack.enter_context(open_rows(rows[policy])), own is not None)
            for policy, own in zip(rows, losses, strict=True)
        ]
        # Notices about rows are the adapters' to give.
        caller = next(iter(rows), model)
        results = caller._call(model._session.forward_backward, tasks, keywords, on_loss=on_loss)
    return {
        policy: ForwardResult(value, [as_array(row) for row in logprobs])
        for policy, (value, logprobs) in zip(rows, results, strict=True)
    }


class Policy(Runner):
    """A LoRA adapter that trains on a model, from `new_adapter` or `load_adapter`.

    It also generates and evaluates, as a `Model` does, with its weights as they are now.
    """

    def __init__(self, model: Runner, number: int) -> None:
        self._model, self._number = model, number
        self._session, self._worker, self._quiet = model._session, model._worker, model._quiet
        # A loop would repeat what is said about its rows at every step.
        self._said = set()
        drop = functools.partial(self._session.drop, number)
        self._release = weakref.finalize(self, self._worker.post, drop)

    def __repr__(self) -> str:
        return f"<graft.Policy {self._number} of {self._model!r}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees its memory now."""
        self._release()

    def logprobs(self, rows: Rows, **options: Unpack[TrainedRowOptions]) -> list[Array]:
        """One array for each row, of its trained tokens."""
        keywords = as_keywords(options, TrainedRowOptions)
        with open_rows(rows) as source:
            return [as_array(row) for row in self._call(self._session.logprobs, source, keywords)]

    def forward_backward(
        self, rows: Rows, *, loss: Loss | None = None, **options: Unpack[TrainedRowOptions]
    ) -> ForwardResult:
        """Adds to the gradient. The default loss is the trained tokens' mean cross-entropy."""
        return train_together(self, {self: rows}, loss, options)[self]

    def optim_step(self, **options: Unpack[OptimizerOptions]) -> StepResult:
        """Updates the adapter, and zeroes its gradient."""
        keywords = as_keywords(options, OptimizerOptions)
        return StepResult(self._call(self._session.optim_step, keywords))

    def sample(
        self, prompts: Data | Sequence[Prompt], n: int = 1, **options: Unpack[SampleOptions]
    ) -> list[list[Sample]]:
        """For each prompt, `n` answers. The temperature is 1 by default.

        Prompts are as for `generate_many`. Without a `seed`, each call draws anew.
        """
        keywords = as_keywords(options, SampleOptions)
        n = operator.index(n)
        rows: Any = prompts
        if isinstance(rows, list | tuple | Iterator):
            rows = as_rows(rows, options)
        with as_data(rows, "prompts") as source:
            answers = json.loads(self._call(self._session.sample, source, n, keywords))
        samples = [
            Sample(**answer | {"logprobs": as_array(answer["logprobs"])}) for answer in answers
        ]
        return [samples[first : first + n] for first in range(0, len(samples), n)]

    def save(self, path: PathLike) -> None:
        """Writes a PEFT folder, or replaces an adapter that Graft has written outside of a run."""
        self._call(self._session.save, Path(path))

    def _check_open(self) -> None:
        self._model._check_open()
        if not self._release.alive:
            raise InputError("the adapter is closed")
