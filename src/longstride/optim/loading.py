"""Reads a saved optimizer state: checks all of it against the live optimizer, and changes nothing."""

import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from longstride._values import as_number
from longstride.backends.protocol import STEP
from longstride.optim import foreign, options
from longstride.optim.migration import WRAPPERS, migrated
from longstride.rule import codecs
from longstride.rule.contract import Group, Rule
from longstride.rule.matrices import SECOND_MOMENT
from longstride.rule.narrow import CODES, SCALES
from longstride.rule.options import STATE_DTYPE
from longstride.schedules import shift
from longstride.step import lr_scale, narrow_state
from longstride.step import state as states
from longstride.step.counts import APPLIED, SKIPPED
from longstride.step.gather import keys_of, label_of
from longstride.step.lr_scale import LR_SCALE, VERSION
from longstride.step.rates import Schedule, rate_or_nan

FORMAT_VERSION = 2
"""That of a group with a `state_dtype`. Any other is still written as version 1, which earlier releases read."""

# The key of the optimizer's name in a group, and the one that is used where the user has taken that.
_NAME, SPARE_NAME = "optimizer", "longstride_optimizer"
# What a tensor's state may hold although its group's options do not call for it. All else is the user's own.
_STATE_NAMES = {STEP, *codecs.EXTRA_COLUMNS, "momentum_buffer"}
_STATE_NAMES |= {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "square_avg", "grad_avg"}
_UNCOUNTED = {"momentum_buffer", "exp_avg"}


def identity(rule: Rule, group: Group) -> Group:
    """What marks a group as ours. It is in the groups because distributed checkpoints keep nothing else."""
    is_users = SPARE_NAME in group or group.get(_NAME, rule.name) != rule.name
    version = FORMAT_VERSION if STATE_DTYPE in group else 1
    return {
        VERSION: (version, group[VERSION][1]) if lr_scale.is_held(group) else version,
        SPARE_NAME if is_users else _NAME: rule.name,
    }


def is_marked(group: Group) -> bool:
    return group.keys() >= {"format_version", _NAME}


def optimizer_name(group: Group) -> Any:
    return group.get(SPARE_NAME, group[_NAME])


def plain_options(rule: Rule, group: Group) -> Group:
    """The options in Python's own types. Schedulers and config libraries may have assigned theirs."""
    plain = {}
    for name in options.names_in(rule.of(group), group):
        with suppress(TypeError, ValueError):  # The next step refuses it, but that is no reason not to save.
            plain[name] = options.stored(rule.of(group), name, group[name])
    return plain


def read(
    saved: Any, rule: Rule, live: Sequence[Group], schedules: Sequence[Schedule | None]
) -> tuple[list[Group], dict[Any, Any]]:
    """The groups and, by live parameter, copies of the state."""
    _check_form(saved)
    saved = migrated(saved, [group | lr_scale.in_plain(group) for group in live])
    saved_groups = saved["param_groups"]
    _check_same_parameters(saved_groups, live)
    is_ours = any(map(is_marked, saved_groups))
    _check_one_format(saved_groups, saved["state"])
    groups = _ours(saved_groups, rule) if is_ours else foreign.translate(saved_groups, rule, live)

    keys, counted = iter(keys_of(live)), []
    users_names: set[Any] = set()
    state = {key: deepcopy(saved["state"][key]) for key in _unowned_keys(saved)}
    for group, ours in zip(groups, live, strict=True):
        if (own := rule.of(group)) is not rule.of(ours):
            raise ValueError(
                f"The state of a group under {own.name} would go to one under {rule.of(ours).name}."
            )
        group.pop(STATE_DTYPE, None)
        if STATE_DTYPE in ours:
            group[STATE_DTYPE] = options.stored(own, STATE_DTYPE, ours[STATE_DTYPE])
        plain = own.checked(group)
        needed = own.state(plain)
        matrices = own.matrices(plain | {"dialect": group["dialect"]}) if own.matrices else None
        always_needed = own.state({name: option.default for name, option in own.options.items()})
        # timm's and apex's LAMB count steps for each group, not for each tensor.
        group_step = None if is_ours else group.pop(STEP, None)
        for index, param in zip(group["params"], ours["params"], strict=True):
            label = label_of(next(keys))
            if (entry := saved["state"].get(index)) is None:
                continue
            known = {*needed, *_STATE_NAMES, *[SECOND_MOMENT] * bool(matrices)}
            in_codes = [name for name in states.names_in_codes(entry) if name in known]
            known |= {narrow_state.ORDER, *(name + ending for name in known for ending in (CODES, SCALES))}
            values = {name: value for name, value in entry.items() if name in known and value is not None}
            if values and not is_ours:
                values = _completed(values, label, needed, group_step)
            if values and always_needed and (missing := {*always_needed, STEP} - {*values, *in_codes}):
                raise ValueError(f"This state is damaged: that of {label} lacks {sorted(missing)}.")
            users_names |= entry.keys() - known
            moment_length = matrices.moment_length(param.shape, label) if matrices else None
            storage, _ = narrow_state.storage_of(param, group.get(STATE_DTYPE, "float32"))
            copies = _copied(param, label, values, moment_length, storage, own.squares)
            state[param] = copies | {
                name: _users_own(param, label, name, value)
                for name, value in entry.items()
                if name not in known
            }
            # Beside nothing but one average of the gradients, other libraries count no steps.
            if (
                STEP in copies
                and needed.keys() - _UNCOUNTED
                and {*values, *in_codes} & (needed.keys() - {"momentum_buffer"})
            ):
                counted.append(copies[STEP])
        if "param_names" in ours:
            group["param_names"] = ours["param_names"]
        else:
            group.pop("param_names", None)
        group |= {hint: ours[hint] for hint in options.HINTS if hint in ours}
        # Distributed checkpoints turn tuples into lists, which a CUDA graph could not follow.
        group |= {
            name: value for name, value in plain_options(rule, group).items() if type(group[name]) is list
        }
        # A number, since torch's groups may share one tensor. A live tensor is kept, and filled with it.
        group["lr"] = float(group["lr"])
        held = group[VERSION][1] if lr_scale.is_held(group) else 1.0
        options.stored(own, LR_SCALE, group.get(LR_SCALE, held))
    if not is_ours and users_names:
        warnings.warn(
            f"This state also holds {sorted(map(str, users_names))}, which is kept but has no effect on "
            f"ls.{rule.name}'s step.",
            stacklevel=2,
        )
    applied = _updates_so_far(groups[0], counted)
    # A rule that keeps state has taken no step if it has none.
    if applied is None and (any(state.values()) or not rule.state(rule.checked(groups[0]))):
        _refuse_unplaced(groups, schedules)
    counts = {
        APPLIED: applied or 0,
        SKIPPED: groups[0][SKIPPED] if is_ours else 0,
    }
    return [group | identity(rule, group) | counts for group in groups], state


def _unowned_keys(saved: Mapping[str, Any]) -> set[Any]:
    """The keys under which a wrapper has put state that belongs to no parameter, such as a counter."""
    indices = {index for group in saved["param_groups"] for index in group["params"]}
    # A number that is in no group is a parameter's entry gone astray, also if JSON has made text of it.
    numbered = all(isinstance(index, int) for index in indices)
    return {key for key in saved["state"] if numbered and isinstance(key, str) and not key.isdecimal()}


def _check_form(saved: Any) -> None:
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        raise ValueError(
            "This is not an optimizer's state_dict: it must have the keys 'state' and 'param_groups'."
        )
    groups, state = saved["param_groups"], saved["state"]
    if not isinstance(groups, Sequence) or not all(
        isinstance(group, Mapping) and isinstance(group.get("params"), Sequence) for group in groups
    ):
        raise ValueError("This state is damaged: 'param_groups' must be a list of dicts that list 'params'.")
    owned = state.keys() - _unowned_keys(saved) if isinstance(state, Mapping) else None
    if owned is None or not all(isinstance(state[key], Mapping) for key in owned):
        raise ValueError("This state is damaged: 'state' must hold a dict for each parameter.")
    if strays := owned - {index for group in groups for index in group["params"]}:
        raise ValueError(
            f"This state has an entry for {min(strays, key=str)!r}, which is in none of its groups."
        )
    for index, group in enumerate(groups):
        rate = group.get("lr")
        if as_number(rate) is None:
            raise ValueError(f"The saved lr of group {index} is {rate!r}, not a number.")


def _check_one_format(groups: Sequence[Group], state: Mapping[Any, Any]) -> None:
    """torch's `broadcast_from_rank0` sends only the keys that the live state has, and leaves its others alone."""
    for group in filter(is_marked, groups):
        entries = [state.get(index, {}) for index in group["params"]]
        has_only_codes = any(name not in entry for entry in entries for name in states.names_in_codes(entry))
        version = lr_scale.version_of(group)
        if (version == 2 and STATE_DTYPE not in group) or (version == 1 and has_only_codes):
            raise ValueError(
                "This state was saved with another state_dtype, and only a part of it has arrived. With "
                "torch.distributed.checkpoint, load it into an optimizer that has the saved state_dtype, and then "
                "set that key in the groups."
            )


def _check_same_parameters(saved: Sequence[Group], live: Sequence[Group]) -> None:
    sizes, live_sizes = ([len(group["params"]) for group in groups] for groups in (saved, live))
    if sizes != live_sizes:
        raise ValueError(f"The saved groups have {sizes} parameters, but this optimizer's have {live_sizes}.")
    for theirs, ours in zip(keys_of(saved), keys_of(live), strict=True):
        if isinstance(theirs, str) and isinstance(ours, str):
            shorter, longer = sorted((WRAPPERS.sub("", theirs), WRAPPERS.sub("", ours)), key=len)
            if not f".{longer}".endswith(f".{shorter}"):
                raise ValueError(
                    f"The state of {theirs!r} would go to {ours!r}. If that is meant, remove 'param_names' "
                    "from the saved groups, to load by position."
                )


def _ours(saved: Sequence[Group], rule: Rule) -> list[Group]:
    for group in saved:
        if missing := {"format_version", _NAME} - group.keys():
            raise ValueError(f"This state is damaged: a group lacks {sorted(missing)}.")
        if lr_scale.version_of(group) not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"This state has format version {group['format_version']!r}, and this release of longstride "
                f"reads up to version {FORMAT_VERSION}. Upgrade longstride."
            )
        if optimizer_name(group) != rule.name:
            raise ValueError(f"This state is from ls.{optimizer_name(group)}, not ls.{rule.name}.")
        if missing := {"dialect", APPLIED, SKIPPED} - group.keys():
            raise ValueError(f"This state is damaged: a group lacks {sorted(missing)}.")
        for name in (APPLIED, SKIPPED):
            if not isinstance(group[name], int | Tensor) or group[name] < 0:
                raise ValueError(f"This state is damaged: {name} is {group[name]!r}.")
    return [
        options.completed(rule, group) | {name: int(group[name]) for name in (APPLIED, SKIPPED)}
        for group in saved
    ]


def _completed(
    values: dict[str, Any], label: str, needed: Mapping[str, float], group_step: Any
) -> dict[str, Any]:
    """Another library's state for one tensor, with a step count."""
    tensors = values.keys() - {STEP}
    # A buffer stays behind when momentum is turned off.
    if tensors - {"momentum_buffer"} != needed.keys() - {"momentum_buffer"}:
        raise ValueError(
            f"The saved state of {label} has {sorted(tensors)}, where {sorted(needed)} was expected: "
            "it comes from another optimizer."
        )
    if STEP not in values and group_step is None and not (tensors and tensors <= _UNCOUNTED):
        raise ValueError(f"The saved state of {label} has no step count, which its bias correction needs.")
    return {STEP: 1 if group_step is None else group_step} | values


def _copied(
    param: Tensor,
    label: str,
    values: Mapping[str, Any],
    moment_length: int | None,
    storage: str,
    squares: Sequence[str],
) -> dict[str, Any]:
    copies: dict[str, Any] = {}
    for name, value in values.items():
        if name == narrow_state.ORDER or name.endswith(SCALES) or name + CODES in values:
            continue  # It goes with the codes.
        if name.endswith(CODES):
            name = name.removesuffix(CODES)
            copies |= states.stored(param, label, name, values, storage, is_square=name in squares, copy=True)
        elif name == STEP:
            copies[name] = states.counter(param, label, value).clone()
            if not copies[name].is_meta and not 0 <= float(copies[name]) < math.inf:
                raise ValueError(f"The step count of {label} is {value!r}, which is not a count.")
        elif name == SECOND_MOMENT:
            copies[name] = states.second_moment(param, label, value, moment_length).clone()
        elif isinstance(value, Tensor):
            if value.is_complex() != param.is_complex():
                raise TypeError(
                    f"The saved state {name!r} of {label} is {value.dtype}, unlike the parameter."
                )
            if name in codecs.EXTRA_COLUMNS:
                copies[name] = states.conformed(
                    param, label, name, value, codecs.EXTRA_COLUMNS[name], copy=True
                )
            else:
                copies |= states.stored(
                    param, label, name, values, storage, is_square=name in squares, copy=True
                )
        else:
            raise TypeError(f"The saved state {name!r} of {label} is {value!r}, not a tensor.")
    return copies


def _users_own(param: Tensor, label: str, name: str, value: Any) -> Any:
    """A copy of what a wrapper keeps beside our state, on the parameter's device if it is a tensor."""
    if not isinstance(value, Tensor):
        return deepcopy(value)
    if value.shape == param.shape and value.layout == torch.strided:
        return states.conformed(param, label, name, value, value.dtype, copy=True)
    return value.detach().to(param.device, copy=True)


def _updates_so_far(first: Group, steps: Sequence[Tensor]) -> int | None:
    """The count that the groups hold, or the highest of the tensors' own `steps` where that is higher.

    Other libraries keep no count, unless an `ls.Scheduler` followed their updates. They also carry ours along
    unchanged, so it is behind in a state that went through one of them and came back.
    """
    counts = [int(step) for step in steps if not step.is_meta]
    if APPLIED in first:
        counts.append(int(first[APPLIED]))
    return max(counts, default=None)


def _refuse_unplaced(groups: Sequence[Group], schedules: Sequence[Schedule | None]) -> None:
    """Without a count, a schedule is read from 0. That is right if it is shifted, or starts at the saved rate."""
    for group, schedule in zip(groups, schedules, strict=True):
        if schedule is None or isinstance(schedule, shift):
            continue
        first = rate_or_nan(schedule, 0)
        if not any(
            math.isclose(first * scale, group["lr"], rel_tol=1e-6) for scale in (1, lr_scale.scale_of(group))
        ):
            raise ValueError(
                "This state holds no count of updates, so the schedule given as lr would start from its beginning. "
                "To go on from update k, give ls.schedules.shift(schedule, steps=-k). To start the schedule now, "
                "give ls.schedules.shift(schedule, steps=0)."
            )
