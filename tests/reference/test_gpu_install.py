"""Where a GPU's libraries are found, and what a user who lacks something is told."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from pip_layout import lay_out, loaded_from
from tiny_models import random_rows

CUDA = ("--device", "cuda")
# From cuda.h and cublas_api.h.
NO_BINARY, NO_COMPILER, NEWER_PTX, UNKNOWN = 209, 221, 222, 999
BLAS_NOT_INITIALIZED, BLAS_NO_MEMORY = 1, 3


@pytest.fixture
def work(emulated_gpu, job, tiny_model, monkeypatch):
    monkeypatch.delenv("GRAFT_NVIDIA_PATH", raising=False)
    model = tiny_model("qwen3")
    return job(model, random_rows(model, (4, 4)))


@pytest.fixture
def site(work, build_dir, tmp_path, monkeypatch):
    """A site-packages, on a machine whose emulated driver comes without the libraries."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(lay_out(build_dir, tmp_path, "driver/libcuda.so.1")))
    monkeypatch.setenv("PYTHONPATH", f"{build_dir / 'python'}:{tmp_path / 'site'}")
    return tmp_path / "site"


def run_with_mounts(mounts, *command):
    """Runs a command that sees each (source, target) mounted, and returns its standard error."""
    script = 'while [ "$1" != -- ]; do mount --bind "$1" "$2"; shift 2; done; shift; exec "$@"'
    alone = ("unshare", "--user", "--map-root-user", "--mount", "sh", "-ec", script, "sh")
    words = [*alone, *(path for mount in mounts for path in mount), "--", *command]
    process = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    return process.stderr


@pytest.fixture
def without_libraries(build_dir):
    """Mounts that hide the machine's own cuBLASLt and NCCL."""
    nvcc = re.search(r"^GRAFT_NVCC:\w+=(.*)", (build_dir / "CMakeCache.txt").read_text(), re.M)[1]
    toolkits = (Path(nvcc).parents[1], Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")))
    known = subprocess.check_output(["/sbin/ldconfig", "-p"], text=True)
    files = [Path(path) for path in re.findall(r"=> (.*)", known)]
    files += (file for toolkit in toolkits for file in toolkit.glob("lib*/*.so.*"))
    libraries = {file.resolve() for file in files if re.match(r"lib(cublasLt|nccl)\.so", file.name)}
    return [("/dev/null", library) for library in libraries]


def in_python(work, before=""):
    call = f"graft.train({str(work.model)!r}, {str(work.data)!r}, {str(work.folder / 'run')!r}"
    return (sys.executable, "-c", f"import graft\n{before}\n{call}, steps=1, report_samples=0)")


@pytest.mark.parametrize("blas", ["cu13/lib/libcublasLt.so.13", "cublas/lib/libcublasLt.so.12"])
def test_the_module_finds_cublas_in_pips_layout(emulated_gpu, work, site, build_dir, blas):
    emulated_gpu(driver=13000)
    lay_out(build_dir, site / "nvidia", blas)
    with loaded_from(work.folder, "libcublasLt") as files:
        assert "on cuda" in run_with_mounts([], *in_python(work))
    assert files == {site / "nvidia" / blas}


def test_ranks_find_nccl_in_pips_layout(work, site, build_dir):
    nccl = "nccl/lib/libnccl.so.2"
    lay_out(build_dir, site / "nvidia", "cublas/lib/libcublasLt.so.12", nccl)
    variables = {"GRAFT_NVIDIA_PATH": f"{site / 'none'}:{site / 'nvidia'}"}
    with loaded_from(work.folder, "libnccl") as files:
        assert "on cuda" in work.run("run", "--ranks", 2, "--steps", 1, env=variables).stderr
    assert files == {site / "nvidia" / nccl}


def test_the_library_path_comes_before_pip(emulated_gpu, work, site, build_dir, monkeypatch):
    emulated_gpu(driver=13000)
    lay_out(build_dir, site / "nvidia", "cu13/lib/libcublasLt.so.13")
    own = lay_out(build_dir, work.folder, "own/libcublasLt.so.12")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(own), prepend=":")
    with loaded_from(work.folder, "libcublasLt") as files:
        work.run("run", *CUDA, "--steps", 1, env={"GRAFT_NVIDIA_PATH": str(site / "nvidia")})
    assert files == {own / "libcublasLt.so.12"}


def test_no_library_comes_from_the_current_folder(build_dir):
    loader = subprocess.run(
        [build_dir / "graft", "--version"],
        env=os.environ | {"LD_DEBUG": "libs", "LD_LIBRARY_PATH": ""},
        capture_output=True,
        text=True,
        check=True,
    )
    tried = re.findall(r"trying file=(.*)", loader.stderr)
    assert tried
    assert [path for path in tried if not path.startswith("/")] == []


def test_missing_libraries_are_named(work, site, build_dir, without_libraries):
    def train(name, *flags):
        arguments = work.arguments(name, "--steps", 1, *flags)
        return run_with_mounts(without_libraries, build_dir / "graft", *arguments)

    errors = train("one")
    assert re.search(r"install cuBLAS (13 or )?12, and name its folder", errors)
    assert "on cpu" in errors
    lay_out(build_dir, work.folder, "driver/libcublasLt.so.12")
    errors = train("two", "--ranks", 2)
    assert "several GPUs need NCCL; install NCCL 2.13" in errors and "on cpu" in errors


def test_a_notebook_takes_the_advice_without_a_restart(work, site, build_dir, without_libraries):
    if any(Path(entry, "nvidia").is_dir() for entry in sys.path):
        pytest.skip("this Python has NVIDIA's packages")
    lay_out(build_dir, work.folder / "later", "cublas/lib/libcublasLt.so.12")
    site.mkdir()
    before = (
        f"graft.Model({str(work.model)!r}).evaluate({str(work.data)!r})\n"
        f"import os; os.rename({str(work.folder / 'later')!r}, {str(site / 'nvidia')!r})"
    )
    errors = run_with_mounts(without_libraries, *in_python(work, before))
    assert (
        errors.count("Using the CPU: a GPU needs cuBLAS; run: pip install 'graft-llm[cuda]'") == 1
    )
    assert "on cuda" in errors


@pytest.mark.parametrize(
    ("machine", "message", "status"),
    [
        ({"loading": NO_BINARY}, "build graft with a CUDA toolkit that knows this GPU", 2),
        ({"loading": NO_COMPILER}, "install the driver's libnvidia-ptxjitcompiler", 2),
        ({"loading": UNKNOWN}, "failed to load graft's kernels: error 999", 1),
        ({"blas_start": BLAS_NOT_INITIALIZED}, "install the latest cuBLAS 1", 2),
        ({"blas_start": BLAS_NO_MEMORY}, "see nvidia-smi for other programs", 2),
    ],
)
def test_a_gpu_that_fails_to_start(emulated_gpu, graft, work, machine, message, status):
    emulated_gpu(gpus=1, **machine)
    assert message in work.run("asked", *CUDA, status=status).stderr
    errors = work.run("auto", "--steps", 1).stderr
    assert message in errors and "on cpu" in errors
    assert message in graft("eval", work.model, work.data).stderr
    assert message in graft("doctor", *CUDA, status=2).stderr


def test_ranks_and_doctor_go_on_with_the_cpu(emulated_gpu, graft, work):
    emulated_gpu(loading=NEWER_PTX)
    errors = work.run("run", "--ranks", 2, "--steps", 1).stderr
    assert "failed to load graft's kernels" in errors and "on cpu" in errors
    assert "not usable: the GPU failed to load" in graft("doctor", "--precision", "f32").stdout


@pytest.mark.parametrize(
    ("vendor", "kind", "told"),
    [("0x10de", "0x030200", True), ("0x10de", "0x068000", False), ("0x8086", "0x030000", False)],
)
def test_a_card_without_a_driver(work, build_dir, monkeypatch, vendor, kind, told):
    # The loader stops at this file, and never reaches a driver that the machine may have.
    (work.folder / "libcuda.so.1").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(work.folder))
    card = work.folder / "devices" / "0000:01:00.0"
    card.mkdir(parents=True)
    (card / "vendor").write_text(vendor + "\n")
    (card / "class").write_text(kind + "\n")
    mounts = [(card.parent, "/sys/bus/pci/devices")]
    errors = run_with_mounts(mounts, build_dir / "graft", *work.arguments("run", "--steps", 1))
    assert ("needs NVIDIA's driver; install one for CUDA 1" in errors) == told
    assert "on cpu" in errors
