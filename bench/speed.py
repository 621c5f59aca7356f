"""Training speed and peak memory, beside transformers + PEFT on the same rows and cores."""

import contextlib
import math
import shutil
import signal
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import (
    BENCH,
    NO_TRIMMING,
    Environment,
    Setup,
    measure,
    megabytes,
    parse_lines,
    peer_threads,
    report,
)
from turns import PausedJob, paused_job

ROWS = 2
TOKENS = 512
RANK = 16
WARM_STEPS = 2
VARIANTS = ("f32", "bf16", "compile")

AVX2 = {
    "GRAFT_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}


@dataclass(frozen=True)
class Options:
    steps: int
    variants: Sequence[str]
    step_limit: int
    compile_limit: int
    turns: int


@dataclass(frozen=True)
class Way:
    """How the peer computes."""

    precision: str
    experts: str | None = None

    def __str__(self) -> str:
        return f"{self.precision}, {self.experts}" if self.experts else self.precision

    def arguments(self) -> list[str]:
        return [self.precision, *(["--experts", self.experts] if self.experts else [])]


@dataclass(frozen=True)
class Result:
    # Tokens a second, of the timed steps.
    rates: list[float]
    first_loss: float
    peak_bytes: int

    @classmethod
    def of(cls, log: list[Any], tokens: int, peak_bytes: int) -> "Result":
        rates = [tokens / step["seconds"] for step in log[WARM_STEPS:]]
        return cls(rates, log[0]["loss"], peak_bytes)

    def speed(self) -> float:
        return statistics.median(self.rates)

    def __str__(self) -> str:
        slowest, fastest = min(self.rates), max(self.rates)
        return (
            f"{self.speed():,.1f} tokens/s ({slowest:,.1f} to {fastest:,.1f}), "
            f"{megabytes(self.peak_bytes)}, first loss {self.first_loss:.4f}"
        )


def flops_per_token(config: Any, tokens: int = TOKENS) -> float:
    """The products that a LoRA step on a Llama needs. Work that is done twice counts once."""
    hidden, width = config["hidden_size"], config["intermediate_size"]
    head_size = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries = config["num_attention_heads"] * head_size
    keys = config["num_key_value_heads"] * head_size
    linears = [(hidden, queries)] * 2 + [(hidden, keys)] * 2 + [(hidden, width)] * 3
    # A frozen weight is in two products and a trained one in three. Attention has two products
    # forward and four backward, each over half of the row on average.
    frozen = 2 * sum(inputs * outputs for inputs, outputs in linears)
    lora = 3 * sum(RANK * (inputs + outputs) for inputs, outputs in linears)
    attention = 6 * queries * tokens / 2
    head = 2 * hidden * config["vocab_size"]
    return float(2 * (config["num_hidden_layers"] * (frozen + lora + attention) + head))


@dataclass(frozen=True)
class Workload:
    # Of a model's config.
    flops_per_token: Callable[[Any], float] = flops_per_token
    # As Graft names them.
    targets: str = "all-linear"
    # The ways in which transformers can run the experts, if there are any.
    experts: Sequence[str | None] = (None,)
    rows: int = ROWS
    tokens: int = TOKENS


@dataclass(frozen=True)
class Side:
    """A program to time, but for its data. Graft has a `folder`, and the peer prints its steps."""

    label: str
    program: Sequence[object]
    flags: Sequence[object]
    environment: Environment
    folder: Path | None = None

    def command(self, data: Path) -> list[object]:
        return [*self.program, data, *self.flags]


class Comparison:
    def __init__(
        self, setup: Setup, options: Options, cap: Environment, workload: Workload | None = None
    ) -> None:
        self.setup = setup
        self.workload = workload or Workload()
        self.options = options
        self.cap = cap
        self.tokens = self.workload.rows * self.workload.tokens
        self.data = self.rows_for(WARM_STEPS + options.steps)
        self.flops = self.workload.flops_per_token(setup.config())
        self.machine = setup.peak("f32", cap)
        self.precision = "bf16" if self.machine["bf16"] else "f32"

    def rows_for(self, steps: int) -> Path:
        return self.setup.random_rows(self.workload.rows * steps, self.workload.tokens)

    def run(self) -> None:
        shape = f"{self.workload.rows} x {self.workload.tokens} tokens"
        report("step", f"{shape}, {self.flops / 1e9:.3f} GFLOP a token")
        report("processor", f"{self.machine['threads']} threads, {self.machine['isa']}")
        precisions = [self.precision, *(["int8"] if self.machine["int8"] else [])]
        ours = [self.graft(precision) for precision in precisions]
        early = [self.setup.peak(precision, self.cap)["gflops"] for precision in precisions]
        results = [self.time_graft(side) for side in ours]
        rates = [result.rates for result in results]
        if peer := self.fastest_peer(results):
            rates = self.take_turns(peer, ours)
        for precision, first, own in zip(precisions, early, rates, strict=True):
            # A busy host lowers the peak, which would flatter the share.
            peak = max(first, self.setup.peak(precision, self.cap)["gflops"])
            report(f"share of the peak in {precision}", self.share(own, peak))

    def graft(self, precision: str) -> Side:
        folder = self.setup.work / f"speed-{precision}"
        flags = ["-o", folder, "--overwrite", "--batch-size", self.workload.rows, "--rank", RANK]
        flags += ["--no-shuffle", "--warmup", 0, "--threads", self.machine["threads"]]
        flags += ["--targets", self.workload.targets, "--precision", precision]
        program = [self.setup.build / "graft", "train", self.setup.model]
        return Side(f"Graft, {precision}", program, flags, self.cap, folder)

    def peer(self, label: str, way: Way, malloc: Environment, *more: object) -> Side:
        flags = ["--rows", self.workload.rows, "--rank", RANK, "--targets", self.workload.targets]
        program = [sys.executable, BENCH / "speed_peer.py", self.setup.model]
        environment = {**self.cap, **malloc, **peer_threads(self.machine["threads"])}
        return Side(f"peer, {label}", program, [*flags, *way.arguments(), *more], environment)

    def share(self, rates: Sequence[float], peak: float) -> str:
        usual, best = (pick(rates) * self.flops / 1e9 / peak for pick in (statistics.median, max))
        return f"{usual:.1%} of {peak:,.0f} G/s, and {best:.1%} at best"

    def time_graft(self, side: Side) -> Result:
        finished = measure(side.command(self.data), side.environment).checked()
        log = self.setup.metrics(str(side.folder))
        result = Result.of(log, self.tokens, finished.peak_bytes)
        report(side.label, str(result))
        return result

    def time_peer(self, side: Side) -> Result | None:
        compiles = "--compile" in side.flags
        limits = ["--step-limit", self.options.step_limit]
        limits += ["--compile-limit", self.options.compile_limit]
        finished = measure([*side.command(self.data), *limits], side.environment)
        log = parse_lines(finished.output)
        if finished.status == -signal.SIGALRM:
            limit = self.options.compile_limit if compiles and not log else self.options.step_limit
            report(side.label, f"cut short: step {len(log) + 1} took over {limit} s")
            return None
        if finished.status == -signal.SIGKILL:
            report(side.label, f"killed at {megabytes(finished.peak_bytes)}, as when memory ends")
            return None
        if compiles and finished.status != 0:
            report(side.label, f"failed: {finished.errors.strip().splitlines()[-1]:.200}")
            return None
        result = Result.of(log, self.tokens, finished.checked().peak_bytes)
        report(side.label, str(result))
        return result

    def fastest_peer(self, ours: Sequence[Result]) -> Side | None:
        tried: list[tuple[Way, Side, Result]] = []

        def attempt(label: str, way: Way, malloc: Environment, *flags: object) -> None:
            side = self.peer(label, way, malloc, *flags)
            if result := self.time_peer(side):
                tried.append((way, side, result))

        for precision in ("f32", "bf16"):
            for experts in self.workload.experts if precision in self.options.variants else ():
                attempt(str(Way(precision, experts)), Way(precision, experts), NO_TRIMMING)
        best = max(tried, key=lambda one: one[2].speed())[0] if tried else Way(self.precision)
        if tried:
            # A heap that is never trimmed may fragment, which must not count against the peer.
            attempt(f"{best}, default malloc", best, {})
            least = min(result.peak_bytes for _, _, result in tried)
            report("memory / leanest eager peer's", f"{ours[0].peak_bytes / least:.2f}")
        if "compile" in self.options.variants:
            attempt(f"{best}, torch.compile", best, NO_TRIMMING, "--compile")
        losses = [result.first_loss for result in (*ours, *(one[2] for one in tried))]
        if any(not math.isclose(losses[0], loss, rel_tol=0.02) for loss in losses):
            raise SystemExit("The first losses differ, so the two sides did not do the same work.")
        return max(tried, key=lambda one: one[2].speed())[1] if tried else None

    @contextlib.contextmanager
    def warm_job(self, side: Side, steps: int) -> Iterator[PausedJob]:
        data = self.rows_for(WARM_STEPS + steps + 1)
        log = side.folder / "metrics.jsonl" if side.folder else None
        if log:
            shutil.rmtree(log.parent)
        output = self.setup.work / f"turns-{'ours' if log else 'peer'}.out"
        with paused_job(side.command(data), side.environment, output, log) as job:
            job.run(WARM_STEPS)
            yield job

    def take_turns(self, peer: Side, ours: Sequence[Side]) -> list[list[float]]:
        """The ratios come from here, since a shared host's speed drifts between whole runs.

        Ours meet the peer one after the other, since on the long row memory holds only two jobs.
        """
        turns = self.options.turns
        with self.warm_job(peer, turns * len(ours)) as theirs:
            return [self.meet(theirs, peer.label, side) for side in ours]

    def meet(self, theirs: PausedJob, their_label: str, side: Side) -> list[float]:
        with self.warm_job(side, self.options.turns) as job:
            pairs = [(theirs.run(1), job.run(1)) for _ in range(self.options.turns)]
        ratio = statistics.median(other / own for other, own in pairs)
        others, rates = (
            [self.tokens / seconds for seconds in one] for one in zip(*pairs, strict=True)
        )
        report(f"in turns: {their_label}", f"{statistics.median(others):,.1f} tokens/s")
        speed = f"{statistics.median(rates):,.1f} tokens/s"
        report(f"in turns: {side.label}", f"{speed}, {ratio:.2f} times the peer's")
        return rates
