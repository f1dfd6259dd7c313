"""The failures that the command shows as one message, without a traceback."""

import signal

DIVERGED_ADVICE = (
    "The checkpoints are from before that. Try a lower optimizer.lr or a longer warm-up. If a rare batch is the "
    "cause, raise max_skipped_updates to go on past it."
)


class TrainingError(Exception):
    """A run cannot start or go on, for a reason that the message gives in full."""


class Diverged(TrainingError):
    """The loss or the weights are no longer finite."""


class RankFailed(TrainingError):
    """Another rank failed, or can no longer be reached."""


class Interrupted(TrainingError):
    """A stop signal has ended the work."""

    def __init__(self, message: str, signal_number: int = signal.SIGTERM) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def describe(error: BaseException) -> str:
    """Give an error's message, with its type unless the message was written for users."""
    if isinstance(error, TrainingError):
        return str(error)
    return f"{type(error).__name__}: {error}"
