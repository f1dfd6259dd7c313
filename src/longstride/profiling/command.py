"""Builds a recipe's run on real or pretended ranks, measures a few updates, and reports them."""

import json
from contextlib import AbstractContextManager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from longstride import _launcher
from longstride.profiling import report
from longstride.profiling.measuring import Profile, measure
from longstride.profiling.pretending import PretendedCluster, pretended_ranks, reduce_from_python
from longstride.train.data import Data
from longstride.train.distributed.cluster import Cluster
from longstride.train.distributed.joining import join_ranks
from longstride.train.distributed.launch import launch
from longstride.train.main import ready_to_train
from longstride.train.output.folder import claim_folder
from longstride.train.output.logs.console import say
from longstride.train.recipe.keys import Recipe, Table
from longstride.train.recipe_data import data_for
from longstride.train.run import Run, build_run
from longstride.train.summary import describe_batch, describe_model
from longstride.train.support.errors import TrainingError
from longstride.train.support.storage import write_text

TRACE_FILE, PROFILE_FILE = "trace.json", "profile.json"
_MORE_THAN_ENOUGH_UPDATES = 1000
_HARMLESS_LEARNING_RATE = 1e-6


def profile(
    recipe: Recipe, out: Path | None, name: str, nproc: int | None, ranks: int | None
) -> dict[str, Any]:
    """Return what profile.json holds. With `ranks`, `nproc` is the number of ranks on each pretended node."""
    if (nproc or 1) > 1 or ranks is not None:
        if placement := _launcher.placement():
            raise TrainingError(
                f"{placement.launcher} has started the ranks already. Leave out --nproc and --ranks."
            )
        if ranks is None:
            return launch(partial(profile, recipe, out, name, None, None), nproc or 1)
    joined: AbstractContextManager[Cluster] = join_ranks(recipe.device, recipe.timeout_seconds)
    if ranks is not None:
        joined = pretended_ranks(recipe, ranks, nproc)

    with (
        joined as cluster,
        claim_folder(out, f"{name}-profile", cluster) as folder,
        ready_to_train(recipe, cluster.device),
    ):
        if cluster.device.type == "xla":
            raise TrainingError(
                'device = "xla" runs its work later, so profile cannot time it. Use XLA\'s profiler.'
            )
        with cluster.fail_on_all_ranks():
            data = data_for(recipe)
        try:
            run = build_run(_with_equal_updates(recipe, data), data, cluster, scratch=folder)
            if is_pretended := isinstance(cluster, PretendedCluster):
                reduce_from_python(run)
            measured = measure(run, folder / TRACE_FILE, is_pretended=is_pretended)
        except torch.OutOfMemoryError as error:
            raise TrainingError(f"{report.advise_on_memory(recipe, cluster.world_size)} {error}") from None
        result = asdict(measured) | {"advice": report.advise(measured, run)}
        with cluster.fail_on_all_ranks():
            if cluster.is_main:
                write_text(folder / PROFILE_FILE, json.dumps(result, indent=2) + "\n")
                _show(measured, run, result["advice"], folder)
    return result


def _show(measured: Profile, run: Run, advice: str, folder: Path) -> None:
    job = f"{describe_model(run)}, at {describe_batch(run)}"
    files = f"Open {folder / TRACE_FILE} in Perfetto. The figures are in {PROFILE_FILE}."
    say("\n".join([job, "", *report.lines(measured), "", f"First: {advice}", files]))


def _with_equal_updates(recipe: Recipe, data: Data) -> Recipe:
    """Every update gets the recipe's largest batch, and a learning rate that cannot make the run diverge."""
    batch_size = min(max(recipe.batch_sizes), len(data.train))
    changes = {
        "epochs": None,
        "steps": _MORE_THAN_ENOUGH_UPDATES,
        "max_steps": None,
        "batch_size": batch_size,
        "last_batch": "drop",
        "schedule": Table(name="constant"),
        "optimizer": recipe.optimizer.model_copy(update={"lr": _HARMLESS_LEARNING_RATE}),
    }
    return recipe.model_copy(update=changes)
