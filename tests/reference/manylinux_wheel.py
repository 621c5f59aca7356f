"""The manylinux wheel. It takes a build of its own, so only `make manylinux-test` runs this."""

import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import sharded_runs
import tiny_models
import training_runs as runs
from pip_layout import lay_out, loaded_from
from test_packages import run

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "graft")
# The test's folder is /mnt in there, and conda-forge's Python is in /opt.
IN_ROOT = """
root=$1 folder=$2 python=$3
shift 3
for part in dev proc sys; do mount --rbind /$part "$root/$part"; done
mount --bind "$folder" "$root/mnt"
mount --bind "$python" "$root/opt"
mount -t tmpfs none "$root/tmp"
exec /usr/sbin/chroot "$root" env -i -C /mnt PATH=/mnt/venv/bin:/usr/bin:/bin HOME=/tmp "$@" 2>&1
"""


@pytest.fixture
def wheel():
    (path,) = Path(os.environ["GRAFT_DIST"]).resolve().glob("*-manylinux_2_28_x86_64.whl")
    return path


@pytest.fixture
def work(tmp_path, tiny_model):
    """The flags that train, in the test's folder."""
    model = shutil.copytree(tiny_model("qwen3"), tmp_path / "model")
    tiny_models.write_jsonl(tmp_path / "rows.jsonl", tiny_models.random_rows(model))
    yield ("train", "model", "rows.jsonl", "--precision", "f32", "--steps", 3)
    shutil.rmtree(tmp_path / "venv")


def test_it_trains_on_debian_11(wheel, work, tmp_path):
    def inside(*command):
        alone = ("unshare", "--user", "--map-root-user", "--mount", "sh", "-ec", IN_ROOT, "sh")
        return run(*alone, CACHE / "bullseye", tmp_path, CACHE / "manylinux", *command)

    assert inside("getconf", "GNU_LIBC_VERSION") == "glibc 2.31\n"
    platform = ("--platform=manylinux_2_28_x86_64", "--python-version=3.12", "--only-binary=:all:")
    run(sys.executable, "-m", "pip", "download", *platform, "-d", tmp_path / "wheels", wheel)
    inside("/opt/bin/python", "-m", "venv", "venv")
    inside("pip", "install", "--no-index", "--find-links", "wheels", "graft-llm")

    for ranks in (1, 2):
        inside("graft", *work, "-o", f"ranks-{ranks}", "--ranks", ranks)
    assert runs.metrics(tmp_path / "ranks-2")[0]["received_bytes"] > 0
    sharded_runs.assert_figures_match(tmp_path / "ranks-2", tmp_path / "ranks-1")
    model = tmp_path / "model"
    expected = tiny_models.mean_loss(tiny_models.load(model), tiny_models.random_rows(model)).item()
    assert runs.metrics(tmp_path / "ranks-1")[0]["loss"] == pytest.approx(expected, rel=1e-4)

    call = "graft.train('model', 'rows.jsonl', 'module', precision='f32', steps=3)"
    inside("python", "-c", f"import pyarrow, graft; {call}")
    sharded_runs.assert_figures_match(tmp_path / "module", tmp_path / "ranks-1")
    # conda-forge's Python brings a newer libstdc++, which would hide a need for one.
    (module,) = tmp_path.glob("venv/lib/python3.12/site-packages/graft/_native*.so")
    assert "not found" not in inside("ldd", module.relative_to(tmp_path))


def test_it_takes_the_cublas_that_the_driver_runs(
    wheel, work, tmp_path, build_dir, emulated_gpu, monkeypatch
):
    run(CACHE / "manylinux/bin/python", "-m", "venv", tmp_path / "venv")
    run(tmp_path / "venv/bin/pip", "install", wheel)
    nvidia = tmp_path / "venv/lib/python3.12/site-packages/nvidia"
    blas = {12000: "cublas/lib/libcublasLt.so.12", 13000: "cu13/lib/libcublasLt.so.13"}
    lay_out(build_dir, nvidia, *blas.values())
    monkeypatch.setenv("LD_LIBRARY_PATH", str(lay_out(build_dir, tmp_path, "driver/libcuda.so.1")))

    def train(name):
        command = ("sh", "-c", '"$@" 2>&1', "sh", "venv/bin/graft", *work, "-o", name)
        return run(*command, cwd=tmp_path)

    for driver, file in blas.items():
        emulated_gpu(driver=driver)
        with loaded_from(tmp_path, "libcublasLt") as files:
            assert "on cuda" in train(driver)
        assert files == {nvidia / file}

    # CUDA_ERROR_UNSUPPORTED_PTX_VERSION, as for a chip without machine code in the wheel.
    emulated_gpu(driver=12020, loading=222)
    output = train("cpu")
    assert "is for CUDA 12.2, so install one for 12.9 or later" in output and "on cpu" in output
    sharded_runs.assert_figures_match(tmp_path / "12000", tmp_path / "cpu")


def test_it_holds_its_libraries_licences(wheel):
    archive = zipfile.ZipFile(wheel)
    for package, words in {
        "libcurl": "Daniel Stenberg",
        "libgcc": "GCC RUNTIME LIBRARY EXCEPTION",
        "pcre2": "Redistribution and use",
        "yaml-cpp-static": "Jesse Beder",
    }.items():
        files = [name for name in archive.namelist() if re.search(f"/bundled/{package}/.", name)]
        assert words.encode() in b"".join(map(archive.read, files))
