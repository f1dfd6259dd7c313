"""Gets this rank's micro-batches of a run onto its device, without making the device wait."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from longstride.train.data import fetching
from longstride.train.data.base import Data, Examples
from longstride.train.data.batches import MicroBatch, MicroBatchSpec, Order, Splitter, training_specs
from longstride.train.data.order import Shuffle, epoch_order
from longstride.train.data.text.masked import mixture_in
from longstride.train.data.vision.mixing import Mixer
from longstride.train.recipe.timeline import Timeline
from longstride.train.support.trees import map_tensors, tensors_of

# A data set stays on a GPU if it takes at most this share of the memory there.
_RESIDENT_SHARE = 0.05


@dataclass(frozen=True)
class MicroBatches:
    data: Data
    timeline: Timeline
    seed: int
    splitter: Splitter
    mixer: Mixer | None
    device: torch.device
    workers: int
    channels_last: bool
    _copies_on_device: dict[Tensor, Tensor] = field(default_factory=dict, init=False)

    def for_training(self, steps: range) -> Generator[MicroBatch, None, None]:
        order: Order = epoch_order if self.data.sequence_length is None else Shuffle
        if (mixture := mixture_in(self.data.train)) is not None:
            order = mixture.order
        specs = training_specs(self.splitter, self.timeline, self.seed, steps, order)
        return self._load(self.data.train, specs, self.mixer)

    def for_evaluation(self, examples: Examples, batch_size: int) -> Generator[MicroBatch, None, None]:
        """Go once through the examples, in their order, in global batches of this size."""
        # Sharded weights are gathered in each forward pass, so a rank with nothing to score runs a padding batch.
        splitter, count = replace(self.splitter, empty_padding=False), len(examples)
        batches = (np.arange(start, min(start + batch_size, count)) for start in range(0, count, batch_size))
        specs = (spec for batch in batches for spec in splitter.split(batch, epoch=0))
        return self._load(examples, specs, mixer=None)

    def can_use_workers(self) -> bool:
        """Training examples that are tensors on the device are indexed there, without any loader."""
        if (in_memory := fetching.InMemory.of(self.data.train)) is None:
            return True
        if self.device.type == "cuda":
            return not _fits_on_gpu(in_memory.source.tensors, self.device)
        return self.device.type != "cpu"

    def _load(
        self, examples: Examples, specs: Iterable[MicroBatchSpec], mixer: Mixer | None
    ) -> Generator[MicroBatch, None, None]:
        if mixer is not None:
            specs = map(mixer.with_partners, specs)
        with closing(self._fetch(examples, specs)) as batches:
            for batch in batches:
                batch = batch if mixer is None else mixer.mix(batch)
                if self.channels_last:
                    batch = batch._replace(inputs=map_tensors(_channels_last, batch.inputs))
                yield batch

    def _fetch(
        self, examples: Examples, specs: Iterable[MicroBatchSpec]
    ) -> Generator[MicroBatch, None, None]:
        fetcher, is_cuda = (
            fetching.Fetcher(examples, self.seed, self.data.padding),
            self.device.type == "cuda",
        )
        if (in_memory := fetcher.in_memory) is not None:
            if is_cuda and _fits_on_gpu(in_memory.source.tensors, self.device):
                in_memory.move(self._copy_on_device)
            if all(tensor.device == self.device for tensor in in_memory.source.tensors):
                yield from map(fetcher.fetch, specs)
                return
        with closing(fetching.load(fetcher, specs, workers=self.workers, pin_memory=is_cuda)) as on_host:
            if is_cuda:
                yield from _copied_ahead(on_host, self.device)
            else:
                yield from (_moved(batch, self.device) for batch in on_host)

    def _copy_on_device(self, tensor: Tensor) -> Tensor:
        """Each tensor is copied once in a run, even if the training and validation sets share it."""
        if tensor not in self._copies_on_device:
            self._copies_on_device[tensor] = tensor.to(self.device)
        return self._copies_on_device[tensor]


def _fits_on_gpu(tensors: Iterable[Tensor], device: torch.device) -> bool:
    memory = torch.cuda.get_device_properties(device).total_memory
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors) <= _RESIDENT_SHARE * memory


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _moved(batch: MicroBatch, device: torch.device) -> MicroBatch:
    inputs, targets = map_tensors(lambda each: each.to(device, non_blocking=device.type == "cuda"), batch[:2])
    return MicroBatch(inputs, targets, batch.spec)


def _copied_ahead(batches: Iterable[MicroBatch], device: torch.device) -> Iterator[MicroBatch]:
    """Copy each batch to a GPU on a stream of its own, while the previous batch is computed."""
    copying = torch.cuda.Stream(device)

    def start(batch: MicroBatch) -> tuple[MicroBatch, torch.Event]:
        with torch.cuda.stream(copying):
            return _moved(batch, device), copying.record_event()

    copies = map(start, batches)
    ahead = next(copies, None)
    while ahead is not None:
        (batch, copied), ahead = ahead, next(copies, None)
        computing = torch.cuda.current_stream(device)
        computing.wait_event(copied)
        for tensor in tensors_of(batch[:2]):
            # Otherwise the next copy could get this memory while the model still reads it.
            tensor.record_stream(computing)
        yield batch
