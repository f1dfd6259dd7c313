"""Everything that a recipe describes, built and checked before the first update."""

from collections.abc import Generator, Iterable
from contextlib import AbstractContextManager, closing, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from longstride import NoiseScale
from longstride.train import objective
from longstride.train.data import Data, Examples, batches, fingerprint, load_data
from longstride.train.data.batches import Fetcher, MicroBatch, Piece, Splitter
from longstride.train.distributed.batch_norm import synchronize_batch_norm
from longstride.train.distributed.cluster import Cluster
from longstride.train.distributed.parallel import parallelize, shard, share
from longstride.train.errors import TrainingError
from longstride.train.models import build_model
from longstride.train.optimizer import build_optimizer
from longstride.train.pretrained import normalization_of
from longstride.train.recipe.file import differences
from longstride.train.recipe.keys import Recipe
from longstride.train.recipe.schedule import Rates, build_schedule
from longstride.train.recipe.units import Timeline
from longstride.train.storage import load_weights
from longstride.train.try_out import check_suits_masked_text, try_out

MODELS_OWN: Any = object()
# How many of a folder's images are read to tell whether a resumed run has the data that it began with.
_IMAGES_COMPARED = 64


@dataclass(frozen=True)
class Run:
    recipe: Recipe
    cluster: Cluster
    data: Data
    data_fingerprint: str
    """Rank 0's."""
    timeline: Timeline
    splitter: Splitter
    model: nn.Module
    parallel_model: nn.Module
    """`model` as it is called for training: inside DDP, where that is used."""
    average: nn.Module | None
    loss: objective.Measure
    metrics: dict[str, objective.Measure]
    schedule: Rates
    optimizer: Any
    scaler: torch.amp.GradScaler
    noise: NoiseScale | None
    precision: str
    channels_last: bool

    @property
    def evaluated_model(self) -> nn.Module:
        return self.model if self.average is None else self.average

    @property
    def last_step(self) -> int:
        return min(self.timeline.total, self.recipe.max_steps or self.timeline.total)

    @property
    def best_metric(self) -> str:
        return self.recipe.best_metric or ("accuracy" if "accuracy" in self.metrics else "loss")

    def autocast(self) -> AbstractContextManager[Any]:
        return _autocast(self.cluster.device, self.precision)

    def load(self, examples: Examples, pieces: Iterable[Piece]) -> Generator[MicroBatch, None, None]:
        """Yield micro-batches on this rank's device."""
        cluster = self.cluster
        workers, pin = cluster.share_of(self.recipe.workers), cluster.device.type == "cuda"
        loader = batches.load(examples, pieces, seed=self.recipe.seed, workers=workers, pin_memory=pin)
        with closing(loader):
            for batch in loader:
                inputs = cluster.to_device(batch.inputs, self.channels_last)
                yield MicroBatch(inputs, cluster.to_device(batch.targets), batch.piece)


def prepare(recipe: Recipe, cluster: Cluster, resuming: bool, normalization: Any = MODELS_OWN) -> Run:
    """`normalization` serves images where the recipe gives none: a mean and a std, or None for the data set's."""
    with cluster.together():
        if normalization is MODELS_OWN:
            data = load_data(recipe.data, lambda: normalization_of(recipe.model))
        else:
            data = load_data(recipe.data, lambda: normalization)
        data_fingerprint = fingerprint(data, _IMAGES_COMPARED) if cluster.is_main else ""
        timeline = recipe.timeline(lambda: len(data.train))
        schedule = build_schedule(recipe, timeline)
        loss = objective.build_loss(recipe.loss)
        splitter = _build_splitter(recipe, cluster)
        sample = _smallest_micro_batch(recipe, data, timeline, splitter)
        if recipe.noise_scale:
            _check_noise_can_be_measured(recipe, splitter, len(data.train))
        precision = _choose_precision(recipe.precision, cluster.device)

        cluster.seed(recipe.seed)
        model = build_model(recipe.model, data, sample.inputs)
        # A model may have kernels for a GPU only. XLA would compile a graph just for this trial.
        trial_device = torch.device("cpu") if cluster.device.type == "xla" else cluster.device
        model, sample = (
            model.to(trial_device),
            batches.map_tensors(lambda each: each.to(trial_device), sample),
        )
        with _autocast(cluster.device, precision):
            metrics = try_out(recipe, model, loss, sample, trial_device)
        if data.vocab_size is not None and cluster.is_main:
            check_suits_masked_text(recipe, model, sample.inputs, data.vocab_size, resuming)
        if recipe.init_weights is not None and not resuming:
            load_weights(model, Path(recipe.init_weights).expanduser())
    _check_ranks_agree(recipe, data, cluster)

    sharded = recipe.strategy == "fsdp" and cluster.world_size > 1
    channels_last = recipe.channels_last
    if channels_last is None:
        # A user's model may call view() on what it takes to be contiguous.
        channels_last = ":" not in recipe.model.name and recipe.device != "xla"
    model.to(cluster.device)
    objective.move_to(cluster.device, loss, *metrics.values())
    # A model may draw its weights from a generator that we do not seed. DDP shares them too, but after the
    # average has been copied, and FSDP2 does not.
    share(model.parameters(), cluster)
    if channels_last and not sharded:  # FSDP2 shards contiguous weights only.
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d):
                layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    average = None
    if recipe.weight_average is not None:
        average = deepcopy(model).requires_grad_(False)
        average = shard(average, cluster) if sharded else average
    if splitter.empty_fillers:
        model = synchronize_batch_norm(model, cluster.device)
    parallel_model = parallelize(model.train(), recipe, cluster)
    scaler = torch.amp.GradScaler(cluster.device.type, enabled=precision == "float16")

    return Run(
        recipe=recipe,
        cluster=cluster,
        data=data,
        data_fingerprint=cluster.broadcast(data_fingerprint),
        timeline=timeline,
        splitter=splitter,
        model=model,
        parallel_model=parallel_model,
        average=average,
        loss=loss,
        metrics=metrics,
        schedule=schedule,
        optimizer=build_optimizer(recipe.optimizer, model, schedule),
        scaler=scaler,
        noise=NoiseScale(model, scaler=scaler) if recipe.noise_scale else None,
        precision=precision,
        channels_last=channels_last,
    )


def _build_splitter(recipe: Recipe, cluster: Cluster) -> Splitter:
    micro_batch_size = recipe.micro_batch_size or -(-max(recipe.batch_sizes) // cluster.world_size)
    synchronized = recipe.sync_batch_norm and cluster.world_size > 1
    return Splitter(cluster.rank, cluster.world_size, micro_batch_size, empty_fillers=synchronized)


def _check_noise_can_be_measured(recipe: Recipe, splitter: Splitter, examples: int) -> None:
    if recipe.strategy == "fsdp" and splitter.world_size > 1:
        raise TrainingError(
            'noise_scale needs each rank\'s own gradient, which FSDP2 does not show. Set strategy = "ddp".'
        )
    if splitter.world_size * splitter.passes(min(max(recipe.batch_sizes), examples)) == 1:
        raise TrainingError(
            "noise_scale compares the parts of a batch with the whole, and this batch has one part. Set "
            "micro_batch_size to half of batch_size or less, or use --nproc."
        )


def _smallest_micro_batch(recipe: Recipe, data: Data, timeline: Timeline, splitter: Splitter) -> MicroBatch:
    """Fetch two examples, or one if some forward pass of the run will have only one."""
    examples, smallest = len(data.train), 2
    for batch_size in timeline.sizes_met():
        pieces = splitter.passes(batch_size) * (1 if splitter.empty_fillers else splitter.world_size)
        if batch_size < 2 * pieces:
            smallest = 1
    indices = np.arange(smallest) % examples
    return Fetcher(data.train, recipe.seed).fetch(Piece(indices, 0, smallest, smallest, 0, last=True))


def _check_ranks_agree(recipe: Recipe, data: Data, cluster: Cluster) -> None:
    """Ranks with different recipes or data would hang, or train on nonsense."""
    (main_recipe, main_sizes), *others = cluster.gather((recipe, (len(data.train), len(data.test))))
    for rank, (other, sizes) in enumerate(others, start=1):
        if keys := sorted(differences(main_recipe, other).keys() - {"data.path", "workers", "init_weights"}):
            raise TrainingError(f"The recipes of ranks 0 and {rank} differ in {', '.join(keys)}.")
        if sizes != main_sizes:
            raise TrainingError(
                f"Rank 0 has {main_sizes} training and test examples, but rank {rank} has {sizes}."
            )


def _autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    if precision == "float32":
        return nullcontext()
    return torch.autocast(device.type, getattr(torch, precision))


def _choose_precision(precision: str, device: torch.device) -> str:
    if precision == "float16" and device.type == "xla":
        raise TrainingError('device = "xla" has no loss scaling here. Set precision = "bfloat16".')
    if precision != "auto":
        return precision
    if device.type != "cuda":
        return "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
