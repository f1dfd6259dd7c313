"""Reads the documents of Parquet, Arrow and JSON Lines files, a few rows at a time. Each row is a document."""

import json
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from io import TextIOWrapper
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from longstride.train.data.text import other_formats
from longstride.train.support.errors import TrainingError

_PARQUET, _ARROW, _JSON_LINES = "Parquet", "Arrow", "JSON Lines"
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_FORMATS = {
    _PARQUET: r"parquet|pq",
    _ARROW: r"arrow|feather",
    _JSON_LINES: r"(jsonl?|ndjson|jsonlines|jl)(\.gz|\.zstd?)?",
}
_ROWS_READ_AT_ONCE, _BYTES_READ_AT_ONCE = 128, 1 << 20
_COLUMNS_SHOWN = 30


def format_of(path: Path) -> str | None:
    """Name the format that a file's suffix stands for, if such a file has rows."""
    return next((name for name, end in _FORMATS.items() if re.search(rf"(?i).\.({end})$", path.name)), None)


def without_suffixes(path: Path) -> Path:
    """Turn `a/train.jsonl.gz` into `a/train`."""
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS else path).with_suffix("")


def has_column(path: Path, column: str, encoding: str) -> bool:
    """Whether the first row of a file is a document."""
    try:
        with closing(documents_in(path, column, encoding)) as documents:
            return bool(list(islice(documents, 1)))
    except TrainingError:
        return False


def documents_in(
    path: Path, column: str, encoding: str, note_position: Callable[[int], object] = int
) -> Generator[str, None, None]:
    """Yield the text of each row. `note_position` gets the number of the file's bytes that have been read."""
    import pyarrow

    name = format_of(path)
    try:
        with path.open("rb") as file:
            if (found := other_formats.by_header(file.peek(64)[:64])) == other_formats.LFS_POINTER:
                raise TrainingError(
                    f"{path} is {other_formats.LFS_POINTER}. Fetch the file with git lfs pull."
                )
            if found and name == _JSON_LINES and path.suffix.lower() not in _COMPRESSIONS:
                raise TrainingError(f"{path} is {found}. Give it the suffix of that format.")
            if name == _JSON_LINES:
                values = _json_values(path, file, column, encoding)
            else:
                values = _table_values(path, file, column, is_parquet=name == _PARQUET)
            for place, value in values:
                note_position(file.tell())
                yield _as_text(value, f"{place} of {path}", column)
    except (OSError, pyarrow.ArrowException) as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise TrainingError(f"Cannot read {path} as {name}: {cause.rstrip('.')}.") from None


def _as_text(value: Any, place: str, column: str) -> str:
    try:
        if isinstance(value, bytes):  # Some writers of Parquet do not mark their strings as text.
            return value.decode()
        if isinstance(value, str):
            value.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes.
            return value
    except UnicodeError as error:
        raise TrainingError(f"{place} is not valid Unicode text: {error}.") from None
    found = "null" if value is None else repr(value)[:60]
    raise TrainingError(f"{place} has {found} in the column {column!r}, which must hold text.")


def _missing(place: str, column: str, columns: Iterable[str]) -> TrainingError:
    shown = ", ".join(map(repr, islice(columns, _COLUMNS_SHOWN))) or "none"
    return TrainingError(
        f"{place} has no column {column!r}. Its columns are {shown}. data.column names the column of the documents."
    )


def _table_values(path: Path, file: BinaryIO, column: str, *, is_parquet: bool) -> Iterator[tuple[str, Any]]:
    from pyarrow import ipc, parquet

    if is_parquet:
        table = parquet.ParquetFile(file, buffer_size=_BYTES_READ_AT_ONCE, pre_buffer=False)
        schema = table.schema_arrow
        batches = table.iter_batches(_ROWS_READ_AT_ONCE, columns=[column], use_threads=False)
    elif file.peek(6)[:6] == b"ARROW1":  # type: ignore[attr-defined]
        table = ipc.open_file(file)
        schema, batches = table.schema, map(table.get_batch, range(table.num_record_batches))
    else:  # `datasets` writes Arrow's streaming format.
        batches = ipc.open_stream(file)
        schema = batches.schema
    if column not in schema.names:
        raise _missing(str(path), column, schema.names)
    for number, cell in enumerate((cell for batch in batches for cell in batch[column]), start=1):
        try:
            value = cell.as_py()
        except UnicodeDecodeError as error:
            value = error.object
        yield f"Row {number:,}", value


def _json_values(path: Path, file: BinaryIO, column: str, encoding: str) -> Iterator[tuple[str, Any]]:
    """pyarrow's own JSON reader refuses a row that is longer than its block, and cannot tell a bad row's line."""
    import pyarrow

    compression = _COMPRESSIONS.get(path.suffix.lower())
    stream = pyarrow.CompressedInputStream(file, compression) if compression else file
    # A bad byte is kept until its line is known.
    lines = TextIOWrapper(stream, encoding, errors="surrogateescape")
    number, hint = 0, 'If the file has another encoding, set data.encoding, such as "cp1252" or "utf-16".'
    try:
        for number, line in enumerate(lines, start=1):
            # Files that were joined with `cat` have a byte-order mark at the start of each part.
            if not (line := line.lstrip("\ufeff").strip()):
                continue
            place = f"Line {number:,}"
            try:
                line.encode()
                row = json.loads(line)
            except UnicodeError:
                raise TrainingError(f"{place} of {path} is not {encoding} text. {hint}") from None
            except (ValueError, RecursionError) as error:
                cause = f"{error.msg}, at column {error.colno}" if hasattr(error, "colno") else str(error)  # type: ignore[union-attr]
                more = f" {hint}" if "\0" in line else ""
                raise TrainingError(
                    f"{place} of {path} is not JSON ({cause}). Each line must hold one whole object.{more}"
                ) from None
            if not isinstance(row, dict):
                raise TrainingError(
                    f"{place} of {path} is not a JSON object. Each line must hold one object."
                )
            if column not in row:
                raise _missing(f"{place} of {path}", column, row)
            yield place, row[column]
    except UnicodeError as error:  # UTF-16 can fail in ways that no escape covers.
        raise TrainingError(f"{path} is not {encoding} text after line {number:,}: {error}. {hint}") from None
