"""A trial is one training run. `sweep` and `advise` both make their choices by comparing trials."""

import math
from dataclasses import dataclass, field
from typing import Generic, Literal, NamedTuple, TypeVar

S = TypeVar("S")


class NoiseStretch(NamedTuple):
    """The noise scale, with its range, over the updates from `first` up to `end`."""

    first: int
    end: int
    value: float
    low: float
    high: float


@dataclass
class Trial(Generic[S]):
    """A setting, and how its run ended.

    Attributes:
        setting: What was tried: a `GridPoint` in a sweep, or a `Setting` in a search.
        status: A trial is "dropped" when it is stopped for being far behind another trial.
        updates, examples: How many the run has trained on.
        scores: The final loss and metrics on the validation split. A diverged or dropped trial has none.
        metric, maximises: The recipe's `best_metric`, and whether a higher value of it is better.
        targets: How many examples or tokens the scores are based on.
        smoothed_losses: After each update, the mean training loss over the last quarter of the updates so far.
        untrained_loss: The model's validation loss before training, if that has been measured.
        folder: The name of the folder that holds the run, if it was written to disk.
    """

    setting: S
    status: Literal["finished", "missed the target", "dropped", "diverged", "out of memory"] = "diverged"
    updates: int = 0
    examples: int = 0
    scores: dict[str, float] = field(default_factory=dict)
    metric: str = "loss"
    maximises: bool = False
    seconds: float = 0
    targets: int = 0
    smoothed_losses: list[float] = field(default_factory=list)
    noise_scales: list[NoiseStretch] = field(default_factory=list)
    untrained_loss: float = math.nan
    folder: str | None = None

    @property
    def loss(self) -> float:
        return self.scores.get("loss", math.inf)

    @property
    def merit(self) -> float:
        """The score of `metric`, with its sign chosen so that higher is better."""
        score = self.scores.get(self.metric, math.nan)
        return -math.inf if math.isnan(score) else score if self.maximises else -score
