"""How far a run has come."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class Progress:
    """Together with the seed, `step` also fixes the position in the data and every random draw."""

    step: int = 0
    seconds: float = 0.0
    backend: str = ""
    scores: dict[str, float] = field(default_factory=dict)
    scored_at: int | None = None
    best_score: float | None = None
    best_step: int | None = None
    skipped_in_a_row: int = 0

    @property
    def is_best(self) -> bool:
        return self.best_step == self.step

    def record_scores(self, scores: dict[str, float], metric: str, *, maximises: bool) -> None:
        self.scores, self.scored_at, value = scores, self.step, scores[metric]
        # After a resume, the best update may be scored a second time.
        best = None if self.is_best else self.best_score
        if math.isfinite(value) and (best is None or (value > best if maximises else value < best)):
            self.best_score, self.best_step = value, self.step

    def has_reached(self, accuracy: float | None) -> bool:
        return accuracy is not None and self.scored_at == self.step and self.scores["accuracy"] >= accuracy

    def includes(self, step: int, *, evaluation: bool) -> bool:
        """Whether an update, or the evaluation after it, is behind this point and so will not come again."""
        return step < self.step or (step == self.step and (not evaluation or self.scored_at == step))

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
