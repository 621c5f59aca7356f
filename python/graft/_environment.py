"""What the engine takes from the Python that it was installed in."""

import os
import sys
from pathlib import Path


def offer_this_python() -> None:
    """Its pyarrow reads Parquet and Arrow, and its `nvidia-*` packages hold a GPU's libraries."""
    os.environ.setdefault("GRAFT_PYTHON", sys.executable)
    # Anew each time, since a notebook may install them after it was told to.
    given = os.environ.get("GRAFT_NVIDIA_PATH")
    folders = (Path(entry, "nvidia").absolute() for entry in sys.path)
    found = [*(given or "").split(":"), *map(str, filter(os.path.isdir, folders))]
    if (joined := ":".join(dict.fromkeys(filter(None, found)))) != given:
        os.environ["GRAFT_NVIDIA_PATH"] = joined
