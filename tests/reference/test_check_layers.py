"""The layering check, on small trees that break one rule each."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/check_layers.py"


def check(root, name, text):
    (root / name).parent.mkdir(parents=True)
    (root / name).write_text(text)
    result = subprocess.run(
        [sys.executable, SCRIPT, root], capture_output=True, text=True, check=False
    )
    return result.returncode, result.stdout


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("src/ops/a.cc", '#include "ops/a.h"\n#include "comm/b.h"\n#include <fmt/core.h>'),
        ("src/base/a.h", '#include "graft/error.h"\n// #include "cli/a.h"'),
        ("include/graft/a.h", '#include <string_view>\n#include "graft/error.h"'),
        ("src/platform/a.cc", "#include <unistd.h>\n#include <sys/mman.h>"),
        ("src/data/a.cc", '#include <zlib.h>\n#include <csignal>\n#include "base/strings.h"'),
        ("src/families/llama.cc", 'auto name = "llama";'),
        ("src/tokenizer/format_names.cc", 'auto name = "llama";'),
        ("src/chat/a.cc", "int a = 1'000; // GPT-2's alphabet\n/* and\nQwen's */ GemmArgs b;"),
        ("src/export/a.cc", 'auto advice = "open it in llama.cpp or Ollama";'),
        ("src/config/a.cc", 'add("--top-k K"); fail("@top-k=1, a@b", option("top-k"));'),
    ],
)
def test_accepts(tmp_path, name, text):
    assert check(tmp_path, name, text) == (0, "")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("src/backend/cpu/a.h", '/*\n*/\n#include "ops/a.h"', "a.h:3: backend is below ops"),
        ("src/api/a.cc", "# include <server/a.h>", "api is below server"),
        ("src/base/a.cc", '#include "../cli/a.h"', "from the top of src/"),
        ("src/base/a.cc", "#include <unistd.h>", "unistd.h is the operating system's"),
        ("src/cli/a.h", "#include <sys/wait.h>", "call it from src/platform/"),
        ("src/data/a.cc", 'fail("raise @max-lenght");', "'max-lenght' is no option"),
        ("src/data/a.cc", 'option("rnak");', "'rnak' is no option"),
        ("src/extra/a.cc", "", "extra is not a layer"),
        ("include/graft/a.h", "#include <fmt/core.h>", "not fmt/core.h"),
        ("include/graft/a.h", "#include <zlib.h>", "not zlib.h"),
        ("include/graft/a.h", '#include "platform/file.h"', "not platform/file.h"),
        ("include/graft/a.h", "struct Gpt2Options;", "'Gpt2' belongs in src/families/"),
        ("src/tokenizer/format_names.h", 'auto name = "llama";', "'llama' belongs"),
        ("src/model/a.cc", 'f("http://a", \'"\', type == "qwen3");', "'qwen' belongs"),
        ("src/model/a.cc", 'f(R"(\n// )", is_mistral);', "a.cc:2: the family name 'mistral'"),
    ],
)
def test_refuses(tmp_path, name, text, message):
    status, output = check(tmp_path, name, text)
    assert status == 1
    assert message in output
