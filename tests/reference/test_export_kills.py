"""`export --overwrite`, killed at any moment, leaves the old result or the new."""

import random
import re
import shutil
import subprocess

import pytest
import transformers
from exports import make_adapter

CHANGES = "rename,renameat,renameat2,link,linkat,symlink,symlinkat,unlink,unlinkat,mkdir,rmdir"
CALLS = ",".join(f"?{call}" for call in f"{CHANGES},mkdirat,fsync".split(","))
# What strace makes fail, to stand for a file system.
NO_EXCHANGE = ("-e", "inject=renameat2:error=EINVAL")
NO_LINKS = ("-e", "inject=?symlink,?symlinkat,?link:error=EPERM")
SHARDS = ("--shard-size", "150KB")
# The format, the flags of the old export and of the new, and the file system.
CASES = {
    "shards to one file": ("hf", SHARDS, (), ()),
    "one file to shards on NFS": ("hf", (), SHARDS, NO_EXCHANGE),
    "shards to shards": ("hf", SHARDS, SHARDS, ()),
    "gguf": ("gguf", ("--system", "Old."), ("--system", "New."), ()),
    "peft": ("peft", (), (), ()),
}


@pytest.fixture(scope="module")
def model(source):
    return source("llama").folder


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    return [make_adapter(tmp_path_factory.mktemp("adapter"), model, r=rank) for rank in (2, 3)]


def visible(folder):
    files = (path for path in folder.iterdir() if path.is_file())
    return {path.name: path.read_bytes() for path in files}


class Replacement:
    """An export over an earlier one, in the current directory, which holds other things too."""

    def __init__(self, build_dir, model, adapters, folder, case):
        kind, old_flags, new_flags, self.file_system = case
        self.place, self.earlier, self.log = folder / "place", folder / "earlier", folder / "log"
        command = [build_dir / "graft", "export", model, "--format", kind, "--threads", "1"]
        command += ["--overwrite", "-o", "tuned.gguf" if kind == "gguf" else "."]
        self.command = [*command, "--adapter", adapters[1], *new_flags]
        (self.earlier / "notes").mkdir(parents=True)
        (self.earlier / "README.md").write_text("Mine")
        first = [*command, "--adapter", adapters[0], *old_flags]
        subprocess.run(first, cwd=self.earlier, check=True, capture_output=True)
        self.old = visible(self.earlier)
        assert self.run().returncode == 0
        self.new = visible(self.place)
        assert self.old != self.new and self.new["README.md"] == b"Mine"
        calls = re.findall(r"^(\w+)\(", self.log.read_text(), re.MULTILINE)
        self.moments = [(call, calls[: i + 1].count(call)) for i, call in enumerate(calls)]

    def run(self, *faults):
        shutil.rmtree(self.place, ignore_errors=True)
        shutil.copytree(self.earlier, self.place)
        trace = ["strace", "-o", self.log, "-e", f"trace={CALLS}", *self.file_system, *faults]
        command = [*trace, *self.command]
        return subprocess.run(command, cwd=self.place, check=False, capture_output=True)

    def kill_at(self, call, number):
        assert self.run("-e", f"inject={call}:signal=KILL:when={number}").returncode == -9
        return visible(self.place)

    def check_next_export_clears_up(self):
        subprocess.run(self.command, cwd=self.place, check=True, capture_output=True)
        assert visible(self.place) == self.new and (self.place / "notes").is_dir()
        assert not any(path.is_symlink() or any(path.glob("*")) for path in self.place.iterdir())


@pytest.mark.parametrize("case", CASES)
def test_a_kill_leaves_the_old_result_or_the_new(graft, build_dir, model, adapters, tmp_path, case):
    """Twenty kills for each case. What a reader finds changes only at these system calls."""
    export = Replacement(build_dir, model, adapters, tmp_path, CASES[case])
    kind, seen, opened = CASES[case][0], set(), set()
    for moment in random.Random(case).sample(export.moments, 20):
        found = export.kill_at(*moment)
        assert found in (export.old, export.new), moment
        seen.add(found == export.new)
        if not any(path.is_symlink() for path in export.place.iterdir()):
            continue
        if kind == "peft":
            graft("generate", model, "Hi", "--adapter", export.place, "--max-tokens", 1)
        elif kind == "gguf":
            graft("inspect", export.place / "tuned.gguf")
        else:
            graft("inspect", export.place)
        if kind != "gguf" and (found == export.new) not in opened:
            opened.add(found == export.new)
            transformers.AutoModelForCausalLM.from_pretrained(export.place)
            transformers.AutoTokenizer.from_pretrained(export.place)
        export.check_next_export_clears_up()
    assert seen == {False, True}


def test_without_links_a_mix_never_opens(graft, build_dir, model, adapters, tmp_path):
    export = Replacement(build_dir, model, adapters, tmp_path, ("hf", (), (), NO_LINKS))
    for moment in [moment for moment in export.moments if moment[0].startswith("rename")][-14::2]:
        found = export.kill_at(*moment)
        assert found in (export.old, export.new) or "model.safetensors" not in found
        export.check_next_export_clears_up()


def test_a_failed_rename_keeps_the_old_result(build_dir, model, adapters, tmp_path):
    export = Replacement(build_dir, model, adapters, tmp_path, CASES["shards to one file"])
    calls = [call for call, _ in export.moments]
    link = [i for i, call in enumerate(calls) if call.startswith("symlink")][4]
    assert export.run(
        "-e", "inject={}:error=EIO:when={}".format(*export.moments[link + 1])
    ).returncode
    assert visible(export.place) == export.old
    assert {path.name for path in export.place.iterdir()} == {*export.old, "notes"}
