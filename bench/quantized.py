"""Speed on quantised weights, and the memory that a large quantised model takes."""

import dataclasses
import math
import statistics

import random_gguf
from harness import Setup, megabytes, report
from random_gguf import BF16, Q4_K, Q8_0, Shape

TOKENS = 512
ROUNDS = 3
DECODED_TOKENS = 128
MEMORY_LIMIT = "6.5GB"


def with_model(setup: Setup, name: str, shape: Shape, recipe: random_gguf.Recipe) -> Setup:
    model = random_gguf.write(setup.work / f"{name}.gguf", shape, recipe)
    return dataclasses.replace(setup, model=model)


def train(setup: Setup, shape: Shape, steps: int, *flags: object) -> tuple[list[float], int]:
    """LoRA on one row a step. Gives the seconds of each step but the first, and the peak memory."""
    data = setup.random_rows(steps, TOKENS, shape.vocabulary)
    finished = setup.train("quantized", data, "--batch-size", 1, "--warmup", 0, *flags)
    log = setup.metrics("quantized")
    if not all(step["tokens"] == TOKENS and math.isfinite(step["loss"]) for step in log):
        raise SystemExit(f"The steps on {setup.model} were not whole, or had no finite loss.")
    return [step["seconds"] for step in log[1:]], finished.peak_bytes


def decoding_speed(setup: Setup, *flags: object) -> float:
    """Tokens a second, from how much longer a long answer takes than one of a single token."""
    prompt = ("generate", setup.model, "Once", "--raw", "--json", *flags, "--max-tokens")
    short, long = (setup.graft(*prompt, tokens) for tokens in (1, 1 + DECODED_TOKENS))
    if len(long.last_json()["token_ids"]) != 1 + DECODED_TOKENS:
        raise SystemExit(f"The answer of {setup.model} ended early.")
    return DECODED_TOKENS / (long.seconds - short.seconds)


def speed(setup: Setup, shape: Shape = random_gguf.QWEN3_0_6B) -> None:
    """The types take turns, so that a change in the machine's speed meets them all."""
    models = {
        "BF16": with_model(setup, "bf16", shape, lambda *_: BF16),
        "Q8_0": with_model(setup, "q8_0", shape, lambda *_: Q8_0),
        "Q4_K": with_model(setup, "q4_k", shape, lambda *_: Q4_K),
    }
    seconds: dict[str, list[float]] = {name: [] for name in models}
    peaks = {}
    for _ in range(ROUNDS):
        for name, model in models.items():
            steps, peaks[name] = train(model, shape, 3)
            seconds[name] += steps
    for name, steps in seconds.items():
        share = statistics.median(seconds["BF16"]) / statistics.median(steps)
        report(
            f"training on {name}",
            f"{TOKENS / statistics.median(steps):,.1f} tokens/s ({TOKENS / max(steps):,.1f} to "
            f"{TOKENS / min(steps):,.1f}), {share:.2f} of BF16, {megabytes(peaks[name])}",
        )
    for name, model in models.items():
        auto, exact = (
            statistics.median(
                decoding_speed(model, "--precision", precision) for _ in range(ROUNDS)
            )
            for precision in ("auto", "f32")
        )
        report(f"decoding on {name}", f"{auto:,.1f} tokens/s; {exact:,.1f} with --precision f32")
        model.model.unlink()


def large_model(setup: Setup, shape: Shape = random_gguf.LLAMA_3_8B) -> None:
    setup = with_model(setup, "large", shape, random_gguf.q4_k_m(shape))
    report("Q4_K_M file", megabytes(setup.model.stat().st_size))
    report("inspect", f"{setup.graft('inspect', setup.model).seconds:.2f} s")

    steps, peak = train(setup, shape, 2, "--memory-limit", MEMORY_LIMIT)
    report(
        f"LoRA on {TOKENS} tokens",
        f"peak {megabytes(peak)} resident under a limit of {MEMORY_LIMIT}, {steps[0]:.0f} s a step",
    )

    merged = setup.work / "merged.gguf"
    flags = ("--adapter", setup.work / "quantized", "--format", "gguf", "--overwrite")
    finished = setup.graft("export", setup.model, "-o", merged, *flags, sample_private=True)
    report(
        "merged export",
        f"peak {megabytes(finished.private_bytes)} private, {finished.seconds:.0f} s",
    )
    merged.unlink()
    setup.model.unlink()
