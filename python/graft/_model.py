import contextlib
import json
import math
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, TypeVar, Unpack, overload

from graft import _native
from graft._data import Data, as_data
from graft._display import Display
from graft._errors import InputError
from graft._gguf import GgufView
from graft._keywords import (
    EvalOptions,
    ExportOptions,
    ModelOptions,
    RowSamplingOptions,
    SamplingOptions,
)
from graft._options import Keywords, PathLike, Recompute, anchored, as_keywords
from graft._worker import Worker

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


@dataclass(frozen=True)
class Export:
    output: Path
    weight_bytes: int
    modelfile: Path | None
    # What rounding did to a merged adapter's change: the fraction undone, and the noise added.
    change_lost: float | None
    noise: float | None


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
    return {"prompt": prompt} if isinstance(prompt, str) else prompt


class Model:
    """A model, opened in place, with or without an adapter.

    `name` is a Hugging Face folder, a GGUF file, `org/name[:file.gguf]` on the hub, or a result of
    training. Calls from several threads take turns. `quiet` turns off notices and progress bars,
    but not warnings.
    """

    def __init__(
        self,
        name: PathLike,
        adapter: PathLike | None = None,
        *,
        quiet: bool = False,
        **options: Unpack[ModelOptions],
    ) -> None:
        paths = {"adapter": adapter, "chat_template": options.get("chat_template")}
        places = {key: anchored(path) for key, path in paths.items() if path}
        keywords = as_keywords(options, ModelOptions, model=anchored(name), **places)
        self.name, self.adapter, self._quiet = name, adapter, quiet
        self._session, self._worker = _native.Session(), Worker()
        self._release = weakref.finalize(self, self._worker.close, self._session.close, wait=False)
        self._call(self._session.open, keywords)

    def __repr__(self) -> str:
        return f"graft.Model({self.name!r}, adapter={self.adapter!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees its memory now."""
        if self._release.detach():
            self._worker.close(self._session.close, wait=True)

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
        self, data: Data | Sequence[str], **options: Unpack[RowSamplingOptions]
    ) -> list[Completion]:
        """Answers prompts, or rows without their own last answers, many at a time.

        Each row gets a `Completion`, which has an `error` if the row is empty, bad or too long.
        A `str` in a list is a prompt, so a list of files holds `Path`s.
        """
        keywords = as_keywords(options, RowSamplingOptions)
        rows: Any = data
        if isinstance(data, list | tuple):
            rows = [as_row(row) for row in data]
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

    def export(
        self,
        output: PathLike,
        format: Literal["gguf", "hf", "gguf-adapter", "peft"],
        **options: Unpack[ExportOptions],
    ) -> Export:
        """Writes it for another runtime. `gguf` and `hf` merge the adapter."""
        keywords = as_keywords(options, ExportOptions, output=output, format=format)
        facts = json.loads(self._call(self._session.write, keywords))
        paths = {key: Path(facts[key]) for key in ("output", "modelfile") if facts[key]}
        return Export(**(facts | paths))

    def gguf(self, recompute: Recompute = "as-converted") -> GgufView:
        """The model's tensors and metadata under GGUF's names, without writing anything."""
        keywords = as_keywords({"recompute": recompute}, ExportOptions)
        return GgufView(self._call(self._session.view, keywords))

    def _display(self) -> contextlib.closing[Display]:
        if not self._release.alive:
            raise InputError("the model is closed")
        return contextlib.closing(Display(quiet=self._quiet))

    def _call(self, method: Callable[..., Result], *arguments: object) -> Result:
        with self._display() as display:
            return self._worker.run(lambda channel: method(channel, *arguments), display)

    def _stream(self, prompt: str, keywords: Keywords) -> Generator[str, None, None]:
        answer = self._session.stream
        with self._display() as display:
            yield from self._worker.stream(
                lambda channel: answer(channel, prompt, keywords), display
            )
