"""What the sequences of one corpus and of a mixture have in common: how their tokens become examples."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from longstride.train.data.base import IGNORED
from longstride.train.data.fingerprint import spread
from longstride.train.support.trees import map_tensors


@dataclass(frozen=True, kw_only=True)
class Sequences(ABC):
    """`count` sequences of `length` tokens. As examples, their targets are the next tokens."""

    length: int
    count: int
    most_evaluated: int
    is_limited: bool = False
    """Whether only the first `most_evaluated` sequences are offered."""
    end_token: int | None = None
    """If it is set, the documents that end with this token are kept apart."""

    def __len__(self) -> int:
        return min(self.count, self.most_evaluated) if self.is_limited else self.count

    def __getitem__(self, index: int) -> tuple[Any, Tensor]:
        return map_tensors(lambda batch: batch[0], self.gather(np.array([self.checked(index)])))

    def checked(self, index: int) -> int:
        """Count a negative index from the end, and raise an `IndexError` for an index that stands for no sequence."""
        return range(len(self))[index]

    def gather(self, indices: np.ndarray) -> tuple[Any, Tensor]:
        rows = np.empty((len(indices), self.length + 1), np.int64)
        for row, index in zip(rows, indices.tolist(), strict=True):
            self.read_into(row, index)
        inputs, targets = torch.from_numpy(rows[:, :-1].copy()), torch.from_numpy(rows[:, 1:].copy())
        return (inputs, targets) if self.end_token is None else _apart(inputs, targets, self.end_token)

    def evaluated(self) -> Self:
        return replace(self, is_limited=True)

    def sample(self, most: int) -> tuple[Any, Tensor]:
        return self.gather(np.array(spread(len(self), most)))

    @abstractmethod
    def read_into(self, row: np.ndarray, index: int) -> None:
        """Fill `row` with the tokens from the start of a sequence on."""

    @abstractmethod
    def without_last(self, count: int) -> tuple[Self, Self]:
        """Split off about `count` sequences from the end, and return (kept, held out)."""

    @abstractmethod
    def repeated(self, count: int) -> Self:
        """Lengthen an epoch to `count` sequences."""

    @abstractmethod
    def digest_parts(self) -> Iterator[Any]: ...

    @abstractmethod
    def fingerprint_parts(self, most: int) -> Iterator[Any]: ...


def _apart(tokens: Tensor, targets: Tensor, end_token: int) -> tuple[dict[str, Tensor], Tensor]:
    """Mark the documents as transformers does for packed sequences.

    Each document's positions count from 0. Its first token is no target, since nothing of that document comes before.
    """
    is_end, places = tokens == end_token, torch.arange(tokens.shape[1], device="cpu")
    follows_end = torch.cat([is_end[:, :1], is_end[:, :-1]], 1)
    starts = (follows_end * places).cummax(1).values
    return {"input_ids": tokens, "position_ids": places - starts}, targets.masked_fill(is_end, IGNORED)
