"""What a run says about itself: the lines that it prints at its start, and the files that it leaves at its end."""

import json
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from longstride.train.data.text.masked import mixture_in
from longstride.train.model.modes import turn_on_caches
from longstride.train.model.pretrained import is_from_transformers
from longstride.train.output import export
from longstride.train.output.folder import remove_outdated
from longstride.train.output.logs import curves
from longstride.train.output.logs.console import format_scores, json_safe, say
from longstride.train.output.logs.reporter import Reporter
from longstride.train.output.weights import LOSS_FILE, WEIGHTS_FILE, gather_weights, write_weights
from longstride.train.recipe.schedule import describe_scaling
from longstride.train.run import Run
from longstride.train.support.storage import write_text


def announce(run: Run, last_lines: list[str]) -> None:
    """The first rank of each node describes its node, and rank 0 describes the run."""
    cluster, data = run.cluster, run.data
    optimizer, backend = run.updater.describe()
    if cluster.local_rank == 0:
        say(
            f"{cluster.describe_node()}; longstride {version('longstride')}, torch {torch.__version__}, "
            f"Python {platform.python_version()}; back end {backend}"
        )
    if not cluster.is_main:
        return
    mixture = mixture_in(data.train)
    lines = [
        f"{describe_model(run)} ({len(data.train):,} training and {len(data.test):,} {data.split} examples)",
        *data.notes,
        *run.notes,
        str(data.normalization or ""),
        f"{optimizer}: {run.timeline.total:,} updates at {describe_batch(run)}",
        describe_scaling(run.recipe),
        "" if mixture is None else mixture.describe_epochs(run.timeline.examples_after(run.last_step)),
        *last_lines,
    ]
    say("\n".join(filter(None, lines)))


def describe_model(run: Run) -> str:
    weights = sum(parameter.numel() for parameter in run.passes.task.model.parameters())
    return f"{run.recipe.model.name} ({weights:,} weights, {_precision_of(run)}) on {run.recipe.data.name}"


def describe_batch(run: Run) -> str:
    """The batch, and how it is divided among the ranks."""
    recipe, data, ranks, text = run.recipe, run.data, run.cluster.world_size, run.timeline.describe_batch()
    if data.sequence_length:
        text += f" ({' and '.join(f'{size * data.sequence_length:,}' for size in recipe.batch_sizes)} tokens)"
    passes = run.micro_batches.splitter.passes(min(run.timeline.batch_size, len(data.train)))
    text += f", as {ranks} rank(s) x {passes} micro-batch(es)"
    if ranks > 1:
        text += f" under {recipe.strategy}" + (
            f" with shard_size {recipe.shard_size}" if recipe.shard_size else ""
        )
    return text


def remove_results(folder: Path) -> None:
    """Remove what `write_results` or a sweep left at an earlier end of the run. result.json goes first."""
    names = (
        "result.json",
        "test.json",
        "diverged.json",
        WEIGHTS_FILE,
        LOSS_FILE,
        export.DESCRIPTION,
        "curves.png",
    )
    remove_outdated(folder, *names)
    export.remove_folders(folder)


def write_results(run: Run, reporter: Reporter, folder: Path) -> dict[str, Any]:
    """Write the final weights and the plot, and return what result.json holds. Every rank calls this."""
    recipe, progress, task, result = run.recipe, run.progress, run.evaluator.task, _gather_result(run, folder)
    run.evaluator.use_evaluation_weights()
    if run.passes.strategy.shards_weights:
        for state in run.updater.optimizer.state.values():
            state.clear()  # The state is saved, and freeing it makes room for gathering the weights.
    weights = gather_weights(task.model, run.cluster, folder)
    turn_on_caches(task.model)
    with run.cluster.fail_on_all_ranks():
        if reporter.metrics is not None:
            write_weights(weights, task.loss_module, folder)
            export.describe_weights(recipe, run.data, folder)
            if export.has_adapter(task.model):
                export.save_adapter(task.model, weights, run.passes.task.model, run.data, folder)
            elif is_from_transformers(task.model):
                export.save_for_transformers(task.model, weights, run.data, folder)
            if reporter.mlperf is not None:
                target = recipe.target_accuracy
                reporter.mlperf.stop(success=target is None or progress.has_reached(target))
            curves.save_curves(reporter.metrics.records, run.data.split, folder / "curves.png")
            # This file is written last, so that its presence means that the other files are there.
            write_text(folder / "result.json", json.dumps(result, indent=2) + "\n")
            say(
                f"Finished {progress.step:,} updates in {progress.seconds:.1f} s on the {progress.backend} "
                f"back end: {run.data.split} {format_scores(progress.scores)}\nSee {folder / 'result.json'}"
            )
    return result


def report_scores(run: Run, scores: dict[str, float], json_file: Path | None) -> None:
    """What `longstride eval` says."""
    data = run.data
    heading = f"{describe_model(run)} ({len(data.test):,} {data.split} examples)"
    say("\n".join(filter(None, [heading, *data.notes, *run.notes, f"{data.split} {format_scores(scores)}"])))
    if json_file is not None:
        write_text(json_file, json.dumps({**json_safe(scores), "split": data.split}, indent=2) + "\n")


def _gather_result(run: Run, folder: Path) -> dict[str, Any]:
    progress, timeline, step = run.progress, run.timeline, run.progress.step
    stopped_by = "end" if step >= timeline.total else "max_steps"
    result: dict[str, Any] = {
        "accuracy": None,
        **json_safe(progress.scores),
        "split": run.data.split,
        "steps": step,
        "epochs": timeline.epochs_after(step),
        "examples_trained": timeline.examples_after(step),
        "skipped_updates": run.skipped_updates(),
        "stopped_by": "target_accuracy" if progress.has_reached(run.recipe.target_accuracy) else stopped_by,
        "best": {"metric": run.best_metric, "value": progress.best_score, "step": progress.best_step},
        "batch_size": timeline.place(step - 1).size,
        "world_size": run.cluster.world_size,
        "backend": progress.backend,
        "device": run.cluster.device.type,
        "precision": _precision_of(run),
        "cuda_graphs": run.passes.replayer.has_replayed,
        "seconds": round(progress.seconds, 3),
        "peak_memory_gib": run.peak_memory.gather_gib(),
        "folder": str(folder),
    }
    if run.passes.noise is not None:
        result["noise_scale"] = run.passes.noise.estimate().value
    if run.data.sequence_length is not None:
        result["tokens_trained"] = timeline.examples_after(step) * run.data.sequence_length
    return result


def _precision_of(run: Run) -> str:
    return str(run.passes.task.dtype).removeprefix("torch.")
