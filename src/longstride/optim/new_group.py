"""Checks new parameter groups and fills them in. Only `adopt` changes the caller's dicts or the optimizer."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from longstride._values import as_number
from longstride.optim import options, widening
from longstride.optim.loading.saved_form import OPTIMIZER, is_marked, marks
from longstride.rule.contract import Group, Rule
from longstride.rule.options import SHARED
from longstride.step import lr_scale
from longstride.step.groups import APPLIED, SKIPPED, counts_in
from longstride.step.learning_rates import Schedule, lr_or_nan, refuse_epochs, refuse_if_over, scheduled_lr
from longstride.step.stepper import Stepper

OPTIMIZER_WIDE = ("dialect", "max_grad_norm")
"""The options that every group holds, and on which all groups must agree."""


class FirstRate(float):
    """`defaults["lr"]` under a schedule. Stored pickles name this class.

    As a number it is the first update's learning rate. An optimizer that is built from it gets the schedule.
    """

    schedule: Schedule

    def __new__(cls, schedule: Schedule) -> Self:
        lr = super().__new__(cls, scheduled_lr(schedule, 0))
        lr.schedule = schedule
        return lr

    def __reduce__(self) -> tuple[Any, ...]:
        return FirstRate, (self.schedule,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def as_schedule(lr: Any) -> Schedule | None:
    """The schedule that an `lr` is or stands for, if any."""
    return lr.schedule if isinstance(lr, FirstRate) else lr if callable(lr) else None


def resolved(given: Any, rule: Rule, defaults: Group, others: Sequence[Group], backend: str) -> Group:
    """`given`, with every option checked and filled in. Its `lr` is left to `first_lr`."""
    if not isinstance(given, dict):
        raise TypeError(f"A parameter group must be a dict, not {type(given).__name__}.")
    if "params" not in given:
        raise ValueError(f"A parameter group needs the key 'params', but has only {list(given)}.")
    if not is_marked(given) and given.get(OPTIMIZER, rule.name) != rule.name:
        raise ValueError(
            f"A group has {OPTIMIZER}={given[OPTIMIZER]!r}, but longstride saves its optimizer's name under that "
            'key. Rename your key. For AdamW\'s steps, give the group "rule": "adamw".'
        )
    # If the first group comes from another optimizer of this class, it brings the optimizer-wide options along.
    is_from_same_class = is_marked(given) and given[OPTIMIZER] == rule.name
    first = others[0] if others else defaults | given if is_from_same_class else defaults
    wide = {name: first[name] for name in OPTIMIZER_WIDE}
    for name, value in (wide | {"backend": backend}).items():
        if given.get(name, value) != value:
            raise ValueError(
                f"{name} belongs to the whole optimizer: a group cannot set it to {given[name]!r}."
            )
    given = widening.without_placeholder(given)
    if not is_marked(given):
        options.refuse_misnamed(rule, given, wide["dialect"])
    # Of the optimizer's options, a group under another rule inherits only the decay and the shared options.
    own = rule.of(given)
    inherited = defaults.keys() if own is rule else defaults.keys() & {*SHARED, "weight_decay"}
    its_defaults = own.defaults(wide["dialect"])
    group = (
        defaults | {name: its_defaults[name] for name in its_defaults if name not in inherited} | given | wide
    )
    group |= marks(rule, group)
    group.pop("backend", None)
    options.stored(own, lr_scale.LR_SCALE, group.get(lr_scale.LR_SCALE, 1.0))
    lr_scale.release(group)  # A group that comes from an optimizer may be about to follow a schedule.
    if group.get("differentiable"):
        raise ValueError("differentiable=True is not supported: autograd cannot see into a fused step.")
    group |= {name: options.stored(own, name, group[name]) for name in options.names_in(own, group) - {"lr"}}
    own.formula(own.checked(group))
    if not isinstance(group["params"], Tensor | set):  # torch has its own checks for these two.
        group["params"] = list(group["params"])
        tensors = [param[1] if isinstance(param, tuple) else param for param in group["params"]]
        if len(set(map(id, tensors))) < len(tensors):
            raise ValueError("A parameter is in this group twice. List a tied weight once.")
    own.check_group(group, defaults if own is rule else group)
    widening.apply(own, group)
    return group


def check_schedule(group: Group, update: int, known: Sequence[Schedule | None]) -> None:
    """Refuse a schedule that a group cannot follow from `update` on. The `known` schedules have passed before."""
    if (schedule := as_schedule(group["lr"])) is not None and schedule not in known:
        refuse_epochs(schedule)
        refuse_if_over(schedule, update, lr_or_nan(schedule, 0))


def schedule_of(group: Group, likely: Schedule | None) -> Schedule | None:
    """The schedule that a group is to follow: its own, or `likely` if its `lr` has come from that.

    A group that was copied from an optimizer holds only a number as its `lr`, and the count of updates. It has
    followed `likely` if that schedule gives the same number at that count.
    """
    if (own := as_schedule(group["lr"])) is not None or likely is None or APPLIED not in group:
        return own
    written = lr_or_nan(likely, int(group[APPLIED])) * lr_scale.scale_of(group)
    return likely if written == as_number(group["lr"]) else None


def first_lr(lr: Any, update: int, group: Group, others: Sequence[Group]) -> float | Tensor:
    """What a group that joins at `update` holds as its `lr`."""
    if callable(lr):
        return scheduled_lr(lr, update) * lr_scale.scale_of(group)
    if isinstance(lr, Tensor) and any(lr is other["lr"] for other in others):
        # With a shared tensor, one group's scheduler would overwrite the other group's learning rate.
        lr = lr.clone()
    return options.GROUP_OPTIONS["lr"].stored("lr", lr)


def adopt(
    groups: Sequence[Group],
    stepper: Stepper,
    resolve: Callable[[Any, Sequence[Group]], Group],
    default_schedule: Schedule | None,
    earlier_schedules: WeakIdKeyDictionary,
) -> None:
    """Take in groups that were put into `param_groups` directly, as wrappers and callbacks do.

    The new groups are completed in place. If a group is refused, no group is changed.

    Args:
        groups: What `param_groups` holds now. The stepper has what `param_groups` held before.
        resolve: From a new group and the groups that it must agree with, to a checked and completed copy.
        earlier_schedules: The schedule that each parameter last followed, for a group that leaves and returns.
    """
    known = stepper.groups.members
    schedules = dict(zip(map(id, known), stepper.groups.schedules, strict=True))
    former_groups = {id(param): group for group in known for param in group["params"]}
    accepted = [group for group in groups if id(group) in schedules]
    # If saved groups have replaced all the groups, their counts replace ours.
    saved = [group for group in groups if isinstance(group, dict) and group.keys() >= {APPLIED, SKIPPED}]
    counts = stepper.groups.counts() if accepted or not saved else counts_in(saved[0])

    completed = []
    for index, given in enumerate(groups):
        if id(given) in schedules:
            continue
        group = resolve(given, accepted)
        if not isinstance(group["params"], list) or not all(isinstance(p, Tensor) for p in group["params"]):
            raise TypeError(f"The 'params' of group {index} in param_groups must be a list of tensors.")
        check_schedule(group, counts[0], [*schedules.values(), *earlier_schedules.values()])
        first = group["params"][0] if group["params"] else None
        if (former := former_groups.get(id(first))) is None:
            likely = default_schedule if first is None else earlier_schedules.get(first, default_schedule)
            schedule = schedule_of(group, likely)
        else:
            schedule = _inherited_schedule(index, group, former, schedules[id(former)])
        group["lr"] = first_lr(schedule or group["lr"], counts[0], group, accepted)
        schedules[id(given)] = schedule
        accepted.append(group)
        completed.append((given, group))

    stepper.leave_device(because="param_groups has been changed")
    for group in known:
        for param in group["params"]:
            earlier_schedules[param] = schedules[id(group)]
    for given, group in completed:
        given.pop("backend", None)
        given.pop(widening.KEY, None)
        dict.update(given, group)
    stepper.groups.replace(groups, [schedules[id(group)] for group in groups], counts)


def _inherited_schedule(
    index: int, group: Group, former: Group, followed: Schedule | None
) -> Schedule | None:
    """The schedule of a group that replaces `former`. `followed` is the schedule of `former`, if it had any."""
    schedule = schedule_of(group, followed)
    if schedule is not None or followed is None:
        return schedule
    if group["lr"] == former["lr"]:
        return followed
    warnings.warn(
        f"Group {index} of the new param_groups has its own lr, {group['lr']}, so its parameters no longer "
        "follow their schedule. Give it the schedule as its lr if they should.",
        stacklevel=2,
    )
    return None
