"""Passes on what happens in a run to the console, the metrics and the MLPerf log."""

from dataclasses import dataclass, field, replace

from longstride.train.output.logs.console import ProgressDisplay, format_scores
from longstride.train.output.logs.metrics import MetricsLog
from longstride.train.output.logs.mlperf_log import MlperfLog
from longstride.train.output.progress import Progress
from longstride.train.recipe.timeline import Timeline


@dataclass
class Reporter:
    """A reporter makes no collective. Only rank 0's reporter has anywhere to report to.

    Attributes:
        split: The name of the examples that are evaluated.
        sequence_length: For text, the number of tokens in an example.
    """

    progress: Progress
    timeline: Timeline
    split: str
    sequence_length: int | None
    display: ProgressDisplay | None = None
    metrics: MetricsLog | None = None
    mlperf: MlperfLog | None = None
    _status: str = field(default="", init=False)
    _skipped_updates: float = field(default=0, init=False)

    def __post_init__(self) -> None:
        self._last_logged = replace(self.progress)

    def show_update(self, loss: float | None) -> None:
        """Call after each update, with the loss if the loss was read."""
        if loss is not None:
            unit = "tokens" if self.sequence_length else "examples"
            self._status = f"loss {loss:.4f}  {self._speed() * (self.sequence_length or 1):,.0f} {unit}/s"
        if self.display is not None:
            self.display.advance(self.progress.step, self._status)

    def log_update(self, values: dict[str, float], trust_ratios: dict[str, float]) -> None:
        values = values | {"examples_per_second": self._speed()}
        if self.sequence_length:
            values["tokens_per_second"] = self._speed() * self.sequence_length
        if len(self.timeline.stages) > 1:
            values["batch_size"] = self.timeline.place(self.progress.step - 1).size
        self._last_logged = replace(self.progress)
        if self.display is not None and (skipped := values.get("skipped_updates", 0)) > self._skipped_updates:
            self.display.print(
                self.progress.step, f"{skipped:,} update(s) so far were not finite, and were skipped"
            )
            self._skipped_updates = skipped
        self._record(values, {f"trust_ratio/{name}": ratio for name, ratio in trust_ratios.items()})

    def start_evaluation(self) -> None:
        if self.mlperf is not None:
            self.mlperf.start_evaluation(self.progress.step)

    def end_evaluation(self, remark: str) -> None:
        if self.mlperf is not None:
            self.mlperf.end_evaluation(self.progress)
        self._record(self.progress.scores, {})
        if self.display is not None:
            self.display.print(
                self.progress.step, f"{self.split} {format_scores(self.progress.scores)}{remark}"
            )

    def close(self) -> None:
        if self.display is not None:
            self.display.close()

    def _speed(self) -> float:
        """Examples per second since the last logged update."""
        now, before = self.progress, self._last_logged
        examples = self.timeline.examples_after(now.step) - self.timeline.examples_after(before.step)
        return examples / (now.seconds - before.seconds)

    def _record(self, values: dict[str, float], only_for_board: dict[str, float]) -> None:
        if self.metrics is not None:
            step = self.progress.step
            self.metrics.add(step, self.timeline.epochs_after(step), values, only_for_board)
