"""`data.sources`: the sequences of several corpora, drawn by their weights.

Number the sequences that a run trains on. The source of each number follows from the weights alone, and so does how
many sequences that source has given before. Each source goes through its own shuffled epochs. Nothing is stored, so
the order is the same on any number of ranks and after a resume. Checkpoints depend on it, so it must never change.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np

from longstride.train.data.order import Shuffle, derive_seed
from longstride.train.data.text.sequences import Sequences
from longstride.train.data.text.windows import Windows
from longstride.train.support.errors import TrainingError


class Part(NamedTuple):
    """A source that is trained on. The `share`s of a mixture add up to 1."""

    name: str
    share: Fraction
    windows: Windows


def deal(shares: Sequence[Fraction], numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each number of a run's sequences, return its source and how many earlier sequences that source has had.

    The sources are split into two halves. The first half gets a sequence whenever its share of the sequences so far,
    rounded down, has grown. Each half divides its own sequences in the same way. In any stretch, a source's count is
    therefore off by less than one sequence for each halving.
    """
    sources, turns = np.zeros(len(numbers), np.int64), numbers.astype(np.int64)
    if (half := len(shares) // 2) == 0:
        return sources, turns
    share, exact = sum(shares[:half]) / sum(shares, Fraction()), numbers.astype(object)
    before, after = (each * share.numerator // share.denominator for each in (exact, exact + 1))
    is_first = after > before
    sources[is_first], turns[is_first] = deal(shares[:half], before[is_first])
    later, turns[~is_first] = deal(shares[half:], (exact - before)[~is_first])
    sources[~is_first] = half + later
    return sources, turns


@dataclass(frozen=True, kw_only=True)
class Mixture(Sequences):
    """An epoch has as many sequences as all the parts together.

    An index counts through the parts, and then through them again for each further epoch of a part. A sequence that
    comes again thus has another index, and other random masks. If `is_limited`, an index is dealt to a part instead,
    so that the first sequences have the parts' shares.
    """

    parts: tuple[Part, ...]

    @classmethod
    def of(cls, parts: Sequence[Part]) -> "Mixture":
        first, count = parts[0].windows, sum(part.windows.count for part in parts)
        shared = {key: getattr(first, key) for key in ("length", "most_evaluated", "end_token")}
        return cls(parts=tuple(parts), count=count, **shared)

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate((part.windows.count for part in self.parts), initial=0))

    def order(self, seed: int, epoch: int, count: int) -> "_Epoch":
        return _Epoch(self, seed, range(epoch * count, (epoch + 1) * count))

    def indices_at(self, seed: int, numbers: np.ndarray) -> np.ndarray:
        """The indices of the run's sequences with these numbers."""
        sources, turns = deal([part.share for part in self.parts], numbers)
        indices = np.empty(len(numbers), np.int64)
        for source, (name, _, windows) in enumerate(self.parts):
            epochs, places = np.divmod(turns, windows.count)
            for epoch in np.unique(epochs[sources == source]).tolist():
                chosen = (sources == source) & (epochs == epoch)
                shuffle = Shuffle(derive_seed("source", seed, name), epoch, windows.count)
                indices[chosen] = epoch * self._starts[-1] + self._starts[source] + shuffle.at(places[chosen])
        return indices

    def describe_epochs(self, sequences: int) -> str:
        """Say how often each source is gone through, in a run of so many sequences."""
        shares = (
            f"{name} {float(share):.1%} ({float(share * sequences / windows.count):.3g} epochs)"
            for name, share, windows in self.parts
        )
        return f"The mixture: {', '.join(shares)}."

    def checked(self, index: int) -> int:
        return super().checked(index) if self.is_limited or index < 0 else index

    def read_into(self, row: np.ndarray, index: int) -> None:
        if self.is_limited:
            source, place = map(np.ndarray.item, deal([part.share for part in self.parts], np.array([index])))
        else:
            index %= self._starts[-1]
            source = bisect_right(self._starts, index) - 1
            place = index - self._starts[source]
        self.parts[source].windows.read_into(row, place)

    def without_last(self, count: int) -> tuple[Self, Self]:
        """Each part gives up the same share of its sequences."""
        kept, held_out = [], []
        for part in self.parts:
            if (own := max(1, round(count * part.windows.count / self.count))) >= part.windows.count:
                raise TrainingError(f"data.validation leaves nothing of the source {part.name} to train on.")
            start, end = part.windows.without_last(own)
            kept.append(part._replace(windows=start))
            held_out.append(part._replace(windows=end))
        return self.of(kept), self.of(held_out)  # type: ignore[return-value]

    def repeated(self, count: int) -> Self:
        return replace(self, count=count)

    def digest_parts(self) -> Iterator[Any]:
        for name, share, windows in self.parts:
            yield name, str(share), windows.digest_parts()

    def fingerprint_parts(self, most: int) -> Iterator[Any]:
        yield self.sample(most)


@dataclass(frozen=True)
class _Epoch:
    """The order of an epoch, whose sequences have these `numbers` in the run."""

    mixture: Mixture
    seed: int
    numbers: range

    def __getitem__(self, places: slice) -> np.ndarray:
        return self.mixture.indices_at(self.seed, np.array(self.numbers[places], np.int64))
