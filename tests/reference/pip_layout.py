"""The emulated libraries, in the places where NVIDIA's packages put the real ones."""

import contextlib
import re
import shutil
import tempfile
from pathlib import Path

import pytest


def lay_out(build_dir, root, *files):
    """Puts a stand-in at each of `files` below `root`, and returns the last one's folder."""
    for file in files:
        path = root / file
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(build_dir / "tests/emulation" / path.with_suffix("").name, path)
    return path.parent


@contextlib.contextmanager
def loaded_from(folder, library):
    """Yields a set, which then holds the files of that library that programs have loaded."""
    files = set()
    with tempfile.TemporaryDirectory(dir=folder) as logs, pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_DEBUG", "libs")
        patch.setenv("LD_DEBUG_OUTPUT", f"{logs}/log")
        yield files
        for log in Path(logs).iterdir():
            files.update(
                map(Path, re.findall(rf"calling init: (.*/{library}\..*)", log.read_text()))
            )
