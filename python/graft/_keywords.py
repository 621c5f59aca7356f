"""Keyword options. scripts/options.py writes this file from the schema in src/config/."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from graft._options import DroppedPart, PathLike


class ModelOptions(TypedDict, total=False):
    allow_other_base: bool | None
    system: str | None
    chat_template: PathLike | None
    chat_template_kwargs: str | Mapping[str, Any] | None
    allow_dropped: DroppedPart | Sequence[DroppedPart] | None
    no_saved_prompt: bool | None
    device: Literal["auto", "cpu", "cuda"] | None
    precision: Literal["auto", "f32", "bf16", "int8", "fp8"] | None
    threads: int | None
    quantize: Literal["q8_0", "q4_k", "nf4"] | None
    recompute: Literal["as-converted", "as-forward"] | None


class RowOptions(TypedDict, total=False):
    split: str | None
    split_by: Literal["line", "paragraph", "file"] | None
    encoding: str | None
    prompt_column: str | None
    completion_column: str | None
    prompt_template: str | None
    ignore_fields: str | Sequence[str] | None
    raw: bool | None
    skip_bad_rows: bool | None


class SamplingOptions(TypedDict, total=False):
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    stop: str | Sequence[str] | None
    json_schema: str | Mapping[str, Any] | None


class LogprobsOptions(TypedDict, total=False):
    logprobs: bool | None


class EvalOptions(TypedDict, total=False):
    exact_match: bool | None
    max_length: int | None
    split: str | None
    split_by: Literal["line", "paragraph", "file"] | None
    encoding: str | None
    prompt_column: str | None
    completion_column: str | None
    prompt_template: str | None
    ignore_fields: str | Sequence[str] | None
    raw: bool | None
    skip_bad_rows: bool | None


class ExportOptions(TypedDict, total=False):
    type: Literal["f32", "f16", "bf16", "q8_0", "q4_0", "q4_k_m", "source"] | None
    recompute: Literal["as-converted", "as-forward"] | None
    shard_size: str | int | None
    overwrite: bool | None


class TrainOptions(TypedDict, total=False):
    allow_other_base: bool | None
    config: PathLike | None
    max_length: int | None
    method: Literal["lora", "full"] | None
    init_adapter: PathLike | None
    rank: int | None
    alpha: float | None
    rslora: bool | None
    targets: str | Sequence[str] | None
    dropout: float | None
    batch_size: int | None
    epochs: float | None
    steps: int | None
    seed: int | None
    no_shuffle: bool | None
    no_share_prefixes: bool | None
    optimizer: Literal["adamw", "sgd"] | None
    lr: float | None
    betas: tuple[float, float] | None
    eps: float | None
    schedule: Literal["cosine", "linear", "constant"] | None
    warmup: float | None
    weight_decay: float | None
    clip: float | None
    router_aux_loss: float | None
    moe_combine_gradient: Literal["serial", "plane"] | None
    memory_limit: str | int | None
    micro_tokens: int | Literal["auto"] | None
    checkpointing: Literal["auto", "on", "off"] | None
    offload_to_cpu: bool | None
    eval_split: str | None
    eval_fraction: float | None
    eval_every: int | None
    save_every: int | None
    report_samples: int | None
    resume: bool | None
    overwrite: bool | None
    publish: str | Sequence[str] | None
    publish_name: str | None
    publish_every: int | None
    publish_timeout: float | None
    fabric: Literal["auto", "efa", "verbs", "tcp", "shm"] | None
    split: str | None
    split_by: Literal["line", "paragraph", "file"] | None
    encoding: str | None
    prompt_column: str | None
    completion_column: str | None
    prompt_template: str | None
    ignore_fields: str | Sequence[str] | None
    raw: bool | None
    skip_bad_rows: bool | None
    system: str | None
    chat_template: PathLike | None
    chat_template_kwargs: str | Mapping[str, Any] | None
    allow_dropped: DroppedPart | Sequence[DroppedPart] | None
    no_saved_prompt: bool | None
    device: Literal["auto", "cpu", "cuda"] | None
    precision: Literal["auto", "f32", "bf16", "int8", "fp8"] | None
    threads: int | None
    quantize: Literal["q8_0", "q4_k", "nf4"] | None
    recompute: Literal["as-converted", "as-forward"] | None


class LoraOptions(TypedDict, total=False):
    rank: int | None
    alpha: float | None
    rslora: bool | None
    targets: str | Sequence[str] | None
    seed: int | None


class OptimizerOptions(TypedDict, total=False):
    optimizer: Literal["adamw", "sgd"] | None
    lr: float | None
    betas: tuple[float, float] | None
    eps: float | None
    weight_decay: float | None
    clip: float | None


class LengthOptions(TypedDict, total=False):
    max_length: int | None


class RowSamplingOptions(RowOptions, SamplingOptions, LogprobsOptions, total=False):
    pass


class SampleOptions(RowOptions, SamplingOptions, total=False):
    pass


class TrainedRowOptions(RowOptions, LengthOptions, total=False):
    pass
