"""Fetches the examples of micro-batches as tensors, in this process or in a DataLoader's workers."""

import pickle
import sys
from collections.abc import Callable, Generator, Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset

from longstride import _torch
from longstride.train.data.base import Examples, without_subsets
from longstride.train.data.batches import MicroBatch, MicroBatchSpec
from longstride.train.data.order import derive_seed, epoch_generator
from longstride.train.data.padding import Padding, collate
from longstride.train.data.text.sequences import Sequences
from longstride.train.data.vision.byte_images import ByteImages
from longstride.train.support import gloo, signals
from longstride.train.support.devices import on_host, upload
from longstride.train.support.errors import TrainingError
from longstride.train.support.seeding import seed_host
from longstride.train.support.trees import map_tensors


class InMemory:
    """A data set that is whole tensors, from which a batch is gathered at once."""

    def __init__(self, source: TensorDataset | ByteImages, subsets: list[Any]) -> None:
        self.source = source
        self._rows = np.arange(len(source))  # Each example's index in `source`, which may hold others too.
        for indices in reversed(subsets):
            self._rows = self._rows[np.asarray(indices, dtype=np.int64)]
        self._choices: dict[tuple[int, int], np.ndarray] = {}

    @classmethod
    def of(cls, examples: Examples) -> "InMemory | None":
        """Return None for any other class of data set. A subclass may change its examples as it hands them out."""
        source, subsets = without_subsets(examples)
        return cls(source, subsets) if type(source) in (TensorDataset, ByteImages) else None

    def move(self, copy: Callable[[Tensor], Tensor]) -> None:
        """From now on, gather from copies of the tensors."""
        if isinstance(self.source, ByteImages):
            self.source = map_tensors(copy, self.source)
        else:
            self.source = TensorDataset(*map(copy, self.source.tensors))

    def gather(self, indices: np.ndarray, seed: int, epoch: int) -> tuple[Tensor, ...]:
        """Make a batch on the device where the tensors are. Nothing here waits for that device."""
        source, rows = self.source, self._rows[indices]
        device = source.tensors[0].device
        if isinstance(source, TensorDataset):
            return source[upload(rows, device)]
        if source.augment and (seed, epoch) not in self._choices:
            # The augmentation is drawn for the whole epoch, so that it does not depend on an example's batch.
            generator = epoch_generator("augment", seed, epoch)
            self._choices = {(seed, epoch): source.draw(generator, len(self._rows))}
        choices: Any = self._choices[seed, epoch][:, indices] if source.augment else []
        uploaded = upload(np.stack([rows, *choices]), device)
        return source.batch(uploaded[0], uploaded[1:])


class Fetcher(Dataset[MicroBatch | TrainingError]):
    """Fetches one micro-batch at a time. The augmentation of each example has a seed of its own."""

    def __init__(self, examples: Examples, seed: int, padding: Padding | None = None) -> None:
        self.examples, self.seed, self.in_memory = examples, seed, InMemory.of(examples)
        self._collate = collate if padding is None else padding.collate

    def __getitem__(self, spec: MicroBatchSpec) -> MicroBatch | TrainingError:
        try:
            return self.fetch(spec)
        except TrainingError as error:
            return error  # If a worker raised it, its message would be wrapped in a traceback.

    def fetch(self, spec: MicroBatchSpec) -> MicroBatch:
        # An empty padding batch still needs the right shapes, so it is cut from one example.
        indices = spec.indices if len(spec.indices) else np.zeros(1, dtype=np.int64)
        with on_host():
            if self.in_memory is not None:
                pair = self.in_memory.gather(indices, self.seed, spec.epoch)
            elif isinstance(self.examples, Sequences):
                pair = self.examples.gather(indices)
            else:
                pair = self._collate([self._example(index, spec.epoch) for index in indices.tolist()])
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TrainingError("Each example of a data set must be a pair: (input, target).")
        if len(spec.indices) == 0:
            pair = map_tensors(lambda tensor: tensor[:0], pair)
        return MicroBatch(pair[0], pair[1], spec)

    def _example(self, index: int, epoch: int) -> Any:
        seed_host(derive_seed("example", self.seed, epoch, index))
        try:
            return self.examples[index]
        except StopIteration as error:  # The loader would take it for the end of the data.
            raise RuntimeError(f"The data set raised StopIteration for example {index}.") from error


def load(
    fetcher: Fetcher, specs: Iterable[MicroBatchSpec], *, workers: int, pin_memory: bool
) -> Generator[MicroBatch, None, None]:
    """Fetch micro-batches in order. One DataLoader serves all epochs, so its workers never pause between them."""
    loader = DataLoader(
        fetcher,
        batch_size=None,
        sampler=specs,
        collate_fn=_Pickled if workers else lambda fetched: fetched,
        num_workers=workers,
        pin_memory=pin_memory,
        # Schedulers signal a whole process group, and the rank needs its data to finish the update and save.
        worker_init_fn=_ignore_stop_signals,
        # A spawned rank would spawn its workers too, and each would import torch again.
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
    )
    if workers and torch.distributed.is_available() and torch.distributed.is_initialized():
        gloo.wait_until_idle()
    with on_host(), signals.held_back_from_children():
        iterator = iter(loader)
    try:
        for fetched in iterator:
            if isinstance(fetched, TrainingError):
                raise fetched
            yield fetched
    finally:
        _torch.stop_loader(iterator)


def _ignore_stop_signals(worker: int) -> None:
    signals.ignore_stop_signals()


class _Pickled:
    """Pickles a worker's result at once, and unpickles as that result.

    Pickling fails if shared memory is full. The queue's own thread would then drop the result, and the loader
    would wait for it for ever.
    """

    def __init__(self, fetched: Any) -> None:
        self.raw = bytes(ForkingPickler.dumps(fetched))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.raw,)
