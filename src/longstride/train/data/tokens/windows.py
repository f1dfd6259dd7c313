"""A stream of tokens, cut into sequences whose targets are the next tokens."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longstride.train.data.fingerprint import spread
from longstride.train.data.tokens.formats import TokenFile
from longstride.train.errors import TrainingError


class Stream:
    """The tokens of some files, end to end."""

    def __init__(self, files: Sequence[TokenFile], vocab_size: int) -> None:
        self._files, self._vocab_size = [file for file in files if file.length], vocab_size
        self._starts = list(accumulate((file.length for file in self._files), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def read_into(self, row: np.ndarray, start: int) -> None:
        while len(row):
            number = bisect_right(self._starts, start) - 1
            file, place = self._files[number], start - self._starts[number]
            part = row[: file.length - place]
            part[:] = file.read(place, len(part))
            if (outside := (part < 0) | (part >= self._vocab_size)).any():
                first = int(outside.argmax())
                raise TrainingError(
                    f"{file.path} has the token {part[first]:,} at position {place + first:,}, which is outside the "
                    f"vocabulary of {self._vocab_size:,}. Check data.vocab_size, and that the file is whole."
                )
            row, start = row[len(part) :], start + len(part)


@dataclass(frozen=True)
class Windows:
    """`count` sequences from the `first` on. Each starts at the last target of the one before it.

    So every token is a target once, but for the very first, and the last few that fill no sequence.
    """

    stream: Stream
    length: int
    first: int
    count: int
    most_evaluated: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        inputs, targets = self.gather(np.array([range(self.count)[index]]))
        return inputs[0], targets[0]

    def gather(self, indices: np.ndarray) -> tuple[Tensor, Tensor]:
        rows = np.empty((len(indices), self.length + 1), np.int64)
        for row, index in zip(rows, indices.tolist(), strict=True):
            self.stream.read_into(row, (self.first + index) * self.length)
        return torch.from_numpy(rows[:, :-1].copy()), torch.from_numpy(rows[:, 1:].copy())

    def without_last(self, count: int) -> tuple["Windows", "Windows"]:
        """The rest, and those."""
        kept = self.count - count
        return replace(self, count=kept), replace(self, first=self.first + kept, count=count)

    def evaluated(self) -> "Windows":
        return replace(self, count=min(self.count, self.most_evaluated))

    def _contents(self, most: int) -> Iterator[Any]:
        yield self.first
        yield self.gather(np.array(spread(self.count, most)))
