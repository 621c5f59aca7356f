"""Runs clang-tidy on a build's source files, skipping those that passed before as they now are."""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TIDY = "clang-tidy-16"


@dataclass(frozen=True)
class Unit:
    source: Path
    folder: Path
    # The compiler and its arguments, without the output file.
    command: list[str]

    def lies_under(self, path: Path) -> bool:
        """A unit that the build has written joins the sources that it includes."""
        joined = re.findall(r'^#include "(/.*\.cc)"', self.source.read_text(), re.MULTILINE)
        return any(Path(file).resolve().is_relative_to(path) for file in joined or [self.source])


def read_units(build: Path) -> list[Unit]:
    units = []
    for entry in json.loads((build / "compile_commands.json").read_text()):
        command = shlex.split(entry["command"])
        output = command.index("-o")
        del command[output : output + 2]
        units.append(Unit(Path(entry["file"]).resolve(), Path(entry["directory"]), command))
    return units


def run(command: list[str], folder: Path = ROOT) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, cwd=folder, capture_output=True, text=True, errors="replace", check=False
    )


@cache
def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes().replace(bytes(ROOT), b"ROOT")).hexdigest()


def fingerprint(unit: Unit, version: str) -> str | None:
    """A hash of all that the result depends on, which does not include where the checkout is."""
    rule = run([*unit.command, "-M", "-w"], unit.folder)
    if rule.returncode != 0:
        return None
    names = shlex.split(rule.stdout.replace("\\\n", " "))[1:]
    inputs = [unit.folder / name for name in names]
    configs = (folder / ".clang-tidy" for folder in unit.source.parents)
    inputs += [path for path in configs if path.is_relative_to(ROOT) and path.exists()]
    lines = [version, *unit.command, *(f"{path} {digest(path)}" for path in inputs)]
    text = "\n".join(lines).replace(str(unit.folder), "BUILD").replace(str(ROOT), "ROOT")
    return hashlib.sha256(text.encode()).hexdigest()


def check(unit: Unit, build: Path, passes: Path, version: str) -> str:
    key = fingerprint(unit, version)
    if key and (passes / key).exists():
        return "unchanged"
    result = run([TIDY, "--quiet", "-p", str(build), str(unit.source)])
    # clang-tidy only complains about a configuration that it cannot read, and goes on without it.
    if result.returncode != 0 or "Error parsing" in result.stderr:
        print(result.stdout or result.stderr, end="", flush=True)
        return "failed"
    if key:
        (passes / key).touch()
    return "passed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="files or folders (default: all)")
    parser.add_argument("--build", type=Path, required=True, help="a configured build folder")
    parser.add_argument("--cache", type=Path, required=True, help="where passes are remembered")
    arguments = parser.parse_args()
    build = arguments.build.resolve()
    units = read_units(build)
    wanted = [path.resolve() for path in arguments.files] or [ROOT]
    for path in wanted:
        if not any(unit.lies_under(path) for unit in units):
            parser.error(f"{build} compiles nothing at {path}")
    units = [unit for unit in units if any(map(unit.lies_under, wanted))]

    arguments.cache.mkdir(parents=True, exist_ok=True)
    # The later lines name the host's processor.
    version = run([TIDY, "--version"]).stdout.partition("\n")[0]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda unit: check(unit, build, arguments.cache, version), units))
    counts = (f"{results.count(kind)} {kind}" for kind in ("passed", "unchanged", "failed"))
    print("clang-tidy:", ", ".join(counts))
    return 1 if "failed" in results else 0


if __name__ == "__main__":
    sys.exit(main())
