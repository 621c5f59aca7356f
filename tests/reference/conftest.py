import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def build_dir():
    return Path(os.environ.get("GRAFT_BUILD", Path(__file__).parents[2] / "build")).resolve()
