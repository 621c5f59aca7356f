"""Full tuning over several ranks: speed beside PyTorch's FSDP, and memory beside the plan."""

import contextlib
import json
import math
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import mixtures
from harness import (
    BENCH,
    NO_TRIMMING,
    Environment,
    Setup,
    measure,
    megabytes,
    peer_threads,
    report,
)
from speed import ROWS, TOKENS, WARM_STEPS, Options
from turns import PausedJob, paused_job

FULL = ("--method", "full", "--threads", 1, "--no-shuffle", "--warmup", 0, "--overwrite")
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
OVER_TCP = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
NO_POLLING = {"GRAFT_MPI_POLL": "0"}
MEMORY_FLAGS = ("--no-limit-all-gathers", "--use-orig-params")
SMALLEST = mixtures.COMMON | {"model_type": "llama", "hidden_size": 8, "vocab_size": 8}


def mpirun(ranks: int, *command: object) -> list[object]:
    launcher = ("mpirun", "--oversubscribe", "--bind-to", "none", "--mca", "pml", "ob1")
    return [*launcher, "-n", ranks, *command]


def speed(job: PausedJob, ranks: int = 2) -> float:
    return ranks * ROWS * TOKENS / statistics.median(job.seconds)


def speed_ratio(job: PausedJob, other: PausedJob) -> float:
    """Of steps a second, turn by turn."""
    return statistics.median(b / a for a, b in zip(job.seconds, other.seconds, strict=True))


class Speeds:
    def __init__(self, setup: Setup, options: Options) -> None:
        self.setup = setup
        self.options = options
        # No job may reach its end, where it would save.
        self.data = setup.random_rows(2 * ROWS * (WARM_STEPS + options.steps + 2), TOKENS)
        self.running = contextlib.ExitStack()

    def start(
        self, command: list[object], env: Environment, folder: Path, log: Path | None
    ) -> PausedJob:
        job = self.running.enter_context(
            paused_job(command, {**AS_ROOT, **env}, folder / "output", log)
        )
        job.run(WARM_STEPS)
        return job

    def graft(self, ranks: int, *flags: object, env: Environment | None = None) -> PausedJob:
        folder = Path(tempfile.mkdtemp(dir=self.setup.work))
        train = (self.setup.build / "graft", "train", self.setup.model, self.data, "-o", folder)
        command = mpirun(ranks, *train, *FULL, "--batch-size", ranks * ROWS, *flags)
        return self.start(command, env or {}, folder, folder / "metrics.jsonl")

    def peer(self, precision: str, *flags: str) -> PausedJob:
        folder = Path(tempfile.mkdtemp(dir=self.setup.work))
        script = (sys.executable, BENCH / "sharding_peer.py", self.setup.model, self.data)
        command = mpirun(2, *script, precision, "--rows", ROWS, "--store", folder / "store", *flags)
        return self.start(command, NO_TRIMMING | peer_threads(1), folder, None)

    def take_turns(self, *jobs: PausedJob) -> None:
        for _ in range(self.options.steps):
            for job in jobs:
                job.take_turn()

    def compare(self) -> None:
        variants = self.options.variants
        ways = [(precision,) for precision in ("f32", "bf16") if precision in variants]
        compiled = [(*way, "--compile") for way in ways if "compile" in variants]
        with self.running:
            one, two = self.graft(1), self.graft(2)
            self.take_turns(one, two)
            report("1 rank", f"{speed(one, 1):,.1f} tokens/s")
            report(
                "2 ranks", f"{speed(two):,.1f} tokens/s, {speed_ratio(two, one):.1%} of twice that"
            )
        for way in [*ways, *compiled]:
            with self.running:
                two, peer = self.graft(2), self.peer(*way)
                self.take_turns(two, peer)
                if not math.isclose(two.steps()[0]["loss"], peer.steps()[0]["loss"], rel_tol=0.02):
                    raise SystemExit("The first losses differ, so the sides did other work.")
                report(
                    f"against FSDP, {' '.join(way)}",
                    f"{speed(two):,.1f} tokens/s against {speed(peer):,.1f}: "
                    f"{speed_ratio(two, peer):.2f}",
                )

    def overlap(self) -> None:
        with self.running:
            jobs = {
                "TCP": self.graft(2, env=OVER_TCP),
                "TCP, without polling": self.graft(2, env=OVER_TCP | NO_POLLING),
                **{flag: self.graft(2, flag, env=OVER_TCP) for flag in MEMORY_FLAGS},
            }
            self.take_turns(*jobs.values())
            for label, job in jobs.items():
                log = job.steps()[WARM_STEPS:]
                # A pause that begins in a wait counts towards it.
                wait = min(step["wait_seconds"] for step in log)
                report(
                    label,
                    f"{speed_ratio(job, jobs['TCP']):.2f} of the first's speed; a step receives "
                    f"{megabytes(log[-1]['received_bytes'])}, and at best waits {wait:.2f} s",
                )


def peak_of_fullest(setup: Setup, data: Path, ranks: int, *flags: object) -> int:
    graft = (setup.build / "graft", "train", setup.model, data, "-o", setup.work / "ranks")
    sizes = ("--batch-size", ranks, "--steps", 2)
    command = (sys.executable, BENCH / "rank_memory.py", *graft, *FULL, *sizes, *flags)
    return max(map(int, measure(mpirun(ranks, *command), AS_ROOT).checked().output.split()))


def planned(setup: Setup, ranks: int, tokens: int, *flags: object) -> Any:
    sizes = ("--ranks", ranks, "--batch-size", ranks, "--max-length", tokens)
    output = setup.graft("plan", setup.model, "--method", "full", *sizes, *flags, "--json").output
    return json.loads(output)["layout"]


def memory(setup: Setup) -> None:
    # Rows of two tokens have no activations to speak of, and the smallest model has no weights.
    smallest = mixtures.with_model(setup, SMALLEST | {"intermediate_size": 8})
    short = setup.random_rows(8, 2, smallest.config()["vocab_size"])
    alone, each = (
        peak_of_fullest(setup, short, ranks) - peak_of_fullest(smallest, short, ranks)
        for ranks in (1, 4)
    )
    report("weights and state, 1 rank", megabytes(alone))
    at_rest = planned(setup, 4, 2)["at_rest_bytes"]
    report("4 ranks, shards as planned", f"{megabytes(at_rest)}, {at_rest / alone:.1%}")
    report("4 ranks, peak", f"{megabytes(each)}, {each / alone:.1%}")

    data = setup.random_rows(8, TOKENS)
    for ranks, layout in [
        (4, "--shard full"),
        (4, "--no-limit-all-gathers"),
        (4, "--use-orig-params"),
        (4, "--shard hybrid --shard-group 2"),
        (3, "--tensor-parallel 3"),
        (4, "--pipeline-parallel 2"),
    ]:
        measured = peak_of_fullest(setup, data, ranks, *layout.split())
        plan = planned(setup, ranks, TOKENS, *layout.split())["peak_bytes"]
        report(
            f"{ranks} ranks, {layout}",
            f"{megabytes(measured)}, planned {megabytes(plan)}: {plan / measured:.2f}",
        )
