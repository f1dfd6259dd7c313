"""`ls.advise`: the search of `longstride advise`, over a function that trains in the user's own loop."""

import math
import os
import warnings
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, SupportsFloat

import torch

from longstride._search import stages
from longstride._search.ladder import Search, Setting, winner
from longstride._search.trial import Trial as Result
from longstride.advice.runner import BatchTooLarge, Runner
from longstride.advice.values import Advice, Arguments, Trial

__all__ = ["Advice", "Trial", "advise"]


def advise(
    run: Callable[[Trial], SupportsFloat],
    *,
    batch_size: int,
    examples: int,
    lr: float,
    reference_batch_size: int,
    budget: float = stages.DEFAULT_BUDGET,
    momentum: float | None = 0.9,
    warmup: float = 0.05,
    beta2: float | None = None,
    weight_decay: float | None = None,
    weight_average: float | None = None,
    record: str | os.PathLike[str] | None = None,
) -> Advice:
    """Find the learning rate, the momentum and the warm-up for a larger batch, and confirm them with a whole run.

    Most trials have a smaller batch than `batch_size`. Two whole runs then compare the result with your own settings,
    which are the arguments from `lr` on. In a distributed job every rank calls this, and the ranks' losses are
    averaged.

    Args:
        run: Trains a new model as the trial says, always from the same seed, and returns a validation loss. The trial
            has failed if the loss is not finite, or if `run` raises FloatingPointError or runs out of memory.
        batch_size: The global batch size that you want to train with.
        examples: How many examples a whole run trains on, over all its epochs.
        lr: Your learning rate at `reference_batch_size`. It need not be good.
        reference_batch_size: The batch size that your settings are for. A trial's batch size is a multiple of it, or
            is `batch_size`.
        budget: The most examples to train on, counted in whole runs.
        momentum: Your momentum, or None if `run` does not use `trial.momentum`.
        warmup: Your warm-up, as a share of the run.
        beta2, weight_decay, weight_average: Your values, which each trial gets scaled by the published rules. Give
            `weight_decay` only if it is decoupled, as in AdamW and Muon. `weight_average` is the average's decay.
        record: A file in which each trial's result is kept. Given again, it lets an interrupted search go on. After
            you have changed `run`, delete the file.

    Returns:
        The advice. It has the attributes of a trial, so `run(advice)` trains it.

    Example:
        >>> import math, longstride as ls
        >>> def run(trial):  # This stands in for training.
        ...     return 1 + math.log(trial.lr / 0.1) ** 2 + abs(trial.momentum - 0.8)
        >>> advice = ls.advise(run, batch_size=1024, examples=102_400, lr=0.01, reference_batch_size=32)
        >>> advice.outcome, advice.steps, round(advice.lr, 1), round(advice.momentum, 1)
        ('confirmed', 100, 0.1, 0.8)
    """
    if not callable(run):
        raise TypeError(f"run must be a function that takes a trial and returns a loss, not {run!r}.")
    scaled = beta2, weight_decay, weight_average
    given = Arguments(
        batch_size, examples, lr, reference_batch_size, budget, warmup, momentum, *scaled
    ).checked()
    runner = Runner(run, given, None if record is None else Path(record))
    search, own = Search(runner.run, lambda setting: setting.batch_size * setting.steps), runner.own
    limit, largest = given.budget * given.examples, given.batch_size
    held_back = stages.runs_held_back(given.budget) * search.cost(own)
    shortest = search.cost(_scaled_down(own, 0, given, largest))
    if shortest > limit:
        raise ValueError(
            f"A budget of {budget:g} runs is less than one trial. Give budget={stages.DEFAULT_BUDGET}."
        )
    obstacle = "" if held_back + shortest <= limit else f"a budget of {budget:g} runs is too small"
    trial_limit = limit if obstacle else limit - held_back

    proposed: Setting | None = None
    runs: list[Result[Setting]] = []
    # If a trial's batch size runs out of memory, the search starts again below it, and reuses the trials that it can.
    while proposed is None or not (runs or obstacle):
        try:
            if proposed is None:
                proposed = _propose(search, own, given, trial_limit, largest)
            else:
                runs = search.confirm(own, proposed, limit)
        except BatchTooLarge as failure:
            size, unit = failure.args[0], given.reference_batch_size
            obstacle = (
                f"batch size {size:,} runs out of memory. Let run accumulate gradients over micro-batches"
            )
            if size <= unit:
                raise torch.OutOfMemoryError(f"There is no advice, because even {obstacle}.") from None
            largest = max(unit, size // 2 // unit * unit)

    tried = [(runner.trial_of(each.setting), each.loss) for each in search.trials]
    if not runs:
        message = f"The advice keeps your own settings, as no change can be confirmed: {obstacle}."
        warnings.warn(f"{message} The trials' result is in advice.unconfirmed.", stacklevel=2)
        outcome: dict[str, Any] = {"outcome": "untested", "unconfirmed": runner.trial_of(proposed)}
        return Advice(**asdict(runner.trial_of(own)), **outcome, trials=tried)
    if (best := winner(*runs)).status != "finished":
        raise RuntimeError(
            "The whole runs have failed, also with your own settings. Lower lr, or raise the budget."
        )
    outcome = {
        "outcome": "kept" if best is runs[0] else "confirmed",
        "loss": best.loss,
        "own_loss": runs[0].loss,
    }
    return Advice(**asdict(runner.trial_of(best.setting)), **outcome, trials=tried)


def _propose(search: Search, own: Setting, given: Arguments, limit: float, largest: int) -> Setting:
    """Run the trials, at batch sizes up to `largest`."""
    scale = stages.trial_scale(limit / given.examples / stages.RUNS_FOR_TRIALS)
    pilot, main = (
        _scaled_down(own, share * scale, given, largest) for share in (stages.PILOT_SHARE, stages.MAIN_SHARE)
    )
    reference = own._replace(
        batch_size=given.reference_batch_size, steps=given.examples // given.reference_batch_size or 1
    )
    momentum = None if given.momentum is None else stages.first_momentum(own.steps)
    start = pilot._replace(warmup=stages.FIRST_WARMUP, momentum=momentum)
    start = start.with_lr(stages.carried(given.lr, reference, pilot))
    found = stages.tune(search, start, main, [stages.SHORT_WARMUP, stages.LONG_WARMUP], limit)
    if math.isinf(found.main.best.loss):
        raise RuntimeError(
            f"Every trial has failed, down to the learning rate {min(each.setting.lr for each in search.trials):.3g}. "
            "advise starts from settings that train."
        )
    return stages.proposal(found, own)


def _scaled_down(own: Setting, share: float, given: Arguments, largest: int) -> Setting:
    unit = given.reference_batch_size
    trial = stages.scaled_down(own, share, smallest=unit, unit=unit)
    return trial._replace(batch_size=min(trial.batch_size, largest))
