"""From a recipe's model to a task on the ranks' devices: build, try out, load, shard or replicate, and compile."""

import warnings
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from longstride import _torch
from longstride.train import objective
from longstride.train.blocks import checkpoint_activations
from longstride.train.data import Data
from longstride.train.data.batches import MicroBatch, map_tensors
from longstride.train.data.mixing import Mixer
from longstride.train.distributed import large_models, parallel
from longstride.train.distributed.batch_norm import synchronize_batch_norm
from longstride.train.distributed.cluster import Cluster
from longstride.train.initial_weights import initialize_weights
from longstride.train.language import check_suits_text, choose_average
from longstride.train.models import build_model
from longstride.train.recipe.keys import Recipe
from longstride.train.task import Task
from longstride.train.try_out import try_out

# Each size of micro-batch is compiled apart, and a sweep takes many runs in one process.
_MOST_COMPILATIONS = 1024


class Assembled(NamedTuple):
    task: Task
    parallel_task: nn.Module
    evaluated_task: Task
    mixer: Mixer | None
    notes: list[str]


def assemble(
    recipe: Recipe,
    cluster: Cluster,
    data: Data,
    sample: MicroBatch,
    precision: str,
    *,
    resuming: bool,
    scratch: Path | None,
) -> Assembled:
    """Every rank calls this."""
    is_sharded = recipe.strategy == "fsdp" and cluster.world_size > 1
    notes: list[str] = []

    def build(on_meta: bool = False) -> nn.Module:
        cluster.seed(recipe.seed)
        return build_model(recipe.model, data, sample.inputs, on_meta=on_meta)

    def check(device: torch.device) -> Mixer | None:
        on_device = map_tensors(lambda tensor: tensor.to(device), sample)
        choose_average(recipe, task, data, sample.targets)
        mixer = try_out(recipe, task, on_device, len(data.train), device)
        if data.vocab_size is not None:
            with warnings.catch_warnings(action=None if cluster.is_main else "ignore"):
                check_suits_text(recipe, task.model, on_device.inputs, data, resuming)
        return mixer

    def initialize() -> None:
        if not resuming:
            notes.extend(initialize_weights(recipe, task.model, data))

    with cluster.together():
        loss = objective.build_loss(recipe.loss)
        model = None if is_sharded else build()
    is_large = False
    if model is None:
        model, is_large = large_models.build_sparingly(build, cluster, scratch)
    task = Task(model, {"loss": loss}, cluster.device, precision)

    if is_large:
        with cluster.together():
            if cluster.is_main:
                initialize()
        weights = large_models.take_weights(model)
        average = _spread(task, recipe, cluster, is_sharded)
        for each in [task.model] if average is None else [task.model, average]:
            large_models.fill_shards(each, weights, cluster)
        with cluster.together():  # The ranks try the same sample, so if one fails, they all do.
            mixer = check(cluster.device)
        parallel.reshard(task.model)
    else:
        with cluster.together():
            # A model may have kernels for a GPU only. XLA would compile a graph just for this trial.
            trial_device = torch.device("cpu") if cluster.device.type == "xla" else cluster.device
            model.to(trial_device)
            mixer = check(trial_device)
            initialize()
        model.to(cluster.device)
        objective.move_to(cluster.device, *task.measures.values())
        # A model may draw its weights from a generator that we do not seed. DDP shares them too, but after the
        # average has been copied, and FSDP2 does not.
        parallel.share(model.parameters(), cluster)
        average = _spread(task, recipe, cluster, is_sharded)

    if recipe.activation_checkpointing:
        checkpoint_activations(task.model)
    if recipe.compile:
        _torch.allow_compilations(_MOST_COMPILATIONS)
        # With dynamic shapes, the code that a batch runs would depend on the sizes that came before it.
        task.compile(dynamic=False)
    task.train()
    return Assembled(
        task=task,
        parallel_task=task if is_sharded or cluster.world_size == 1 else parallel.replicate(task, recipe),
        evaluated_task=task if average is None else task.with_model(average, cluster.device, precision),
        mixer=mixer,
        notes=notes,
    )


def _spread(task: Task, recipe: Recipe, cluster: Cluster, is_sharded: bool) -> nn.Module | None:
    """Lay the task's model out for training, and return a copy for the weight average if there is to be one."""
    if recipe.uses_channels_last and not is_sharded:  # FSDP2 shards contiguous weights only.
        for layer in task.model.modules():
            if isinstance(layer, nn.Conv2d):
                layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    average = None if recipe.weight_average is None else deepcopy(task.model).requires_grad_(False)
    if recipe.sync_batch_norm and cluster.world_size > 1:
        task.model = synchronize_batch_norm(task.model, cluster.device)
    if is_sharded:
        if ":" not in recipe.loss.name:  # Our own losses change nothing in place.
            warnings.filterwarnings("ignore", f".*{type(task.model).__name__}\\) returned a view tensor")
        if average is not None:
            parallel.shard(average, cluster)
        parallel.shard(task.model, cluster)
    return average
