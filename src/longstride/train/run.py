"""Builds and checks everything that a recipe describes, before the first update."""

from contextlib import closing
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from longstride import NoiseScale
from longstride.train.assembly import assemble
from longstride.train.data import Data
from longstride.train.data.batches import MicroBatch, Splitter
from longstride.train.data.fetching import Fetcher
from longstride.train.data.micro_batches import MicroBatches
from longstride.train.distributed.cluster import Cluster
from longstride.train.distributed.memory import PeakMemory
from longstride.train.distributed.strategies import Strategy, StrategyOptions, choose_strategy
from longstride.train.evaluate import Evaluator
from longstride.train.model.build import build_reference_model
from longstride.train.output.checkpoint.migrations import without_unmatched_patterns
from longstride.train.output.progress import Progress
from longstride.train.recipe.changes import differences
from longstride.train.recipe.keys import Mark, Recipe, has_mark
from longstride.train.recipe.schedule import build_schedule
from longstride.train.recipe.timeline import Timeline
from longstride.train.support.errors import TrainingError
from longstride.train.update.average import WeightAverage
from longstride.train.update.graphs.replayer import Replayer
from longstride.train.update.graphs.safety import wants_graphs
from longstride.train.update.loss_meter import LossMeter
from longstride.train.update.optimizer import fused_base
from longstride.train.update.passes import Passes
from longstride.train.update.skipping import Skipper
from longstride.train.update.updater import FusedUpdater, OutsideUpdater, Updater


@dataclass(frozen=True)
class Run:
    """The objects that the loop drives. Only the files at the top of the trainer see a whole run.

    Attributes:
        notes: What the user should know about how the model was built.
    """

    recipe: Recipe
    micro_batches: MicroBatches
    passes: Passes
    updater: Updater
    skipper: Skipper | None
    average: WeightAverage | None
    evaluator: Evaluator
    progress: Progress
    peak_memory: PeakMemory
    notes: list[str]

    @property
    def cluster(self) -> Cluster:
        return self.passes.strategy.cluster

    @property
    def data(self) -> Data:
        return self.micro_batches.data

    @property
    def timeline(self) -> Timeline:
        return self.micro_batches.timeline

    @cached_property
    def last_step(self) -> int:
        return self.recipe.last_step(self.timeline)

    @property
    def best_metric(self) -> str:
        objective = self.passes.task.objective
        classifies = "accuracy" in objective.measures and not objective.has_perplexity
        return self.recipe.best_metric or ("accuracy" if classifies else "loss")

    def skipped_updates(self) -> int:
        """Count the updates that were not applied. This may wait for the device."""
        return self.progress.step - self.updater.applied_updates(self.progress.step)


def build_run(
    recipe: Recipe,
    data: Data,
    cluster: Cluster,
    *,
    saved_recipe: Recipe | None = None,
    scratch: Path | None = None,
    tracks_noise_closely: bool = False,
    only_scores: bool = False,
) -> Run:
    """Every rank calls this.

    Args:
        saved_recipe: The recipe of the checkpoint that will be loaded into the run, if there is such a checkpoint.
        scratch: Where rank 0 may page a large model out while it builds the model.
        tracks_noise_closely: Whether to measure the noise scale without smoothing, wherever it can be measured.
        only_scores: Whether the run is built to score `init_weights`, and not to train.
    """
    peak_memory = PeakMemory(cluster)
    with cluster.fail_on_all_ranks():
        precision = _choose_precision(recipe.precision, cluster.device)
        strategy = choose_strategy(recipe.strategy, cluster, _strategy_options(recipe, precision))
        timeline = recipe.timeline(lambda: len(data.train))
        schedule = build_schedule(recipe, timeline)
        splitter = _build_splitter(recipe, cluster)
        sample = _smallest_micro_batch(data, timeline, splitter, recipe.seed)
        largest_batch = min(max(recipe.batch_sizes), len(data.train))
        noise_obstacle = _why_noise_cannot_be_measured(strategy, splitter.passes(largest_batch))
        if recipe.noise_scale and noise_obstacle:
            raise TrainingError(noise_obstacle)
        uses_graphs = wants_graphs(recipe, strategy)
        reference_model = build_reference_model(recipe, data, sample.inputs)
    _check_ranks_agree(recipe, data, cluster)

    is_new = saved_recipe is None
    is_split = splitter.divides(max(recipe.batch_sizes))
    task, average, mixer, padding, notes = assemble(
        recipe,
        strategy,
        data,
        sample,
        splitter,
        precision,
        is_new=is_new,
        scratch=scratch,
        reference_model=reference_model,
        only_scores=only_scores,
    )
    data = replace(data, padding=padding)
    joins = is_split and task.objective.is_coupled
    scaler = torch.amp.GradScaler(cluster.device.type, enabled=precision == "float16")
    wrapped, noise = strategy.wrap(task), None
    if recipe.noise_scale:
        noise = NoiseScale(task.model, scaler=scaler)
    elif tracks_noise_closely and not noise_obstacle and not task.objective.is_coupled:
        noise = NoiseScale(task.model, smoothing=1, scaler=scaler)
    skipper = Skipper(recipe.max_skipped_updates, task, cluster) if recipe.max_skipped_updates else None
    meter = LossMeter(cluster, keeps_first_failure=skipper is None)
    replayer = Replayer(task, meter, cluster, is_on=uses_graphs, insists=recipe.cuda_graphs is True)
    if uses_graphs and joins:
        replayer.give_up("the loss joins the outputs of the micro-batches in Python")
    elif uses_graphs and padding is not None and padding.lengths_differ:
        replayer.give_up("the examples differ in their lengths")
    passes = Passes(task, wrapped, joins, strategy, scaler, recipe.seed, meter, replayer, noise)

    buildable = (
        recipe if saved_recipe is None else without_unmatched_patterns(recipe, saved_recipe, task.model)
    )
    kind = OutsideUpdater if fused_base(recipe.optimizer) is None else FusedUpdater
    updater = kind(buildable, timeline, schedule, task, scaler, strategy.replicas, reference_model)

    workers = cluster.share_of(recipe.workers)
    micro_batches = MicroBatches(
        data, timeline, recipe.seed, splitter, mixer, cluster.device, workers, recipe.uses_channels_last
    )
    scored = task if average is None else task.with_model(average.evaluated_module)
    evaluator = Evaluator(
        scored, average, updater, micro_batches, strategy, recipe.batch_sizes[-1], recipe.eval_train
    )
    if not is_new and strategy.rounds_first_update_differently:
        _rehearse_first_update(passes, micro_batches)
    return Run(
        recipe, micro_batches, passes, updater, skipper, average, evaluator, Progress(), peak_memory, notes
    )


def _rehearse_first_update(passes: Passes, micro_batches: MicroBatches) -> None:
    """Compute gradients and drop them. The first update after a resume then rounds as it would in an unbroken run."""
    cluster = passes.strategy.cluster
    meter = LossMeter(cluster)
    eager = Replayer(passes.task, meter, cluster, is_on=False, insists=False)
    with closing(micro_batches.for_training(range(1))) as batches:
        replace(passes, loss_meter=meter, replayer=eager, noise=None).compute_gradients(batches, step=0)
    passes.task.zero_grad()


def _strategy_options(recipe: Recipe, precision: str) -> StrategyOptions:
    in_16_bits = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get
    return StrategyOptions(
        recipe.shard_size,
        in_16_bits(precision),
        in_16_bits(recipe.reduce_dtype),
        timedelta(seconds=recipe.timeout_seconds),
    )


def _build_splitter(recipe: Recipe, cluster: Cluster) -> Splitter:
    micro_batch_size = recipe.micro_batch_size or -(-max(recipe.batch_sizes) // cluster.world_size)
    is_synchronized = recipe.sync_batch_norm and cluster.world_size > 1
    return Splitter(cluster.rank, cluster.world_size, micro_batch_size, empty_padding=is_synchronized)


def _why_noise_cannot_be_measured(strategy: Strategy, micro_batches_per_rank: int) -> str | None:
    if strategy.shards_weights:
        return 'noise_scale needs each rank\'s own gradient, which FSDP2 does not show. Set strategy = "ddp".'
    if strategy.cluster.world_size * micro_batches_per_rank == 1:
        return (
            "noise_scale compares the parts of a batch with the whole, and this batch has one part. Set "
            "micro_batch_size to half of batch_size or less, or use --nproc."
        )
    return None


def _smallest_micro_batch(data: Data, timeline: Timeline, splitter: Splitter, seed: int) -> MicroBatch:
    """Fetch two examples, or a single example if some forward pass of the run will have only one."""
    smallest = 2
    for batch_size in timeline.sizes_met():
        parts = splitter.passes(batch_size) * (1 if splitter.empty_padding else splitter.world_size)
        if batch_size < 2 * parts:
            smallest = 1
    return sample_of(data, smallest, seed)


def sample_of(data: Data, count: int, seed: int) -> MicroBatch:
    """Fetch the first training examples."""
    (spec,) = Splitter(0, 1, count).split(np.arange(count) % len(data.train), epoch=0)
    return Fetcher(data.train, seed, data.padding).fetch(spec)


def _check_ranks_agree(recipe: Recipe, data: Data, cluster: Cluster) -> None:
    """Ranks with different recipes or data would hang, or train on nonsense."""
    (main_recipe, main_sizes), *others = cluster.gather((recipe, (len(data.train), len(data.test))))
    for rank, (other, sizes) in enumerate(others, start=1):
        if keys := sorted(key for key in differences(main_recipe, other) if not has_mark(key, Mark.PER_RANK)):
            raise TrainingError(f"The recipes of ranks 0 and {rank} differ in {', '.join(keys)}.")
        if sizes != main_sizes:
            raise TrainingError(
                f"Rank 0 has {main_sizes} training and test examples, but rank {rank} has {sizes}."
            )


def _choose_precision(precision: str, device: torch.device) -> str:
    if precision == "float16" and device.type == "xla":
        raise TrainingError('device = "xla" has no loss scaling here. Set precision = "bfloat16".')
    if precision != "auto":
        return precision
    if device.type != "cuda":
        return "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
