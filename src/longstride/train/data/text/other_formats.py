"""Recognises the files that would be misread as plain text or as bare tokens."""

import json
import re
from io import TextIOWrapper
from pathlib import Path

from longstride.train.data.base import Misread

_CHARACTERS_INSPECTED = 1 << 16
_SUFFIXES = {
    "JSON Lines": ".jsonl .ndjson .jsonlines .jl",
    "JSON": ".json",
    "a table": ".csv .tsv .xlsx .xls .ods",
    "a Parquet file": ".parquet .pq",
    "an Arrow file": ".arrow .feather",
    "a compressed file or an archive": ".gz .tgz .bz2 .xz .zst .zstd .lz4 .zip .tar .7z",
    "a document in a word processor's or printer's format": ".pdf .doc .docx .odt .rtf .epub",
    "a file of records": ".tfrecord .tfrecords .mds .h5 .hdf5 .sqlite .db .ipynb",
    "a file of NumPy, torch or pickle": ".npz .pt .pth .safetensors .pkl .pickle",
}
_BY_SUFFIX = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
LFS_POINTER = "a Git LFS pointer"
_HEADERS = {
    rb"\x93NUMPY": "a NumPy array",
    rb"PK\x03\x04": "a ZIP archive, as torch.save writes",
    rb"MMIDIDX\0\0": "Megatron's .idx",
    rb"version https://git-lfs": LFS_POINTER,
    rb"\x1f\x8b\x08[\0-\x1f]": "a gzip file",
    rb"BZh\d1AY&SY": "a bzip2 file",
    rb"\xfd7zXZ\0": "an xz file",
    rb"\x28\xb5\x2f\xfd": "a Zstandard file",
    rb"\x04\x22\x4d\x18": "an LZ4 file",
    rb"(?s:.{257})ustar(?:  )?\0": "a tar archive",
    rb"PAR1\x15": "a Parquet file",
    rb"ARROW1\0\0|\xff{4}(?s:.{4})\x10\0\0\0": "an Arrow file",
    rb"\x89HDF\r\n": "an HDF5 file",
    rb"SQLite format 3\0": "an SQLite database",
    rb"%PDF-\d": "a PDF file",
    rb"\{\\rtf1": "an RTF document",
    rb"\x80[\x04\x05]\x95(?s:.{4})\0{4}": "a pickle",
    rb'(?s:.{4})\0{4}\{"[\w.]{3}': "a safetensors file",
}
_ADVICE = {
    ".txt": "plain text. Documents are read from files that end in .txt, .parquet, .arrow, .jsonl, .jsonl.gz or "
    ".jsonl.zst. Rename the file if it is in such a format, or else convert it.",
    ".bin": 'token data. Tokens are read from .bin, .ds and .npy files. For documents, set data.name = "text".',
}
# An object with its first key, perhaps in a list; or a list of strings.
_JSON_START = re.compile(r'\s*(?:(?:\[\s*)*\{\s*"(?:[^"\\\n]|\\.)*"\s*:|(?:\[\s*)+")')


def check_suffix(path: Path, wanted: str) -> None:
    """Refuse a file whose suffix stands for another format than `wanted`, which is ".txt" or ".bin"."""
    _refuse(path, _BY_SUFFIX.get(path.suffix.lower()), wanted)


def check_is_plain_text(path: Path, file: TextIOWrapper) -> None:
    """Look at the start of an open file, and rewind it."""
    _refuse(path, by_header(bytes(file.buffer.read(512))), ".txt")
    file.seek(0)
    start = file.read(_CHARACTERS_INSPECTED)
    file.seek(0)
    if is_json(start):
        _refuse(path, "JSON or JSON Lines", ".txt")
    if start.count("\0") > len(start) / 10:
        raise Misread(
            f"{path} is full of zero bytes, so it is binary data, or data.encoding is not its encoding."
        )


def _refuse(path: Path, found: str | None, wanted: str) -> None:
    if found is not None:
        raise Misread(f"{path} is {found}, which cannot be read as {_ADVICE[wanted]}")


def by_header(start: bytes) -> str | None:
    """Name the format of a file that starts with these bytes."""
    return next((kind for header, kind in _HEADERS.items() if re.match(header, start)), None)


def is_json(start: str) -> bool:
    """Whether text that starts like this is JSON or JSON Lines. Prose that opens with a JSON value is not."""
    if not _JSON_START.match(start):
        return False
    start = start.lstrip()
    try:
        _, end = json.JSONDecoder().raw_decode(start)
    except json.JSONDecodeError as error:
        # The first value may be longer than `start`, which then ends inside a string or a short literal.
        return error.msg.startswith("Unterminated string") or len(start) - error.pos < 16
    except (ValueError, RecursionError):  # A number or a nesting beyond Python's limits.
        return True
    return start[end:].lstrip(", \t\r\n")[:1] in ("", "{", "[")
