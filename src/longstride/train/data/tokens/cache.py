"""Tokenises text once, a piece at a time, into a file that later runs find again."""

import hashlib
from collections.abc import Sequence
from io import BufferedWriter
from pathlib import Path

import numpy as np
from filelock import FileLock

from longstride.train.data.corpus import read_in_pieces
from longstride.train.data.tokenizer import Tokenizer
from longstride.train.data.tokens.formats import TokenFile
from longstride.train.errors import TrainingError
from longstride.train.storage import write_atomically, writing

# The tokens are followed by their count, which tells a whole file from one that was cut or copied in part.
_COUNT_BYTES = 8


def tokenised(paths: Sequence[Path], tokenizer: Tokenizer, cache: Path) -> TokenFile:
    """The tokens of all the files, each of which is a document. Other processes wait for the one that works."""
    dtype = np.min_scalar_type(tokenizer.size - 1).newbyteorder("<")
    target = cache / f"{_name_for(paths, tokenizer)}.tokens"

    def write(file: BufferedWriter) -> None:
        end = [] if tokenizer.end_of_document is None else [tokenizer.end_of_document]
        for path in paths:
            # A line's end may share a token with the white space after it, so the cuts are between words.
            for piece in read_in_pieces(path, by_lines=False):
                file.write(tokenizer.encode(piece).astype(dtype).tobytes())
            file.write(np.array(end, dtype).tobytes())
        file.write((file.tell() // dtype.itemsize).to_bytes(_COUNT_BYTES, "little"))

    if not target.exists():
        with writing(cache):
            cache.mkdir(parents=True, exist_ok=True)
            with FileLock(target.with_suffix(".lock")):
                if not target.exists():
                    write_atomically(target, write)
    size = target.stat().st_size - _COUNT_BYTES
    if size < 0 or np.fromfile(target, "<u8", count=1, offset=size).item() * dtype.itemsize != size:
        raise TrainingError(f"{target} is truncated. Delete it, and the text will be tokenised again.")
    return TokenFile(target, dtype, 0, size // dtype.itemsize)


def _name_for(paths: Sequence[Path], tokenizer: Tokenizer) -> str:
    """Hashing the text itself would make the start as slow as the corpus is large."""
    digest = hashlib.sha256(f"{tokenizer.end_of_document},{tokenizer.rules}".encode())
    for path in paths:
        try:
            status = path.stat()
        except OSError as error:
            raise TrainingError(f"Cannot read {path}: {error.strerror}.") from None
        digest.update(ascii((str(path.resolve()), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()[:32]
