"""Whole runs, which decide whether the setting from the short trials is advised, or the recipe's own.

Short trials cannot decide that. The highest stable learning rate falls as a run gets longer, and overfitting sets
in late.
"""

import math
from dataclasses import dataclass

from longstride.tune.advice.probe import Trial
from longstride.tune.advice.resizing import Setting, rounded
from longstride.tune.advice.search import TOO_CLOSE, Searcher

# After a failure the learning rate is halved, as the budget allows.
_MOST_ATTEMPTS = 3
# On a validation split of n targets, chance moves the difference of two losses by about this share over √n.
_SPREAD_OF_A_TARGET = 0.5


@dataclass
class Confirmation:
    """The whole runs at one batch size.

    Attributes:
        own: The run with the recipe's own settings.
        attempts: The runs that tried to beat it, in order.
    """

    own: Trial
    attempts: list[Trial]

    @property
    def winner(self) -> Trial:
        return next((each for each in self.attempts if _beats(each, self.own)), self.own)


def confirm(searcher: Searcher, own: Setting, proposed: Setting, steps: int, limit: float) -> Confirmation:
    """Run both settings for the `steps` of a whole run. The caller leaves room for these two runs below `limit`."""
    # It has no leader, so it is never dropped: a run that trains slowly may still end with the better score.
    baseline = searcher.attempt(own, steps, None, limit)
    assert baseline is not None
    found = Confirmation(baseline, [])
    while len(found.attempts) < _MOST_ATTEMPTS and (
        trial := searcher.attempt(proposed, steps, baseline, limit)
    ):
        found.attempts.append(trial)
        if trial.status == "finished" and not _has_clearly_lower_loss(baseline, trial):
            break
        proposed = proposed._replace(lr=rounded(proposed.lr / 2))
    return found


def _beats(trial: Trial, own: Trial) -> bool:
    """A change must lower the loss, and must not worsen the recipe's `best_metric`."""
    return _has_clearly_lower_loss(trial, own) and trial.merit >= own.merit


def _has_clearly_lower_loss(trial: Trial, other: Trial) -> bool:
    margin = max(TOO_CLOSE, _SPREAD_OF_A_TARGET / math.sqrt(trial.targets or math.inf))
    return trial.loss + margin * abs(trial.loss) < other.loss
