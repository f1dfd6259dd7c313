"""A stream of tokens that is mapped from files, and the sequences that it is cut into."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np

from longstride.train.data.fingerprint import spread
from longstride.train.data.text.formats import TokenFile
from longstride.train.data.text.sequences import Sequences
from longstride.train.support.errors import TrainingError

_BLOCK_TOKENS, _BLOCKS_COMPARED = 4096, 1024


class Stream:
    """The tokens of some files, end to end."""

    def __init__(self, files: Sequence[TokenFile], vocab_size: int) -> None:
        self._files, self._vocab_size = [file for file in files if file.length], vocab_size
        self._starts = list(accumulate((file.length for file in self._files), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    @cached_property
    def digest(self) -> str:
        """Tells streams apart, wherever their files lie. It reads a bounded number of tokens from each file.

        Cached text is one file, which states the digest of its tokens. A short stream is read whole. Of a long stream
        this reads each file's start, middle and end, and blocks that are spread evenly over all the tokens.
        """
        if cached := self._files[0].digest:
            return cached.hex()
        blocks = -(-len(self) // _BLOCK_TOKENS)
        starts = [block * _BLOCK_TOKENS for block in spread(blocks, _BLOCKS_COMPARED)]
        digest = hashlib.sha256(f"{len(self)},".encode())
        if len(starts) < blocks:
            for start, end in pairwise(self._starts):
                starts += [start, (start + end) // 2, max(start, end - _BLOCK_TOKENS)]
        for start in starts:
            self.read_into(row := np.empty(min(_BLOCK_TOKENS, len(self) - start), "<i8"), start)
            digest.update(row.tobytes())
        return digest.hexdigest()

    def read_into(self, row: np.ndarray, start: int) -> None:
        """Fill a `row` of int64 with the tokens from `start` on, which may lie in several files."""
        while len(row):
            number = bisect_right(self._starts, start) - 1
            file, place = self._files[number], start - self._starts[number]
            part = row[: file.length - place]
            part[:] = file.read(place, len(part))
            unsigned = part.view(np.uint64)  # A negative token becomes a very large token.
            if unsigned.max() >= self._vocab_size:
                first = int((unsigned >= self._vocab_size).argmax())
                raise TrainingError(
                    f"{file.path} has the token {part[first]:,} at position {place + first:,}, which is outside the "
                    f"vocabulary of {self._vocab_size:,}. Check data.vocab_size and data.dtype, and that the file "
                    "is whole."
                )
            row, start = row[len(part) :], start + len(part)


@dataclass(frozen=True, kw_only=True)
class Windows(Sequences):
    """The sequences of a stream, from its `first` sequence on.

    Each sequence starts at the last target of the sequence before it, so no token is a target twice.
    """

    stream: Stream
    first: int = 0
    repeats_after: int | None = None
    """If it is set, only so many of the sequences differ, and the rest repeat them."""

    def read_into(self, row: np.ndarray, index: int) -> None:
        self.stream.read_into(row, (self.first + index % (self.repeats_after or self.count)) * self.length)

    def without_last(self, count: int) -> tuple[Self, Self]:
        kept = self.count - count
        return replace(self, count=kept), replace(self, first=self.first + kept, count=count)

    def repeated(self, count: int) -> Self:
        return replace(self, count=count, repeats_after=len(self))

    def fingerprint_parts(self, most: int) -> Iterator[Any]:
        yield self.first
        yield self.sample(most)

    def digest_parts(self) -> Iterator[Any]:
        yield self.length, self.first, self.count, self.stream.digest
