"""The training loop."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from pathlib import Path

import torch

from longstride._signals import StopRequest, stopped_by
from longstride.train import checkpoint, objective
from longstride.train.average import update_average
from longstride.train.checkpoint import DIVERGED_ADVICE, Progress
from longstride.train.data.batches import MicroBatch, derive_seed, training_pieces
from longstride.train.distributed.parallel import reducing_gradients
from longstride.train.errors import Diverged, Interrupted
from longstride.train.evaluate import evaluate
from longstride.train.models import predict
from longstride.train.report.reporter import Reporter
from longstride.train.run import Run


def fit(run: Run, progress: Progress, folder: Path, report: Reporter, stop: StopRequest) -> None:
    """Train from `progress.step` to the end of the run, or to the recipe's earlier limit or target."""
    recipe, timeline, cluster = run.recipe, run.timeline, run.cluster

    def due(every: int | str | None) -> bool:
        return progress.step >= run.last_step or (every is not None and timeline.is_due(every, progress.step))

    def is_stopping() -> bool:
        return bool(cluster.sum([stop.signal_number])[0])

    def stop_if(stopping: bool) -> None:
        if stopping:
            number = max(cluster.gather(stop.signal_number))
            raise Interrupted(
                f"{stopped_by(number)} after update {progress.step:,}, which is saved. "
                f"Run again with --out {folder} to resume.",
                number,
            )

    # A run that was stopped by a signal may still owe the evaluation of its last update.
    if progress.step and progress.scored_at != progress.step and due(recipe.eval_every):
        stop_if(not score(run, progress, report, is_stopping))
        checkpoint.save(run, progress, folder)
    if reached_target(run, progress):
        return

    steps = range(progress.step, run.last_step)
    pieces = training_pieces(run.splitter, timeline, recipe.seed, steps)
    with closing(run.load(run.data.train, pieces)) as loader:
        for step in steps:
            started = time.perf_counter()
            lr = run.schedule(run.optimizer.applied_updates)
            loss, examples = update(run, loader, step)

            # One message settles both the loss and whether any rank was asked to stop.
            loss, examples, signals = cluster.sum([loss, examples, stop.signal_number])
            if not math.isfinite(loss):
                raise Diverged(f"The loss is {loss} at update {step + 1:,}. {DIVERGED_ADVICE}")
            progress.step += 1
            progress.seconds += time.perf_counter() - started
            progress.backend = "+".join(run.optimizer.backends_used) or progress.backend
            report.update(progress, loss, lr, examples)

            stopping = bool(signals)
            if due(recipe.eval_every) and not stopping:
                stopping = not score(run, progress, report, is_stopping) or is_stopping()
            is_best, is_done = progress.best_step == progress.step, reached_target(run, progress)
            if due(recipe.checkpoint_every) or is_best or is_done or stopping:
                checkpoint.save(run, progress, folder)
            stop_if(stopping)
            if is_done:
                return


def update(run: Run, loader: Iterator[MicroBatch], step: int) -> tuple[float, float]:
    """Take one update. Return this rank's part of the batch's mean loss, and of its size."""
    total, examples = torch.zeros((), dtype=torch.float32, device=run.cluster.device), 0
    for inputs, targets, piece in loader:
        run.cluster.seed(derive_seed("forward", run.recipe.seed, step, piece.position))
        with reducing_gradients(run.parallel_model, enabled=piece.last):
            with run.autocast():
                loss = objective.mean(run.loss(predict(run.parallel_model, inputs), targets))
            # Each micro-batch weighs as much as its share of the batch. DDP and FSDP2 then divide by
            # the number of ranks, which is undone here.
            loss = loss * (piece.examples / piece.batch_size)
            with run.noise.measure(piece.examples, last=piece.last) if run.noise else nullcontext():
                run.scaler.scale(loss * run.cluster.world_size).backward()
        if piece.examples:
            total += loss.detach()
            examples += piece.examples
        if piece.last:
            break
        run.cluster.flush()

    run.scaler.step(run.optimizer)
    run.scaler.update()
    run.optimizer.zero_grad()
    if run.average is not None and run.recipe.weight_average is not None:
        update_average(run.average, run.model, run.recipe.weight_average, step + 1)
    run.cluster.flush()
    return total.item(), examples


def score(run: Run, progress: Progress, report: Reporter, is_stopping: Callable[[], bool]) -> bool:
    """Evaluate, and note whether the result is the best so far. False if a stop signal cut that short."""
    report.start_evaluation(progress.step)
    if not (scores := evaluate(run, is_stopping)):
        return False
    if not math.isfinite(scores["loss"]):
        where = f"on the {run.data.split} set after update {progress.step:,}"
        raise Diverged(f"The loss is {scores['loss']} {where}. {DIVERGED_ADVICE}")
    progress.scores, progress.scored_at = scores, progress.step

    value = scores[run.best_metric]
    highest = run.recipe.maximises(run.best_metric)
    # After a resume, an update may be scored a second time.
    best = None if progress.best_step == progress.step else progress.best_score
    if math.isfinite(value) and (best is None or (value > best if highest else value < best)):
        progress.best_score, progress.best_step = value, progress.step
    report.end_evaluation(progress)
    return True


def reached_target(run: Run, progress: Progress) -> bool:
    target = run.recipe.target_accuracy
    return (
        target is not None and progress.scored_at == progress.step and progress.scores["accuracy"] >= target
    )
