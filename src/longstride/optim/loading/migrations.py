"""Brings optimizer states and pickles that earlier releases stored up to date."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from longstride._structure.groups import DEPTH
from longstride.backends.protocol import STEP
from longstride.optim import options
from longstride.optim.loading.saved_form import OPTIMIZER, state_names
from longstride.rule.contract import Group, Rule
from longstride.rule.quantisation import CODES
from longstride.step import lr_scale, shards
from longstride.step.groups import APPLIED, SKIPPED
from longstride.step.learning_rates import Schedule, refuse_if_over
from longstride.step.lr_scale import LR_SCALE, VERSION, scale_of
from longstride.step.quantised_state import ORDER
from longstride.step.state import with_codes_and_scales

TRANSPOSED, SECOND_MOMENT = "transposed", "second_moment"  # As Muon has stored them.
_WRAPPERS = re.compile(r"\b(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
# The keys that `param_groups` and `muon_groups` decide. A group whose members have changed keeps its live values.
_GROUPING_KEYS = ("adapt", "flatten", "row_blocks", TRANSPOSED, DEPTH, LR_SCALE)
_LR_KEYS = ("lr", "initial_lr", "max_lr", "min_lr")


def migrated(saved: Mapping[str, Any], rule: Rule, live: Sequence[Group]) -> dict[str, Any]:
    """A copy of a state dict that fits the `live` groups, and in which each group's "rule" is a `Rule`.

    `fit_learning_rates` is the one migration left to do.
    """
    groups = [dict(group) for group in saved["param_groups"]]
    live = [group | lr_scale.visible(group) | {"rule": rule.of(group)} for group in live]
    by_label = {each.label: each for each in (rule, *(group["rule"] for group in live))}
    for group in groups:
        _move_users_optimizer_key(group)
        if not str(name := group.get("rule")).startswith(("ls.", "user.")):
            _move_users_rule_key(rule, group)
        group["rule"] = by_label.get(str(name)) or rule.of(group)
    return _regrouped({**saved, "param_groups": groups}, rule, live)


def migrate_unpickled(rule: Rule, defaults: Group, groups: Sequence[Group], ours: Mapping[str, Any]) -> None:
    """Change an unpickled optimizer's defaults and groups in place. `ours` is the rest of the pickle."""
    for group in (defaults, *groups):
        if "cuda_graph" not in ours:  # Only pickles of releases up to 0.2.0 lack this key.
            _move_users_rule_key(rule, group)
        group.update(with_new_options(rule, group))
        _move_users_optimizer_key(group)
    # Releases up to 0.2.0 left an `lr_scale` in the group, for a scheduler to apply.
    with_scale = [
        group
        for group, schedule in zip(groups, ours["schedules"], strict=True)
        if schedule is None and type(group.get(LR_SCALE, lr_scale.NEUTRAL)) is not lr_scale.Neutral
    ]
    were_ignored = bool(with_scale) and _scales_were_ignored(groups, [None] * len(groups))
    for group in with_scale:
        if "initial_lr" in group and not were_ignored:
            _unscale(group, defaults["lr"])
        lr_scale.hold(group, keeps_key=keeps_scale_key(rule, group))


def with_new_options(rule: Rule, group: Group) -> Group:
    """An option that did not exist when the group was stored takes its dialect's value."""
    return options.resolve(rule, group["dialect"], {}) | rule.of(group).defaults(group["dialect"]) | group


def _move_users_rule_key(rule: Rule, group: Group) -> None:
    """Releases up to 0.2.0 knew only the rule "adamw", and took any other value for the user's own."""
    if group.get("rule") not in (None, "adamw") and str(group["rule"]).lower() != rule.name.lower():
        group["user_rule"] = group.pop("rule")


def _move_users_optimizer_key(group: Group) -> None:
    """Releases up to 0.2.0 let a user's group have a key "optimizer", and then stored our name under another key."""
    if OPTIMIZER in group and ("longstride_optimizer" in group or VERSION not in group):
        group["user_optimizer"] = group.pop(OPTIMIZER)
    if "longstride_optimizer" in group:
        group[OPTIMIZER] = group.pop("longstride_optimizer")


# Groups. `param_groups` and `muon_groups` divide some models differently than they did in earlier releases.


def _regrouped(saved: Mapping[str, Any], rule: Rule, live: Sequence[Group]) -> dict[str, Any]:
    """Rearrange the saved groups as the live groups are, and drop the state that no longer applies.

    A tensor's state follows the tensor's name. A tensor that has moved to another rule starts afresh, with
    its bias correction. Groups that cannot be rearranged are left as they are, for the caller to refuse.
    """
    groups, state = saved["param_groups"], dict(saved["state"])
    were_not_transposed = {key for group in groups if not group.get(TRANSPOSED) for key in group["params"]}
    if (names := _all_names(groups)) is not None and names == _all_names(live):
        live_rules = {name: group["rule"] for group in live for name in _members(group)}
        for group in groups:
            for name, key in _members(group).items():
                if key in state and group["rule"] is not live_rules[name]:
                    state[key] = _afresh(state[key], group)
        groups = _rearranged(groups, live) or groups
    if len(groups) == len(live):
        # "transposed" describes the tensors. Earlier releases and other libraries did not save it.
        groups = [
            {TRANSPOSED: live_group[TRANSPOSED], **group} if TRANSPOSED in live_group else group
            for group, live_group in zip(groups, live, strict=True)
        ]
        for group in groups:
            for key in filter(state.__contains__, group["params"]):
                if group.get(TRANSPOSED) and key in were_not_transposed:
                    # NorMuon averaged over the other side of the matrix.
                    state[key] = _without(state[key], [SECOND_MOMENT])
                if rule.label != "ls.AdamW" and _has_only_other_rules_state(state[key], group):
                    state[key] = _afresh(state[key], group)
    return {**saved, "param_groups": groups, "state": state}


def without_wrappers(name: Any) -> str:
    """A parameter's name, without what DDP, `torch.compile`, activation checkpointing and FSDP add to it."""
    return _WRAPPERS.sub("", str(name))


def _is_keyed_by_name(group: Group) -> bool:
    """Whether "params" lists the names, as in a distributed checkpoint. It may list them in another order."""
    keys = {without_wrappers(key) for key in group["params"] if isinstance(key, str)}
    names = set(map(without_wrappers, group.get("param_names", ())))
    return len(keys) == len(group["params"]) and keys == names


def _members(group: Group) -> dict[str, Any]:
    """By name, the items of a group's "params". In a saved group, these are the keys of the state."""
    names = group["params"] if _is_keyed_by_name(group) else group.get("param_names", ())
    return dict(zip(map(without_wrappers, names), group["params"], strict=False))


def _all_names(groups: Sequence[Group]) -> set[str] | None:
    """None unless every parameter has a name of its own."""
    names = {name for group in groups for name in _members(group)}
    return names if len(names) == sum(len(group["params"]) for group in groups) else None


def _rearranged(saved: Sequence[Group], live: Sequence[Group]) -> list[Group] | None:
    """None if the saved groups are to stay, as they do if a live group joins tensors whose options differed."""
    keys = {name: key for group in saved for name, key in _members(group).items()}
    is_same = [set(_members(group)) for group in saved] == [set(_members(group)) for group in live]
    if is_same and not all(map(_is_keyed_by_name, saved)):
        return None
    result = []
    for index, group in enumerate(live):
        names, source = _members(group), saved[index] if is_same else _options_for(group, live, saved)
        if source is None:
            return None
        result.append(source | {"params": [keys[name] for name in names], "param_names": list(names)})
    return result


def _options_for(group: Group, live: Sequence[Group], saved: Sequence[Group]) -> Group | None:
    """The options of the saved group that is most like the live `group`, with the live group's exemptions."""
    names = _members(group).keys()
    same_rule = [each for each in saved if each["rule"] is group["rule"]]
    if not same_rule:
        return group | {key: saved[0][key] for key in (APPLIED, SKIPPED) if key in saved[0]}
    if not _can_be_joined([each for each in same_rule if not names.isdisjoint(_members(each))]):
        return None

    def depth_below_head(each: Group, groups: Sequence[Group]) -> int:
        return max(other.get(DEPTH, 0) for other in groups) - each.get(DEPTH, 0)

    def likeness(each: Group) -> tuple[int, ...]:
        distance = abs(depth_below_head(each, saved) - depth_below_head(group, live))
        shared, same_decay = len(names & _members(each).keys()), _decays(each) == _decays(group)
        return -distance, scale_of(each) == scale_of(group), shared > 0, same_decay, shared

    source = max(same_rule, key=likeness)
    if _members(source).keys() == names and source.get(DEPTH) == group.get(DEPTH):
        return source
    live_keys = _GROUPING_KEYS if _decays(source) == _decays(group) else (*_GROUPING_KEYS, "weight_decay")
    inherited = {key: value for key, value in source.items() if key not in live_keys}
    return inherited | {key: group[key] for key in live_keys if key in group}


def _can_be_joined(groups: Sequence[Group]) -> bool:
    """Whether the groups differ only in what the grouping decides, which includes the learning rates it scaled."""
    ignored = {*_GROUPING_KEYS, "params", "param_names", VERSION, "weight_decay"}
    if any(DEPTH in group or scale_of(group) != 1 for group in groups):
        ignored.update(_LR_KEYS)
    compared = [{key: repr(group[key]) for key in group.keys() - ignored} for group in groups]
    decays = {repr(group["weight_decay"]) for group in groups if _decays(group)}
    return len(decays) <= 1 and all(each == compared[0] for each in compared)


def _decays(group: Group) -> bool:
    return bool(group.get("weight_decay"))


def _has_only_other_rules_state(entry: Mapping[str, Any], group: Group) -> bool:
    """Whether a tensor has moved between Muon and AdamW. On sharded state, this may be a collective.

    torch's distributed checkpointing adds the saved state to the optimizer's own, which is all zeros before the
    first step. A tensor that has changed its rule then has both rules' state, and the former rule's step count.
    """
    if group["rule"].label not in ("ls.Muon", "ls.AdamW"):
        return False
    own, other = sorted(["exp_avg_sq", "momentum_buffer"], key=group["rule"].state.__contains__, reverse=True)
    if other not in entry and other + CODES not in entry:
        return False
    values = (entry[name] for name in (own, own + CODES) if entry.get(name) is not None)
    wholes = (value.full_tensor() if shards.is_dtensor(value) else value for value in values)
    return all(isinstance(whole, Tensor) and not whole.is_meta and not whole.any() for whole in wholes)


def _afresh(entry: Mapping[str, Any], group: Group) -> dict[str, Any]:
    return _without(entry, {*state_names(group["rule"]), SECOND_MOMENT, STEP, ORDER})


def _without(entry: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    dropped = with_codes_and_scales(names)
    return {name: value for name, value in entry.items() if name not in dropped}


# Learning rates. Whether a stored `lr` includes the group's `lr_scale` depends on the release and the scheduler.


def keeps_scale_key(rule: Rule, group: Group) -> bool:
    """Whether a group without a schedule still shows the key `lr_scale` once the step applies its scale.

    In Muon and with layer decay, release 0.2.0 multiplied the scale into `lr` and saved no such key. Its
    distributed checkpoints open only if the live groups lack the key too.
    """
    return rule.name != "Muon" and DEPTH not in group


def fit_learning_rates(
    rule: Rule, loaded: Sequence[Group], live: Sequence[Group], schedules: Sequence[Schedule | None]
) -> None:
    """Change the `loaded` groups so that each scale is applied once. Raises if a live schedule has already ended."""
    base_lrs = [None if schedule else group["lr"] for group, schedule in zip(live, schedules, strict=True)]
    were_ignored = _scales_were_ignored(loaded, base_lrs)
    for group, live_group, schedule in zip(loaded, live, schedules, strict=True):
        includes_scale = not lr_scale.is_held(group) and not (were_ignored and LR_SCALE in group)
        scaled_lr = group["lr"] if includes_scale else group["lr"] * scale_of(group)
        keeps_key = keeps_scale_key(rule, live_group)
        # A scheduler's own state would bring back base learning rates that include the scale.
        may_unscale = schedule is not None or ("initial_lr" not in group and scale_of(live_group) > 0)
        if _has_scale(live_group) and not _has_scale(group) and not keeps_key and may_unscale:
            group[LR_SCALE] = scale_of(live_group)
        if schedule is not None:
            lr_scale.release(group)
            refuse_if_over(schedule, group[APPLIED], scaled_lr, scale_of(group))
        elif LR_SCALE in group:
            if includes_scale:
                _unscale(group, float(live_group["lr"]))
            lr_scale.hold(group, keeps_key=keeps_key)


def _has_scale(group: Group) -> bool:
    return LR_SCALE in group or lr_scale.is_held(group)


def _unscale(group: Group, base_lr: float) -> None:
    """Take the scale out of a group's `lr`. A scale of 0 has erased the learning rate, so that starts again."""
    if scale := scale_of(group):
        group["lr"] /= scale
    else:
        group["lr"] += float(group.get("initial_lr", base_lr))


def _scales_were_ignored(groups: Sequence[Group], base_lrs: Sequence[float | None]) -> bool:
    """Whether the saved learning rates lack their scales, as up to 0.2.0 under torch's schedulers or under none.

    Each learning rate is compared with its initial value, or else with its entry in `base_lrs`. The scales were
    ignored if no learning rate has moved, or if all have moved by one factor although their scales differ.
    """
    pairs = [
        (float(group["lr"]) / float(start), scale_of(group))
        for group, base_lr in zip(groups, base_lrs, strict=True)
        if (start := group.get("initial_lr", base_lr))
    ]
    if not pairs or not all(math.isclose(factor, pairs[0][0], rel_tol=1e-6) for factor, _ in pairs):
        return False
    return math.isclose(pairs[0][0], 1, rel_tol=1e-6) or len({scale for _, scale in pairs}) > 1
