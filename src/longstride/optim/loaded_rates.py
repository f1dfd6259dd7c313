"""Fits the learning rates of a saved state to the live groups, which may be driven in another way."""

import math
from collections.abc import Sequence

from longstride.optim.depth import DEPTH
from longstride.rule.contract import Group, Rule
from longstride.step import lr_scale
from longstride.step.counts import APPLIED
from longstride.step.lr_scale import LR_SCALE, scale_of
from longstride.step.rates import Schedule, refuse_if_over


def keeps_scale_key(rule: Rule, group: Group) -> bool:
    """Whether a group whose `lr` is a number has the key `lr_scale`, given that it came with the key.

    Release 0.2.0 multiplied the scale into the `lr` of the other groups and saved no such key. Their distributed
    checkpoints open only if the live groups lack the key too.
    """
    return rule.name != "Muon" and DEPTH not in group


def fit(
    rule: Rule, loaded: Sequence[Group], live: Sequence[Group], schedules: Sequence[Schedule | None]
) -> None:
    """Change the `loaded` groups in place. Raises if a schedule has ended before the saved update."""
    bases = [None if schedule else group["lr"] for group, schedule in zip(live, schedules, strict=True)]
    were_ignored = _scales_were_ignored(loaded, bases)
    for group, ours, schedule in zip(loaded, live, schedules, strict=True):
        is_scaled = not lr_scale.is_held(group) and not (were_ignored and LR_SCALE in group)
        rate = group["lr"] if is_scaled else group["lr"] * scale_of(group)
        # A scheduler's own state would bring back base rates that have the scale multiplied in.
        may_unscale = schedule is not None or ("initial_lr" not in group and scale_of(ours) > 0)
        if _has_scale(ours) and not _has_scale(group) and not keeps_scale_key(rule, ours) and may_unscale:
            group[LR_SCALE] = scale_of(ours)
        if schedule is not None:
            lr_scale.release(group)
            refuse_if_over(schedule, group[APPLIED], rate, scale_of(group))
        elif LR_SCALE in group:
            if is_scaled:
                _unscale(group, float(ours["lr"]))
            lr_scale.hold(group, keeps_key=keeps_scale_key(rule, ours))


def fit_unpickled(
    rule: Rule, groups: Sequence[Group], schedules: Sequence[Schedule | None], default: float
) -> None:
    """The same for a pickled optimizer's groups, in which releases up to 0.2.0 left the scale to a scheduler."""
    earlier = [
        group
        for group, schedule in zip(groups, schedules, strict=True)
        if schedule is None and type(group.get(LR_SCALE, lr_scale.NEUTRAL)) is not lr_scale.Neutral
    ]
    were_ignored = bool(earlier) and _scales_were_ignored(groups, [None] * len(groups))
    for group in earlier:
        if "initial_lr" in group and not were_ignored:
            _unscale(group, default)
        lr_scale.hold(group, keeps_key=keeps_scale_key(rule, group))


def _has_scale(group: Group) -> bool:
    return LR_SCALE in group or lr_scale.is_held(group)


def _unscale(group: Group, base: float) -> None:
    """Take the scale out of a group's `lr`. A scale of 0 has left nothing of the rate, which then is `base`."""
    scale = scale_of(group)
    if scale:
        group["lr"] /= scale
    else:
        group["lr"] += float(group.get("initial_lr", base))


def _scales_were_ignored(groups: Sequence[Group], bases: Sequence[float | None]) -> bool:
    """Whether the saved rates lack their `lr_scale`, as under torch's schedulers or none in releases up to 0.2.0.

    That shows in how far each rate has moved from its initial value, or else from its entry in `bases`: the rates
    have not moved at all, or all by one factor although their scales differ.
    """
    pairs = [
        (float(group["lr"]) / float(start), scale_of(group))
        for group, base in zip(groups, bases, strict=True)
        if (start := group.get("initial_lr", base))
    ]
    if not pairs or not all(math.isclose(factor, pairs[0][0], rel_tol=1e-6) for factor, _ in pairs):
        return False
    return math.isclose(pairs[0][0], 1, rel_tol=1e-6) or len({scale for _, scale in pairs}) > 1
