"""The search for the best value of a setting, within a budget.

The values to try form a ladder, on which each rung is a multiple of the rung below. The search moves along the
ladder until the best rung has a worse rung on each side. `sweep --widen` calls `next_rung` once in each round of
runs. `advise` calls it through `Search`.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from longstride._search.trial import Trial

# Trials with one seed cannot tell apart losses that differ by less than this share.
TOO_CLOSE = 0.01
# On a validation split of n targets, chance moves the difference of two losses by about this share divided by √n.
_SPREAD_OF_ONE_TARGET = 0.5
_MOST_CONFIRMING_RUNS = 3
# Above the best learning rate the loss often jumps, and a parabola would then put the minimum too far below the jump.
_FURTHEST_SHIFT = 1 / 3
# A loss that rises by this share from one rung to the next has jumped.
_CLIFF = 0.1


def next_rung(tried: Collection[int], best: int | None) -> int | None:
    """Return the rung to try next, or None once both neighbours of the best rung have been tried.

    `best` is None if no trial has finished. The learning rate is then probably far too high.
    """
    if best is None:
        return min(tried) - 2
    return next((rung for rung in (best + 1, best - 1) if rung not in tried), None)


class Setting(NamedTuple):
    """What `Search` varies.

    Attributes:
        warmup: A share of the run, or None to leave the schedule as it is.
        momentum: None to leave the momentum as it is.
        on_reference: Whether the reference model is trained in place of the model.
    """

    optimizer: str
    batch_size: int
    steps: int
    lr: float
    warmup: float | None = None
    momentum: float | None = None
    on_reference: bool = False

    def with_lr(self, lr: float) -> "Setting":
        return self._replace(lr=rounded(lr))

    def __str__(self) -> str:
        momentum = "" if self.momentum is None else f", momentum {self.momentum:g}"
        warmup = "" if self.warmup is None else f", warm-up {self.warmup:.0%}"
        return f"{self.optimizer} at batch {self.batch_size:,}, learning rate {self.lr:.3g}{momentum}{warmup}"


class Tuned(NamedTuple):
    """The result of a search for a learning rate.

    Attributes:
        is_inside: Whether a higher and a lower learning rate both did worse than the `best` trial.
        estimated_lr: The learning rate at the bottom of the parabola through those three trials.
        is_near_cliff: Whether the next higher learning rate failed, or did far worse.
    """

    best: Trial[Setting]
    is_inside: bool
    estimated_lr: float
    is_near_cliff: bool = False


@dataclass
class Search:
    """Runs trials one at a time. No trial starts if it could take the cost of all trials past a `limit`.

    Attributes:
        run: Runs a setting. It also gets the leading trial, if any, and may drop a run that is far behind the leader.
        examples: Counts the examples that a setting trains on.
        reference_share: The cost of an example on the reference model. On the model itself, an example costs 1.
    """

    run: Callable[[Setting, Trial | None], Trial]
    examples: Callable[[Setting], int]
    reference_share: float = 1.0
    trials: list[Trial[Setting]] = field(default_factory=list)

    @property
    def spent(self) -> float:
        return sum(trial.examples * self._price(trial.setting) for trial in self.trials)

    def cost(self, setting: Setting) -> float:
        return self.examples(setting) * self._price(setting)

    def tune_lr(self, start: Setting, factor: float, limit: float) -> Tuned | None:
        """Search the ladder of learning rates that lie `factor` apart. None if no trial fits within the limit."""
        tried: dict[int, Trial[Setting]] = {}
        best = rung = 0
        while trial := self.attempt(start.with_lr(start.lr * factor**rung), tried.get(best), limit):
            tried[rung] = trial
            best = min(sorted(tried), key=lambda each: tried[each].loss)
            if (following := next_rung(tried, best if tried[best].scores else None)) is None:
                below, middle, above = (tried[best + offset].loss for offset in (-1, 0, 1))
                lr = tried[best].setting.lr * factor ** bottom_of_parabola(below, middle, above)
                return Tuned(tried[best], True, lr, above > middle + _CLIFF * abs(middle))
            rung = following
        return Tuned(tried[best], False, tried[best].setting.lr) if tried else None

    def confirm(self, own: Setting, proposed: Setting, limit: float) -> list[Trial[Setting]]:
        """Run the user's own setting and then the proposed setting, and return those trials in order.

        Only whole runs can confirm a change: a smaller batch has other noise, and overfitting sets in late. After a
        clear failure the learning rate is halved, if the limit allows another run.
        """
        baseline = self.attempt(own, None, limit)
        assert baseline is not None, "The caller must leave room for two runs."
        runs = [baseline]
        while len(runs) <= _MOST_CONFIRMING_RUNS and (trial := self.attempt(proposed, None, limit)):
            runs.append(trial)
            if trial.status == "finished" and not _has_clearly_lower_loss(baseline, trial):
                break
            proposed = proposed.with_lr(proposed.lr / 2)
        return runs

    def attempt(self, setting: Setting, leader: Trial | None, limit: float) -> Trial[Setting] | None:
        """Run a trial, or reuse the trial of the same setting. None if it does not fit within the limit."""
        for trial in self.trials:
            if trial.setting == setting:
                return trial
        if round(self.spent + self.cost(setting) - limit, 6) > 0:
            return None
        self.trials.append(self.run(setting, leader if leader and leader.status == "finished" else None))
        return self.trials[-1]

    def _price(self, setting: Setting) -> float:
        return self.reference_share if setting.on_reference else 1


def winner(own: Trial, *changes: Trial) -> Trial[Setting]:
    """Return the first change that clearly lowers the loss and does not worsen the metric, or else `own`."""
    return next((run for run in changes if _has_clearly_lower_loss(run, own) and run.merit >= own.merit), own)


def rounded(value: float) -> float:
    """Round to the three digits that the advised flags show."""
    return float(f"{value:.3g}")


def bottom_of_parabola(below: float, middle: float, above: float) -> float:
    """Given the losses of three neighbouring rungs, return how many rungs above the middle their minimum lies."""
    if math.isinf(below) or math.isinf(above):
        return (math.isinf(below) - math.isinf(above)) * _FURTHEST_SHIFT
    curvature = below - 2 * middle + above
    shift = (below - above) / (2 * curvature) if curvature else 0.0
    return max(-_FURTHEST_SHIFT, shift)


def _has_clearly_lower_loss(trial: Trial, other: Trial) -> bool:
    margin = max(TOO_CLOSE, _SPREAD_OF_ONE_TARGET / math.sqrt(trial.targets or math.inf))
    return trial.loss + margin * abs(trial.loss) < other.loss
