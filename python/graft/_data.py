"""Rows in memory as the bytes of a file, so that all data takes one way into the engine."""

import codecs
import contextlib
import io
import json
import math
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Protocol, TypeAlias

from graft import _native
from graft._errors import InputError
from graft._options import PathLike, spell

TEMPORARY_PREFIX = "graft-rows-"
# More than this goes to a temporary file, which the engine reads a part at a time.
MAX_BYTES_IN_MEMORY = 10**9


class ArrowTable(Protocol):
    """Such as pyarrow's Table, or a DataFrame of pandas or Polars."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


# A `datasets.Dataset` is an iterable of mappings.
Data: TypeAlias = PathLike | Sequence[PathLike] | Iterable[Mapping[str, Any]] | ArrowTable


def is_instance(value: object, module: str, name: str) -> bool:
    """Without importing a library that the caller has not."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def has_features(data: Any) -> bool:
    kinds = ("Dataset", "IterableDataset")
    return any(is_instance(data, "datasets", kind) for kind in kinds) and bool(data.features)


def as_json_value(value: Any) -> Any:
    """For what `json` does not know: arrays and tensors, and other mappings."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a value of the type {type(value).__name__} is neither text nor a number")


class Sink(io.RawIOBase):
    """Bytes in memory, or in a file once they are too many. Closing it removes that file."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.path: Path | None = None
        self.memory = io.BytesIO()
        self.file: BinaryIO = self.memory
        self.cleanup = contextlib.ExitStack()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        count = self.file.write(data)
        if self.path is None and self.memory.tell() > MAX_BYTES_IN_MEMORY:
            self.spill()
        return count

    def spill(self) -> None:
        # /tmp may be memory, as the engine's own spill file assumes.
        place = os.environ.get("TMPDIR") or ("/var/tmp" if os.access("/var/tmp", os.W_OK) else None)
        folder = tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=place)
        # The extension keeps `split_by` from taking the rows for text. Arrow is known by content.
        self.path = Path(self.cleanup.enter_context(folder), f"{self.name}.jsonl")
        self.file = self.cleanup.enter_context(self.path.open("wb"))
        self.file.write(self.memory.getvalue())
        self.memory.close()

    def finish(self) -> _native.Data:
        with self.file:
            if self.path is None:
                return _native.Data.in_memory(self.name, self.memory.getvalue())
            return _native.Data([str(self.path)])

    def close(self) -> None:
        self.cleanup.close()
        super().close()


def write_rows(rows: Iterable[Any], sink: Sink, name: str) -> None:
    # The byte-order mark keeps the `encoding` option away from these rows.
    sink.write(codecs.BOM_UTF8)
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise InputError(f"{name}, row {number}: expected a dict, not {type(row).__name__}")
        # pandas marks what is missing with NaN.
        given = {k: v for k, v in row.items() if not (isinstance(v, float) and math.isnan(v))}
        try:
            line = json.dumps(given, default=as_json_value, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise InputError(f"{name}, row {number}: {error}") from None
        sink.write(f"{line}\n".encode())


def write_arrow(data: Any, sink: Sink, name: str) -> None:
    import pyarrow as pa

    try:
        if is_instance(data, "datasets", "Dataset"):
            shown = data.select_columns(data.format["columns"] or data.column_names)
            schema, parts = shown.features.arrow_schema, shown.with_format("arrow").iter(1000)
        elif is_instance(data, "datasets", "IterableDataset"):
            schema = data.features.arrow_schema
            parts = (part.cast(schema) for part in data.with_format("arrow").iter(1000))
        else:
            parts = pa.RecordBatchReader.from_stream(data)
            schema = parts.schema
        with pa.ipc.new_stream(sink, schema) as writer:
            for part in parts:
                writer.write(part)
    except pa.ArrowException as error:
        raise InputError(f"{name} is no table that Arrow can hold: {error}") from None


@contextlib.contextmanager
def as_data(data: Data, name: str) -> Iterator[_native.Data]:
    """Messages call rows in memory `name`. The engine must have read them when the block ends."""
    paths: Sequence[Any] = data if isinstance(data, list | tuple) else [data]
    if paths and all(isinstance(path, str | os.PathLike) for path in paths):
        yield _native.Data([spell(name, path) for path in paths])
        return
    if isinstance(data, Mapping):
        keys = ", ".join(map(repr, data))
        raise InputError(
            f"{name} is a mapping of {keys:.200}; pick a split, or give a list of rows"
        )
    with Sink(name) as sink:
        rows: Any = data
        if is_instance(rows, "datasets", "Dataset") and rows.format["type"] == "custom":
            # Its transform runs only in Python.
            write_rows(rows, sink, name)
        elif hasattr(rows, "__arrow_c_stream__") or has_features(rows):
            write_arrow(rows, sink, name)
        else:
            write_rows(rows, sink, name)
        yield sink.finish()


def without_temporary_files(message: str) -> str:
    """Names spilled rows as the caller knows them."""
    message, count = re.subn(rf"\S*/{TEMPORARY_PREFIX}\w+/(\w+)\.jsonl", r"\1", message)
    return re.sub(r"\bline (?=\d)", "row ", message) if count else message
