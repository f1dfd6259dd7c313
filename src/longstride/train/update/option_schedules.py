"""The schedules of a recipe's momentum and weight decay."""

from typing import Any

import longstride as ls
from longstride.train.recipe.keys import Recipe
from longstride.train.recipe.schedule import SCHEDULED_OPTIONS, ScheduleFunction, build_option_schedule
from longstride.train.recipe.timeline import Timeline
from longstride.train.support.errors import TrainingError


def option_schedulers(optimizer: Any, recipe: Recipe, timeline: Timeline) -> list[ls.Scheduler]:
    scheduled = [option for option in SCHEDULED_OPTIONS if recipe.schedule.options.get(option) is not None]
    return [_scheduler_of(option, optimizer, recipe, timeline) for option in scheduled]


def _scheduler_of(option: str, optimizer: Any, recipe: Recipe, timeline: Timeline) -> ls.Scheduler:
    """Each group keeps its ratio to the optimizer's default value, so a weight decay of 0 stays 0."""
    defaults = optimizer.defaults
    key = "betas[0]" if option == "momentum" and option not in defaults and "betas" in defaults else option

    def value_in(group: dict[str, Any]) -> float:
        return float(group["betas"][0] if key == "betas[0]" else group.get(key, 0))

    if not (default := value_in(defaults)):
        raise TrainingError(
            f"schedule.{option} needs an optimizer whose {option} is above 0. Set optimizer.{option}."
        )
    schedule = build_option_schedule(recipe, timeline, option, default)
    # A value out of range is refused now, so that it cannot end a long run near its end.
    for step in {*range(0, timeline.total, -(-timeline.total // 1000)), timeline.total - 1}:
        if not 0 <= schedule(step) < (1 if option == "momentum" else float("inf")):
            raise TrainingError(
                f"schedule.{option} is {schedule(step):g} at update {step:,}, which is out of range."
            )

    def schedule_of(group: dict[str, Any]) -> ScheduleFunction | None:
        if option == "momentum" and "rule" in group:
            return None  # The other rules' groups inside Muon keep their own betas.
        ratio = value_in(group) / default
        return lambda step: ratio * schedule(step)

    return ls.Scheduler(optimizer, [schedule_of(group) for group in optimizer.param_groups], key=key)
