"""Where a group keeps its `lr_scale`, so that the scale is applied exactly once.

A schedule's value is multiplied by the scale, and the product is the group's `lr`. A learning rate that is a number
or a tensor belongs to whichever scheduler writes it, so there the step multiplies. timm's schedulers and many training
loops also multiply by `group["lr_scale"]`. Such a group therefore shows them a scale of 1, and holds the real scale
beside its format version, as the pair `(version, scale)`.

The scale has no key of its own because `torch.distributed.checkpoint` refuses a checkpoint that lacks any key of the
live groups, and the checkpoints of earlier releases would lack that key.
"""

from collections.abc import Mapping
from typing import Any

from longstride.rule.contract import Group

LR_SCALE, VERSION = "lr_scale", "format_version"


class Neutral(float):
    """The 1 that a group shows while it holds its scale. Its type tells it from a 1 that the user assigns."""


NEUTRAL = Neutral(1.0)


def is_held(group: Mapping[str, Any]) -> bool:
    """Whether the group holds a scale for the step, so that its `lr` is the learning rate before scaling."""
    return isinstance(mark := group.get(VERSION), tuple | list) and len(mark) == 2


def scale_of(group: Mapping[str, Any]) -> float:
    """The scale of a new, live or saved group."""
    if type(given := group.get(LR_SCALE, NEUTRAL)) is not Neutral:
        return float(given)
    return float(group[VERSION][1]) if is_held(group) else 1.0


def in_plain(group: Group) -> Group:
    """What puts the real scale in place of the 1 that a live group shows."""
    return {LR_SCALE: scale_of(group)} if type(group.get(LR_SCALE)) is Neutral else {}


def version_of(group: Mapping[str, Any]) -> Any:
    return group[VERSION][0] if is_held(group) else group[VERSION]


def hold(group: Group, *, keeps_key: bool) -> None:
    """Leave the scale to the step. Without `keeps_key`, the group then has no key `lr_scale` at all."""
    scale, version = scale_of(group), version_of(group)
    # Past any subclass's methods: this is no change by the user.
    dict.update(group, {VERSION: version if scale == 1 else (version, scale), LR_SCALE: NEUTRAL})
    if not keeps_key:
        dict.pop(group, LR_SCALE)


def release(group: Group) -> None:
    """Undo `hold`, for a group that is to follow a schedule."""
    if is_held(group) or LR_SCALE in group:
        dict.update(group, {LR_SCALE: scale_of(group), VERSION: version_of(group)})
