"""Generation and scoring, for a model and for the adapters that train on it."""

import contextlib
import json
import math
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict, TypeVar, Unpack, overload

from graft import _native
from graft._data import Data, as_data
from graft._display import Display
from graft._errors import InputError
from graft._keywords import EvalOptions, RowSamplingOptions, SamplingOptions
from graft._options import Keywords, as_keywords
from graft._worker import OnLoss, Worker

Result = TypeVar("Result")


class Message(TypedDict):
    role: str
    content: str


Prompt = str | Sequence[Message] | Sequence[Mapping[str, str]]


@dataclass(frozen=True)
class Completion:
    text: str
    # With the end token, if one was reached.
    token_ids: list[int]
    # False if a length limit cut the answer short.
    reached_end: bool
    # From 1.
    row: int
    # Why the row has no answer: it is empty, bad or too long.
    error: str | None
    # If asked for: the model's log-probability of each token, before any sampling option.
    logprobs: list[float] | None = field(default=None, repr=False)

    @property
    def finish_reason(self) -> Literal["stop", "length"] | None:
        if self.error is not None:
            return None
        return "stop" if self.reached_end else "length"


@dataclass(frozen=True)
class Evaluation:
    # The mean over trained tokens.
    loss: float
    rows: int
    target_tokens: int
    # These two are None unless they were asked for.
    exact_match: float | None
    logprobs: list[list[float]] | None = field(repr=False)
    # Rows of the data that were not scored, and that were scored only up to `max_length`.
    dropped_rows: int
    cut_rows: int

    @property
    def perplexity(self) -> float:
        try:
            return math.exp(self.loss)
        except OverflowError:
            return math.inf


def prompt_as_json(prompt: Prompt, *, raw: bool) -> str:
    if isinstance(prompt, str):
        return json.dumps(prompt if raw else [{"role": "user", "content": prompt}])
    if raw:
        raise InputError("raw=True continues a text, and cannot take messages")
    messages: list[Any] = list(prompt)
    for message in messages:
        is_plain = isinstance(message, Mapping) and message.keys() == {"role", "content"}
        if not is_plain or not all(isinstance(value, str) for value in message.values()):
            raise InputError(
                f"a message has a `role` and a `content` of text, unlike {message!r:.100}; "
                "generate_many takes several prompts, and rows with tools"
            )
    return json.dumps([dict(message) for message in messages])


def as_row(prompt: object) -> object:
    # pandas marks what is missing with NaN.
    if prompt is None or (isinstance(prompt, float) and math.isnan(prompt)):
        return {"prompt": ""}
    if isinstance(prompt, list | tuple):
        return {"messages": prompt}
    return {"prompt": prompt} if isinstance(prompt, str) else prompt


def as_rows(prompts: Iterable[object], options: Mapping[str, object]) -> list[object]:
    rows = [as_row(prompt) for prompt in prompts]
    names_fields = options.keys() & {"prompt_column", "prompt_template", "ignore_fields"}
    if not names_fields and any(
        isinstance(row, Mapping) and row.keys() == {"role", "content"} for row in rows
    ):
        raise InputError("this takes a list of prompts, not of messages; pass [conversation]")
    return rows


class Runner:
    _session: _native.Session
    _worker: Worker
    _quiet: bool
    # Which of the session's adapters it is. 0 is the model itself.
    _number = 0
    _said: set[str] | None = None

    @overload
    def generate(
        self,
        prompt: Prompt,
        *,
        stream: Literal[False] = False,
        raw: bool = False,
        **options: Unpack[SamplingOptions],
    ) -> str: ...

    @overload
    def generate(
        self,
        prompt: Prompt,
        *,
        stream: Literal[True],
        raw: bool = False,
        **options: Unpack[SamplingOptions],
    ) -> Generator[str, None, None]: ...

    def generate(
        self,
        prompt: Prompt,
        *,
        stream: bool = False,
        raw: bool = False,
        **options: Unpack[SamplingOptions],
    ) -> str | Generator[str, None, None]:
        """Answers a user's message or a conversation, or with `raw` continues a text.

        With `stream` it yields the answer in pieces, and closing that generator ends the answer.
        """
        keywords = as_keywords(options, SamplingOptions)
        pieces = self._stream(prompt_as_json(prompt, raw=raw), keywords)
        if stream:
            return pieces
        with contextlib.closing(pieces):
            return "".join(pieces)

    def generate_many(
        self, data: Data | Sequence[Prompt], **options: Unpack[RowSamplingOptions]
    ) -> list[Completion]:
        """Answers prompts, or rows without their own last answers, many at a time.

        Each row gets a `Completion`, which has an `error` if the row is empty, bad or too long.
        A `str` in a list is a prompt, so a list of files holds `Path`s.
        """
        keywords = as_keywords(options, RowSamplingOptions)
        rows: Any = data
        if isinstance(data, list | tuple):
            rows = as_rows(data, options)
        with as_data(rows, "rows") as source:
            answers = self._call(self._session.answer_rows, source, keywords)
        return [Completion(**answer) for answer in json.loads(answers)]

    def evaluate(
        self, data: Data, *, logprobs: bool = False, **options: Unpack[EvalOptions]
    ) -> Evaluation:
        """Scores the tokens that training would train. `logprobs` keeps each one's, by row."""
        keywords = as_keywords(options, EvalOptions)
        with as_data(data, "rows") as source:
            result = self._call(self._session.evaluate, source, keywords, logprobs)
        return Evaluation(**json.loads(result))

    def _check_open(self) -> None:
        raise NotImplementedError

    def _display(self) -> contextlib.closing[Display]:
        self._check_open()
        return contextlib.closing(Display(quiet=self._quiet, said=self._said))

    def _work(
        self, method: Callable[..., Result], *arguments: object
    ) -> Callable[[_native.Channel], Result]:
        session, number = self._session, self._number

        def work(channel: _native.Channel) -> Result:
            session.select(number)
            return method(channel, *arguments)

        return work

    def _call(
        self, method: Callable[..., Result], *arguments: object, on_loss: OnLoss | None = None
    ) -> Result:
        with self._display() as display:
            return self._worker.run(self._work(method, *arguments), display, on_loss)

    def _stream(self, prompt: str, keywords: Keywords) -> Generator[str, None, None]:
        with self._display() as display:
            yield from self._worker.stream(
                self._work(self._session.stream, prompt, keywords), display
            )
