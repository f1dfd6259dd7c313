"""The short runs of `advise`. They keep a constant rate, so that runs of unequal lengths can be compared."""

import math
from contextlib import closing
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple

from longstride import NoiseScale
from longstride.train.distributed.cluster import join
from longstride.train.evaluate import evaluate
from longstride.train.loop import update
from longstride.train.recipe.file import validate
from longstride.train.recipe.keys import Recipe
from longstride.train.run import prepare

FEWEST_UPDATES = 10
_PARTS_OF_A_BATCH = 4
_STRETCHES = 10
# A stretch goes on until the top of its range is within this factor of the bottom.
_WIDEST_RANGE = 2.0


class Stretch(NamedTuple):
    """The updates from `first` up to `end`, and their noise scale with its range."""

    first: int
    end: int
    value: float
    low: float
    high: float


@dataclass
class Probe:
    """What one short run saw.

    Attributes:
        levels: After each update, the mean training loss over the last quarter of the run so far. Runs that
            differ only in pace then lag by the same share.
        no_noise: Why the last stretch gave no noise scale, if it did not.
    """

    batch_size: int
    lr: float
    levels: list[float] = field(default_factory=list)
    stretches: list[Stretch] = field(default_factory=list)
    no_noise: str = ""
    diverged: bool = False

    def updates_to(self, level: float) -> int | None:
        reached = (n for n, each in enumerate(self.levels, start=1) if each <= level and n >= FEWEST_UPDATES)
        return next(reached, None)


def short_recipe(recipe: Recipe, batch_size: int, lr: float, expected: int, most: int, ranks: int) -> Recipe:
    """`recipe` for at most `most` updates, warmed up over a tenth of the `expected`, with batches in parts."""
    table: dict[str, Any] = recipe.model_dump() | dict.fromkeys(
        ("epochs", "reference_batch_size", "lr_scaling", "mlperf_log")
    )
    table |= {"steps": most, "batch_size": batch_size, "strategy": "ddp", "noise_scale": False}
    table["cuda_graphs"] = False  # `run` measures the noise scale, which a graph cannot.
    table["schedule"] = {"name": "constant", "warmup": min(max(FEWEST_UPDATES, expected // 10), most)}
    table["optimizer"]["lr"] = lr
    # No forward pass is larger than the recipe's own, which is known to fit in memory.
    largest = recipe.micro_batch_size or math.ceil(max(recipe.batch_sizes) / ranks)
    whole = ranks == 1 and largest >= batch_size
    table["micro_batch_size"] = max(2, math.ceil(batch_size / _PARTS_OF_A_BATCH)) if whole else largest
    # A batch of a few examples at the end of an epoch would be mostly noise.
    return validate(table | {"last_batch": "drop"}, "The short run")


def run(recipe: Recipe, level: float | None) -> Probe:
    """Train, writing nothing, until the loss falls to `level`; or without one, to the end or the target."""
    with join(recipe) as cluster:
        built = prepare(recipe, cluster, resuming=False)
        timeline, totals, first = built.timeline, [Fraction()], 0
        probe = Probe(timeline.batch_size, recipe.optimizer.lr or 0.0)
        noise = NoiseScale(built.model, smoothing=1, scaler=built.scaler)
        with closing(built.training_batches(range(timeline.total))) as batches:
            for step in range(1, timeline.total + 1):
                update(replace(built, noise=noise), batches, step - 1)
                if not math.isfinite(loss := built.tally.read()):
                    return replace(probe, diverged=True)
                # Exact running totals, since averaging anew at every update would take the square of their number.
                totals.append(totals[-1] + Fraction(loss))
                recent = math.ceil(step / 4)
                probe.levels.append(float((totals[-1] - totals[-1 - recent]) / recent))

                is_last, target, every = step == timeline.total, recipe.target_accuracy, recipe.eval_every
                if step >= FEWEST_UPDATES and level is not None:
                    is_last |= probe.levels[-1] <= level
                elif step >= FEWEST_UPDATES and target and every and timeline.is_due(every, step):
                    is_last |= evaluate(built)["accuracy"] >= target

                if is_last or (step - first) * _STRETCHES >= timeline.total:
                    value, low, high, _, probe.no_noise = noise.estimate()
                    if value and low and high and (is_last or high <= _WIDEST_RANGE * low):
                        probe.stretches.append(Stretch(first, step, value, low, high))
                        first, noise = step, NoiseScale(built.model, smoothing=1, scaler=built.scaler)
                if is_last:
                    break
    return probe
