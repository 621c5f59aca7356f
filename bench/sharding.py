"""Full tuning over several ranks: speed beside PyTorch's FSDP, and memory beside the plan."""

import json
import math
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mixtures
from harness import (
    BENCH,
    NO_TRIMMING,
    Environment,
    Finished,
    Setup,
    measure,
    megabytes,
    parse_lines,
    peer_threads,
    report,
)
from speed import ROWS, TOKENS, WARM_STEPS, Options

FULL = ("--method", "full", "--threads", 1, "--no-shuffle", "--warmup", 0, "--overwrite")
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
OVER_TCP = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
NO_POLLING = {"GRAFT_MPI_POLL": "0"}
SMALLEST = mixtures.COMMON | {"model_type": "llama", "hidden_size": 8, "vocab_size": 8}


def mpirun(ranks: int, command: Sequence[object], environment: Environment) -> Finished:
    launcher = ("mpirun", "--oversubscribe", "--bind-to", "none", "--mca", "pml", "ob1")
    return measure([*launcher, "-n", ranks, *command], {**AS_ROOT, **environment})


def median_of(log: list[Any], key: str) -> float:
    return float(statistics.median(step.get(key, 0) for step in log[WARM_STEPS:]))


class Speeds:
    def __init__(self, setup: Setup, options: Options) -> None:
        self.setup = setup
        self.options = options
        self.steps = WARM_STEPS + options.steps
        self.data = setup.random_rows(2 * ROWS * self.steps, TOKENS)

    def run(self, ranks: int, *flags: object, env: Environment | None = None) -> list[Any]:
        sizes = ("--ranks", ranks, "--batch-size", ranks * ROWS, "--steps", self.steps)
        self.setup.train("ranks", self.data, *FULL, *sizes, *flags, environment=env)
        return self.setup.metrics("ranks")

    def show(self, label: str, log: list[Any], ranks: int = 2) -> None:
        report(
            label,
            f"{self.speed(log, ranks):,.1f} tokens/s, waits {median_of(log, 'wait_seconds'):.3f} s "
            f"and receives {megabytes(median_of(log, 'received_bytes'))} a step",
        )

    @staticmethod
    def speed(log: list[Any], ranks: int = 2) -> float:
        return ranks * ROWS * TOKENS / median_of(log, "seconds")

    def peer(self, precision: str, *flags: str) -> list[Any]:
        store = self.setup.work / "gloo-store"
        store.unlink(missing_ok=True)
        script = (sys.executable, BENCH / "sharding_peer.py", self.setup.model, self.data)
        command = (*script, precision, "--rows", ROWS, "--store", store, *flags)
        log = parse_lines(mpirun(2, command, NO_TRIMMING | peer_threads(1)).checked().output)
        report(" ".join(("FSDP,", precision, *flags)), f"{self.speed(log):,.1f} tokens/s")
        return log

    def compare(self) -> None:
        # In turns, so that a change in the machine's speed meets both.
        one, two = self.run(1), self.run(2)
        two += self.run(2)[WARM_STEPS:]
        one += self.run(1)[WARM_STEPS:]
        self.show("1 rank", one, 1)
        self.show("2 ranks", two)
        report("share of twice one rank", f"{self.speed(two) / 2 / self.speed(one, 1):.1%}")
        peers = {way: self.peer(way) for way in ("f32", "bf16") if way in self.options.variants}
        if peers and "compile" in self.options.variants:
            best = max(peers, key=lambda way: self.speed(peers[way]))
            peers["compile"] = self.peer(best, "--compile")
        for log in peers.values():
            if not math.isclose(two[0]["loss"], log[0]["loss"], rel_tol=0.02):
                raise SystemExit("The first losses differ, so the sides did not do the same work.")
        if peers:
            fastest = max(map(self.speed, peers.values()))
            report("speed / fastest peer's", f"{self.speed(two) / fastest:.2f}")

    def overlap(self) -> None:
        self.show("TCP", self.run(2, env=OVER_TCP))
        self.show("TCP, without polling", self.run(2, env=OVER_TCP | NO_POLLING))
        for flag in ("--no-limit-all-gathers", "--use-orig-params"):
            self.show(f"TCP, {flag}", self.run(2, flag, env=OVER_TCP))


def peak_of_fullest(setup: Setup, data: Path, ranks: int, *flags: object) -> int:
    graft = (setup.build / "graft", "train", setup.model, data, "-o", setup.work / "ranks")
    sizes = ("--batch-size", ranks, "--steps", 2)
    command = (sys.executable, BENCH / "rank_memory.py", *graft, *FULL, *sizes, *flags)
    return max(map(int, mpirun(ranks, command, {}).checked().output.split()))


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
    report("4 ranks, shards", f"{megabytes(at_rest)}, {at_rest / alone:.1%}")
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
