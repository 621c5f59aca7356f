"""One epoch of LoRA on BANKING77 (Casanueva et al., 2020), scored on every tenth row."""

import contextlib
import csv
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from harness import BENCH, NO_TRIMMING, Setup, measure, parse_lines, peer_threads, report
from turns import PausedJob, paused_job

SIDES = ("graft", "int8", "peer")
PRECISIONS = {"graft": "auto", "int8": "int8"}
LAYOUTS = ("grouped", "padding-free", "packed")
WARM_STEPS = 3
STEPS_A_TURN = 5


def split(setup: Setup, table: Path) -> tuple[Path, Path]:
    with table.open(newline="", encoding="utf-8") as file:
        rows = [
            {"prompt": row["text"], "completion": row["category"]} for row in csv.DictReader(file)
        ]
    training = [row for index, row in enumerate(rows) if index % 10]
    report("rows", f"{len(training):,} for training, {len(rows[::10]):,} for validation")
    return setup.write_rows("training", training), setup.write_rows("validation", rows[::10])


class Peer:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.environment = NO_TRIMMING | peer_threads(setup.peak("f32")["threads"])

    def command(self, action: str, data: Path, *flags: object) -> list[object]:
        files = (self.setup.model, data, self.setup.work / "peer")
        return [sys.executable, BENCH / "banking77_peer.py", action, *files, *flags]

    def best_flags(self, training: Path, *, compiles: bool) -> tuple[str, ...]:
        """The way whose start promises the earliest end. Compiling needs steps of one shape."""
        ways: list[tuple[str, ...]] = [("--layout", layout) for layout in LAYOUTS]
        ways += [("--layout", "packed", "--compile")] if compiles else []
        totals = {}
        for way in ways:
            # Length grouping sorts 50 steps at a time, and the others' steps are alike.
            steps = 50 if "grouped" in way else 15
            command = self.command("train", training, *way, "--steps", WARM_STEPS + steps)
            trial = measure(command, self.environment)
            label = f"trial of {' '.join(way)}"
            if "--compile" in way and trial.status != 0:
                report(label, f"failed: {trial.errors.strip().splitlines()[-1]:.200}")
                continue
            log = parse_lines(trial.checked().output)
            each = (log[-1]["at"] - log[WARM_STEPS - 1]["at"]) / steps
            totals[way] = trial.seconds + each * (log[-1]["steps"] - len(log))
            report(label, f"{log[-1]['steps']} steps of {each:.2f} s, {totals[way]:,.0f} s in all")
        return min(totals, key=lambda way: totals[way])

    def score(self, validation: Path) -> float:
        scored = measure(self.command("score", validation), self.environment)
        return float(scored.last_json()["exact_match"])


def graft_score(setup: Setup, adapter: Path, validation: Path) -> float:
    flags = ("--adapter", adapter, "--exact-match", "--json")
    return float(setup.graft("eval", setup.model, validation, *flags).last_json()["exact_match"])


def run(setup: Setup, table: Path, sides: Sequence[str], *, compiles: bool) -> None:
    """The sides take turns, and each one's time is the sum of its own, from command to exit."""
    training, validation = split(setup, table)
    peer = Peer(setup)
    best = peer.best_flags(training, compiles=compiles) if "peer" in sides else ()
    jobs: dict[str, PausedJob] = {}
    with contextlib.ExitStack() as stack:
        for side in sides:
            folder, output = setup.work / side, setup.work / f"{side}.out"
            if side == "peer":
                job = paused_job(peer.command("train", training, *best), peer.environment, output)
            else:
                command = [setup.build / "graft", "train", setup.model, training, "-o", folder]
                command += ["--lr", "5e-4", "--precision", PRECISIONS[side]]
                shutil.rmtree(folder, ignore_errors=True)
                job = paused_job(command, {}, output, folder / "metrics.jsonl")
            jobs[side] = stack.enter_context(job)
            jobs[side].advance(STEPS_A_TURN)
        while [side for side, paused in jobs.items() if paused.advance(STEPS_A_TURN)]:
            pass

    for side, ended in jobs.items():
        own = side != "peer"
        score = graft_score(setup, setup.work / side, validation) if own else peer.score(validation)
        seconds = sum(ended.seconds)
        text = f"{ended.lines()} steps in {seconds:,.0f} s, exact match {score:.1%}"
        if own and "peer" in jobs:
            text += f", {sum(jobs['peer'].seconds) / seconds:.2f} times as fast"
        report(f"Graft, {PRECISIONS[side]}" if own else f"peer, {' '.join(best)}", text)
