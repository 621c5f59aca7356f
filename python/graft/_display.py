"""What the engine says, for a terminal or a notebook."""

import inspect
import re
import sys
import warnings
from pathlib import Path
from typing import Any

from graft._data import without_temporary_files
from graft._errors import GraftWarning

SECONDS_BEFORE_A_BAR = 1


def make_bar(**options: Any) -> Any:
    with warnings.catch_warnings():
        # A notebook without ipywidgets gets a bar of text, which is no cause for alarm.
        warnings.simplefilter("ignore")
        from tqdm.auto import tqdm

    # In a log, a line now and then is enough.
    is_live = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(mininterval=0.1 if is_live else 15, dynamic_ncols=True, **options)


def frames_to_the_caller() -> int:
    frame, count = inspect.currentframe(), 0
    while frame and Path(frame.f_code.co_filename).parent == Path(__file__).parent:
        frame, count = frame.f_back, count + 1
    return count


class Display:
    """Warnings are Python's own, and are given even when it is quiet."""

    def __init__(self, *, quiet: bool, said: set[str] | None = None) -> None:
        """With `said`, a notice that differs from one of those only by its numbers is left out."""
        self.quiet, self.said = quiet, said
        self.bars: dict[str, Any] = {}

    def notice(self, message: str) -> None:
        if self.said is not None:
            if (kind := re.sub(r"\d[\d,]*( rows?)?", "", message)) in self.said:
                return
            self.said.add(kind)

        if not self.quiet:
            write = next(iter(self.bars.values())).write if self.bars else print
            write(without_temporary_files(message), file=sys.stderr)

    def warning(self, message: str) -> None:
        text = without_temporary_files(message)
        warnings.warn(text, GraftWarning, stacklevel=frames_to_the_caller())

    def progress(self, task: str, done: float, total: float, detail: str) -> None:
        if self.quiet:
            return
        if task not in self.bars:
            self.bars[task] = make_bar(
                desc=without_temporary_files(task),
                total=total or None,
                delay=SECONDS_BEFORE_A_BAR,
                leave=False,
                bar_format="{l_bar}{bar}| [{elapsed}<{remaining}{postfix}]",
            )
        self.advance(task, done, detail)
        if done == total:
            self.bars.pop(task).close()

    def follow(self, task: str, done: int, total: int) -> None:
        """A bar of steps, which shows at once and stays."""
        if not self.quiet:
            self.bars[task] = make_bar(desc=task, initial=done, total=total, unit="step")

    def advance(self, task: str, done: float, detail: str) -> None:
        if (bar := self.bars.get(task)) is not None:
            bar.set_postfix_str(detail, refresh=False)
            bar.update(done - bar.n)

    def close(self) -> None:
        while self.bars:
            self.bars.popitem()[1].close()
