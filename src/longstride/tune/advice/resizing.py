"""The changes of keys that take a recipe to another batch size, learning rate, momentum and warm-up.

The trials and the advised flags are both made from these changes, so what is advised is what was tried.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np

from longstride._search import rules
from longstride._search.ladder import Setting, rounded
from longstride.train.recipe.durations import parse_duration
from longstride.train.recipe.keys import Recipe
from longstride.train.recipe.schedule import (
    DECAYS,
    SCHEDULED_OPTIONS,
    base_lr,
    build_schedule,
    parameters_of,
)
from longstride.train.recipe.timeline import Timeline
from longstride.train.support.errors import TrainingError
from longstride.tune.advice.optimizer_keys import optimizer_changes
from longstride.tune.flags import with_changes

# The arguments of schedules in which a whole number counts updates.
_IN_UPDATES = re.compile(
    r".*steps(_per_epoch)?|(warmup_)?durations?|(warmup|decay)(_t)?|every|timescale|cycle_size|step_size"
    r"|transition_begin|t_initial|milestones|total_iters|T_max|T_0"
)
_WARMUP_ARGUMENT = re.compile(r"(num_)?warmup(_steps|_epochs|_t|_duration)?")
_ALL_UNITS = ("updates", "epochs", "tokens")
_POINTS_OF_A_SQUEEZED_SCHEDULE = 1000
# Two schedules have the same curve if the areas under them, up to any point, differ by at most this share of the
# whole area. Rounding each duration to whole updates may add the area of a few updates to the difference.
_SAME_AREA, _UPDATES_ROUNDED, _POINTS_COMPARED = 0.1, 2, 200


class Resizer:
    """Changes a recipe that has `count` training examples and is trained on `ranks` ranks."""

    def __init__(self, recipe: Recipe, count: int, ranks: int) -> None:
        self.recipe, self.count, self._ranks = recipe, count, ranks
        self.timeline = self._timeline_of(recipe)
        self.examples = self.timeline.examples_after(recipe.last_step(self.timeline))

    def cost(self, setting: Setting) -> int:
        """Count the examples that a setting trains on."""
        if self.is_short(setting):
            return setting.batch_size * setting.steps
        return self._timeline_at(setting.batch_size).examples_after(setting.steps)

    def is_short(self, setting: Setting) -> bool:
        return setting.steps < self.updates_at(setting.batch_size)

    def updates_at(self, size: int) -> int:
        """Count the updates of a whole run at this batch size."""
        recipe = with_changes(self.recipe, self._batch_changes(size))
        return recipe.last_step(self._timeline_of(recipe))

    def own(self, size: int) -> Setting:
        """A whole run of the recipe's own settings at this batch size, with its `lr_scaling` applied."""
        lr = base_lr(self.recipe, size) or 0.0
        return Setting(self.recipe.optimizer.name, size, self.updates_at(size), lr)

    def is_own(self, setting: Setting) -> bool:
        return setting == self.own(setting.batch_size)._replace(
            steps=setting.steps, on_reference=setting.on_reference
        )

    def changes(self, setting: Setting, longer: float = 1) -> dict[str, Any]:
        """The keys for a run on `longer` times the recipe's examples. `setting.steps` only scales the averages."""
        recipe, size = self.recipe, setting.batch_size
        changes = self._batch_changes(size, longer)
        if self.is_own(setting):
            # The schedule stays as it was written, unless the run's duration is rewritten or is too short for it.
            is_kept = longer == 1 and self.timeline.fixed_steps is None and self.can_build_schedule(changes)
            return changes if is_kept else changes | self._schedule_changes(size, longer)
        growth = recipe.last_step(self.timeline) / setting.steps
        changes |= optimizer_changes(recipe, setting, growth, longer)
        if recipe.weight_average is not None:
            changes["weight_average"] = rules.average_decay(recipe.weight_average, growth)
        if recipe.reference_batch_size is not None:
            changes["reference_batch_size"] = size
        changes |= self._schedule_changes(size, longer)
        return changes if setting.warmup is None else changes | self._warmup_changes(setting.warmup)

    def resized(self, setting: Setting) -> Recipe:
        recipe = with_changes(self.recipe, self.changes(setting))
        narrow: dict[str, Any] = {"model": recipe.reference_table, "reference_model": {}}
        return recipe.model_copy(update=narrow) if setting.on_reference else recipe

    def squeezing(self, setting: Setting) -> dict[str, Any]:
        """The further keys that squeeze the whole schedule of `resized(setting)` into a short trial."""
        if not self.is_short(setting):
            return {}
        count, options = min(setting.steps, _POINTS_OF_A_SQUEEZED_SCHEDULE), self.recipe.schedule.options
        curve = enumerate(self._learning_rates(self.changes(setting), count))
        points = [[index * setting.steps / count, f"{lr / setting.lr!r} lr"] for index, lr in curve]
        others = {key: options[key] for key in SCHEDULED_OPTIONS if key in options}
        schedule = {"name": "piecewise", "points": points, **self._as_shares("", others, _ALL_UNITS)}
        # A trial's batch size is not of the user's choosing, and could leave a last batch too small for batch norm.
        return {"steps": setting.steps, "max_steps": None, "schedule": schedule, "last_batch": "drop"}

    def can_build_schedule(self, changes: Mapping[str, Any]) -> bool:
        """A change may leave no room for a part of the schedule. For example, a warm-up may be too long."""
        try:
            self._learning_rates(changes, 2)
        except TrainingError:
            return False
        return True

    def check_schedule_can_be_rescaled(self, size: int) -> None:
        """Refuse a schedule that depends on the number of updates in a way that `changes` cannot undo."""
        own_size, unscaled = self.timeline.batch_size, dict.fromkeys(("reference_batch_size", "lr_scaling"))
        changes = unscaled | self._batch_changes(size) | self._schedule_changes(size, 1)
        if self.can_build_schedule(changes):
            own = np.array(self._learning_rates(unscaled | self._batch_changes(own_size), _POINTS_COMPARED))
            rescaled = self._learning_rates(changes, _POINTS_COMPARED)
            gap = np.abs(np.cumsum(own - rescaled)).max() / _POINTS_COMPARED
            rounding = _UPDATES_ROUNDED * own.max() / self.updates_at(max(size, own_size))
            if gap <= _SAME_AREA * own.mean() + rounding:
                return
        raise TrainingError(
            f"advise cannot rescale the schedule {self.recipe.schedule.name} to batch {size:,}: it counts single "
            "updates, and so would cover another part of its curve. Give each of its durations, also those that "
            'have a default, as a share of the run, such as "25%". Each must come to at least one update.'
        )

    def _timeline_of(self, recipe: Recipe) -> Timeline:
        return recipe.timeline(partial(int, self.count))  # A lambda could not be pickled for the ranks.

    def _timeline_at(self, size: int) -> Timeline:
        """Use this timeline only to count examples. Its total of updates has not been rescaled."""
        return self._timeline_of(self.recipe.model_copy(update={"batch_size": size}))

    def _learning_rates(self, changes: Mapping[str, Any], count: int) -> list[float]:
        """Sample the schedule of the changed recipe at `count` evenly spaced updates."""
        recipe = with_changes(self.recipe, changes)
        timeline = self._timeline_of(recipe)
        schedule, last = build_schedule(recipe, timeline), recipe.last_step(timeline)
        return [schedule(index * last // count) for index in range(count)]

    def _batch_changes(self, size: int, longer: float = 1) -> dict[str, Any]:
        recipe = self.recipe
        changes: dict[str, Any] = {"batch_size": size}
        # No forward pass may be larger than the recipe's own, which is known to fit in memory.
        largest = math.ceil(max(recipe.batch_sizes) / self._ranks)
        if recipe.micro_batch_size is None and size > largest * self._ranks:
            changes["micro_batch_size"] = largest
        if recipe.epochs is not None and longer != 1:
            changes["epochs"] = rounded(recipe.epochs * longer)
        for key in ("steps", "max_steps", "eval_every", "checkpoint_every"):
            factor = longer if key.endswith("steps") else 1
            amount, unit = parse_duration(getattr(recipe, key))
            if unit == "updates":  # The new number of updates covers as many examples as the old number did.
                examples = factor * self.timeline.examples_after(int(amount))
                changes[key] = _updates_nearest(examples, self._timeline_at(size))
            elif unit in ("tokens", "epochs") and factor != 1:
                changes[key] = f"{rounded(amount * factor):.15g} {unit}"
        return changes

    def _schedule_changes(self, size: int, longer: float) -> dict[str, Any]:
        """The keys that keep each part of the schedule at the same share of the run."""
        options = self.recipe.schedule.options
        # A duration in epochs or tokens keeps its place in the data, which is right unless the run gets longer.
        shares = self._as_shares("", options, ("updates",) if longer == 1 else _ALL_UNITS)
        changes = {f"schedule.{key}": value for key, value in shares.items() if value != options[key]}
        if self.recipe.schedule.name.lower() == "torch.exponentiallr":  # It applies gamma at each update.
            ratio = self.updates_at(self.timeline.batch_size) / (longer * self.updates_at(size))
            changes["schedule.gamma"] = float(f"{options['gamma'] ** ratio:.9g}")
        return changes

    def _as_shares(self, key: str, value: Any, units: Collection[str]) -> Any:
        """In the value of a schedule's argument, rewrite every duration in these units as a share of the run."""
        if isinstance(value, dict) and key == "boundaries_and_scales":
            return {self._as_shares("steps", update, units): scale for update, scale in value.items()}
        if isinstance(value, dict):
            return {name: self._as_shares(name, item, units) for name, item in value.items()}
        if isinstance(value, list) and key in ("points", "milestones_values"):
            return [[self._as_shares("steps", update, units), lr] for update, lr in value]
        if isinstance(value, list):
            return [self._as_shares(key, item, units) for item in value]
        is_duration = isinstance(value, str) or (type(value) is int and _IN_UPDATES.fullmatch(key))
        amount, unit = parse_duration(value if is_duration else None)
        steady = self.timeline.steady
        return f"{100 * steady.updates(value) / steady.total:.4g}%" if amount and unit in units else value

    def _warmup_changes(self, share: float) -> dict[str, Any]:
        schedule = self.recipe.schedule
        argument = next(filter(_WARMUP_ARGUMENT.fullmatch, parameters_of(schedule.name)), None)
        changes = {f"schedule.{argument or 'warmup'}": f"{share:.0%}"}
        # Only these schedules make room for a warm-up. Any other would be pushed past the end of the run.
        makes_room = schedule.name in ("constant", *DECAYS) and "steps" not in schedule.options
        return changes if argument or makes_room else changes | {"schedule.warmup_overlap": True}


def _updates_nearest(examples: float, timeline: Timeline) -> int:
    """Return the number of updates that comes nearest to training on this many examples."""
    above = bisect_left(range(math.ceil(examples) + 1), examples, key=timeline.examples_after)
    return max(1, min(above, above - 1, key=lambda steps: abs(timeline.examples_after(steps) - examples)))
