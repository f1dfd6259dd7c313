"""From a recipe's model to a task on the ranks' devices: build, dry-run, load, distribute and compile."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from longstride import _torch
from longstride._structure.marks import keep_marks
from longstride.train.data import Data
from longstride.train.data.base import explaining_misreads
from longstride.train.data.batches import MicroBatch, Splitter
from longstride.train.data.fetching import Fetcher
from longstride.train.data.padding import Padding
from longstride.train.data.vision.mixing import Mixer
from longstride.train.distributed.batch_norm import synchronize_batch_norm
from longstride.train.distributed.strategies import Strategy
from longstride.train.distributed.strategies.call_order import declares_layer_drop
from longstride.train.distributed.tensors import broadcast_in_place
from longstride.train.model.activation_checkpointing import checkpoint_activations
from longstride.train.model.build import build_model, shrink_head
from longstride.train.model.language import check_suits_text
from longstride.train.model.pretrained import classes_of
from longstride.train.model.weight_files import file_in
from longstride.train.model.weights import load_weights, match_pretrained_head
from longstride.train.objective.dry_run import Findings, dry_run, try_forward_passes
from longstride.train.objective.dry_run.padded import suit_to_model
from longstride.train.objective.losses import build_loss
from longstride.train.objective.task import Task
from longstride.train.output.weights import load_loss_parameters, read_weights
from longstride.train.recipe.keys import Recipe
from longstride.train.recipe_data import describe_initial_weights
from longstride.train.support.errors import TrainingError
from longstride.train.update.average import WeightAverage, copies_for_average

# Each size of micro-batch is compiled by itself, and a sweep takes many runs in one process.
_MOST_COMPILATIONS = 1024


class Assembled(NamedTuple):
    task: Task
    average: WeightAverage | None
    mixer: Mixer | None
    padding: Padding | None
    notes: list[str]


class _NeedsFloat32Weights(Exception):
    """The model has failed on weights that were gathered in 16 bits."""


def assemble(
    recipe: Recipe,
    strategy: Strategy,
    data: Data,
    sample: MicroBatch,
    splitter: Splitter,
    precision: str,
    *,
    is_new: bool,
    scratch: Path | None,
    reference_model: nn.Module | None,
    only_scores: bool,
) -> Assembled:
    """Every rank calls this. `is_new` is False if a checkpoint will replace the weights.

    If the run `only_scores`, `init_weights` must leave no part of the model untrained.
    """
    cluster = strategy.cluster

    def build(on_meta: bool) -> nn.Module:
        cluster.seed(recipe.seed)
        keep_marks(model := build_model(recipe.model, data, sample.inputs, on_meta=on_meta))
        shrink_head(recipe.model, model, reference_model)
        return model

    def run_dry(task: Task, device: torch.device) -> Findings:
        with warnings.catch_warnings(action=None if cluster.is_main else "ignore"):
            suited, batch = suit_to_model(data, task), sample
            if suited.padding is not None:
                batch = Fetcher(data.train, recipe.seed, suited.padding).fetch(sample.spec)
            findings = dry_run(recipe, task, suited, batch, device, splitter)
            if data.vocab_size is not None:
                with explaining_misreads(has_checkpoint=not is_new), task.skipping_head():
                    tokens = (
                        sample.inputs["input_ids"] if isinstance(sample.inputs, dict) else sample.inputs
                    ).to(device)
                    check_suits_text(
                        recipe.model.name, task.model, tokens, data, task.dtype, task.skipped_head_size
                    )
        return findings

    def attempt() -> Assembled:
        with cluster.fail_on_all_ranks():
            cluster.seed(recipe.seed)
            loss = build_loss(recipe.loss)
        task, notes = Task(strategy.build_model(build, scratch), loss, cluster.device, precision), []
        if strategy.builds_on_rank_0:
            # No device has room for the whole model, so the dry run waits for the shards.
            with cluster.fail_on_all_ranks():
                if is_new and cluster.is_main:
                    notes = _initialize(recipe, task, data, only_scores)
            average = _distribute(recipe, task, strategy, decides_in_python=False)
            cluster.seed(recipe.seed)  # Only rank 0 has drawn the weights.
            with _first_passes_on_shards(task, strategy):
                findings = run_dry(task, cluster.device)
        else:
            with cluster.fail_on_all_ranks():
                # A model may have kernels for a GPU only. XLA would compile a graph just for the dry run.
                device = torch.device("cpu") if cluster.device.type == "xla" else cluster.device
                task.model.to(device)
                findings = run_dry(task, device)
                if is_new:
                    notes = _initialize(recipe, task, data, only_scores)
            task.move_objective_to(cluster.device)
            average = _distribute(recipe, task, strategy, decides_in_python=findings.decides_in_python)
            if strategy.gather_dtype is not None:
                cluster.seed(recipe.seed)
                with _first_passes_on_shards(task, strategy):
                    try_forward_passes(recipe, task, sample, device)
        return Assembled(task.train(), average, findings.mixer, findings.padding, notes + findings.notes)

    try:
        assembled = attempt()
    except _NeedsFloat32Weights as failure:
        assembled, cause = None, str(failure)
    if assembled is None:  # This is outside the handler, whose traceback holds the first model.
        strategy.gather_dtype = None
        assembled = attempt()
        if cluster.is_main:
            warnings.warn(
                f"The weights are gathered in float32, since 16 bits have failed. {cause}", stacklevel=2
            )

    task = assembled.task
    if task.loss_module is not None:
        broadcast_in_place([*task.loss_module.parameters(), *task.loss_module.buffers()], cluster)
    if recipe.activation_checkpointing:
        checkpoint_activations(task.model)
    if recipe.compile:
        lengths_differ = data.padding is not None and data.padding.lengths_differ
        _compile(task, splitter.divides(max(recipe.batch_sizes)), lengths_differ, cluster.is_main)
    return assembled


@contextmanager
def _first_passes_on_shards(task: Task, strategy: Strategy) -> Iterator[None]:
    """A model may use a matrix where autocast does not cast, and may fail if that matrix is gathered in 16 bits.

    No message tells that cause reliably, so any failure leads to a second attempt with float32 weights.
    """
    try:
        with strategy.cluster.fail_on_all_ranks():
            yield
    except TrainingError as error:
        if strategy.gather_dtype is not None:
            raise _NeedsFloat32Weights(error) from None
        raise
    strategy.free_gathered_weights(task.model)


def load_initial_weights(
    model: nn.Module, path: Path, class_names: tuple[str, ...] = (), must_be_whole: bool = False
) -> str:
    """Load the file that `init_weights` names. Return a note on what was left out, which may be empty."""
    saved_names = describe_initial_weights(path).classes if class_names else ()
    return load_weights(model, path, read_weights, saved_names, class_names, must_be_whole)


def _initialize(recipe: Recipe, task: Task, data: Data, must_be_whole: bool = False) -> list[str]:
    """Match a pretrained head to the data's classes, and load `init_weights`. The model must not be sharded yet."""
    notes = []
    if data.class_names and (names := classes_of(recipe.model, task.model, describe_initial_weights)):
        notes.append(match_pretrained_head(recipe.model, task.model, data, names))
    if recipe.init_weights is not None:
        path = file_in(Path(recipe.init_weights).expanduser())
        notes.append(load_initial_weights(task.model, path, data.class_names, must_be_whole))
        if task.loss_module is not None:
            notes.append(load_loss_parameters(task.loss_module, path))
    return notes


def _distribute(
    recipe: Recipe, task: Task, strategy: Strategy, *, decides_in_python: bool
) -> WeightAverage | None:
    """Lay the task's model out for training, and return its weight average if the recipe asks for that."""
    if recipe.uses_channels_last and not strategy.shards_weights:  # FSDP2 shards contiguous weights only.
        for layer in task.model.modules():
            if isinstance(layer, nn.Conv2d):
                layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if recipe.sync_batch_norm and strategy.cluster.world_size > 1:
        task.model = synchronize_batch_norm(task.model, strategy.cluster.device)
    if strategy.shards_weights and ":" not in recipe.loss.name:
        # FSDP2 warns of changes in place to the model's outputs, which the built-in losses never make.
        warnings.filterwarnings("ignore", f".*{type(task.model).__name__}\\) returned a view tensor")

    may_skip_blocks = decides_in_python or recipe.find_unused_parameters or declares_layer_drop(task.model)
    if recipe.weight_average is None:
        strategy.distribute(task.model, lambda _: (), may_skip_blocks=may_skip_blocks)
        return None
    copies = strategy.distribute(task.model, copies_for_average, may_skip_blocks=may_skip_blocks)
    return WeightAverage(task.model, copies, recipe.weight_average)


def _compile(task: Task, is_split: bool, lengths_differ: bool, is_main: bool) -> None:
    if is_split and task.joins_inside_model:
        if is_main:
            warnings.warn(
                "The model is not compiled, since the whole batch is joined inside it.", stacklevel=2
            )
        return
    _torch.allow_compilations(_MOST_COMPILATIONS)
    # If torch chose when shapes become dynamic, the code that a batch runs would depend on earlier batches.
    task.compile(dynamic=lengths_differ)
