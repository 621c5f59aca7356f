"""The wheel, a git URL, the installed library and the Debian package, outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sharded_runs
import tiny_models
import training_runs as runs
from huggingface_hub import ModelCard
from pip_layout import lay_out, loaded_from

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = [{"system": "Hi", "prompt": "Password?", "completion": "Purple walrus."}]
CHAT = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "Password?"}]
# What every Linux has, by the manylinux standard.
SYSTEMS_OWN = re.compile(r"(ld-linux.*|lib(c|m|gcc_s|stdc\+\+|z|resolv|dl|pthread|rt))\.so.*")


def run(*command, **options):
    words = [str(word) for word in command]
    process = subprocess.run(words, capture_output=True, text=True, check=False, **options)
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
    return process.stdout


class Environment:
    """A virtual environment, and a folder to work in."""

    def __init__(self, folder, build_dir):
        self.folder = folder
        run(sys.executable, "-m", "venv", folder / "venv")
        # With the compiler and flags of the build under test, ccache has most objects already.
        cache = (build_dir / "CMakeCache.txt").read_text()
        built_with = dict(re.findall(r"^(\w+):\w+=(.*)", cache, re.MULTILINE))
        self.variables = os.environ | {
            "CXX": built_with["CMAKE_CXX_COMPILER"],
            "CMAKE_ARGS": f"-DGRAFT_WERROR={built_with['GRAFT_WERROR']}",
        }
        for name in ("GRAFT_NVIDIA_PATH", "GRAFT_PYTHON", "PYTHONPATH"):
            self.variables.pop(name, None)

    def __call__(self, program, *arguments):
        return run(
            self.folder / "venv/bin" / program, *arguments, cwd=self.folder, env=self.variables
        )

    def check_fine_tuning(self):
        pq.write_table(pa.Table.from_pylist(ROWS), self.folder / "rows.parquet")
        self("graft", "train", MODEL, "rows.parquet", "-o", "first", "--steps", 2, "--lr", 1e-3)
        assert ModelCard.load(self.folder / "first" / "README.md").data.base_model == MODEL
        script = (
            f"import graft; run = graft.train({MODEL!r}, {ROWS}, steps=9, lr=1e-3,"
            f" report_samples=0, init_adapter='first'); print(run.load().generate({CHAT}))"
        )
        assert self("python", "-c", script) == "Purple walrus.\n"
        assert "torch" not in self("pip", "list")


@pytest.fixture
def environment(tmp_path, build_dir):
    yield Environment(tmp_path, build_dir)
    shutil.rmtree(tmp_path / "venv")


def test_the_wheel(environment, tmp_path, tiny_model, build_dir):
    variables = environment.variables | {"PYTHON": sys.executable}
    run(ROOT / "scripts" / "wheel", tmp_path / "dist", env=variables)
    (wheel,) = (tmp_path / "dist").glob("graft_llm-*manylinux*.whl")
    environment("pip", "install", "--only-binary", ":all:", wheel)
    environment.variables["PATH"] = ""
    environment.check_fine_tuning()

    (package,) = tmp_path.glob("venv/lib/python3.*[0-9][0-9]/site-packages/graft")
    for binary in (package / "bin" / "graft", *package.glob("_native*.so")):
        libraries = re.findall(r"(\S+) => (\S+)", run("ldd", binary))
        outside = {name for name, path in libraries if not path.startswith(str(tmp_path))}
        assert [name for name in outside if not SYSTEMS_OWN.fullmatch(name)] == []

    assert list(package.parent.glob("graft_llm-*/licenses/bundled/libcurl*"))

    # It takes the system's MPI where there is one.
    environment.variables["PATH"] = os.environ["PATH"]
    model = tiny_model("qwen3")
    rows = tiny_models.write_jsonl(tmp_path / "rows.jsonl", tiny_models.random_rows(model))
    for ranks in (1, 2):
        flags = ("--steps", 3, "--precision", "f32", "--ranks", ranks)
        environment("graft", "train", model, rows, "-o", f"ranks-{ranks}", *flags)
    assert runs.metrics(tmp_path / "ranks-2")[0]["received_bytes"] > 0
    sharded_runs.assert_figures_match(tmp_path / "ranks-2", tmp_path / "ranks-1")

    # Its program takes a GPU's libraries from where the extra `cuda` puts them.
    blas = lay_out(build_dir, package.parent / "nvidia", "cublas/lib/libcublasLt.so.12")
    driver = lay_out(build_dir, tmp_path, "driver/libcuda.so.1")
    with loaded_from(tmp_path, "libcublasLt") as files:
        environment.variables = os.environ | {"LD_LIBRARY_PATH": str(driver)}
        environment.variables.pop("PYTHONPATH", None)
        environment("graft", "eval", model, rows, "--device", "cuda", "--precision", "f32")
    assert files == {blas / "libcublasLt.so.12"}


def test_a_git_url(environment, tmp_path):
    # The files as they are now, committed or not.
    git = ("git", f"--git-dir={tmp_path / 'graft.git'}", "-c", "user.name=test")
    run(*git, "init", "--bare")
    run(*git, f"--work-tree={ROOT}", "add", "--all", cwd=ROOT)
    run(*git, f"--work-tree={ROOT}", "-c", "user.email=test@localhost", "commit", "-m", "Test")
    environment("pip", "install", f"git+{(tmp_path / 'graft.git').as_uri()}")
    environment.check_fine_tuning()


def install_with_cmake(build_dir, folder):
    run("cmake", "--install", build_dir, "--prefix", folder / "usr")


def unpack_debian_package(build_dir, folder):
    run("cpack", "--config", build_dir / "CPackConfig.cmake", "-B", folder / "dist")
    (package,) = (folder / "dist").glob("graft_*.deb")
    assert "libcurl4" in run("dpkg-deb", "--field", package, "Depends")
    run("dpkg-deb", "--extract", package, folder)


@pytest.mark.parametrize("install", [install_with_cmake, unpack_debian_package])
def test_a_project_builds_on_the_library(build_dir, tmp_path, convertible, install):
    install(build_dir, tmp_path)
    project = shutil.copytree(ROOT / "examples" / "cpp", tmp_path / "project")
    run("cmake", "-S", project, "-B", project / "build", f"-DCMAKE_PREFIX_PATH={tmp_path / 'usr'}")
    run("cmake", "--build", project / "build")

    model = convertible("mixtral").folder
    rows = tiny_models.random_rows(model)
    data = tiny_models.write_jsonl(tmp_path / "rows.jsonl", rows)
    tour = project / "build" / "tour"
    output = run(tour, model, data, tmp_path / "run")
    expected = tiny_models.mean_loss(tiny_models.load(model), rows).item()
    assert float(re.search(r"loss (\S+)", output)[1]) == pytest.approx(expected, rel=0.02)
    hidden = json.loads((model / "config.json").read_text())["hidden_size"]
    assert f"bytes {8 * hidden * 2}\n" in output
    assert "plane" in (tmp_path / "run" / "run.json").read_text()
    # The library's exception is caught by its type.
    again = subprocess.run([tour, model, data, tmp_path / "run"], capture_output=True, check=False)
    assert again.returncode == 2 and b"already holds a run" in again.stderr
    assert run(tmp_path / "usr" / "bin" / "graft", "--version").startswith("graft ")
