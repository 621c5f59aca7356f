"""Runs the examples of the README and the manual, page by page, with a tiny model for each name.

A block is left out only below a comment that begins `<!-- Not run by CI:` and gives the reason.
"""

import csv
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import llama_cpp_programs
import pytest
import sharded_runs
import tiny_models

ROOT = Path(__file__).parents[2]
# These two show `make`'s targets, which are the tests and the benchmarks themselves.
PAGES = sorted(
    page
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    if page.name not in ("development.md", "performance.md")
)
BLOCK = re.compile(r"(<!-- Not run by CI: .+ -->\n)?```(sh|python|cpp)\n((?s:.*?))```")
HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = [{"prompt": f"what is {n}?", "completion": f"it is {n}"} for n in range(20)]

# A page's commands are often alternatives, so each starts with its output cleared away. A server
# goes to the background once it listens, in place of the last one.
PRELUDE = """
set -euo pipefail
graft() {
  if [[ $1 == serve || $1 == store ]]; then
    if [[ -e $1.pid ]]; then kill "$(<"$1.pid")"; tail --pid "$(<"$1.pid")" -s 0.05 -f /dev/null; fi
    exec 3< <(exec "$PROGRAM" "$@" 2>>servers.log)
    echo $! >"$1.pid"
    read -r <&3 || { cat servers.log >&2; return 1; }
    return
  fi
  clear_output "$@"
  "$PROGRAM" "$@"
}
mpirun() {
  clear_output "$@"
  command mpirun --oversubscribe --mca pml ob1 "$@"
}
clear_output() {
  while (($# > 1)); do
    if [[ $1 == -o ]]; then rm -rf "$2"; fi
    shift
  done
}
"""


def examples(page):
    return [(kind, code) for skipped, kind, code in BLOCK.findall(page.read_text()) if not skipped]


@pytest.fixture(scope="module")
def stage(graft, convertible, tmp_path_factory):
    """A folder with all that the examples name."""
    folder = tmp_path_factory.mktemp("stage")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    model = convertible("llama", **sizes, num_attention_heads=4, num_key_value_heads=2)
    for name in ("MODEL", "ORIGINAL", "model", HUB_NAME):
        shutil.copytree(model.folder, folder / name)
    shutil.copy(model.converted("f16"), folder / "model.gguf")
    llama_cpp_programs.quantize(folder / "model.gguf", folder / "model-Q4_K_M.gguf", "Q4_K_M")
    for name in ("DATA", "data.jsonl", "train.jsonl", "test.jsonl", "requests.jsonl"):
        tiny_models.write_jsonl(folder / name, ROWS)
    for name in ("train.csv", "test.csv"):
        with (folder / name).open("w", newline="") as file:
            csv.writer(file).writerows([ROWS[0].keys(), *(row.values() for row in ROWS)])
    shutil.copytree(ROOT / "examples", folder / "examples")
    for name in ("tuned", "adapters/first"):
        graft("train", "MODEL", "DATA", "-o", name, cwd=folder)
    return folder


def as_command(kind, code):
    if kind == "python":
        return f"{sys.executable} -c {shlex.quote(code)}"
    if kind == "cpp":
        includes, _, body = code.rpartition(">\n\n")
        source = shlex.quote(
            code if "int main" in body else f"{includes}>\nint main() {{\n{body}}}"
        )
        flags = f"-std=c++20 -I{ROOT}/include -Lbuild -lgraft -Wl,-rpath,build"
        return f"g++ -x c++ - {flags} <<<{source}\n./a.out"
    return code


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_examples(page, stage, build_dir, tmp_path):
    folder = shutil.copytree(stage, tmp_path / "work")
    (folder / "build").symlink_to(build_dir)
    blocks = examples(page)
    # A page's Python is one session.
    python = "\n".join(code for kind, code in blocks if kind == "python")
    steps = [as_command(kind, code) for kind, code in blocks if kind != "python"]
    script = "\n".join([PRELUDE, *steps, as_command("python", python)])
    environment = sharded_runs.mpi_environment() | {
        "PROGRAM": str(build_dir / "graft"),
        "PYTHONPATH": str(build_dir / "python"),
        "HF_HUB_OFFLINE": "1",
    }
    environment["PATH"] = f"{build_dir}:{environment['PATH']}"
    with (tmp_path / "log").open("w") as log:
        try:
            process = subprocess.run(
                ["bash", "-c", script],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                timeout=600,
                check=False,
            )
        finally:
            for server in folder.glob("*.pid"):
                subprocess.run(["kill", server.read_text().strip()], check=False)
    assert process.returncode == 0, (tmp_path / "log").read_text(errors="replace")[-3000:]


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}

    broken = []
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"), ROOT / "examples" / "README.md"):
        prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []
