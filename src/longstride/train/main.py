"""The trainer's entry points. `train` claims the folder, builds the run, resumes it, trains and writes the results."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from longstride import NoiseScale, _cuda_graphs, _launcher, _torch
from longstride.train import loop
from longstride.train.data import Data
from longstride.train.data.identity import DataIdentity
from longstride.train.distributed.cluster import Cluster
from longstride.train.distributed.joining import join_ranks
from longstride.train.distributed.launch import launch
from longstride.train.distributed.stopping import StopVote
from longstride.train.model.weight_files import file_in
from longstride.train.output.checkpoint import migrations
from longstride.train.output.checkpoint.contents import Parts
from longstride.train.output.checkpoint.files import BEST, CHECKPOINTS
from longstride.train.output.checkpoint.resuming import StartingPoint, find_starting_point
from longstride.train.output.checkpoint.saver import Saver
from longstride.train.output.folder import claim_folder, remove_outdated
from longstride.train.output.logs.console import ProgressDisplay
from longstride.train.output.logs.metrics import METRICS_FILE, MetricsLog, Tracker
from longstride.train.output.logs.mlperf_log import MLPERF_FILE, MlperfLog, rewind_log
from longstride.train.output.logs.reporter import Reporter
from longstride.train.recipe.file import to_toml
from longstride.train.recipe.keys import OptimizerTable, Recipe, Table
from longstride.train.recipe_data import data_for, data_state_of
from longstride.train.run import Run, build_run
from longstride.train.summary import announce, remove_results, report_scores, write_results
from longstride.train.support import plugins, signals
from longstride.train.support.errors import Diverged, Interrupted, TrainingError
from longstride.train.support.storage import write_text


def train(
    recipe: Recipe,
    out: Path | None = None,
    *,
    name: str = "run",
    nproc: int = 1,
    show_progress: bool = True,
    origin: Path | None = None,
) -> dict[str, Any]:
    """Run a recipe, or resume it if `out` holds its checkpoints, and return what `result.json` holds.

    Under torchrun, srun or mpirun, or in a process group that the caller has made, every rank calls this.

    Args:
        recipe: What to train; `load_recipe` reads a recipe.
        out: The run's folder. By default, a new folder in `runs/`.
        name: What a new folder is named after.
        nproc: The number of ranks to start on this node.
        show_progress: Whether to show the bar, or the lines that replace the bar where there is no terminal.
        origin: Another run's checkpoint or folder to go on from, unless `out` has checkpoints of its own.

    Raises:
        TrainingError: For bad input or a failed run; `Diverged` and `Interrupted` are kinds of it.
    """
    if nproc < 1:
        raise TrainingError(f"--nproc must be at least 1, not {nproc}.")
    if nproc > 1:
        return _on_new_ranks(
            partial(train, recipe, out, name=name, show_progress=show_progress, origin=origin), nproc
        )

    with (
        join_ranks(recipe.device, recipe.timeout_seconds) as cluster,
        claim_folder(out, name, cluster) as folder,
        ready_to_train(recipe, cluster.device),
    ):
        start = find_starting_point(folder, origin, recipe, cluster)
        with cluster.fail_on_all_ranks():
            tracker = plugins.find("log function", recipe.log, {}) if recipe.log and cluster.is_main else None
        run, parts = _build_and_load(recipe if start is None else start.recipe, start, cluster, folder)
        saver = Saver(parts, run.passes.strategy, folder)
        announce(run, [f"Writing to {folder}", saver.note, "" if start is None else start.describe()])
        is_resumed = start is not None and not start.is_new_run
        del start  # This frees the checkpoint's tensors.

        reporter = Reporter(run.progress, run.timeline, run.data.split, run.data.sequence_length)
        with signals.deferred() as stop:
            try:
                with closing(saver), closing(reporter):
                    with cluster.fail_on_all_ranks():
                        if cluster.is_main:
                            _open_logs(reporter, run, folder, tracker, is_resumed, show_progress)
                    loop.fit(run, saver, reporter, StopVote(cluster, stop))
                    saver.wait()
            except Diverged as error:
                if number := stop.signal_number:  # A sweep would otherwise go on to its next run.
                    raise Interrupted(f"{signals.stopped_by(number)}. {error}", number) from None
                raise
            return write_results(run, reporter, folder)


class InMemoryResult(NamedTuple):
    scores: dict[str, float]
    best_metric: str


def train_in_memory(
    recipe: Recipe,
    cluster: Cluster,
    *,
    data: Data | None = None,
    after_update: Callable[[float, NoiseScale | None], bool],
    score_untrained: Callable[[dict[str, float]], None] | None = None,
) -> InMemoryResult | None:
    """Train a recipe and evaluate it once, without writing or printing anything. Every rank calls this.

    Args:
        data: Replaces the recipe's data.
        after_update: Gets each update's loss, and the noise scale where that can be measured. If it returns False,
            training ends with no result. A skipped update has the loss of the update before it.
        score_untrained: Gets the scores from before the first update.
    """
    with cluster.fail_on_all_ranks():
        data = data or data_for(recipe)
    run = build_run(recipe, data, cluster, tracks_noise_closely=True)
    if score_untrained is not None:
        score_untrained(run.evaluator.evaluate())
    with closing(loop.updates(run, is_logged=lambda _: False)) as updates:
        loss = None
        for _ in updates:
            if run.skipper is None or not run.skipper.count_in_a_row(run.progress.step):
                loss = run.passes.loss_meter.all_reduce_loss()
            if loss is not None and not after_update(loss, run.passes.noise):
                return None
    loop.evaluate(run)
    return InMemoryResult(run.progress.scores, run.best_metric)


def score_on_test_split(
    recipe: Recipe, weights: Path, *, saved: Mapping[str, Any] | None = None
) -> dict[str, float]:
    """Evaluate a finished run's weights on the test examples. `saved` says how the run prepared its data."""
    changes = {"data": recipe.data.model_copy(update={"validation": None}), "eval_train": False}
    with join_ranks(recipe.device, recipe.timeout_seconds) as cluster:
        return _build_for_scoring(
            recipe.model_copy(update=changes), weights, saved, cluster
        ).evaluator.evaluate()


def score(
    recipe: Recipe, weights: Path, *, nproc: int = 1, json_file: Path | None = None
) -> dict[str, float]:
    """`longstride eval`: print and return the scores of some weights, on the examples that the recipe evaluates."""
    if nproc > 1:
        return _on_new_ranks(partial(score, recipe, weights, json_file=json_file), nproc)
    with join_ranks(recipe.device, recipe.timeout_seconds) as cluster:
        with cluster.fail_on_all_ranks():
            if not (weights := file_in(weights)).is_file():
                raise TrainingError(f"There is no file {weights}.")
            if json_file is not None and cluster.is_main and not os.access(json_file.parent, os.W_OK):
                raise TrainingError(f"Cannot write {json_file}: its folder is missing, or is not writable.")
            saved = data_state_of(weights)
        run = _build_for_scoring(recipe, weights, saved, cluster)
        with ready_to_train(recipe, cluster.device):
            scores = run.evaluator.evaluate()
        with cluster.fail_on_all_ranks():
            if cluster.is_main:
                report_scores(run, scores, json_file)
    return scores


def _build_for_scoring(
    recipe: Recipe, weights: Path, saved: Mapping[str, Any] | None, cluster: Cluster
) -> Run:
    """Replace the keys that concern only training, so that none of them can refuse the data or the device."""
    changes: dict[str, Any] = dict.fromkeys(("noise_scale", "cuda_graphs"), False)
    changes |= dict.fromkeys(
        ("epochs", "best_metric", "target_accuracy", "weight_average", "mixup", "cutmix")
    )
    changes |= {"steps": 1, "batch_size": recipe.batch_sizes[-1], "last_batch": "keep", "reference_model": {}}
    changes |= {"optimizer": OptimizerTable(name="sgd", lr=0), "schedule": Table(name="constant")}
    recipe = recipe.model_copy(update=changes | {"init_weights": str(weights)})
    with cluster.fail_on_all_ranks():
        data = data_for(recipe, saved, only_scores=True)
    return build_run(recipe, data, cluster, only_scores=True)


def _on_new_ranks(work: Callable[[], Any], nproc: int) -> Any:
    if placement := _launcher.placement():
        raise TrainingError(f"{placement.launcher} has started the ranks already. Leave out --nproc.")
    return launch(work, nproc)


def _build_and_load(
    recipe: Recipe, start: StartingPoint | None, cluster: Cluster, folder: Path
) -> tuple[Run, Parts]:
    """Build the run, and give it the state of the checkpoint that it goes on from. Every rank calls this."""
    note = ""
    with cluster.fail_on_all_ranks():
        data = data_for(recipe, None if start is None else start.checkpoint.data_state)
        identity = DataIdentity(data) if cluster.is_main else None
        if start is not None and identity is not None:
            note = start.check_data(identity, recipe.timeline(lambda: len(data.train)), " ".join(data.notes))
    saved_recipe = None if start is None else start.checkpoint.recipe
    run = build_run(recipe, data, cluster, saved_recipe=saved_recipe, scratch=folder)
    run.notes.append(note)
    task = run.passes.task
    parts = Parts(
        recipe,
        run.progress,
        identity,
        task.model,
        run.average,
        task.loss_module,
        run.updater,
        run.passes.noise,
    )
    if start is not None:
        if start.is_new_run:
            start.check_something_is_left(run.timeline, run.updater.schedule)
        elif task.objective.shifts_targets and start.checkpoint.is_migrated:
            raise migrations.refusal_of_unshifted_labels(start.checkpoint.path)
        start.load_into(parts, cluster)
        if run.skipper is not None:
            run.skipper.resume(run.progress.skipped_in_a_row)
        cluster.throttle()
    return run, parts


def _open_logs(
    reporter: Reporter, run: Run, folder: Path, tracker: Tracker | None, is_resumed: bool, show_progress: bool
) -> None:
    """Bring the folder back to where the run's progress stands, and give the reporter its destinations."""
    recipe, timeline = run.recipe, run.timeline
    if not is_resumed:  # These files would be from an attempt that left no checkpoint.
        remove_outdated(folder, METRICS_FILE, MLPERF_FILE, f"{CHECKPOINTS}/{BEST}")
    rewind_log(folder / MLPERF_FILE, run.progress)
    if recipe.mlperf_log is not None:
        reporter.mlperf = MlperfLog(folder / MLPERF_FILE, recipe.mlperf_log, timeline)
        if reporter.mlperf.is_new:
            passes = run.micro_batches.splitter.passes(timeline.batch_size)
            reporter.mlperf.start_run(
                run.updater.optimizer, run.updater.schedule, passes, recipe.seed, run.data
            )
    remove_results(folder)
    write_text(folder / "resolved.toml", to_toml(recipe))
    reporter.metrics = MetricsLog(folder, run.progress, tracker)
    if show_progress:
        reporter.display = ProgressDisplay(timeline, run.progress.step, run.last_step)


@contextmanager
def ready_to_train(recipe: Recipe, device: torch.device) -> Iterator[None]:
    """Set the device up for a run's updates, and explain any error of `torch.compile` in them."""
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    try:
        with _cuda_graphs.own_stream(device):
            yield
    except Exception as error:
        if not (recipe.compile and _torch.is_from_compiler(error)):
            raise
        cause = " ".join(str(error).partition("\n\n")[0].split())
        raise TrainingError(f"torch.compile has failed: {cause[:600]} Set compile = false.") from error
