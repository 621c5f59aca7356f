"""Training speed and peak memory, beside transformers + PEFT on the same rows and cores."""

import math
import signal
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
    # Of the timed steps.
    seconds: list[float]
    first_loss: float
    peak_bytes: int

    @classmethod
    def of(cls, log: list[Any], peak_bytes: int) -> "Result":
        return cls([step["seconds"] for step in log[WARM_STEPS:]], log[0]["loss"], peak_bytes)

    def speed(self) -> float:
        return ROWS * TOKENS / statistics.median(self.seconds)

    def __str__(self) -> str:
        slowest, fastest = (ROWS * TOKENS / pick(self.seconds) for pick in (max, min))
        return (
            f"{self.speed():,.1f} tokens/s ({slowest:,.1f} to {fastest:,.1f}), "
            f"{megabytes(self.peak_bytes)}, first loss {self.first_loss:.4f}"
        )


def flops_per_token(config: Any) -> float:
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
    attention = 6 * queries * TOKENS / 2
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


class Comparison:
    def __init__(
        self, setup: Setup, options: Options, cap: Environment, workload: Workload | None = None
    ) -> None:
        self.setup = setup
        self.workload = workload or Workload()
        self.options = options
        self.cap = cap
        self.steps = WARM_STEPS + options.steps
        self.data = setup.random_rows(ROWS * self.steps, TOKENS)
        self.peak = setup.peak("f32", cap)
        self.precision = "bf16" if self.peak["isa"] == "avx512-bf16" else "f32"
        if self.precision == "bf16":
            self.peak = setup.peak("bf16", cap)

    def run(self) -> None:
        flops = self.workload.flops_per_token(self.setup.config())
        report("step", f"{ROWS} x {TOKENS} tokens, {flops / 1e9:.3f} GFLOP a token")
        cores = f"{self.peak['threads']} threads, {self.peak['isa']}, {self.precision}"
        report("multiply-add peak", f"{self.peak['gflops']:,.0f} GFLOP/s ({cores})")

        ours = self.graft("Graft", self.precision, self.peak["gflops"])
        int8 = None
        if self.peak["isa"] in ("avx512-vnni", "avx512-bf16"):
            int8 = self.graft("Graft, int8", "int8", self.setup.peak("int8", self.cap)["gflops"])
        self.compare_with_peers(ours, int8)

    def graft(self, label: str, precision: str, peak: float) -> Result:
        flags = ("--batch-size", ROWS, "--rank", RANK, "--no-shuffle", "--warmup", 0)
        own = ("--threads", self.peak["threads"], "--targets", self.workload.targets)
        finished = self.setup.train(
            "speed", self.data, *flags, *own, "--precision", precision, environment=self.cap
        )
        result = Result.of(self.setup.metrics("speed"), finished.peak_bytes)
        report(label, str(result))
        rate = result.speed() * self.workload.flops_per_token(self.setup.config()) / 1e9
        report("share of the peak", f"{rate / peak:.1%} of {peak:,.0f}")
        return result

    def compare_with_peers(self, ours: Result, int8: Result | None) -> None:
        ways = [
            Way(precision, experts)
            for precision in ("f32", "bf16")
            if precision in self.options.variants
            for experts in self.workload.experts
        ]
        eager = {way: result for way in ways if (result := self.peer(str(way), way, NO_TRIMMING))}
        best = max(eager, key=lambda way: eager[way].speed(), default=Way(self.precision))
        peers = list(eager.values())
        if "compile" in self.options.variants:
            limit = ("--compile", self.options.compile_limit)
            if compiled := self.peer(f"{best}, torch.compile", best, NO_TRIMMING, *limit):
                peers.append(compiled)
        others = [*peers, *filter(None, [int8])]
        if any(not math.isclose(ours.first_loss, one.first_loss, rel_tol=0.02) for one in others):
            raise SystemExit("The first losses differ, so the two sides did not do the same work.")

        # A heap that is never trimmed may fragment, which must not count against the peer.
        if eager and (plain := self.peer(f"{best}, default malloc", best, {})):
            peers.append(plain)
            least = min(peer.peak_bytes for peer in [plain, *eager.values()])
            report("memory / leanest eager peer's", f"{ours.peak_bytes / least:.2f}")
        if peers:
            fastest = max(peer.speed() for peer in peers)
            report("speed / fastest peer's", f"{ours.speed() / fastest:.2f}")
            if int8:
                report("the same in int8", f"{int8.speed() / fastest:.2f}")

    def peer(self, label: str, way: Way, malloc: Environment, *flags: object) -> Result | None:
        command = [sys.executable, BENCH / "speed_peer.py", self.setup.model, self.data]
        settings = ["--rows", ROWS, "--rank", RANK, "--step-limit", self.options.step_limit]
        settings += ["--targets", self.workload.targets, *way.arguments()]
        environment = {**self.cap, **malloc, **peer_threads(self.peak["threads"])}
        finished = measure([*command, *settings, *flags], environment)
        log = parse_lines(finished.output)
        if finished.status == -signal.SIGALRM:
            limit = self.options.compile_limit if flags and not log else self.options.step_limit
            report(f"peer, {label}", f"cut short: step {len(log) + 1} took over {limit} s")
            return None
        if flags and finished.status != 0:
            report(f"peer, {label}", f"failed: {finished.errors.strip().splitlines()[-1]:.200}")
            return None
        result = Result.of(log, finished.checked().peak_bytes)
        report(f"peer, {label}", str(result))
        return result
