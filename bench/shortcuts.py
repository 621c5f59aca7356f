"""What doing less work, or cheaper work, gains over Graft's own plain step."""

import json
import random
import statistics
from pathlib import Path

from harness import Setup, report

ROUNDS = 2
STEPS = 3


def compare(setup: Setup, data: Path, sides: dict[str, tuple[object, ...]]) -> None:
    """The two sides take turns. Each run's first step warms up."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    losses = {}
    for _ in range(ROUNDS):
        for name, flags in sides.items():
            setup.train("shortcuts", data, "--steps", STEPS, "--no-shuffle", *flags)
            log = setup.metrics("shortcuts")
            seconds[name] += [step["seconds"] for step in log[1:]]
            losses[name] = log[0]["loss"]
    medians = [statistics.median(times) for times in seconds.values()]
    for name, median in zip(sides, medians, strict=True):
        report(name, f"{median:.2f} s a step, first loss {losses[name]:.4f}")
    report("speed-up", f"{medians[0] / medians[1]:.2f}")


def prefixes(setup: Setup) -> None:
    generator = random.Random(0)
    ids = range(setup.config()["vocab_size"])
    system = generator.choices(ids, k=400)
    answers = [generator.choices(ids, k=40) for _ in range(16 * STEPS)]
    rows = [{"input_ids": system + own, "labels": [-100] * 400 + own} for own in answers]
    sides = {"each row whole": ("--no-share-prefixes",), "shared prefix": ()}
    compare(setup, setup.write_rows("prefixes", rows), {**sides})


def threads(setup: Setup) -> None:
    sides = {f"--threads {count}": ("--batch-size", 2, "--threads", count) for count in (1, 2)}
    compare(setup, setup.random_rows(2 * STEPS, 512), {**sides})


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
