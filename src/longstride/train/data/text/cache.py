"""Tokenises text once, into a file that later runs find again. The file holds the tokens and then a trailer."""

import hashlib
import shutil
import struct
from functools import partial
from io import BufferedWriter
from pathlib import Path

import numpy as np
from filelock import FileLock

from longstride.train.data.text.documents import Encoder
from longstride.train.data.text.formats import TokenFile
from longstride.train.data.text.pieces import Pieces
from longstride.train.support.errors import TrainingError
from longstride.train.support.storage import write_atomically, writing

# The SHA-256 of the tokens, and their count. The count tells a whole file from a file that was copied in part.
_TRAILER = struct.Struct("<32sQ")
# Raise this whenever the same text and tokenizer come to give another file, or other pieces.
_VERSION = 5
_BYTES_COPIED_AT_ONCE = 1 << 18


def tokenised(paths: list[Path], encoder: Encoder, cache: Path) -> TokenFile:
    """Return the tokens of the files. Processes that call this together share the work."""
    name, sizes = _name_and_sizes(paths, f"{_VERSION},{encoder.settings}")
    target, itemsize = cache / f"{name}.tokens", encoder.dtype.itemsize
    if not target.exists():
        pieces = Pieces(sizes, encoder, target)
        with writing(cache):
            cache.mkdir(parents=True, exist_ok=True)
            pieces.make()
            with FileLock(target.with_suffix(".lock")):
                if not target.exists():
                    write_atomically(target, partial(_join, pieces.files(), itemsize))
        shutil.rmtree(pieces.folder, ignore_errors=True)
    tokens_end = target.stat().st_size - _TRAILER.size
    trailer = np.fromfile(target, "u1", offset=max(tokens_end, 0)).tobytes()
    digest, count = _TRAILER.unpack(trailer.ljust(_TRAILER.size))
    if count * itemsize != tokens_end:
        raise TrainingError(f"{target} is truncated. Delete it, and the text will be tokenised again.")
    return TokenFile(target, encoder.dtype, 0, count, digest)


def _join(pieces: list[Path], itemsize: int, file: BufferedWriter) -> None:
    digest = hashlib.sha256()
    for path in pieces:
        with path.open("rb") as piece:
            while block := piece.read(_BYTES_COPIED_AT_ONCE):
                digest.update(block)
                file.write(block)
    file.write(_TRAILER.pack(digest.digest(), file.tell() // itemsize))


def _name_and_sizes(paths: list[Path], settings: str) -> tuple[str, dict[Path, int]]:
    """The name depends on the files' sizes and times. Hashing a large corpus would make every start slow."""
    digest, sizes = hashlib.sha256(settings.encode(errors="backslashreplace")), {}
    for path in paths:
        try:
            status = path.stat()
        except OSError as error:
            raise TrainingError(f"Cannot read {path}: {error.strerror}.") from None
        # Copying and unpacking may set a file's time of modification, but not the time at which its inode changed.
        times, sizes[path] = (status.st_mtime_ns, status.st_ctime_ns), status.st_size
        digest.update(ascii((str(path.resolve()), status.st_size, times)).encode())
    return digest.hexdigest()[:32], sizes
