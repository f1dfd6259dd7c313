"""What `ls.advise` is given, what it gives to the user's function, and what it returns."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from longstride._values import as_number

_COUNT = "a whole number, at least 1", lambda value: value >= 1 and value.is_integer()
_POSITIVE = "a finite number above 0", lambda value: 0 < value < math.inf
_SHARE = "a number from 0 up to 1, but not 1", lambda value: 0 <= value < 1
_REQUIREMENTS = {
    **dict.fromkeys(("batch_size", "examples", "reference_batch_size"), _COUNT),
    **dict.fromkeys(("lr", "budget"), _POSITIVE),
    **dict.fromkeys(("warmup", "momentum", "beta2", "weight_average"), _SHARE),
    "weight_decay": ("a finite number, at least 0", lambda value: 0 <= value < math.inf),
}


class Arguments(NamedTuple):
    """The numbers that `ls.advise` takes."""

    batch_size: int
    examples: int
    lr: float
    reference_batch_size: int
    budget: float
    warmup: float
    momentum: float | None = None
    beta2: float | None = None
    weight_decay: float | None = None
    weight_average: float | None = None

    def checked(self) -> Self:
        """Return the arguments as Python's own numbers, or raise."""
        plain: dict[str, Any] = {}
        for name, value in self._asdict().items():
            if value is None and name in self._field_defaults:
                continue
            wording, is_valid = _REQUIREMENTS[name]
            if (number := as_number(value)) is None or not is_valid(number):
                raise ValueError(f"{name} must be {wording}, not {value!r}.")
            plain[name] = int(number) if _REQUIREMENTS[name] is _COUNT else number
        if plain["examples"] < plain["batch_size"]:
            raise ValueError(f"examples ({self.examples}) must be at least batch_size ({self.batch_size}).")
        return self._replace(**plain)


@dataclass(frozen=True)
class Trial:
    """What one call of your function is to train. A setting that `advise` got as None is None here too.

    Attributes:
        batch_size: The global batch size.
        steps: The number of updates. Fit the whole schedule into them.
        lr: The peak learning rate, which the warm-up reaches after `warmup_steps`.
        momentum: The optimizer's `momentum`, or Adam's β₁.
        beta2, weight_decay, weight_average: Your values, scaled for this trial.
        is_full_length: Whether this is a whole run at your batch size, whose weights are worth saving.
        name: Tells this trial from the other trials, and can be a file's name.
    """

    batch_size: int
    steps: int
    warmup_steps: int
    lr: float
    momentum: float | None
    beta2: float | None
    weight_decay: float | None
    weight_average: float | None
    is_full_length: bool
    name: str


@dataclass(frozen=True)
class Advice(Trial):
    """The settings to train with. Unless the outcome is "untested", a trial of the same `name` has trained them.

    Attributes:
        outcome: "confirmed" if new settings beat yours in a whole run, and "kept" if they did not. "untested" if no
            whole run was trained. These are then your own settings, and `unconfirmed` has the trials' result.
        loss, own_loss: The losses of the whole runs with these settings and with your own settings.
        trials: Each trial in order, with its loss. The loss of a failed trial is infinite.
    """

    outcome: Literal["confirmed", "kept", "untested"]
    trials: list[tuple[Trial, float]] = field(repr=False)
    loss: float | None = None
    own_loss: float | None = None
    unconfirmed: Trial | None = None
