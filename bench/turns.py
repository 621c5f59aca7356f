"""Training jobs that take a step each in turn, so that a drift in the host's speed meets all."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from harness import Environment, parse_lines


def family_of(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for path in lists for child in path.read_text().split()]
    return [pid, *(member for child in children for member in family_of(child))]


class PausedJob:
    """It writes a JSON line to `log` after each step, and is suspended between its turns."""

    def __init__(self, process: subprocess.Popen[bytes], log: Path, errors: Path) -> None:
        self.process = process
        self.log = log
        self.errors = errors
        self.seconds: list[float] = []

    def signal(self, number: int) -> None:
        for pid in family_of(self.process.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def lines(self) -> int:
        return self.log.read_bytes().count(b"\n") if self.log.exists() else 0

    def run(self, steps: int, *, may_end: bool = False) -> float:
        wanted = self.lines() + steps
        started = time.perf_counter()
        self.signal(signal.SIGCONT)
        while self.lines() < wanted and self.process.poll() is None:
            time.sleep(0.01)
        if self.process.poll() is None:
            self.signal(signal.SIGSTOP)
        elif self.process.returncode != 0 or not may_end:
            raise SystemExit(f"A benchmark's program ended early:\n{self.errors.read_text()}")
        return time.perf_counter() - started

    def advance(self, steps: int) -> bool:
        """A turn of a job that runs to its end. Says whether more is left."""
        if self.process.poll() is None:
            self.seconds.append(self.run(steps, may_end=True))
        return self.process.poll() is None

    def take_turn(self) -> None:
        self.seconds.append(self.run(1))

    def steps(self) -> list[Any]:
        return parse_lines(self.log.read_text())


@contextlib.contextmanager
def paused_job(
    command: Sequence[object], environment: Environment, output: Path, log: Path | None = None
) -> Iterator[PausedJob]:
    """Without a `log`, the lines are its standard output."""
    errors = output.with_suffix(".errors")
    words, variables = [str(part) for part in command], {**os.environ, **environment}
    with (
        output.open("w") as out,
        errors.open("w") as err,
        subprocess.Popen(
            words, env=variables, stdin=subprocess.DEVNULL, stdout=out, stderr=err
        ) as process,
    ):
        job = PausedJob(process, log or output, errors)
        try:
            yield job
        finally:
            if process.poll() is None:
                job.signal(signal.SIGCONT)
                process.terminate()
