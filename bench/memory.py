"""How peak resident memory grows with a row's length and with the data file's size."""

import random
from pathlib import Path

from harness import Setup, megabytes, report

SHORT = 512
LONG = 5120


def activations(setup: Setup) -> None:
    """Activation memory is what a step on one row takes beyond a step on two tokens."""

    def peak(tokens: int, checkpointing: str) -> int:
        flags = ("--batch-size", 1, "--warmup", 0, "--checkpointing", checkpointing)
        finished = setup.train("memory", setup.random_rows(1, tokens), *flags)
        if setup.metrics("memory")[0]["tokens"] != tokens:
            raise SystemExit(f"The model does not take a row of {tokens} tokens whole.")
        return finished.peak_bytes

    for checkpointing in ("off", "on"):
        fixed = peak(2, checkpointing)
        short, long = (peak(tokens, checkpointing) - fixed for tokens in (SHORT, LONG))
        report(
            f"checkpointing {checkpointing}",
            f"{megabytes(fixed)} fixed, +{megabytes(short)} at {SHORT:,} tokens, "
            f"+{megabytes(long)} at {LONG:,}: {long / short:.1f}x",
        )


def write_text(path: Path, size: int) -> None:
    """Paragraphs of made-up words, whose frequencies fall off as those of real words do."""
    generator = random.Random(0)
    syllables = [first + second for first in "bcdfghlmnprstvw" for second in "aeiou"]
    words = ["".join(generator.choices(syllables, k=1 + rank % 3)) for rank in range(30_000)]
    drawn = generator.choices(words, [1 / (1 + rank) for rank in range(len(words))], k=240_000)
    sentences = [" ".join(drawn[at : at + 12]).capitalize() + "." for at in range(0, 240_000, 12)]
    with path.open("w") as file:
        while size > 0:
            size -= file.write(" ".join(generator.choices(sentences, k=40)) + "\n\n")


def large_data(setup: Setup, size: int) -> None:
    """The same three steps from a small file and from a large one."""
    path = setup.work / "text.txt"
    for file_size in (size // 1000, size):
        write_text(path, file_size)
        flags = ("--steps", 3, "--batch-size", 2, "--max-length", SHORT)
        finished = setup.train("large-data", path, *flags)
        path.unlink()
        reading = finished.seconds - sum(step["seconds"] for step in setup.metrics("large-data"))
        report(
            f"{megabytes(file_size)} of text",
            f"peak {megabytes(finished.peak_bytes)}, {reading:.1f} s outside the steps",
        )
