"""Writes Python's keyword types and the manual's option tables from the schema in src/config/.

After a build: python scripts/options.py [BUILD]
"""

import importlib
import json
import re
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
STUBS = ROOT / "python/graft/_keywords.py"
MANUAL = ROOT / "docs/commands.md"
TABLE = re.compile(r"(<!-- options of (\w+): ([^\n]+) -->\n).*?(<!-- end -->)", re.DOTALL)
# Python's functions have parameters for these.
PARAMETERS = {"MODEL", "DATA", "adapter", "eval-data", "format", "output"}
# The training verbs take these parts of a run's options.
PARTS = {
    "LoraOptions": {"rank", "alpha", "rslora", "targets", "seed"},
    "OptimizerOptions": {"optimizer", "lr", "betas", "eps", "weight-decay", "clip"},
    "LengthOptions": {"max-length"},
}
HEAD = '''"""Keyword options. scripts/options.py writes this file from the schema in src/config/."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from graft._options import DroppedPart, PathLike
'''
TAIL = """

class RowSamplingOptions(RowOptions, SamplingOptions, LogprobsOptions, total=False):
    pass


class SampleOptions(RowOptions, SamplingOptions, total=False):
    pass


class TrainedRowOptions(RowOptions, LengthOptions, total=False):
    pass
"""

Entry = dict[str, Any]


def schemas() -> dict[str, dict[str, list[Entry]]]:
    """Of the build whose folder `python` is on the path."""
    described: dict[str, Any] = json.loads(importlib.import_module("graft._native").schemas())
    return described


def stubs() -> str:
    text = HEAD
    groups = schemas()["groups"]
    for part, names in PARTS.items():
        groups[part] = [entry for entry in groups["TrainOptions"] if entry["name"] in names]
    for group, entries in groups.items():
        text += f"\n\nclass {group}(TypedDict, total=False):\n"
        for entry in entries:
            if entry["type"] and entry["name"] not in PARAMETERS:
                text += f"    {entry['name'].replace('-', '_')}: {entry['type']} | None\n"
    return text + TAIL


def cells(entry: Entry, *, with_rule: bool) -> dict[str, str]:
    usage = f"--{entry['name']} {entry['placeholder']}".strip()
    meaning = entry["help"]
    if entry["range"]:
        meaning += f". Must be {entry['range']}"
    if entry["is_repeatable"]:
        meaning += ". May be repeated"
    return {
        "Flag": f"`{usage}{'...' if entry['is_path_list'] else ''}`",
        "Default": entry["default"],
        "On resume": entry["resume"] if with_rule else "",
        "Meaning": meaning,
    }


def table(entries: list[Entry], *, with_rule: bool) -> str:
    def line(texts: list[str]) -> str:
        code = r"(?<![`\w])(--[a-z-]+|'\{.*\}'|\w+_\w+)(?![^`]*`$)"
        marked = (re.sub(code, r"`\1`", text).replace("|", r"\|") for text in texts)
        return f"| {' | '.join(marked)} |\n"

    rows = [cells(entry, with_rule=with_rule) for entry in entries]
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    body = "".join(line([row[title] for title in titles]) for row in rows)
    return line(titles) + "|---" * len(titles) + "|\n" + body


def manual() -> str:
    """A table lists sections of a command, less the flags of the tables under "Shared flags"."""
    commands = schemas()["commands"]
    text = MANUAL.read_text(encoding="utf-8")
    end_of_shared = text.index("\n## train\n")
    shared: list[Entry] = []

    def fill(match: re.Match[str]) -> str:
        entries = [
            entry
            for entry in commands[match[2]]
            if entry["section"] in match[3].split("; ")
            and not entry["is_positional"]
            and not any(entry | {"section": other["section"]} == other for other in shared)
        ]
        if match.start() < end_of_shared:
            shared.extend(entries)
        return match[1] + table(entries, with_rule=match[2] == "train") + match[4]

    return TABLE.sub(fill, text)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(sys.argv[1] if len(sys.argv) > 1 else ROOT / "build") / "python"))
    for path, contents in {STUBS: stubs(), MANUAL: manual()}.items():
        path.write_text(contents, encoding="utf-8")
