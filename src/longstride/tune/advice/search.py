"""The search for a rate and a warm-up at one batch size and length, within a budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from longstride.tune.advice.probe import Trial
from longstride.tune.advice.resizing import Setting, rounded

# One seed's trials cannot tell apart losses that differ by less than this share.
TOO_CLOSE = 0.01


class Tuned(NamedTuple):
    """The best trial of a search.

    Attributes:
        is_inside: Whether a higher and a lower rate both did worse.
        centre: The bottom of a parabola through those three, which is the rate to try next.
    """

    best: Trial
    is_inside: bool
    centre: float


@dataclass
class Searcher:
    """Starts no trial that could take the examples of all of them past the `limit` that it is given.

    Attributes:
        cost: The examples in so many updates at a batch size.
    """

    run: Callable[[Setting, int, Trial | None], Trial]
    cost: Callable[[int, int], int]
    trials: list[Trial] = field(default_factory=list)

    @property
    def spent(self) -> int:
        return sum(trial.examples for trial in self.trials)

    def rate(self, start: Setting, steps: int, factor: float, limit: float) -> Tuned | None:
        """Walk from `start` in steps of `factor`, until the best has a worse rate on each side."""
        tried: dict[int, Trial] = {}
        best, power = 0, 0
        while trial := self.attempt(_at(start, factor**power), steps, tried.get(best), limit):
            tried[power] = trial
            best = min(tried, key=lambda each: (tried[each].loss, each))
            if math.isinf(tried[best].loss):
                power = best - 2
            elif missing := [each for each in (best + 1, best - 1) if each not in tried]:
                power = missing[0]
            else:
                shift = _bottom(*(tried[best + each].loss for each in (-1, 0, 1)))
                return Tuned(tried[best], True, tried[best].setting.lr * factor**shift)
        return Tuned(tried[best], False, tried[best].setting.lr) if tried else None

    def challenge(self, tuned: Tuned, setting: Setting, limit: float, margin: float = 0.0) -> Tuned:
        """Try one more setting, and keep it if its loss is lower by that share."""
        best = tuned.best
        trial = self.attempt(_at(setting, 1), best.steps, best, limit)
        is_better = trial is not None and trial.loss < best.loss - margin * abs(best.loss)
        return tuned._replace(best=trial) if trial and is_better else tuned

    def attempt(self, setting: Setting, steps: int, leader: Trial | None, limit: float) -> Trial | None:
        """Run one trial, unless the same trial has finished already. None if there is no room for it."""
        for trial in self.trials:
            if (trial.setting, trial.steps, trial.status) == (setting, steps, "finished"):
                return trial
        if self.spent + self.cost(steps, setting.batch_size) > limit:
            return None
        self.trials.append(
            self.run(setting, steps, leader if leader and leader.status == "finished" else None)
        )
        return self.trials[-1]


def _at(setting: Setting, factor: float) -> Setting:
    return setting._replace(lr=rounded(setting.lr * factor))


def _bottom(below: float, middle: float, above: float) -> float:
    """Where the parabola through three losses one apart is lowest, from the middle one."""
    if math.isinf(below) or math.isinf(above):  # The limit of the formula.
        return (math.isinf(below) - math.isinf(above)) / 2
    curvature = below - 2 * middle + above
    return (below - above) / (2 * curvature) if curvature else 0.0
