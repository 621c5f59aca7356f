"""Holds the source to its layering, and messages to the schema: scripts/check_layers.py [ROOT]."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Lowest first. A folder includes only from itself, from those before it and from include/graft.
LAYERS = [
    "platform",
    "base",
    "tensor",
    "backend",
    "comm",
    "ops",
    "formats",
    "tokenizer",
    "jinja",
    "grammar",
    "chat",
    "families",
    "weights",
    "adapters",
    "export",
    "model",
    "parallel",
    "runtime",
    "generate",
    "data",
    "eval",
    "fabric",
    "report",
    "train",
    "config",
    "api",
    "server",
    "cli",
]
# GGUF and transformers name kinds of tokenizers after the first models that had them.
MAY_NAME_FAMILIES = {"src/tokenizer/format_names.cc"}
SUFFIXES = {".h", ".cc", ".cu", ".cuh", ".inc"}

INCLUDE = re.compile(r'\s*#\s*include\s*[<"]([^>"]+)[>"]')
OS_HEADER = re.compile(
    r"(sys|linux|asm|arpa|net|netinet|bits)/.*|(cpuid|dirent|dlfcn|execinfo|fcntl|fnmatch|ftw"
    r"|glob|grp|ifaddrs|link|malloc|netdb|poll|pthread|pty|pwd|sched|semaphore|signal|spawn"
    r"|strings|syslog|termios|unistd|utime)\.h"
)
STANDARD_HEADER = re.compile(r"[a-z_]+")
FAMILY = re.compile(
    r"(?<!o)llama(?!\.?cpp)|qwen|mi[sx]tral|gpt[-_]?2|(?-i:gemma|Gemma|GEMMA)|deepseek", re.I
)
# Literals are matched too, so that a // inside one starts no comment.
LITERAL_OR_COMMENT = re.compile(
    r"""R"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'|(//[^\n]*|/\*.*?\*/)""", re.DOTALL
)
ENTRY = re.compile(r'"--([a-z-]+)[ "]')
# A style sheet's at-rules are no options.
NAMED_OPTION = re.compile(r'(?<!\w)(?:@(?!media\b)|option\(")([a-z][a-z-]*)')


def without_comments(source: str) -> str:
    """Keeps every line's number."""
    return LITERAL_OR_COMMENT.sub(lambda m: "\n" * m[2].count("\n") if m[2] else m[0], source)


def include_fault(layer: str | None, header: str) -> str | None:
    """`layer` is None for a public header."""
    folder = header.partition("/")[0]
    if ".." in header.split("/"):
        return f"write {header} from the top of src/"
    if layer is None:
        if folder != "graft" and not STANDARD_HEADER.fullmatch(header):
            return f"a public header includes only graft/ and standard headers, not {header}"
    elif folder in LAYERS[LAYERS.index(layer) + 1 :]:
        return f"{layer} is below {folder} and may not include {header}"
    elif layer != "platform" and OS_HEADER.fullmatch(header):
        return f"{header} is the operating system's; call it from src/platform/"
    return None


def faults(root: Path) -> Iterator[str]:
    schema = "".join(path.read_text(encoding="utf-8") for path in root.glob("src/config/*.cc"))
    options = set(ENTRY.findall(schema))
    for path in sorted([*root.glob("include/**/*"), *root.glob("src/**/*")]):
        if path.suffix not in SUFFIXES:
            continue
        name = path.relative_to(root)
        layer = name.parts[1] if name.parts[0] == "src" else None
        if layer is not None and layer not in LAYERS:
            yield f"{name}: {layer} is not a layer; give it a place in scripts/check_layers.py"
            continue
        code = without_comments(path.read_text(encoding="utf-8"))
        may_name = layer == "families" or name.as_posix() in MAY_NAME_FAMILIES
        for number, line in enumerate(code.split("\n"), 1):
            if (include := INCLUDE.match(line)) and (fault := include_fault(layer, include[1])):
                yield f"{name}:{number}: {fault}"
            if not may_name and (family := FAMILY.search(line)):
                yield f"{name}:{number}: the family name '{family[0]}' belongs in src/families/"
            for option in set(NAMED_OPTION.findall(line)) - options:
                yield f"{name}:{number}: '{option}' is no option of the schema in src/config/"


def main() -> int:
    found = list(faults(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1]))
    for fault in found:
        print(fault)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
