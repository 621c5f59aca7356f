"""What doing less work, or cheaper work, gains over Graft's own plain step."""

import contextlib
import json
import random
import shutil
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness import Setup, ordinary_ids, report
from turns import paused_job

TURNS = 8
# One warms up, and one is cut short.
STEPS = TURNS + 2


def compare(setup: Setup, data: Path, sides: Mapping[str, Sequence[object]]) -> None:
    """The sides take a step each in turn, and are compared with the first."""
    with contextlib.ExitStack() as stack:
        jobs = {}
        for index, (name, flags) in enumerate(sides.items()):
            folder = setup.work / f"shortcut-{index}"
            log = folder / "metrics.jsonl"
            shutil.rmtree(folder, ignore_errors=True)
            command = [setup.build / "graft", "train", setup.model, data, "-o", folder]
            arguments = [*command, "--no-shuffle", *flags]
            job = paused_job(arguments, {}, folder.with_suffix(".out"), log)
            jobs[name] = stack.enter_context(job)
            jobs[name].run(1)
        for _ in range(TURNS):
            for paused in jobs.values():
                paused.take_turn()
    base = next(iter(jobs.values())).seconds
    for name, ended in jobs.items():
        ratio = statistics.median(old / new for old, new in zip(base, ended.seconds, strict=True))
        step = f"{statistics.median(ended.seconds):.2f} s a step"
        report(name, f"{step}, speed {ratio:.2f}, first loss {ended.steps()[0]['loss']:.4f}")


def prefixes(setup: Setup) -> None:
    generator = random.Random(0)
    ids = ordinary_ids(setup.config()["vocab_size"])
    system = generator.choices(ids, k=400)
    answers = [generator.choices(ids, k=40) for _ in range(16 * STEPS)]
    rows = [{"input_ids": system + own, "labels": [-100] * 400 + own} for own in answers]
    sides = {"each row whole": ("--no-share-prefixes",), "shared prefix": ()}
    compare(setup, setup.write_rows("prefixes", rows), sides)


def threads(setup: Setup) -> None:
    sides = {
        f"--threads {count}": ("--batch-size", 2, "--threads", count) for count in (1, 2, 8, 64)
    }
    data = setup.random_rows(2 * STEPS, 512)
    compare(setup, data, sides)
    report("beside a program that never rests", "")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            compare(setup, data, {name: sides[name] for name in ("--threads 1", "--threads 2")})
        finally:
            neighbour.kill()


def int8_quality(setup: Setup, problems: Path) -> None:
    """On GSM8K (Cobbe et al., 2021), whose last 100 rows are held out."""
    lines = [json.loads(line) for line in problems.read_text().splitlines()]
    rows = [{"prompt": line["question"], "completion": line["answer"]} for line in lines]
    training = setup.write_rows("gsm8k", rows[:-100])
    held_out = ("--eval-data", setup.write_rows("gsm8k-validation", rows[-100:]))
    losses = []
    for precision in ("auto", "int8"):
        flags = ("--steps", 50, "--batch-size", 8, "--lr", 5e-4, "--precision", precision)
        finished = setup.train("gsm8k-run", training, *flags, *held_out)
        losses.append(setup.metrics("gsm8k-run")[-1]["eval_loss"])
        report(precision, f"validation loss {losses[-1]:.4f}, in {finished.seconds:.0f} s")
    report("int8's loss / the other's", f"{losses[1] / losses[0]:.4f}")
