"""Keyword options. Each is the command's flag of that name, with `_` for `-`."""

import difflib
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

from graft._errors import InputError
from graft._native import own_name_of

PathLike: TypeAlias = str | os.PathLike[str]
Recompute: TypeAlias = Literal["as-forward", "as-converted"]
DroppedPart: TypeAlias = Literal["system", "tools", "text", "reasoning", "calls", "results"]


class ModelOptions(TypedDict, total=False):
    device: Literal["auto", "cpu", "cuda"]
    precision: Literal["auto", "f32", "bf16", "int8", "fp8"]
    threads: int
    quantize: Literal["q8_0", "q4_k", "nf4"] | None
    recompute: Recompute
    system: str | None
    chat_template: PathLike | None
    chat_template_kwargs: Mapping[str, Any] | None
    allow_dropped: DroppedPart | Sequence[DroppedPart] | None
    no_saved_prompt: bool
    allow_other_base: bool


class RowOptions(TypedDict, total=False):
    split: str | None
    split_by: Literal["line", "paragraph", "file"] | None
    encoding: str | None
    prompt_column: str
    completion_column: str
    prompt_template: str | None
    ignore_fields: str | Sequence[str] | None
    raw: bool
    skip_bad_rows: bool


class SamplingOptions(TypedDict, total=False):
    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    seed: int


class RowSamplingOptions(RowOptions, SamplingOptions, total=False):
    pass


class EvalOptions(RowOptions, total=False):
    max_length: int | None
    exact_match: bool


class ExportOptions(TypedDict, total=False):
    type: Literal["f32", "f16", "bf16", "q8_0", "q4_0", "q4_k_m", "source"] | None
    recompute: Recompute
    shard_size: int | str
    overwrite: bool


class TrainOptions(ModelOptions, RowOptions, total=False):
    config: PathLike | None
    method: Literal["lora", "full"]
    rank: int
    alpha: float
    rslora: bool
    dropout: float
    targets: str | Sequence[str]
    init_adapter: PathLike | None
    batch_size: int
    epochs: float
    steps: int | None
    seed: int
    no_shuffle: bool
    no_share_prefixes: bool
    max_length: int | None
    optimizer: Literal["adamw", "sgd"]
    lr: float
    betas: tuple[float, float]
    eps: float
    schedule: Literal["cosine", "linear", "constant"]
    warmup: float
    weight_decay: float
    clip: float
    router_aux_loss: float
    moe_combine_gradient: Literal["serial", "plane"]
    memory_limit: int | str | None
    micro_tokens: int | Literal["auto"]
    checkpointing: Literal["auto", "on", "off"]
    offload_to_cpu: bool
    eval_split: str | None
    eval_fraction: float
    eval_every: int | None
    save_every: int | None
    report_samples: int
    resume: bool
    overwrite: bool
    publish: str | Sequence[str] | None
    publish_name: str
    publish_every: int
    publish_timeout: float
    fabric: Literal["auto", "efa", "verbs", "tcp", "shm"]


class Paths(tuple[str, ...]):
    """Each is a word of its own on the command line, since a path may hold a comma."""


def check_names(options: Mapping[str, object], known: type) -> None:
    names = list(known.__annotations__)
    for name in options.keys() - names:
        close = difflib.get_close_matches(own_name_of(name).replace("-", "_") or name, names, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"the options are {', '.join(names)}"
        raise TypeError(f"there is no option {name!r}; {hint}")


def anchored(name: PathLike) -> PathLike:
    """A local path that is read later must not follow the working folder, as after `%cd`."""
    return os.path.abspath(name) if os.path.lexists(name) else name


def spell(name: str, value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, Mapping):
        value = json.dumps(dict(value))
    elif isinstance(value, list | tuple | set | frozenset):
        value = ",".join(map(str, value))
    # A NumPy scalar counts as a number.
    elif not isinstance(value, str) and not hasattr(value, "__float__"):
        raise TypeError(f"{name} cannot be of the type {type(value).__name__}")
    text = str(value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{name} is not valid Unicode: {text!a:.100}") from None
    if "\0" in text:
        raise InputError(f"{name} holds a NUL character")
    return text


def spell_all(name: str, value: object) -> list[str]:
    if isinstance(value, Paths):
        return [spell(name, path) for path in value]
    is_empty_list = name in ("ignore_fields", "allow_dropped") and value in ([], ())
    return [] if is_empty_list else [spell(name, value)]


def as_words(options: Mapping[str, object], **arguments: object) -> list[str]:
    """A command line. An option that is None keeps its default."""
    flags = [
        f"--{name.replace('_', '-')}={text}"
        for name, value in options.items()
        if value is not None
        for text in spell_all(name, value)
    ]
    words = [text for name, value in arguments.items() for text in spell_all(name, value)]
    return [*flags, "--", *words]
