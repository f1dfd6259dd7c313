"""What a run prints."""

import math
import sys
import time
from contextlib import suppress

from rich import progress as bars
from rich.console import Console

from longstride._messages import printable
from longstride.train.recipe.timeline import Timeline

_SECONDS_BETWEEN_LINES = 10


def say(text: str) -> None:
    """Print a line in one write, so that the lines of several nodes do not mix."""
    with suppress(BrokenPipeError):  # `| head` must not end a run.
        sys.stdout.write(printable(text) + "\n")
        sys.stdout.flush()


def format_scores(scores: dict[str, float]) -> str:
    """Counts are left out, and so is the perplexity of each named test set."""
    return "  ".join(
        f"{name} {value:.2%}" if name.endswith("accuracy") else f"{name} {value:.4f}"
        for name, value in scores.items()
        if not name.endswith(("examples", "/perplexity"))
    )


def json_safe(values: dict[str, float]) -> dict[str, float | None]:
    """A user's metric may be NaN, which JSON cannot hold."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


class ProgressDisplay:
    """A progress bar on a terminal. Elsewhere, a line every few seconds."""

    def __init__(self, timeline: Timeline, first_step: int, last_step: int) -> None:
        self._timeline, self._last_step, self._last_line = timeline, last_step, time.monotonic()
        self._bar = None
        if sys.stdout.isatty():
            columns = (
                bars.BarColumn(),
                bars.MofNCompleteColumn(),
                bars.TimeRemainingColumn(),
                "{task.description}",
            )
            self._bar = bars.Progress(*columns, console=Console(), transient=True)
            self._bar.start()
            self._bar.console.show_cursor()  # A second Ctrl-C would leave no time to bring the cursor back.
            self._task = self._bar.add_task("", total=last_step, completed=first_step)

    def advance(self, step: int, status: str) -> None:
        if self._bar is not None:
            self._bar.update(self._task, completed=step, description=status)
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self.print(step, status)

    def print(self, step: int, text: str) -> None:
        self._last_line = time.monotonic()
        say(f"update {step:,}/{self._last_step:,}  epoch {self._timeline.epochs_after(step):.4g}  {text}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
