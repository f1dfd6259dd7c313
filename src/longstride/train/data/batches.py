"""The order of the data, its split over ranks and micro-batches, and the seeds that go with it.

All of these are functions of the recipe's seed and the update's number. That is why a run gives the
same batches at any world size, and why resuming needs no saved generator.
"""

import hashlib
import math
import pickle
import signal
import sys
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from longstride import _gloo, _signals, _torch
from longstride.train.data import Examples
from longstride.train.errors import TrainingError
from longstride.train.host import on_host, seed_host
from longstride.train.recipe.units import Timeline


class Piece(NamedTuple):
    """One rank's part of one forward pass."""

    indices: np.ndarray
    epoch: int
    examples: int
    """How many of `indices` count: all, or none in a filler, which only keeps a rank in step."""
    batch_size: int
    """The size of the global batch that this is a part of."""
    position: int
    """Where in that batch it starts."""
    last: bool


class MicroBatch(NamedTuple):
    inputs: Any
    targets: Any
    piece: Piece


@dataclass(frozen=True)
class Splitter:
    """Cuts a global batch into near-equal pieces, the same number for every rank."""

    rank: int
    world_size: int
    micro_batch_size: int
    empty_fillers: bool = False
    """Synchronised batch norm would count a filler's examples, so there it has none."""

    def passes(self, batch_size: int) -> int:
        return math.ceil(batch_size / (self.world_size * self.micro_batch_size))

    def split(self, batch: np.ndarray, epoch: int) -> Iterator[Piece]:
        passes = self.passes(len(batch))
        size, larger = divmod(len(batch), passes * self.world_size)
        for turn in range(passes):
            number = turn * self.world_size + self.rank
            start, length = number * size + min(number, larger), size + (number < larger)
            # Two examples, because batch norm refuses one.
            filler = batch[[] if self.empty_fillers else [0, 0]]
            indices = batch[start : start + length] if length else filler
            yield Piece(indices, epoch, length, len(batch), start, last=turn == passes - 1)


def training_pieces(splitter: Splitter, timeline: Timeline, seed: int, steps: range) -> Iterator[Piece]:
    """Yield this rank's pieces for the given updates."""
    for epoch, places in groupby(map(timeline.place, steps), key=lambda place: place.epoch):
        # numpy promises that RandomState's stream never changes, so old checkpoints keep their order.
        order = np.random.RandomState([seed, epoch]).permutation(timeline.count_examples())
        for _, start, size in places:
            yield from splitter.split(order[start : start + size], epoch)


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little")


class Fetcher(Dataset[MicroBatch | TrainingError]):
    """Turns a piece into tensors. Each example's augmentation has a seed of its own."""

    def __init__(self, examples: Examples, seed: int) -> None:
        self.examples, self.seed = examples, seed

    def __getitem__(self, piece: Piece) -> MicroBatch | TrainingError:
        try:
            return self.fetch(piece)
        except TrainingError as error:
            return error  # Raised in a worker, it would be wrapped in that worker's traceback.

    def fetch(self, piece: Piece) -> MicroBatch:
        with on_host():
            if type(self.examples) is TensorDataset:
                pair = self.examples[torch.from_numpy(piece.indices)]
            else:
                pair = default_collate([self._example(i, piece.epoch) for i in piece.indices.tolist() or [0]])
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TrainingError("Each example of a data set must be a pair: (input, target).")
        if len(piece.indices) == 0:
            pair = map_tensors(lambda tensor: tensor[:0], pair)
        return MicroBatch(pair[0], pair[1], piece)

    def _example(self, index: int, epoch: int) -> Any:
        seed_host(derive_seed("example", self.seed, epoch, index))
        try:
            return self.examples[index]
        except StopIteration as error:  # The loader would take it for the end of the data.
            raise RuntimeError(f"The data set raised StopIteration for example {index}.") from error


def load(
    examples: Examples, pieces: Iterable[Piece], *, seed: int, workers: int, pin_memory: bool
) -> Generator[MicroBatch, None, None]:
    """Fetch pieces in order. One loader serves all epochs, so workers never pause between them."""
    loader = DataLoader(
        Fetcher(examples, seed),
        batch_size=None,
        sampler=pieces,
        collate_fn=_Pickled if workers else _unchanged,
        num_workers=workers,
        pin_memory=pin_memory,
        worker_init_fn=_ignore_stop_signals,
        # A spawned rank would spawn its workers too, and each would import torch again.
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
    )
    if workers and torch.distributed.is_available() and torch.distributed.is_initialized():
        _gloo.settle()
    with on_host(), _signals.held_back_from_children():
        iterator = iter(loader)
    try:
        for fetched in iterator:
            if isinstance(fetched, TrainingError):
                raise fetched
            yield fetched
    finally:
        _torch.stop_loader(iterator)


def map_tensors(function: Any, value: Any) -> Any:
    """Apply `function` to each tensor in nested lists, tuples and dicts."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _unchanged(fetched: Any) -> Any:
    return fetched


class _Pickled:
    """Pickles a worker's result at once, and unpickles as that result.

    Left to the queue's own thread, a result that cannot be sent, as when shared memory is full, would be
    dropped, and the loader would wait for it for ever.
    """

    def __init__(self, fetched: Any) -> None:
        self.raw = bytes(ForkingPickler.dumps(fetched))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.raw,)


def _ignore_stop_signals(worker: int) -> None:
    # Schedulers signal a whole process group, and the rank needs its data to finish the update and save.
    for number in _signals.STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
