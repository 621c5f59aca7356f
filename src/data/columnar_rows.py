"""Prints the rows of Parquet or Arrow data as JSON Lines. The engine holds this as text.

The data is the folder or the pattern of files in the argument, or else the file on standard input.
The last line on standard error is "ok", or the cause of the failure.
"""

import sys

# The working folder may be a download, and must not supply modules.
sys.path[:] = [folder for folder in sys.path if folder]

import glob
import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

try:
    import pyarrow as pa
    import pyarrow.parquet
except ImportError:
    sys.exit(
        f"that needs pyarrow, which {sys.executable} lacks; pip install it, or set GRAFT_PYTHON"
    )

ROWS_AT_ONCE = 256
# As in train-00001-of-00004, with or without a hash, and Spark's part-00001-UUID-c000.snappy.
SHARD_NUMBER = re.compile(r"[-_.]?\d+(-of-\d+)?([-_.]([0-9a-f]+|snappy|zstd|gz|lz4))*$")
TEXT_ROWS = re.compile(r"\.(jsonl|ndjson|csv|tsv|arrow)(\.gz)?$")
END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def plain_leaf(value: Any) -> Any:
    if isinstance(value, float):
        # pandas marks what is missing so.
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"binary": len(value)}
    return value if isinstance(value, int | str) else str(value)


def plain(value: Any, kind: Any) -> Any:
    if value is None:
        return None
    if isinstance(kind, pa.BaseExtensionType):
        is_json = kind.extension_name == "arrow.json"
        return json.loads(value) if is_json else plain(value, kind.storage_type)
    if pa.types.is_struct(kind):
        # A struct has the fields of all rows, and null for those that this one lacked.
        given = ((field, value[field.name]) for field in kind)
        return {field.name: plain(item, field.type) for field, item in given if item is not None}
    if pa.types.is_map(kind):
        return {str(key): plain(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        inner = kind.value_type
        return value if pa.types.is_integer(inner) else [plain(item, inner) for item in value]
    if pa.types.is_float32(kind):
        # The shortest digits that give this float: 0.1, not 0.10000000149011612.
        value = float(pa.scalar(value, kind).cast(pa.string()).as_py())
    return plain_leaf(value)


def class_names(schema: Any) -> dict[str, list[str]]:
    """The datasets library stores a class as its number."""
    notes = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = notes.get("info", {}).get("features", {})
    return {
        column: feature["names"]
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def read_batches(file: BinaryIO) -> tuple[Any, Iterator[Any]]:
    file.seek(0)
    head = file.read(6)
    file.seek(0)
    if head.startswith(b"PAR1"):
        table = pyarrow.parquet.ParquetFile(
            file, arrow_extensions_enabled=True, page_checksum_verification=True
        )
        return table.schema_arrow, table.iter_batches(ROWS_AT_ONCE)
    if head == b"ARROW1":
        reader = pa.ipc.open_file(file)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    # pyarrow takes a stream that is cut between two batches for a whole one.
    file.seek(-len(END_OF_STREAM), os.SEEK_END)
    if file.read() != END_OF_STREAM:
        raise ValueError("the stream has no end mark")
    file.seek(0)
    stream = pa.ipc.open_stream(file)
    return stream.schema, iter(stream)


def print_rows(file: BinaryIO) -> None:
    schema, batches = read_batches(file)
    if len(set(schema.names)) < len(schema.names):
        sys.exit("two of its columns have one name; rename one")
    classes, kind = class_names(schema), pa.struct(list(schema))
    for batch in batches:
        for first in range(0, len(batch), ROWS_AT_ONCE):
            for stored in batch.slice(first, ROWS_AT_ONCE).to_pylist():
                row = plain(stored, kind)
                for column in classes.keys() & row.keys():
                    if isinstance(number := row[column], int):
                        row[column] = classes[column][number] if number >= 0 else None
                print(json.dumps(row))


def files_in(folder: Path) -> list[Path]:
    if (folder / "dataset_dict.json").exists():
        splits = json.loads((folder / "dataset_dict.json").read_text())["splits"]
        sys.exit(f"it has the splits {', '.join(splits)}; name one, as in {folder / splits[0]}")
    if (folder / "state.json").exists():
        saved = json.loads((folder / "state.json").read_text())["_data_files"]
        return [folder / Path(entry["filename"]).name for entry in saved]
    shards = sorted(folder.glob("[!._]*.parquet"))
    others = [path.name for path in folder.glob("[!._]*") if TEXT_ROWS.search(path.name)]
    if others:
        sys.exit(f"it holds {others[0]} beside its Parquet files; name one file")
    sets = sorted({SHARD_NUMBER.sub("", shard.stem) for shard in shards})
    if len(sets) > 1:
        example = f"'{folder / sets[-1]}*.parquet'"
        sys.exit(f"its files are of several sets ({', '.join(sets)}); name one, as in {example}")
    return shards


def files_like(pattern: Path) -> list[Path]:
    name = "*".join(map(glob.escape, pattern.name.split("*")))
    files = sorted(path for path in pattern.parent.glob(name) if not path.name.startswith("."))
    if not files:
        sys.exit("no file matches it")
    return files


def main() -> None:
    if len(sys.argv) == 1:
        print_rows(sys.stdin.buffer)
    else:
        place = Path(sys.argv[1])
        for path in files_in(place) if place.is_dir() else files_like(place):
            with path.open("rb") as file:
                print_rows(file)
    sys.stdout.flush()
    print("ok", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except (pa.ArrowException, OSError, ValueError, LookupError) as error:
        sys.exit(f"it is cut off or damaged ({' '.join(str(error).split()):.300})")
