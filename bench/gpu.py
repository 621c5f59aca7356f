"""LoRA steps on a GPU, beside transformers + PEFT on the same rows. It needs no network.

Rank 16 on all linear layers, bf16, 2 rows of 2,048 tokens, on random weights of a model's shape.
"""

import argparse
import json
import math
import os
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness import BENCH, Setup, measure, parse_lines, report

ROWS = 2
RANK = 16
WARM_STEPS = 3
QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8}
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-0.6b": QWEN3
    | dict(zip(SIZES, (1024, 3072, 28, 16), strict=True))
    | {"tie_word_embeddings": True},
    "qwen3-8b": QWEN3 | dict(zip(SIZES, (4096, 12288, 36, 32), strict=True)),
    # For trying this script out.
    "tiny": QWEN3 | dict(zip(SIZES, (96, 128, 1, 8), strict=True)) | {"vocab_size": 2000},
}


def compare(setup: Setup, args: argparse.Namespace) -> None:
    data = setup.random_rows(ROWS * (WARM_STEPS + args.steps), args.tokens)

    def speed_of(label: str, log: list[Any]) -> float:
        speed = float(
            ROWS * args.tokens / statistics.median(s["seconds"] for s in log[WARM_STEPS:])
        )
        report(label, f"{speed:,.0f} tokens/s, first loss {log[0]['loss']:.4f}")
        return speed

    flags = ("--batch-size", ROWS, "--rank", RANK, "--no-shuffle", "--warmup", 0)
    setup.train("speed", data, *flags, "--device", "cuda", "--precision", "bf16")
    ours = setup.metrics("speed")
    own_speed = speed_of("Graft", ours)
    if args.fp8:
        setup.train("fp8", data, *flags, "--precision", "fp8")
        speed_of("Graft, FP8", setup.metrics("fp8"))

    peer = [sys.executable, BENCH / "speed_peer.py", setup.model, data, "bf16", "--rows", ROWS]
    peer += ["--rank", RANK, "--device", args.peer_device]
    speeds = []
    compiling = ["--compile", "--compile-limit", args.compile_limit]
    for label, more in [("peer", []), ("peer, torch.compile", compiling)]:
        if more and args.compile_limit == 0:
            continue
        finished = measure([*peer, *more])
        if more and finished.status != 0:
            report(label, f"failed, or took over {args.compile_limit} s to compile")
            continue
        log = parse_lines(finished.checked().output)
        if not math.isclose(ours[0]["loss"], log[0]["loss"], rel_tol=0.02):
            raise SystemExit("The first losses differ, so the two sides did not do the same work.")
        speeds.append(speed_of(label, log))
    report("speed / fastest peer's", f"{own_speed / max(speeds):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shapes", nargs="+", choices=SHAPES, default=["qwen3-0.6b", "qwen3-8b"])
    add("--steps", type=int, default=10, help="timed steps, after three that warm up (10)")
    add("--tokens", type=int, default=2048, help="in a row (2048)")
    add("--compile-limit", type=int, default=600, help="seconds for torch.compile, or 0 (600)")
    add("--fp8", action="store_true", help="also time Graft in FP8, on an H100 or H200")
    add("--peer-device", default="cuda", help="where PyTorch runs (cuda)")
    args = parser.parse_args()
    build = Path(os.environ.get("GRAFT_BUILD", BENCH.parent / "build")).resolve()
    with tempfile.TemporaryDirectory(prefix="graft-bench-") as temporary:

        def draw(shape: str) -> Setup:
            work = Path(temporary, shape)
            script = [sys.executable, BENCH / "random_model.py"]
            measure(
                [*script, json.dumps(SHAPES[shape]), work / "model", args.peer_device]
            ).checked()
            return Setup(build, work / "model", work)

        # Side by side, and all before anything is timed.
        shapes = list(dict.fromkeys(args.shapes))
        with ThreadPoolExecutor() as drawers:
            setups = list(drawers.map(draw, shapes))
        for shape, setup in zip(shapes, setups, strict=True):
            print(f"{shape}: {ROWS} x {args.tokens} tokens", flush=True)
            compare(setup, args)


if __name__ == "__main__":
    main()
