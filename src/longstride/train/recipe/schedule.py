"""Building the rates of a run from its recipe."""

import inspect
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from longstride import schedules
from longstride._messages import unknown
from longstride.schedules import Schedule, config
from longstride.train.errors import TrainingError
from longstride.train.plugins import unknown_option
from longstride.train.recipe.keys import Recipe
from longstride.train.recipe.units import NUMBER, Timeline, canonical_length, parse_length

_DECAYS = ("linear", "polynomial", "cosine")
# The names that shapes and presets have for the values that a recipe gives elsewhere.
_RATE_NAMES = ("lr", "start", "value", "max_lr", "peak_value", "initial_learning_rate", "init_value")
_TOTAL_NAMES = ("total_steps", "train_steps", "num_training_steps")
_EPOCH_NAMES = ("steps_per_epoch", "num_steps_per_epoch")
_WARMUP_KEYS = ("warmup", "warmup_start", "warmup_overlap")
_MULTIPLE_OF_LR = re.compile(rf"(?:({NUMBER})\s*+\*?\s*+)?lr", re.IGNORECASE)


Rates = Callable[[int], float]


def base_rate(recipe: Recipe, batch_size: int | None = None) -> float | None:
    """`optimizer.lr`, scaled from the reference batch size to this one, by default the recipe's first."""
    if recipe.optimizer.lr is None or recipe.reference_batch_size is None:
        return recipe.optimizer.lr
    return recipe.optimizer.lr * _factor(
        recipe, (batch_size or recipe.batch_sizes[0]) / recipe.reference_batch_size
    )


def _factor(recipe: Recipe, ratio: float) -> float:
    return {"linear": ratio, "sqrt": math.sqrt(ratio), None: 1.0}[recipe.lr_scaling]


def describe_scaling(recipe: Recipe) -> str:
    if recipe.reference_batch_size in (None, recipe.batch_size):
        return ""
    rates = " and ".join(f"{base_rate(recipe, size):g} at batch {size:,}" for size in recipe.batch_sizes)
    return (
        f"lr {recipe.optimizer.lr:g} at batch {recipe.reference_batch_size:,} becomes {rates} "
        f"({recipe.lr_scaling} scaling)."
    )


def build_schedule(recipe: Recipe, timeline: Timeline) -> Rates:
    schedule = _build_steady(recipe, timeline.steady)
    return schedule if len(timeline.stages) == 1 else _FollowingData(schedule, recipe, timeline)


@dataclass(frozen=True)
class _FollowingData:
    """The curve over epochs that the first batch size would have had, scaled for each stage's batch."""

    schedule: Schedule
    recipe: Recipe
    timeline: Timeline

    def __call__(self, update: float) -> float:
        step = max(int(update), 0)
        growth = self.timeline.place(step).size / self.timeline.batch_size
        return self.schedule(self.timeline.clock(step)) * _factor(self.recipe, growth)


def _build_steady(recipe: Recipe, timeline: Timeline) -> Schedule:
    name, parameters = _find_id(recipe.schedule.name), parameters_of(recipe)
    # A preset's own argument called `warmup` comes before ours.
    warmup_keys = [key for key in _WARMUP_KEYS if key not in parameters]
    for key in recipe.schedule.options:
        if key not in parameters and key not in warmup_keys:
            raise TrainingError(unknown_option("schedule", key, [*parameters, *warmup_keys]))

    units = _Units(timeline, base_rate(recipe))
    arguments = {key: units.convert(key, value) for key, value in recipe.schedule.options.items()}
    warmup = {key: arguments.pop(key) for key in warmup_keys if key in arguments}
    warming = warmup_steps(recipe, timeline)
    overlap = warmup.get("warmup_overlap", False)

    rate_name = next((key for key in _RATE_NAMES if key in parameters), None)
    if rate_name is not None and rate_name not in arguments:
        arguments[rate_name] = units.convert(rate_name, "lr")
    if recipe.optimizer.lr is not None and not units.used_lr:
        raise TrainingError(
            f"optimizer.lr would have no effect, since [schedule] gives all the rates of {name}. "
            'Remove it, or write those rates in terms of it, as "lr" or "0.1 lr".'
        )
    if recipe.optimizer.lr is None and recipe.lr_scaling is not None:
        raise TrainingError("lr_scaling scales optimizer.lr, which this recipe does not have.")
    _fill_lengths(name, parameters, arguments, timeline, delay=0 if overlap else warming)

    try:
        schedule = schedules.from_config({"schedule": name, "kwargs": arguments})
        if warming:
            start = warmup.get("warmup_start", 0.0)
            schedule = schedules.warmup(schedule, steps=warming, start=start, overlap=overlap)
    except (TypeError, ValueError) as error:
        raise TrainingError(f"[schedule]: {error}") from None
    return schedule


def _find_id(name: str) -> str:
    by_lowercase = {known.lower(): known for known in config.ids()}
    found = by_lowercase.get(name.lower().replace("-", "_"))
    if found is None:
        raise TrainingError(unknown("schedule", name, config.ids()))
    return found


def parameters_of(recipe: Recipe) -> Mapping[str, inspect.Parameter]:
    """Those of the recipe's shape or preset."""
    return inspect.signature(config.builder(_find_id(recipe.schedule.name))).parameters


def warmup_steps(recipe: Recipe, timeline: Timeline) -> int:
    """The length of the warm-up that the recipe puts in front of its shape or preset."""
    written = recipe.schedule.options.get("warmup")
    if written is None or "warmup" in parameters_of(recipe):
        return 0
    try:
        steps = timeline.updates(canonical_length(written))
    except ValueError as error:
        raise TrainingError(f"schedule.warmup is {written!r}, but {error}.") from None
    if steps > timeline.total:
        raise TrainingError(
            f"schedule.warmup is {steps:,} updates, which is longer than the run ({timeline.total:,}). "
            'Shorten it, or give it as a share of the run, such as "25%".'
        )
    return steps


def _fill_lengths(
    name: str, parameters: Mapping[str, Any], arguments: dict[str, Any], timeline: Timeline, delay: int
) -> None:
    """Supply the required arguments that follow from the rest of the recipe."""
    if name in _DECAYS:
        arguments.setdefault("end", 0.0)
    for key, parameter in parameters.items():
        if key in arguments or parameter.default is not parameter.empty:
            continue
        if key in _TOTAL_NAMES or (key == "steps" and name in _DECAYS):
            arguments[key] = timeline.total - delay
        elif key in _EPOCH_NAMES:
            arguments[key] = timeline.per_epoch
        elif key == "batch_size":
            arguments[key] = timeline.batch_size


class _Units:
    """Converts lengths such as "5 epochs", and rates such as "0.1 lr", wherever they stand."""

    def __init__(self, timeline: Timeline, lr: float | None) -> None:
        self.timeline, self.lr, self.used_lr = timeline, lr, False

    def convert(self, key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.convert("", name): self.convert(name, item) for name, item in value.items()}
        if isinstance(value, list):
            return [self.convert(key, item) for item in value]
        if not isinstance(value, str) or (value == "lr" and key in ("", "param_name")):
            return value
        if multiple := _MULTIPLE_OF_LR.fullmatch(value.strip()):
            if self.lr is None:
                raise TrainingError("The key optimizer.lr is missing.")
            self.used_lr = True
            return float(multiple[1] or 1) * self.lr
        length = parse_length(value)
        return value if length is None else self._length(key, value, *length)

    def _length(self, key: str, value: str, amount: float, unit: str) -> float:
        """Give a length in the unit that the argument is in, which for most is updates."""
        if re.search(r"(^|_)(lr|rate|value|factor|min)(_|$)", key) or key in ("start", "end", "warmup_start"):
            raise TrainingError(
                f'schedule.{key} is {value!r}, a length. Give a number, or for a rate "0.1 lr" or the like.'
            )
        if "epochs" in key:
            epochs = amount if unit == "epochs" else self.timeline.updates(value) / self.timeline.per_epoch
            return int(epochs) if epochs.is_integer() else epochs
        if key.startswith("pct_") or key == "warmup":
            return amount / 100 if unit == "%" else self.timeline.updates(value) / self.timeline.total
        return self.timeline.updates(value)
