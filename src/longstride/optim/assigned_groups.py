"""Takes in groups that were put into `param_groups` directly, as wrappers and callbacks do."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from longstride.optim import new_group
from longstride.optim.clock import APPLIED, SKIPPED, Clock, Schedule
from longstride.optim.settings import Group


def adopt(
    groups: Sequence[Group],
    known: Sequence[Group],
    clock: Clock,
    resolve: Callable[[Any, Sequence[Group]], Group],
    default_schedule: Schedule | None,
    earlier_schedules: WeakIdKeyDictionary,
) -> None:
    """Complete the new groups in place, and give every group its schedule and the counts of updates.

    If a group is refused, none is changed.

    Args:
        groups: What `param_groups` holds now.
        known: What it held before, which is what the clock's schedules belong to.
        clock: The optimizer's.
        resolve: From a group and the groups that it must agree with, to a checked and completed copy.
        default_schedule: The one that the optimizer was built with.
        earlier_schedules: By parameter, the schedule that it last followed, for a group that leaves and returns.
    """
    schedules = dict(zip(map(id, known), clock.schedules, strict=True))
    former_groups = {id(param): group for group in known for param in group["params"]}
    accepted = [group for group in groups if id(group) in schedules]
    # Where all the groups have been replaced by saved ones, the saved counts replace ours.
    saved = [group for group in groups if isinstance(group, dict) and group.keys() >= {APPLIED, SKIPPED}]
    counts = clock.counts(known if accepted or not saved else saved)

    completed = []
    for index, given in enumerate(groups):
        if id(given) in schedules:
            continue
        group = resolve(given, accepted)
        if not isinstance(group["params"], list) or not all(isinstance(p, Tensor) for p in group["params"]):
            raise TypeError(f"The 'params' of group {index} in param_groups must be a list of tensors.")
        first = group["params"][0] if group["params"] else None
        if (former := former_groups.get(id(first))) is None:
            likely = default_schedule if first is None else earlier_schedules.get(first, default_schedule)
            schedule = new_group.schedule_of(group, likely)
        else:
            schedule = _inherited_schedule(index, group, former, schedules[id(former)])
        group["lr"] = new_group.first_rate(schedule or group["lr"], counts[0], group, accepted)
        schedules[id(given)] = schedule
        accepted.append(group)
        completed.append((given, group))

    clock.host_leads(known, because="param_groups has been changed")
    for group in known:
        for param in group["params"]:
            earlier_schedules[param] = schedules[id(group)]
    for given, group in completed:
        given.pop("backend", None)
        dict.update(given, group)
    clock.regroup(groups, [schedules[id(group)] for group in groups], counts)


def _inherited_schedule(
    index: int, group: Group, former: Group, followed: Schedule | None
) -> Schedule | None:
    """The schedule of a group that takes the place of `former`, which `followed` one or not."""
    schedule = new_group.schedule_of(group, followed)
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
