"""Rows in memory as a temporary file, so that all data takes one way into the engine."""

import contextlib
import json
import math
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from graft._errors import InputError
from graft._options import PathLike, Paths

TEMPORARY_PREFIX = "graft-rows-"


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


def write_rows(rows: Iterable[Any], path: Path, name: str) -> None:
    # The byte-order mark keeps the `encoding` option away from these rows.
    with path.open("w", encoding="utf-8-sig") as file:
        for number, row in enumerate(rows, 1):
            if not isinstance(row, Mapping):
                raise InputError(f"{name}, row {number}: expected a dict, not {type(row).__name__}")
            # pandas marks what is missing with NaN.
            given = {k: v for k, v in row.items() if not (isinstance(v, float) and math.isnan(v))}
            try:
                print(json.dumps(given, default=as_json_value, allow_nan=False), file=file)
            except (TypeError, ValueError) as error:
                raise InputError(f"{name}, row {number}: {error}") from None


def write_arrow(data: Any, path: Path, name: str) -> None:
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
        with pa.ipc.new_stream(str(path), schema) as writer:
            for part in parts:
                writer.write(part)
    except pa.ArrowException as error:
        raise InputError(f"{name} is no table that Arrow can hold: {error}") from None


@contextlib.contextmanager
def as_files(data: Data, name: str) -> Iterator[Paths]:
    paths: Sequence[Any] = data if isinstance(data, list | tuple) else [data]
    if paths and all(isinstance(path, str | os.PathLike) for path in paths):
        yield Paths(map(os.fspath, paths))
        return
    if isinstance(data, Mapping):
        keys = ", ".join(map(repr, data))
        raise InputError(
            f"{name} is a mapping of {keys:.200}; pick a split, or give a list of rows"
        )
    # /tmp may be memory, as the engine's own spill file assumes.
    place = os.environ.get("TMPDIR") or ("/var/tmp" if os.access("/var/tmp", os.W_OK) else None)
    with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=place) as folder:
        # The extension keeps `split_by` from taking the rows for text. Arrow is known by content.
        path = Path(folder) / f"{name}.jsonl"
        rows: Any = data
        if is_instance(rows, "datasets", "Dataset") and rows.format["type"] == "custom":
            # Its transform runs only in Python.
            write_rows(rows, path, name)
        elif hasattr(rows, "__arrow_c_stream__") or has_features(rows):
            write_arrow(rows, path, name)
        else:
            write_rows(rows, path, name)
        yield Paths([str(path)])


def without_temporary_files(message: str) -> str:
    """Names rows as the caller knows them."""
    message, count = re.subn(rf"\S*/{TEMPORARY_PREFIX}\w+/(\w+)\.jsonl", r"\1", message)
    return re.sub(r"\bline (?=\d)", "row ", message) if count else message
