"""The option schema: what is written from it, and each training option's rule for resuming."""

import importlib.util
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import sharded_runs
import tiny_models
import training_runs as runs

SPEC = importlib.util.spec_from_file_location(
    "options", Path(__file__).parents[2] / "scripts/options.py"
)
options = importlib.util.module_from_spec(SPEC)
SPEC.loader.exec_module(options)

COMMANDS = options.schemas()["commands"]
RULES = {entry["name"]: entry["resume"] for entry in COMMANDS["train"]}
ROWS = [{"prompt": f"what is {n}?", "completion": f"it is {n}"} for n in range(4)]
TEMPLATE = (
    "{{ extra }}{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
# Nothing listens on this port.
PUBLISH = "--publish 127.0.0.1:1 --publish-timeout 0"
COLUMNS = "model columns.jsonl --prompt-column a --completion-column b"

# The words of a run, and those that are added to resume it with that option changed. Words that
# begin with a model stand for the whole command; otherwise it is `model rows.jsonl`.
CHANGES = {
    "MODEL": ("", "model-2 rows.jsonl"),
    "DATA": ("", "model other.jsonl"),
    "allow-dropped": ("", "--allow-dropped tools"),
    "allow-other-base": ("--init-adapter start", "--allow-other-base"),
    "alpha": ("", "--alpha 3"),
    "batch-size": ("", "--batch-size 3"),
    "betas": ("", "--betas 0.9,0.9"),
    "chat-template": ("", "--chat-template chat.jinja"),
    "chat-template-kwargs": (
        "--chat-template chat.jinja",
        """--chat-template-kwargs '{"extra": 1}'""",
    ),
    "checkpointing": ("", "--checkpointing on"),
    "clip": ("", "--clip 2"),
    "completion-column": (COLUMNS, "--completion-column c"),
    "config": ("", "--config run.yaml"),
    "device": ("", "--device cpu"),
    "dropout": ("", "--dropout 0.1"),
    "encoding": ("model latin.txt --encoding cp1252", "--encoding cp850"),
    "epochs": ("", "--epochs 3"),
    "eps": ("", "--eps 1e-6"),
    "eval-data": ("", "--eval-data other.jsonl"),
    "eval-every": ("--eval-data other.jsonl", "--eval-every 1"),
    "eval-fraction": ("", "--eval-fraction 0.25"),
    "eval-split": ("model set --split train", "--eval-split test"),
    "expert-parallel": ("", "--ranks 2 --expert-parallel 2"),
    "fabric": (PUBLISH, "--fabric tcp"),
    "ignore-fields": ("model system.jsonl", "--ignore-fields system"),
    "init-adapter": ("", "--init-adapter start"),
    "limit-all-gathers": ("", "--limit-all-gathers=false"),
    "lr": ("", "--lr 0.1"),
    "max-length": ("model latin.txt --encoding cp1252", "--max-length 3"),
    "memory-limit": ("", "--memory-limit 2GB"),
    "method": ("", "--method full"),
    "micro-tokens": ("", "--micro-tokens 128"),
    "moe-combine-gradient": ("", "--moe-combine-gradient plane"),
    "no-limit-all-gathers": ("", "--no-limit-all-gathers"),
    "no-saved-prompt": ("--init-adapter prompted", "--no-saved-prompt"),
    "no-share-prefixes": ("", "--no-share-prefixes"),
    "no-shuffle": ("", "--no-shuffle"),
    "offload-to-cpu": ("", "--offload-to-cpu"),
    "optimizer": ("", "--optimizer sgd"),
    "output": ("", "--output copy"),
    "overwrite": ("--overwrite", "--overwrite=false"),
    "pipeline-parallel": ("", "--ranks 2 --pipeline-parallel 2"),
    "precision": ("--precision f32", "--precision bf16"),
    "profile": ("", "--profile"),
    "prompt-column": (COLUMNS, "--prompt-column c"),
    "prompt-template": ("", "--prompt-template 'Say {prompt}'"),
    "publish": ("", PUBLISH),
    "publish-every": (PUBLISH, "--publish-every 3"),
    "publish-name": (PUBLISH, "--publish-name other"),
    "publish-timeout": (PUBLISH, "--publish-timeout 0.1"),
    "quantize": ("", "--quantize q8_0"),
    "rank": ("", "--rank 4"),
    "rank-timeout": ("", "--rank-timeout 100"),
    "ranks": ("", "--ranks 2"),
    "raw": ("", "--raw"),
    "recompute": ("", "--recompute as-converted"),
    "report-samples": ("", "--report-samples 1"),
    "resume": ("", "--resume"),
    "router-aux-loss": ("", "--router-aux-loss 0.1"),
    "rslora": ("", "--rslora"),
    "save-every": ("", "--save-every 1"),
    "schedule": ("", "--schedule linear"),
    "seed": ("", "--seed 1"),
    "shard": ("", "--shard none"),
    "shard-group": ("--shard hybrid", "--shard-group 1"),
    "skip-bad-rows": ("", "--skip-bad-rows"),
    "split": ("model set --split train", "--split test"),
    "split-by": ("model latin.txt --encoding cp1252", "--split-by file"),
    "steps": ("", "--steps 3"),
    "system": ("", "--system brief"),
    "targets": ("", "--targets q_proj"),
    "tensor-parallel": ("", "--ranks 2 --tensor-parallel 2"),
    "threads": ("", "--threads 2"),
    "use-orig-params": ("", "--use-orig-params"),
    "warmup": ("", "--warmup 1"),
    "weight-decay": ("", "--weight-decay 0.1"),
}
# These decide whether rows are accepted, or what is validated on, and leave the tokens alone.
SAME_TOKENS = {"allow-dropped", "skip-bad-rows", "eval-data", "eval-split"}


def test_stubs_and_tables_are_current():
    advice = "run scripts/options.py"
    assert options.STUBS.read_text() == options.stubs(), advice
    assert options.MANUAL.read_text() == options.manual(), advice


def test_every_flag_has_a_row_in_the_manual():
    listed = set(re.findall(r"^\| `--([a-z-]+)", options.manual(), re.MULTILINE))
    entries = [entry for command in COMMANDS.values() for entry in command]
    assert {entry["name"] for entry in entries if not entry["is_positional"]} == listed


def test_every_training_option_has_a_change():
    assert CHANGES.keys() == RULES.keys()


def command(first, added=""):
    words = []
    files = ["model", "rows.jsonl"]
    for part in map(shlex.split, (first, added)):
        has_files = bool(part) and part[0].startswith("model")
        files = part[:2] if has_files else files
        words += part[2:] if has_files else part
    return ["train", *files, "-o", "run", "--threads", "1", *words]


@pytest.fixture(scope="module")
def stage(graft, tiny_model, tmp_path_factory):
    """A folder with all that the changes name."""
    folder = tmp_path_factory.mktemp("stage")
    for name, seed in (("model", 0), ("model-2", 1)):
        (folder / name).symlink_to(tiny_model("mixtral", tokenizer=True, seed=seed))
    (folder / "set").mkdir()
    for name, rows in {
        "rows.jsonl": ROWS,
        "other.jsonl": ROWS[1:],
        "set/train.jsonl": ROWS,
        "set/test.jsonl": ROWS[1:],
        "system.jsonl": [row | {"system": row["prompt"]} for row in ROWS],
        "columns.jsonl": [{"a": "one", "b": "two", "c": "three"}],
    }.items():
        tiny_models.write_jsonl(folder / name, rows)
    (folder / "latin.txt").write_bytes("un café au lait\nun thé au citron\n".encode("cp1252"))
    (folder / "chat.jinja").write_text(TEMPLATE)
    (folder / "run.yaml").write_text("save-every: 1")
    graft(*command("-o start"), cwd=folder)
    graft(*command("-o prompted --system brief"), cwd=folder)
    return folder


@pytest.fixture
def folder(stage, tmp_path):
    return shutil.copytree(stage, tmp_path / "work", symlinks=True)


@pytest.mark.parametrize("name", RULES)
def test_resuming_follows_the_schema(graft, folder, name):
    first, added = CHANGES[name]
    assert name.isupper() or re.search(rf"--{name}( |=|$)", added)
    graft(*command(first), cwd=folder)
    shutil.copytree(folder / "run", folder / "copy")
    before = runs.snapshot(folder / "run")
    record = json.loads((folder / "run/run.json").read_text())
    done = record["steps"]

    longer = [] if name in ("steps", "epochs") else ["--steps", done + 1]
    changed = [*command(first, added), "--resume", *longer]
    resumed = graft(*changed, cwd=folder, status=None, timeout=120)
    assert (name in record["settings"]) == (RULES[name] == "fixed")
    if RULES[name] == "fixed":
        refusal = f"cannot resume run: it ran with --{name} "
    elif RULES[name] == "input" and name not in SAME_TOKENS:
        refusal = "from another model" if name == "MODEL" else "the data gives other tokens"
    else:
        assert resumed.returncode == 0, resumed.stderr
        assert f"Resuming after step {done}" in resumed.stderr
        assert len(runs.metrics(folder / ("copy" if name == "output" else "run"))) > done
        return
    assert resumed.returncode == 2 and refusal in resumed.stderr, resumed.stderr
    assert runs.snapshot(folder / "run") == before


@pytest.mark.parametrize("name", [name for name in RULES if RULES[name] == "same on ranks"])
def test_ranks_must_agree(build_dir, folder, name):
    first, added = CHANGES[name]
    ranks = [["-n", "1", build_dir / "graft", *command(first, more)] for more in ("", added)]
    job = subprocess.run(
        [*sharded_runs.MPIRUN, *ranks[0], ":", *ranks[1]],
        cwd=folder,
        env=sharded_runs.mpi_environment(),
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    # Two switches may set one field.
    assert re.search(rf"rank 1: --(no-)?{name.removeprefix('no-')} is .* on rank 0", job.stderr)
