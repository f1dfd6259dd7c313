"""The token files of nanoGPT, llm.c, Megatron, datatrove and OLMo. Opening a file reads a few kilobytes."""

import mmap
import re
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from longstride.train.data.base import Misread
from longstride.train.data.text import other_formats
from longstride.train.support.errors import TrainingError

# llm.c's header is 256 int32: a magic number, a version, the count of tokens, and zeros.
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
# Megatron's index has this header, an int32 length and an int64 offset for each sequence, and an int64 for each
# document.
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_NO_MASKS = "The trainer cannot apply such a mask. To train on all the tokens, move that file away."
_BYTES_INSPECTED = 4096
_PLACES_INSPECTED = 4
_DTYPE_OF_WIDTH = {8: "int64", 4: "uint32", 2: "uint16"}


class TokenFile(NamedTuple):
    """`length` tokens, from the byte `offset` of a file on. A cached file also states the `digest` of its tokens."""

    path: Path
    dtype: np.dtype
    offset: int
    length: int
    digest: bytes = b""

    def read(self, start: int, count: int) -> np.ndarray:
        """Map only these tokens, so that what has been read does not pile up in the process's memory."""
        # A map must start at the start of a page. `np.memmap` would see to that, but takes twice as long.
        page, skipped = divmod(self.offset + start * self.dtype.itemsize, mmap.ALLOCATIONGRANULARITY)
        size, offset = skipped + count * self.dtype.itemsize, page * mmap.ALLOCATIONGRANULARITY
        try:
            with open(self.path, "rb", buffering=0) as file:
                mapped = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=offset)
            return np.frombuffer(mapped, self.dtype, count, skipped)
        except (OSError, ValueError) as error:
            raise TrainingError(
                f"Cannot read {self.path}, which has changed since the run began: {error}."
            ) from None


def open_tokens(path: Path, vocab_size: int, bare_dtype: str | None) -> TokenFile:
    """`bare_dtype` is for a file with neither a header nor an index. By default its tokens have 16 bits."""
    try:
        size = path.stat().st_size
        if path.with_suffix(".idx").is_file():
            return _megatron(path, size)
        start = np.fromfile(path, "u1", _BYTES_INSPECTED).tobytes()
        if path.suffix.lower() == ".ds" and (indexed := _datatrove(path, size)):
            return indexed
        if path.suffix.lower() == ".npy" and start.startswith(np.lib.format.MAGIC_PREFIX):
            return _numpy(path)
    except OSError as error:
        raise TrainingError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    if other := other_formats.by_header(start):
        raise Misread(f"{path} has an unknown header, which looks like that of {other}. It must hold tokens.")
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
    _check_is_not_text(path, start, bare_dtype)
    if path.suffix.lower() == ".npy" and set(_sample(path, size)) in ({1}, {0, 1}):
        raise Misread(f"{path} holds a mask of labels, and not tokens. {_NO_MASKS}")
    if path.suffix.lower() in (".ds", ".npy") and vocab_size > 2**16:  # Both writers then take 32 bits.
        bare_dtype = bare_dtype or "uint32"
    return _bare(path, size, vocab_size, bare_dtype)


def _datatrove(path: Path, size: int) -> TokenFile | None:
    """The index has the end of each document, in tokens, as a uint64. Return None if there is no index."""
    index, mask = Path(f"{path}.index"), Path(f"{path}.loss")
    if mask.exists():
        raise Misread(f"{mask} says which tokens of {path.name} count in the loss. {_NO_MASKS}")
    if not index.is_file() or (index_size := index.stat().st_size) < 8:
        return None
    count = np.fromfile(index, "<u8", 1, offset=index_size - 8).item()
    # Half of a file of 32-bit tokens has the size of a whole file of 16-bit tokens, but not its values.
    width = 4 if size > 2 * count or _width_seen(_sample(path, size), 2**16, 2) == 4 else 2
    _check_size(path, size, width * count, index.name)
    return TokenFile(path, np.dtype(f"<u{width}"), 0, count)


def _numpy(path: Path) -> TokenFile:
    """A file of `numpy.save`. OLMo's `.npy` files are bare, and do not come here."""
    try:
        array = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise TrainingError(f"{path} is truncated, or is no array of numbers: {error}.") from None
    if array.dtype.kind not in "iu" or array.ndim != 1:
        raise Misread(
            f"{path} holds {array.dtype} of the shape {array.shape}. Tokens are one row of whole numbers."
        )
    return TokenFile(path, array.dtype, array.offset, array.size)


def _sample(path: Path, size: int) -> bytes:
    """Read a few blocks, from the start to the end of a file. Each has whole tokens, whatever their width."""
    places = np.linspace(0, max(0, size - _BYTES_INSPECTED), _PLACES_INSPECTED, dtype=np.int64) // 8 * 8
    return b"".join(np.fromfile(path, "u8", _BYTES_INSPECTED // 8, offset=at).tobytes() for at in set(places))


def _check_is_not_text(path: Path, start: bytes, dtype_name: str | None) -> None:
    """Pairs of letters would pass for 16-bit tokens. Plain text is accepted only as 8-bit tokens."""
    text = start.decode("utf-8-sig", errors="replace")
    if other_formats.is_json(text):
        raise Misread(f"{path} is JSON or JSON Lines. It must hold tokens.")
    is_printable = not re.search(r"[\0-\x08\x0e-\x1f\ufffd]", text[:-1])  # The last character may be cut.
    if is_printable and len(set(text)) >= 8 and len(text) >= 64 and dtype_name != "uint8":
        raise Misread(f'{path} holds text, and not tokens. To train on plain text, set data.name = "text".')


def _bare(path: Path, size: int, vocab_size: int, dtype_name: str | None) -> TokenFile:
    dtype = np.dtype(dtype_name or "uint16").newbyteorder("<")
    width = _width_seen(_sample(path, size), vocab_size, dtype.itemsize)
    too_narrow = (
        f"A vocabulary of {vocab_size:,} needs more than 16 bits for a token. " if vocab_size > 2**16 else ""
    )
    if width is not None and width != dtype.itemsize:
        stated = f"data.dtype is {dtype_name!r}" if dtype_name else "has no header that says so"
        raise Misread(
            f"{'' if dtype_name else too_narrow}{path} seems to have {8 * width} bits for each token, but {stated}. "
            f'Set data.dtype = "{_DTYPE_OF_WIDTH[width]}". Files with no header must all have the same width.'
        )
    if dtype_name is None and too_narrow:
        raise TrainingError(
            f"{too_narrow}But {path} does not seem to have more. Check data.vocab_size, or set data.dtype to the "
            "type that the file was written with."
        )
    if size % dtype.itemsize:
        raise TrainingError(
            f"{path} is truncated: {size:,} bytes are no whole number of {dtype.name} tokens."
        )
    return TokenFile(path, dtype, 0, size // dtype.itemsize)


def _width_seen(sample: bytes, vocab_size: int, stated: int) -> int | None:
    """Return the number of bytes in a token, if the sample shows it.

    Reading too few bytes for each token gives valid tokens, with zeros between them. Reading too many gives
    numbers far outside the vocabulary.
    """
    # The limits allow for a vocab_size that is too small. The first token beyond vocab_size will show that mistake.
    limits = {8: 2**31, 4: 2**16 if vocab_size < 2**16 else max(vocab_size, 2**18), 2: 256}
    if stated > 1:  # Two 8-bit tokens may make a valid 16-bit token.
        limits[2] = max(vocab_size, 256)
    for width, limit in limits.items():
        values = np.frombuffer(sample, f"<u{width}")
        values = values[values != 0]
        if len(values) >= 4 and (values < limit).mean() > 0.9:
            return width
    return None


def _megatron(path: Path, size: int) -> TokenFile:
    """The sequences lie end to end in the .bin, so the index is needed only for the type and as a check."""
    index = path.with_suffix(".idx")
    header = np.fromfile(index, "u1", _MEGATRON_HEADER.size).tobytes()
    if len(header) < _MEGATRON_HEADER.size:
        raise TrainingError(f"{index} is truncated: it has only {len(header)} bytes.")
    magic, version, code, sequences, bounds = _MEGATRON_HEADER.unpack(header)
    if (magic, version) != (_MEGATRON_MAGIC, 1) or code not in _MEGATRON_DTYPES:
        raise TrainingError(
            f"{index} has an unknown header: {magic!r}, version {version}, type {code}. Megatron's index of "
            f"whole numbers has {_MEGATRON_MAGIC!r}, version 1, and a type among {sorted(_MEGATRON_DTYPES)}."
        )
    lengths_end, offsets_end = len(header) + 4 * sequences, len(header) + 12 * sequences
    needed = offsets_end + 8 * bounds
    # A multimodal index has one more byte for each sequence, which gives the sequence's mode.
    if sequences and index.stat().st_size == needed + sequences:
        raise Misread(f"{index} is a multimodal index, so not all of {path.name} is the tokens of text.")
    _check_size(index, index.stat().st_size, needed, "its header")
    dtype, end = np.dtype(_MEGATRON_DTYPES[code]), 0
    if sequences:
        last_length = np.fromfile(index, "<i4", 1, offset=lengths_end - 4).item()
        end = np.fromfile(index, "<i8", 1, offset=offsets_end - 8).item() + last_length * dtype.itemsize
    _check_size(path, size, end, index.name)
    return TokenFile(path, dtype, 0, size // dtype.itemsize)


def _check_size(path: Path, size: int, promised: int, by: str) -> None:
    if size != promised:
        problem = "truncated" if size < promised else "too long"
        raise TrainingError(f"{path} is {problem}: it has {size:,} bytes, and {by} promises {promised:,}.")
