"""Which settings of a sweep did best."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from longstride._search.trial import Trial
from longstride.tune.sweep.grid import GridPoint

_WORST_FIRST = ("diverged", "missed the target", "finished")


class Candidate:
    """The trials that differ only in their seed. Their results are averaged.

    Attributes:
        score: The updates to the target accuracy if the recipe has a target, and otherwise the validation score.
            It is None unless every trial finished.
    """

    def __init__(self, trials: Sequence[Trial[GridPoint]], metric: str) -> None:
        self.points, self.point = [trial.setting for trial in trials], trials[0].setting
        self.typed = _without_seed(self.point.typed)
        self.status = min((trial.status for trial in trials), key=_WORST_FIRST.index)
        self.updates = mean_of(trial.updates or None for trial in trials)
        self.loss = fmean(trial.loss for trial in trials)
        self.validation_score = mean_of(trial.scores.get(metric) for trial in trials)
        score = self.validation_score if self.point.recipe.target_accuracy is None else self.updates
        self.score = score if self.status == "finished" else None
        self.is_chosen = False
        self.test_score: float | None = None


class Standings:
    """Chooses the best candidate in each contest. There is a contest for each recipe and each value of the key `by`."""

    def __init__(self, trials: Sequence[Trial[GridPoint]], by: str | None) -> None:
        self.trials, self.by, self.target = trials, by, trials[0].setting.recipe.target_accuracy
        scored = next((trial for trial in trials if trial.scores), trials[0])
        self.metric = scored.metric if self.target is None else "accuracy"
        self.higher_is_better = scored.maximises and self.target is None

        by_values = defaultdict(list)
        for trial in trials:
            by_values[trial.setting.name, *_without_seed(trial.setting.typed).values()].append(trial)
        self.candidates = [Candidate(seeds, self.metric) for seeds in by_values.values()]
        by_contest = defaultdict(list)
        for candidate in self.candidates:
            by_contest[candidate.point.name, by and candidate.typed[by]].append(candidate)
        self.contests: list[list[Candidate]] = list(by_contest.values())

        sign = -1 if self.higher_is_better else 1
        for contest in self.contests:
            # The lower loss breaks a tie.
            if ranks := {each: (sign * each.score, each.loss) for each in contest if each.score is not None}:
                min(ranks, key=ranks.__getitem__).is_chosen = True

    @property
    def chosen(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.is_chosen]


def mean_of(values: Iterable[float | None]) -> float | None:
    """Return the mean, or None if any value is None."""
    listed: list[Any] = list(values)
    return None if None in listed else fmean(listed)


def _without_seed(typed: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in typed.items() if key != "seed"}
