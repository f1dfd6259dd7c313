"""Splits each global batch into micro-batches, and shares those out among the ranks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from longstride.train.data.order import epoch_order
from longstride.train.recipe.timeline import Timeline

Order = Callable[[int, int, int], Any]
"""Takes the seed, the epoch and the size of an epoch. A slice of its result has the indices of a batch's examples."""


class MicroBatchSpec(NamedTuple):
    """Says which examples one rank gets in one forward pass, before they are fetched."""

    indices: np.ndarray
    epoch: int
    examples: int
    """How many of `indices` count. In a padding batch none do: it only keeps its rank in step with the others."""
    batch_size: int
    """The size of the global batch."""
    position: int
    """Where in the global batch this micro-batch starts."""
    first: bool
    last: bool
    """Whether the pass is the first, and the last, of its global batch."""
    pass_size: int
    """The number of examples in this pass on all the ranks together."""
    partners: int = 0
    """How many of `indices`, at their end, are only there to be mixed into the others."""


class MicroBatch(NamedTuple):
    inputs: Any
    targets: Any
    spec: MicroBatchSpec


@dataclass(frozen=True)
class Splitter:
    """Cuts a global batch into micro-batches of nearly equal size. Every rank gets the same number of them."""

    rank: int
    world_size: int
    micro_batch_size: int
    empty_padding: bool = False
    """Whether a padding batch has no examples. Synchronised batch norm would count them in its statistics."""

    def passes(self, batch_size: int) -> int:
        return math.ceil(batch_size / (self.world_size * self.micro_batch_size))

    def divides(self, batch_size: int) -> bool:
        """Whether a batch of this size has several micro-batches, on one rank or on several."""
        return self.world_size > 1 or self.micro_batch_size < batch_size

    def split(self, batch: np.ndarray, epoch: int) -> Iterator[MicroBatchSpec]:
        passes = self.passes(len(batch))
        # The first `larger` micro-batches have one example more than `size`.
        size, larger = divmod(len(batch), passes * self.world_size)
        # A padding batch has two examples, because batch norm refuses a single example.
        padding = [] if self.empty_padding else [0, 0]
        for turn in range(passes):
            number = turn * self.world_size + self.rank
            start, length = number * size + min(number, larger), size + (number < larger)
            indices = batch[start : start + length] if length else batch[padding]
            pass_size = size * self.world_size + min(max(larger - turn * self.world_size, 0), self.world_size)
            is_first, is_last = turn == 0, turn == passes - 1
            yield MicroBatchSpec(indices, epoch, length, len(batch), start, is_first, is_last, pass_size)


def training_specs(
    splitter: Splitter, timeline: Timeline, seed: int, steps: range, order_of: Order = epoch_order
) -> Iterator[MicroBatchSpec]:
    """Yield this rank's micro-batches for the given updates."""
    for epoch, places in groupby(map(timeline.place, steps), key=lambda place: place.epoch):
        order = order_of(seed, epoch, timeline.count_examples())
        for _, start, size in places:
            yield from splitter.split(order[start : start + size], epoch)
