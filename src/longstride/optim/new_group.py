"""Checks a new parameter group and fills it in, without touching the caller's dict or the optimizer."""

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor

from longstride._values import as_number
from longstride.optim import loading, options
from longstride.rule.contract import Group, Rule
from longstride.rule.options import SHARED
from longstride.step import lr_scale
from longstride.step.counts import APPLIED
from longstride.step.rates import Schedule, rate_or_nan, refuse_epochs, refuse_if_over, scheduled_rate

WHOLE = ("dialect", "max_grad_norm")
"""The options that every group holds, and on which all groups must agree."""


class FirstRate(float):
    """`defaults["lr"]` under a schedule.

    It is the first update's rate to whoever reads it, and the schedule to an optimizer that is built from it.
    """

    schedule: Schedule

    def __new__(cls, schedule: Schedule) -> Self:
        rate = super().__new__(cls, scheduled_rate(schedule, 0))
        rate.schedule = schedule
        return rate

    def __reduce__(self) -> tuple[Any, ...]:
        return FirstRate, (self.schedule,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def as_schedule(lr: Any) -> Schedule | None:
    """The schedule that an `lr` is or stands for, if any."""
    return lr.schedule if isinstance(lr, FirstRate) else lr if callable(lr) else None


def resolved(given: Any, rule: Rule, defaults: Group, others: Sequence[Group], backend: str) -> Group:
    """`given`, with every option checked and filled in. Its `lr` is left to `first_rate`."""
    if not isinstance(given, dict):
        raise TypeError(f"A parameter group must be a dict, not {type(given).__name__}.")
    if "params" not in given:
        raise ValueError(f"A parameter group needs the key 'params', but has only {list(given)}.")
    # The first group brings these along if it comes from another optimizer of this class.
    brings_whole = loading.is_marked(given) and loading.optimizer_name(given) == rule.name
    first = others[0] if others else defaults | given if brings_whole else defaults
    whole = {name: first[name] for name in WHOLE}
    for name, value in (whole | {"backend": backend}).items():
        if given.get(name, value) != value:
            raise ValueError(
                f"{name} belongs to the whole optimizer: a group cannot set it to {given[name]!r}."
            )
    if not loading.is_marked(given):
        options.refuse_misnamed(rule, given, whole["dialect"])
    group = defaults | given | whole
    if (own := rule.of(given)) is not rule:
        # Of the optimizer's options, only those that all rules share mean the same to another rule.
        unshared = {
            name: value for name, value in own.defaults(whole["dialect"]).items() if name not in SHARED
        }
        group = defaults | unshared | given | whole
    if loading.is_marked(given) and loading.SPARE_NAME not in given:
        # It names the optimizer of ours that the group comes from, and is no key of the user's.
        del group["optimizer"]
    group |= loading.identity(rule, group)
    group.pop("backend", None)
    # A group that comes from an optimizer may hold its scale, and may be about to follow a schedule.
    options.stored(own, lr_scale.LR_SCALE, group.get(lr_scale.LR_SCALE, 1.0))
    lr_scale.release(group)
    if group.get("differentiable"):
        raise ValueError("differentiable=True is not supported: autograd cannot see into a fused step.")
    group |= {name: options.stored(own, name, group[name]) for name in options.names_in(own, group) - {"lr"}}
    own.check(group)
    # torch has its own checks for these two.
    if not isinstance(group["params"], Tensor | set):
        group["params"] = list(group["params"])
        tensors = [param[1] if isinstance(param, tuple) else param for param in group["params"]]
        if len(set(map(id, tensors))) < len(tensors):
            raise ValueError("A parameter is in this group twice. List a tied weight once.")
    return group


def check_schedule(group: Group, update: int, known: Sequence[Schedule | None]) -> None:
    """Refuse a schedule that a group joining at `update` cannot follow, unless it is one of the `known`."""
    if (schedule := as_schedule(group["lr"])) is not None and schedule not in known:
        refuse_epochs(schedule)
        refuse_if_over(schedule, update, rate_or_nan(schedule, 0))


def schedule_of(group: Group, likely: Schedule | None) -> Schedule | None:
    """The schedule that a group is to follow: its own, or `likely` if its `lr` has come from that.

    A group that was taken or copied from an optimizer holds only a number. That number tells whether the
    group followed a schedule, since the group also holds the count of updates at which it was written.
    """
    if (own := as_schedule(group["lr"])) is not None or likely is None or APPLIED not in group:
        return own
    written = rate_or_nan(likely, int(group[APPLIED])) * lr_scale.scale_of(group)
    return likely if written == as_number(group["lr"]) else None


def first_rate(lr: Any, update: int, group: Group, others: Sequence[Group]) -> float | Tensor:
    """What a group that joins at `update` holds as its `lr`."""
    if callable(lr):
        return scheduled_rate(lr, update) * lr_scale.scale_of(group)
    if isinstance(lr, Tensor) and any(lr is other["lr"] for other in others):
        # Shared, one group's scheduler would overwrite the other's rate.
        lr = lr.clone()
    return options.GROUP_OPTIONS["lr"].stored("lr", lr)
