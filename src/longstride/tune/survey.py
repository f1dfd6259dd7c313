"""Finds the knee from two short runs: the noise scale of the first says at what batch to try the second."""

import math
from dataclasses import dataclass
from functools import partial

from longstride.train.distributed.launch import launch
from longstride.train.errors import Diverged, TrainingError
from longstride.train.recipe.keys import Recipe
from longstride.train.recipe.schedule import base_rate
from longstride.train.report.reporter import say
from longstride.tune import knee, probe
from longstride.tune.probe import Probe

_SMALLEST_BATCH = 4
_LOWER_RATES = (1, 1 / 3, 1 / 9)
# How far a count of updates may be off, from the seed and from a rate that was not tuned.
_COUNT_ERROR = 1.25


@dataclass
class Survey:
    """The knee with its range, and what it rests on.

    Attributes:
        first: The run at the recipe's own batch size.
        noise_knee: Where the noise scale alone puts the knee, if it could be measured.
        updates: For each batch size that got there, the updates to the first run's last loss.
        examples: How many all the runs trained on.
    """

    first: Probe
    noise_knee: float | None
    knee: float
    low: float
    high: float
    updates: dict[int, int]
    examples: int


def scaled_rate(recipe: Recipe, rate: float, size: int, new_size: int, knee_size: float) -> float:
    """Far below the knee this is the linear rule for SGD, and the square-root rule for those that normalise."""
    power = 1.0 if recipe.optimizer.name.lower().rpartition(":")[2] == "sgd" else 0.5
    return rate * knee.updates_ratio(knee_size, size, new_size) ** power


def survey(recipe: Recipe, size: int, examples: int, steps: int, nproc: int) -> Survey:
    probes: list[Probe] = []

    def attempt(size: int, rate: float, expected: int, most: int, level: float | None) -> Probe:
        work = partial(probe.run, probe.short_recipe(recipe, size, rate, expected, most, nproc), level)
        probes.append(done := launch(work, nproc) if nproc > 1 else work())
        outcome = (
            "diverged" if done.diverged else f"loss {done.levels[-1]:.4f} after {len(done.levels):,} updates"
        )
        say(f"batch {size:,} at rate {rate:.3g}: {outcome}")
        return done

    # The recipe's rate may need the longer warm-up that it was given.
    runs = (attempt(size, (base_rate(recipe) or 0) * factor, steps, steps, None) for factor in _LOWER_RATES)
    first = next((run for run in runs if not run.diverged and run.levels[-1] < run.levels[0]), None)
    if first is None:
        raise Diverged(
            "The loss did not fall in any of the short runs. advise starts from a recipe that trains: change "
            "optimizer.lr, or raise --length."
        )
    level, noise_knee = first.levels[-1], _noise_knee(first)
    updates = {size: first.updates_to(level) or len(first.levels)}

    # A noise scale that cannot be told from infinity is far above the batch.
    guess = noise_knee or 4.0 * size
    other = _other_size(size, guess, examples)
    expected = math.ceil(updates[size] * knee.updates_ratio(guess, other, size))
    # The noise scale tends to fall short of the knee, so go halfway to the rate for a distant one.
    rate = math.sqrt(math.prod(scaled_rate(recipe, first.lr, size, other, k) for k in (guess, 1e18)))
    for factor in _LOWER_RATES[:2] if other != size else ():
        most = max(4 * expected, 2 * probe.FEWEST_UPDATES)
        if count := attempt(other, rate * factor, expected, most, level).updates_to(level):
            updates[other] = count
            break

    if len(updates) == 2:
        small, large = sorted(updates)
        fits = (
            knee.fit({small: updates[small] * e, large: updates[large]})
            for e in (1, 1 / _COUNT_ERROR, _COUNT_ERROR)
        )
        found, low, high = (each.batch_size for each in fits)
    elif noise_knee is not None:
        found, low, high = noise_knee, noise_knee / 4, noise_knee * 4
    else:
        raise TrainingError(
            f"No second batch size reached the loss of {level:.4f}, and there is no noise scale to go by: "
            f"{first.no_noise or 'the parts of a batch do not differ'}. Raise --length, or use longstride sweep."
        )
    cost = sum(each.batch_size * len(each.levels) for each in probes)
    return Survey(first, noise_knee, found, low, high, updates, cost)


def _noise_knee(run: Probe) -> float | None:
    """The fewest examples over the fewest updates, for a noise scale that changes along the run.

    An update at the noise scale N makes 1 / (1 + N / B) of the progress that an infinite batch would.
    """
    progress = {each: (each.end - each.first) / (1 + each.value / run.batch_size) for each in run.stretches}
    return (
        sum(each.value * part for each, part in progress.items()) / sum(progress.values())
        if progress
        else None
    )


def _other_size(size: int, guess: float, examples: int) -> int:
    """A power of two on the far side of the guess, if there is room, and at least four times away."""
    upward = size < 4 * _SMALLEST_BATCH or (size < guess and 4 * size <= examples)
    wanted = max(2 * guess, 4 * size) if upward else max(min(guess, size / 4), _SMALLEST_BATCH)
    return min(2 ** round(math.log2(wanted)), examples)
