import contextlib
import functools
import itertools
import json
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

pytest.register_assert_rewrite("servers", "sharded_runs", "training_runs")

# `--device auto` is the CPU here, whatever the machine has. test_gpu*.py ask for a GPU themselves.
if os.environ.get("GRAFT_TEST_DEVICE") != "cuda":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["GRAFT_PYTHON"] = sys.executable

BUILD = Path(os.environ.get("GRAFT_BUILD", Path(__file__).parents[2] / "build")).resolve()
sys.path.insert(0, str(BUILD / "python"))


@pytest.fixture(scope="session", autouse=True)
def shared_state_home(tmp_path_factory):
    """Keeps servers that outlive a test out of the real home folder."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def state_home(shared_state_home, monkeypatch):
    """Where this test's servers keep what is published. It does not exist yet."""
    folder = Path(os.environ["XDG_STATE_HOME"], uuid.uuid4().hex)
    monkeypatch.setenv("XDG_STATE_HOME", str(folder))
    return folder


@pytest.fixture(scope="session")
def build_dir():
    return BUILD


@pytest.fixture(scope="session")
def graft(build_dir):
    """Runs the program and returns the completed process, whose output is text.

    `status` is the exit status to insist on (None for any), `env` adds to the environment, and
    other keywords go to subprocess.run.
    """

    def run(*arguments, status=0, env=None, **options):
        command = [str(part) for part in (build_dir / "graft", *arguments)]
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        process = subprocess.run(
            command,
            env=os.environ | (env or {}),
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
            **options,
        )
        assert status in (None, process.returncode), (
            f"{' '.join(command)}\nexited with {process.returncode}:\n{process.stderr}"
        )
        return process

    return run


@pytest.fixture
def emulated_gpu(build_dir, monkeypatch):
    """Gives programs four emulated GPUs. Its keywords set GRAFT_EMULATED_* variables."""

    def configure(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"GRAFT_EMULATED_{name.upper()}", str(value))

    folder = build_dir / "tests" / "emulation"
    assert (folder / "libcuda.so.1").exists(), "the build has no CUDA backend"
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    configure(gpus=4)
    return configure


@pytest.fixture
def gpu(request):
    """The flags for a GPU: the machine's own if GRAFT_TEST_DEVICE is cuda, or an emulated one."""
    if os.environ.get("GRAFT_TEST_DEVICE") != "cuda":
        request.getfixturevalue("emulated_gpu")
    return ("--device", "cuda")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """tiny_models.make_model, built once for each set of arguments. Copy one before changing it."""
    import tiny_models  # Loads torch, which most tests of files and text do without.

    @functools.cache
    def build(family, **options):
        # Only scripts/gpu-check sets this, since it must make do with a machine's transformers.
        listing = os.environ.get("GRAFT_LACKING_FAMILIES")
        if listing and not tiny_models.has_reference(family):
            with Path(listing).open("a") as lacking:
                print(family, file=lacking)
            pytest.skip(f"this transformers lacks {family}")
        return tiny_models.make_model(tmp_path_factory.mktemp(family), family, **options)

    return build


@pytest.fixture(scope="session")
def convertible(tmp_path_factory):
    """gguf_models.Convertible, built once for each set of arguments."""
    import gguf_models

    built = {}

    def build(family, **options):
        key = repr((family, options))
        if key not in built:
            built[key] = gguf_models.Convertible(tmp_path_factory.mktemp(family), family, **options)
        return built[key]

    return build


@pytest.fixture(scope="session")
def tiny_adapter(tmp_path_factory):
    """tiny_models.make_adapter, built once for each set of arguments."""
    import tiny_models

    @functools.cache
    def build(model, **options):
        return tiny_models.make_adapter(tmp_path_factory.mktemp("adapter"), model, **options)

    return build


@pytest.fixture
def job(graft, tmp_path):
    """Makes a training_runs.Job in the test's folder from a model, rows and an optional adapter."""
    import training_runs

    return functools.partial(training_runs.Job, graft, tmp_path)


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """An exports.Source, built once for each set of arguments."""
    import exports

    @functools.cache
    def build(family, **options):
        return exports.Source(tmp_path_factory.mktemp(family), family, **options)

    return build


@pytest.fixture
def export(graft, tmp_path):
    """An exports.Exporter that writes in the test's folder."""
    import exports

    return exports.Exporter(graft, tmp_path)


@pytest.fixture
def file_job(graft, tmp_path):
    """Makes a training_runs.FileJob in the test's folder."""
    import training_runs

    return functools.partial(training_runs.FileJob, graft, tmp_path)


@pytest.fixture
def to_gguf(graft, tmp_path):
    """Exports a model, and returns the completed process with the file as its `output`."""

    def run(model, *flags, name="ours.gguf", **options):
        process = graft(
            "export", model, "-o", tmp_path / name, "--format", "gguf", *flags, **options
        )
        process.output = tmp_path / name
        return process

    return run


@pytest.fixture
def view(build_dir):
    """What graft::GgufView shows of a model."""

    def run(model, *recompute):
        command = [build_dir / "tests" / "view_tool", model, *recompute]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    return run


@pytest.fixture
def serve(build_dir, tmp_path):
    """Starts a servers.Served from a model and flags, which runs until the test ends."""
    import servers

    with contextlib.ExitStack() as running:
        numbers = itertools.count()

        def start(model, *flags, env=None):
            log = tmp_path / f"server-{next(numbers)}.log"
            served = servers.Served(build_dir / "graft", log, model, flags, env)
            running.callback(served.close)
            return served

        yield start


@pytest.fixture
def store(build_dir, tmp_path):
    """Starts `graft store` on a folder, with flags, until the test ends."""
    import servers

    with contextlib.ExitStack() as running:
        numbers = itertools.count()

        def start(folder, *flags, env=None):
            log = tmp_path / f"store-{next(numbers)}.log"
            port = () if "--port" in flags else ("--port", 0)
            command = (build_dir / "graft", "store", folder, *port, *flags)
            started = servers.Listening(command, log, env)
            running.callback(started.close)
            return started

        yield start


@pytest.fixture
def page():
    """A tab of headless Chromium."""
    from playwright.sync_api import expect, sync_playwright

    program = shutil.which("chromium")
    assert program, "Chromium is missing; run scripts/setup test"
    with sync_playwright() as playwright:
        # It reaches nothing but the loopback address.
        flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=program, args=flags)
        expect.set_options(timeout=60_000)
        yield browser.new_page()
        browser.close()
