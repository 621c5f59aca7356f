import json
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self, Unpack

from graft import _native
from graft._errors import InputError
from graft._gguf import GgufView
from graft._keywords import ExportOptions, LoraOptions, ModelOptions, TrainedRowOptions
from graft._options import PathLike, Recompute, anchored, as_keywords
from graft._policy import ForwardResult, Loss, Policy, Rows, train_together
from graft._runner import Runner
from graft._worker import Worker


@dataclass(frozen=True)
class Export:
    output: Path
    weight_bytes: int
    modelfile: Path | None
    # What rounding did to a merged adapter's change: the fraction undone, and the noise added.
    change_lost: float | None
    noise: float | None


class Model(Runner):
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

    def new_adapter(self, **options: Unpack[LoraOptions]) -> Policy:
        """A LoRA adapter to train on this model. It changes nothing yet."""
        return Policy(
            self, self._call(self._session.new_adapter, as_keywords(options, LoraOptions))
        )

    def load_adapter(self, path: PathLike) -> Policy:
        """A PEFT folder or a GGUF adapter to train further, with a fresh optimizer."""
        return Policy(self, self._call(self._session.load_adapter, Path(path)))

    def forward_backward(
        self,
        rows: Mapping[Policy, Rows],
        *,
        loss: Loss | Mapping[Policy, Loss | None] | None = None,
        **options: Unpack[TrainedRowOptions],
    ) -> dict[Policy, ForwardResult]:
        """Each adapter's own `forward_backward`, with all their rows in the same micro-batches."""
        return train_together(self, rows, loss, options)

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

    def _check_open(self) -> None:
        if not self._release.alive:
            raise InputError("the model is closed")
