"""scripts/gpu-check, from its unpacked archive and under emulation."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/gpu-check"


@pytest.fixture(scope="module")
def unpacked(build_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    packing = [SCRIPT, "--pack", "archive.tar.gz"]
    subprocess.run(packing, cwd=folder, env=os.environ | {"GRAFT_BUILD": build_dir}, check=True)
    subprocess.run(["tar", "xf", "archive.tar.gz"], cwd=folder, check=True)
    return folder / "gpu-check"


@pytest.fixture
def emulation(build_dir):
    return build_dir / "tests/emulation"


@pytest.fixture
def check(unpacked, tmp_path):
    """Runs the script, with the test's folder first among Python's packages and on the PATH."""

    def run(*arguments, status=0, **variables):
        unwanted = ("GRAFT_", "PYTEST_", "CUDA_VISIBLE_DEVICES")
        env = {key: value for key, value in os.environ.items() if not key.startswith(unwanted)}
        env |= {"PYTHON": sys.executable, "PYTHONPATH": tmp_path}
        env |= {"PATH": f"{tmp_path}:{env['PATH']}", "PYTEST_XDIST_AUTO_NUM_WORKERS": "0"}
        process = subprocess.run(
            [unpacked / "scripts/gpu-check", *arguments],
            cwd=tmp_path,
            env=env | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        assert process.returncode == status, process.stdout
        return process.stdout

    return run


def test_serving_needs_no_openai(check, emulation, tmp_path):
    (tmp_path / "openai.py").write_text("raise ModuleNotFoundError")
    output = check("--emulate", emulation, "serving", PYTEST_ADDOPTS="-k qwen3_moe")
    assert "1 passed" in output and "ok: serving" in output


def test_the_benchmark_runs(check, emulation):
    output = check("--emulate", emulation, "speed", "--", "--fp8")
    assert "Graft, FP8" in output and "speed / fastest peer's" in output


def test_the_programs_take_pips_cublas(check, emulation, tmp_path):
    for name, place in (("libcuda.so.1", "driver"), ("libcublasLt.so.*", "nvidia/cu13/lib")):
        (tmp_path / place).mkdir(parents=True)
        shutil.copy(next(emulation.glob(name)), tmp_path / place)
    output = check("doctor", LD_LIBRARY_PATH=tmp_path / "driver", LD_DEBUG="files")
    assert f"calling init: {tmp_path}/nvidia/cu13/lib/libcublasLt" in output


def test_only_this_script_passes_over_a_family(check, emulation, tiny_model, tmp_path, monkeypatch):
    older = "import tiny_models\ntiny_models.CONFIGS['qwen4']['model_type'] = 'unheard_of'"
    (tmp_path / "older.py").write_text(older)
    choice = "-o pythonpath=tests/reference -p older -k 'gradient and qwen4 and not exp'"
    output = check("--emulate", emulation, "families", PYTEST_ADDOPTS=choice)
    assert output.endswith("NOT RUN, since this transformers lacks them: qwen4\n")

    monkeypatch.setattr("tiny_models.has_reference", lambda family: False)
    try:
        with pytest.raises(ValueError, match="unheard_of"):
            tiny_model("qwen4", model_type="unheard_of")
    except pytest.skip.Exception:
        pytest.fail("a missing reference was skipped")


@pytest.mark.parametrize(
    ("ending", "status", "result"),
    [
        ("true", 0, "ok: sanitizer"),
        ('[[ "$*" != *racecheck*bf16* ]]', 1, "FAILED: sanitizer"),
        ("exec sleep 600", 1, "FAILED, out of time: sanitizer"),
    ],
)
def test_sanitizers_run_side_by_side(check, tmp_path, ending, status, result):
    """Each of the six goes on only when all have started."""
    mock = tmp_path / "compute-sanitizer"
    waiting = "echo $2 >>started\nuntil (($(wc -l <started) == 6)); do sleep 0.1; done"
    mock.write_text(f"#!/usr/bin/env bash\n{waiting}\n{ending}\n")
    mock.chmod(0o755)
    limit = "2" if "sleep" in ending else "60"
    assert result in check("sanitizer", status=status, GRAFT_STEP_LIMIT=limit)
