"""The token files of nanoGPT, llm.c and Megatron. Opening one reads a few kilobytes, whatever its size."""

import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from longstride.train.errors import TrainingError

# llm.c's header is 256 int32: a magic number, a version, the count of tokens, and zeros.
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
# Megatron's index has this header, an int32 length and an int64 offset for each sequence, and an int64 for each
# document.
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_OTHER_FORMATS = {
    b"\x93NUMPY": "a NumPy array's",
    b"PK\3\4": "a ZIP archive's, as torch.save writes",
    _MEGATRON_MAGIC: "that of Megatron's .idx",
    b"version https://git-lfs": "that of a Git LFS pointer",
}
_BYTES_INSPECTED = 4096


class TokenFile(NamedTuple):
    """`length` tokens from the byte `offset` on."""

    path: Path
    dtype: np.dtype
    offset: int
    length: int

    def read(self, start: int, count: int) -> np.ndarray:
        """Map only these tokens, so that what has been read does not pile up in the process's memory."""
        try:
            return np.memmap(self.path, self.dtype, "r", self.offset + start * self.dtype.itemsize, (count,))
        except (OSError, ValueError) as error:
            raise TrainingError(
                f"Cannot read {self.path}, which has changed since the run began: {error}."
            ) from None


def open_tokens(path: Path, vocab_size: int, bare_dtype: str | None) -> TokenFile:
    """`bare_dtype` is for a file with neither a header nor an index. By default that has 16 bits."""
    try:
        size = path.stat().st_size
        if path.with_suffix(".idx").is_file():
            return _megatron(path, size)
        with path.open("rb") as file:
            start = file.read(_BYTES_INSPECTED)
    except OSError as error:
        raise TrainingError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    for magic, what in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise TrainingError(
                f"{path} has an unknown header, which looks like {what}. It must hold tokens."
            )
    magic_number, version, count = struct.unpack_from("<3i", start.ljust(12, b"\0"))
    is_padded = magic_number != 0 and start[12:_LLMC_HEADER_BYTES] == bytes(_LLMC_HEADER_BYTES - 12)
    if is_padded or any(magic_number == known for known, _ in _LLMC_DTYPES):
        if (magic_number, version) not in _LLMC_DTYPES:
            raise TrainingError(
                f"{path} has an unknown header, with the magic number {magic_number} and version {version}. "
                "Those of llm.c's token files are 20240520 with 1, and 20240801 with 7."
            )
        dtype = np.dtype(_LLMC_DTYPES[magic_number, version])
        _check_size(path, size, _LLMC_HEADER_BYTES + count * dtype.itemsize, "its header")
        return TokenFile(path, dtype, _LLMC_HEADER_BYTES, count)
    return _bare(path, size, start, vocab_size, bare_dtype)


def _bare(path: Path, size: int, start: bytes, vocab_size: int, dtype_name: str | None) -> TokenFile:
    dtype = np.dtype(dtype_name or "uint16").newbyteorder("<")
    if size % dtype.itemsize:
        raise TrainingError(
            f"{path} is truncated: {size:,} bytes are no whole number of {dtype.name} tokens."
        )
    if dtype_name is None:
        advice = 'It has no header that says: set data.dtype to "uint32" or "uint16".'
        if vocab_size > 2**16:
            raise TrainingError(
                f"A vocabulary of {vocab_size:,} needs more than 16 bits for a token of {path}. {advice}"
            )
        halves = np.frombuffer(start, dtype)
        if len(halves) >= 64 and halves[::2].any() and not halves[1::2].any():
            raise TrainingError(
                f"Every second token of {path} is 0, so it seems to have 32 bits for each. {advice}"
            )
    return TokenFile(path, dtype, 0, size // dtype.itemsize)


def _megatron(path: Path, size: int) -> TokenFile:
    """The sequences lie end to end in the .bin, so the index is needed only for the type and as a check."""
    index = path.with_suffix(".idx")
    with index.open("rb") as file:
        header = file.read(_MEGATRON_HEADER.size)
        if len(header) < _MEGATRON_HEADER.size:
            raise TrainingError(f"{index} is truncated: it has only {len(header)} bytes.")
        magic, version, code, sequences, bounds = _MEGATRON_HEADER.unpack(header)
        if (magic, version) != (_MEGATRON_MAGIC, 1) or code not in _MEGATRON_DTYPES:
            raise TrainingError(
                f"{index} has an unknown header: {magic!r}, version {version}, type {code}. Megatron's index of "
                f"whole numbers has {_MEGATRON_MAGIC!r}, version 1, and a type among {sorted(_MEGATRON_DTYPES)}."
            )
        offsets_end = _MEGATRON_HEADER.size + 12 * sequences
        needed = offsets_end + 8 * bounds  # A multimodal index has more after that.
        _check_size(index, min(index.stat().st_size, needed), needed, "its header")
        dtype, end = np.dtype(_MEGATRON_DTYPES[code]), 0
        if sequences:
            file.seek(_MEGATRON_HEADER.size + 4 * (sequences - 1))
            (last_length,) = struct.unpack("<i", file.read(4))
            file.seek(offsets_end - 8)
            end = struct.unpack("<q", file.read(8))[0] + last_length * dtype.itemsize
    _check_size(path, size, end, index.name)
    return TokenFile(path, dtype, 0, size // dtype.itemsize)


def _check_size(path: Path, size: int, promised: int, by: str) -> None:
    if size != promised:
        problem = "truncated" if size < promised else "too long"
        raise TrainingError(f"{path} is {problem}: it has {size:,} bytes, and {by} promises {promised:,}.")
