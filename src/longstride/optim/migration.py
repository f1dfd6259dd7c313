"""Fits a saved optimizer state to groups that divide the same parameters differently.

`param_groups` and `muon_groups` divide some models differently than earlier releases did. A tensor's state
follows the tensor's name into its present group.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from longstride.backends.protocol import STEP
from longstride.optim.depth import DEPTH
from longstride.rule.contract import GROUP_RULES, Group
from longstride.rule.matrices import SECOND_MOMENT, TRANSPOSED
from longstride.rule.narrow import CODES, SCALES
from longstride.step import shards
from longstride.step.counts import APPLIED, SKIPPED
from longstride.step.lr_scale import LR_SCALE, VERSION, scale_of
from longstride.step.narrow_state import ORDER

WRAPPERS = re.compile(r"\b(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
"""What DDP, `torch.compile`, activation checkpointing and FSDP add to parameters' names."""

# The keys that the grouping itself decides. A group whose members have changed keeps the live values.
_OF_GROUPING = ("adapt", "flatten", "row_blocks", TRANSPOSED, DEPTH, LR_SCALE)
_OF_MEMBERS = ("params", "param_names")
_RATES = ("lr", "initial_lr", "max_lr", "min_lr")
_ADAMW_STATE, _MUON_STATE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"), ("momentum_buffer", SECOND_MOMENT)


def migrated(saved: Mapping[str, Any], live: Sequence[Group]) -> dict[str, Any]:
    """A state dict with its groups rearranged as the live groups, and without the state that no longer applies.

    A tensor that has moved between Muon and AdamW starts afresh under its new rule, with its bias correction.
    Groups that cannot be rearranged are left as they are, for the caller to refuse.
    """
    groups, state = saved["param_groups"], dict(saved["state"])
    places = {name: (group, key) for group in groups for name, key in _members(group).items()}
    if places.keys() == {name for group in live for name in _members(group)} and _are_named(groups, live):
        for group in live:
            for source, key in map(places.__getitem__, _members(group)):
                if key in state and _rule_name(source) != _rule_name(group):
                    state[key] = _without(state[key], (*_ADAMW_STATE, *_MUON_STATE, STEP, ORDER))
        groups = _regrouped(groups, live, places) or groups
    if len(groups) == len(live):
        groups = list(map(_with_orientation, groups, live))
        were_plain = {
            key for group in saved["param_groups"] if not group.get(TRANSPOSED) for key in group["params"]
        }
        for group in groups:
            for key in filter(state.__contains__, group["params"]):
                if group.get(TRANSPOSED) and key in were_plain:  # NorMuon has averaged over the other side.
                    state[key] = _without(state[key], (SECOND_MOMENT,))
                state[key] = _restarted_if_new(state[key], group)
    return {**saved, "param_groups": groups, "state": state}


def _members(group: Group) -> dict[str, Any]:
    """By name, a group's parameters or the keys of their state."""
    return {
        WRAPPERS.sub("", str(name)): key
        for name, key in zip(group.get("param_names", ()), group["params"], strict=False)
    }


def _are_named(saved: Sequence[Group], live: Sequence[Group]) -> bool:
    """Whether every parameter has a name of its own."""
    return all(
        len({name for group in groups for name in _members(group)})
        == sum(len(group["params"]) for group in groups)
        for groups in (saved, live)
    )


def _rule_name(group: Group) -> str | None:
    name = group.get("rule")
    return name if isinstance(name, str) and name in GROUP_RULES else None


def _regrouped(
    saved: Sequence[Group], live: Sequence[Group], places: Mapping[str, tuple[Group, Any]]
) -> list[Group] | None:
    """None if the groups are the same, or if a group would join tensors whose other options differ."""
    if [set(_members(group)) for group in saved] == [set(_members(group)) for group in live]:
        return None
    result = []
    for group in live:
        names = _members(group)
        alike = [each for each in saved if _rule_name(each) == _rule_name(group)]
        former = [each for each in alike if not names.keys().isdisjoint(_members(each))]
        if not _agree(former):
            return None
        if alike:
            options = _inherited(group, live, alike, saved)
        else:
            options = group | {key: saved[0][key] for key in (APPLIED, SKIPPED) if key in saved[0]}
        members = {"params": [places[name][1] for name in names], "param_names": list(group["param_names"])}
        result.append(options | members)
    return result


def _agree(groups: Sequence[Group]) -> bool:
    """Whether groups differ only in what the grouping decides. That includes learning rates that it has scaled."""
    are_scaled = any(DEPTH in group or scale_of(group) != 1 for group in groups)
    ignored = {*_OF_GROUPING, *_OF_MEMBERS, VERSION, "weight_decay", *(_RATES if are_scaled else ())}
    options = [{key: repr(group[key]) for key in group.keys() - ignored} for group in groups]
    decays = {repr(group["weight_decay"]) for group in groups if not _is_exempt(group)}
    return len(decays) <= 1 and all(each == options[0] for each in options)


def _inherited(group: Group, live: Sequence[Group], alike: Sequence[Group], saved: Sequence[Group]) -> Group:
    """The options of the saved group that is most like a live group, with the live group's exemptions."""

    def below_head(each: Group, groups: Sequence[Group]) -> int:
        return max(other.get(DEPTH, 0) for other in groups) - each.get(DEPTH, 0)

    def likeness(each: Group) -> tuple[int, ...]:
        shared = len(_members(each).keys() & _members(group).keys())
        distance = abs(below_head(each, saved) - below_head(group, live))
        return (
            -distance,
            scale_of(each) == scale_of(group),
            shared > 0,
            _is_exempt(each) == _is_exempt(group),
            shared,
        )

    source = max(alike, key=likeness)
    if _members(source).keys() == _members(group).keys() and source.get(DEPTH) == group.get(DEPTH):
        return source
    own = [*_OF_GROUPING, *(["weight_decay"] if _is_exempt(source) != _is_exempt(group) else [])]
    options = {key: value for key, value in source.items() if key not in own}
    return options | {key: group[key] for key in own if key in group}


def _is_exempt(group: Group) -> bool:
    return not group.get("weight_decay")


def _with_orientation(saved: Group, live: Group) -> Group:
    """The key describes the tensors, and earlier releases and other libraries did not save it."""
    return {TRANSPOSED: live[TRANSPOSED], **saved} if TRANSPOSED in live else saved


def _restarted_if_new(entry: Mapping[str, Any], group: Group) -> Mapping[str, Any]:
    """Start a tensor afresh if its count of steps is that of the other rule's state.

    torch's distributed checkpointing adds a saved state to the optimizer's own state, which is all zeros before
    the first step. So a tensor that has changed its rule may arrive with the state of both rules.
    """
    if "ns_steps" not in group and _rule_name(group) is None:
        return entry
    own, other = ("exp_avg_sq", "momentum_buffer") if _rule_name(group) else ("momentum_buffer", "exp_avg_sq")
    if other not in entry and other + CODES not in entry:
        return entry
    for value in (entry.get(own), entry.get(own + CODES)):
        whole = value.full_tensor() if shards.is_dtensor(value) else value  # type: ignore[union-attr]
        if whole is not None and (not isinstance(whole, Tensor) or whole.is_meta or whole.any()):
            return entry
    return _without(entry, (*_ADAMW_STATE, *_MUON_STATE, STEP, ORDER))


def _without(entry: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """A master weight, and whatever a wrapper keeps in the state, stay."""
    dropped = {name + ending for name in names for ending in ("", CODES, SCALES)}
    return {name: value for name, value in entry.items() if name not in dropped}
