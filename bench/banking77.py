"""One epoch of LoRA on BANKING77 (Casanueva et al., 2020), scored on every tenth row."""

import csv
import sys
from collections.abc import Sequence
from pathlib import Path

from harness import BENCH, NO_TRIMMING, Setup, measure, megabytes, peer_threads, report

SIDES = ("graft", "int8", "peer")


def split(setup: Setup, table: Path) -> tuple[Path, Path]:
    with table.open(newline="", encoding="utf-8") as file:
        rows = [
            {"prompt": row["text"], "completion": row["category"]} for row in csv.DictReader(file)
        ]
    training = [row for index, row in enumerate(rows) if index % 10]
    report("rows", f"{len(training):,} for training, {len(rows[::10]):,} for validation")
    return setup.write_rows("training", training), setup.write_rows("validation", rows[::10])


def run(setup: Setup, table: Path, sides: Sequence[str]) -> None:
    training, validation = split(setup, table)

    def show(side: str, seconds: float, peak_bytes: int, score: float) -> None:
        report(
            side, f"trained in {seconds:,.0f} s, {megabytes(peak_bytes)}, exact match {score:.1%}"
        )

    for side, precision in (("graft", "auto"), ("int8", "int8")):
        if side not in sides:
            continue
        trained = setup.train("banking77", training, "--lr", 5e-4, "--precision", precision)
        flags = ("--adapter", setup.work / "banking77", "--exact-match", "--json")
        scores = setup.graft("eval", setup.model, validation, *flags)
        show(
            f"Graft, {precision}",
            trained.seconds,
            trained.peak_bytes,
            scores.last_json()["exact_match"],
        )
    if "peer" in sides:
        files = (setup.model, training, validation, setup.work / "banking77-peer")
        environment = NO_TRIMMING | peer_threads(setup.peak("f32")["threads"])
        peer = measure([sys.executable, BENCH / "banking77_peer.py", *files], environment)
        result = peer.last_json()
        show("peer", result["seconds"], peer.peak_bytes, result["exact_match"])
