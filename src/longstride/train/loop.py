"""The training loop."""

import math
import time
from collections.abc import Callable, Generator
from contextlib import closing

from longstride.train.distributed.stopping import StopVote
from longstride.train.output.checkpoint.saver import Saver
from longstride.train.output.logs.reporter import Reporter
from longstride.train.run import Run
from longstride.train.support.errors import DIVERGED_ADVICE, Diverged, Interrupted
from longstride.train.support.signals import stopped_by


def updates(run: Run, is_logged: Callable[[int], bool]) -> Generator[dict[str, float], None, None]:
    """Take the run's remaining updates. After each, yield the learning rate and gradient norm if it `is_logged`."""
    updater, passes, replayer, skipper = run.updater, run.passes, run.passes.replayer, run.skipper
    # Under loss scaling, an overflow of the gradient is normal, and the loss scaling skips that update.
    checks_gradient = skipper is not None and not updater.scaler.is_enabled()

    def apply_gradients() -> None:
        updater.step(None if skipper is None else skipper.skips)
        updater.optimizer.zero_grad(set_to_none=not replayer.needs_gradients_in_place)
        passes.loss_meter.end_update()

    steps = range(run.progress.step, run.last_step)
    with closing(run.micro_batches.for_training(steps)) as batches, closing(replayer):
        for step in steps:
            updater.prepare_update(step)
            if skipper is not None:
                skipper.before_passes()
            passes.compute_gradients(batches, step)
            logs = is_logged(step + 1)
            grad_norm = updater.all_reduce_grad_norm() if logs or checks_gradient else 0.0
            if skipper is not None:
                skipper.decide(passes.loss_meter.running, grad_norm if checks_gradient else 0.0)
            measured = {}
            if logs:  # Both values make the host wait for the device.
                measured["lr"] = updater.schedule(updater.applied_updates(step))
                measured["grad_norm"] = float(grad_norm) / updater.scaler.get_scale()
            replayer.run_step(apply_gradients)  # This calls the function, or replays a CUDA graph of it.
            if run.average is not None:
                run.average.update(step + 1)
            run.cluster.throttle()
            run.progress.step += 1
            yield measured


def fit(run: Run, saver: Saver, reporter: Reporter, vote: StopVote) -> None:
    """Train to the end of the run or to its target, with logs, evaluations and checkpoints along the way."""
    recipe, progress, first_step = run.recipe, run.progress, run.progress.step

    def is_due(every: int | str | None, step: int) -> bool:
        return step >= run.last_step or (every is not None and run.timeline.is_due(every, step))

    def stop() -> None:
        saver.wait()
        number = vote.signal_number()
        raise Interrupted(
            f"{stopped_by(number)} after update {progress.step:,}, which is saved. "
            f"Run again with --out {saver.folder} to resume.",
            number,
        )

    # A signal may have stopped the run before the evaluation of its last update.
    if progress.step and progress.scored_at != progress.step and is_due(recipe.eval_every, progress.step):
        if not _evaluate_and_report(run, reporter, vote):
            stop()
        saver.save()
        saver.wait()
    if progress.has_reached(recipe.target_accuracy):
        return

    started = time.perf_counter()
    with closing(updates(run, lambda step: step == 1 or is_due(recipe.log_every, step))) as taken:
        for measured in taken:
            evaluates = is_due(recipe.eval_every, progress.step)
            saves = is_due(recipe.checkpoint_every, progress.step) or progress.is_best

            # In most updates the host reads nothing, and goes on to queue the next update.
            is_stopping, loss = vote.poll(), None
            if measured or evaluates or saves or is_stopping:
                loss, is_stopping = _all_reduce_checked_loss(run, first_step), vote.settle()
                progress.backend = run.updater.backends_used() or progress.backend
            progress.seconds += time.perf_counter() - started
            reporter.show_update(loss)
            if measured and loss is not None:
                _log_on_rank_0(run, reporter, {"batch_loss": loss} | measured)

            if evaluates and not is_stopping:
                saver.wait()  # The loader must not fork its workers while a thread is saving.
                is_stopping = not _evaluate_and_report(run, reporter, vote) or vote.settle()
            is_done = progress.has_reached(recipe.target_accuracy)
            if saves or progress.is_best or is_done or is_stopping:
                saver.save()
            if is_stopping:
                stop()
            if is_done:
                return
            started = time.perf_counter()


def evaluate(run: Run, is_stopping: Callable[[], bool] = lambda: False) -> bool:
    """Record the scores in the run's progress. Return False if `is_stopping` cut the evaluation short."""
    if not (scores := run.evaluator.evaluate(is_stopping)):
        return False
    if not math.isfinite(scores["loss"]):
        where = f"on the {run.data.split} set after update {run.progress.step:,}"
        raise Diverged(f"The loss is {scores['loss']} {where}. {DIVERGED_ADVICE}")
    run.progress.record_scores(scores, run.best_metric, maximises=run.recipe.maximises(run.best_metric))
    return True


def _evaluate_and_report(run: Run, reporter: Reporter, vote: StopVote) -> bool:
    reporter.start_evaluation()
    if is_complete := evaluate(run, vote.poll):
        noise = "" if run.passes.noise is None else f"  {run.passes.noise.estimate()}"
        with run.cluster.fail_on_all_ranks():
            reporter.end_evaluation(noise)
    return is_complete


def _all_reduce_checked_loss(run: Run, first_step: int) -> float:
    """Return the last update's loss. Raise if an update since `first_step` was not finite, and could not be skipped."""
    loss = run.passes.loss_meter.all_reduce_loss()
    run.progress.skipped_in_a_row = (
        0 if run.skipper is None else run.skipper.count_in_a_row(run.progress.step)
    )
    if run.skipper is None and not math.isfinite(loss):
        step = first_step + run.passes.loss_meter.gather_finite_updates() + 1
        raise Diverged(f"The loss is {loss} at update {step:,}. {DIVERGED_ADVICE}")
    return loss


def _log_on_rank_0(run: Run, reporter: Reporter, values: dict[str, float]) -> None:
    trust_ratios, noise = run.updater.gather_trust_ratios(), run.passes.noise
    if noise is not None and (noise_scale := noise.estimate().value) is not None:
        values["noise_scale"] = noise_scale
    if run.skipper is not None:
        values["skipped_updates"] = run.skipped_updates()
    values["peak_memory_gib"] = run.peak_memory.gather_gib()
    with run.cluster.fail_on_all_ranks():
        reporter.log_update(values, trust_ratios)
