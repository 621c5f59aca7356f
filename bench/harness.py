"""What the benchmarks share: running a program, and measuring its time and memory."""

import json
import os
import random
import re
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BENCH = Path(__file__).parent
Environment = Mapping[str, str]

# Otherwise glibc hands each large tensor back to the kernel, and PyTorch pays for new pages on
# every step.
NO_TRIMMING = {"MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_MMAP_MAX_": "0"}


@dataclass(frozen=True)
class Finished:
    status: int
    output: str
    errors: str
    seconds: float
    peak_bytes: int
    # The peak without mapped files, if it was sampled.
    private_bytes: int

    def checked(self) -> "Finished":
        if self.status != 0:
            raise SystemExit(f"A benchmark's program exited with {self.status}:\n{self.errors}")
        return self

    def last_json(self) -> Any:
        return json.loads(self.checked().output.splitlines()[-1])


def sample_private_peak(pid: int) -> int:
    """Looks every 5 ms until the process has ended, since Linux keeps no such peak."""
    status = Path(f"/proc/{pid}/status")
    peak = 0
    while sizes := re.findall(r"(?:RssAnon|RssShmem|VmSwap):\s*(\d+)", status.read_text()):
        peak = max(peak, 1024 * sum(map(int, sizes)))
        time.sleep(0.005)
    return peak


def measure(
    command: Sequence[object],
    environment: Environment | None = None,
    *,
    sample_private: bool = False,
) -> Finished:
    """Runs a program to its end.

    Linux starts a child's peak resident memory at its parent's, so no module that this process
    imports may load torch.
    """
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        with subprocess.Popen(
            [str(part) for part in command],
            env={**os.environ, **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
        ) as process:
            private_bytes = sample_private_peak(process.pid) if sample_private else 0
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        peak_bytes = usage.ru_maxrss * 1024
        return Finished(
            process.returncode, output.read(), errors.read(), seconds, peak_bytes, private_bytes
        )


@dataclass(frozen=True)
class Setup:
    build: Path
    model: Path
    # For data and results.
    work: Path

    def config(self) -> Any:
        return json.loads((self.model / "config.json").read_text())

    def graft(
        self,
        *arguments: object,
        environment: Environment | None = None,
        sample_private: bool = False,
    ) -> Finished:
        command = [self.build / "graft", *arguments]
        return measure(command, environment, sample_private=sample_private).checked()

    def train(
        self, name: str, data: Path, *flags: object, environment: Environment | None = None
    ) -> Finished:
        output = ("-o", self.work / name, "--overwrite")
        return self.graft("train", self.model, data, *output, *flags, environment=environment)

    def metrics(self, name: str) -> list[Any]:
        return parse_lines((self.work / name / "metrics.jsonl").read_text())

    def peak(self, precision: str, environment: Environment | None = None) -> Any:
        """The instruction set and threads that Graft uses, and their multiply-add GFLOP/s."""
        return measure([self.build / "tests" / "peak", precision], environment).last_json()

    def write_rows(self, name: str, rows: Sequence[object]) -> Path:
        path = self.work / f"{name}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    def random_rows(self, rows: int, tokens: int, vocabulary: int | None = None) -> Path:
        """Rows of random token ids, all trained."""
        generator = random.Random(0)
        ids = ordinary_ids(vocabulary or self.config()["vocab_size"])
        drawn = [{"input_ids": generator.choices(ids, k=tokens)} for _ in range(rows)]
        return self.write_rows(f"random-{rows}x{tokens}", drawn)


def ordinary_ids(vocabulary: int) -> range:
    """Without its two ends, where special tokens lie. Graft would train the head's rows for those
    that the model never learnt, which no peer does."""
    return range(vocabulary // 16, vocabulary - vocabulary // 16)


def parse_lines(text: str) -> list[Any]:
    return [json.loads(line) for line in text.splitlines()]


def peer_threads(threads: int) -> dict[str, str]:
    return {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"


def report(label: str, text: str) -> None:
    print(f"  {label:<40}{text}", flush=True)
