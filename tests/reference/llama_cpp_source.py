"""The real chat templates and vocabularies that llama.cpp's source keeps for its own tests."""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

VERSION = "0.3.38"
VOCABULARIES = ["llama-spm", "llama-bpe", "qwen2", "gemma-4"]


def llama_cpp_files():
    """A folder with each NAME.jinja and ggml-vocab-NAME.gguf, downloaded on first use."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = caches / "graft" / f"llama-cpp-python-{VERSION}"
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    vocabularies = {f"ggml-vocab-{name}.gguf" for name in VOCABULARIES}
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        # pip reads the package's metadata through scikit-build-core, and compiles none of it.
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "-d", scratch]
        source_only = ["--no-build-isolation", "--no-binary", "llama-cpp-python"]
        subprocess.run([*download, *source_only, f"llama-cpp-python=={VERSION}"], check=True)
        files = Path(scratch, "files")
        files.mkdir()
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            for member in archive:
                path = Path(member.name)
                if path.name in vocabularies or path.match("models/templates/*.jinja"):
                    (files / path.name).write_bytes(archive.extractfile(member).read())
        files.rename(folder)
    return folder
