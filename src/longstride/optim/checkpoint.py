"""Reads a saved optimizer state: checks all of it against the live optimizer, and changes nothing."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from longstride.backends import precision
from longstride.backends.rule import Rule
from longstride.optim import foreign, options
from longstride.optim import state as states
from longstride.optim.clock import APPLIED, SKIPPED, Clock
from longstride.optim.options import Catalog
from longstride.optim.roster import keys_of, label_of
from longstride.optim.settings import Group

FORMAT_VERSION = 1

_WRAPPERS = re.compile(r"\b(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def identity(catalog: Catalog) -> Group:
    """What marks a group as ours. It is in the groups because distributed checkpoints keep nothing else."""
    return {"format_version": FORMAT_VERSION, "optimizer": catalog.name}


def read(
    saved: Any, catalog: Catalog, rule: Rule, live: Sequence[Group], clock: Clock
) -> tuple[list[Group], dict[Tensor, dict[str, Any]]]:
    """The groups and, by live parameter, copies of the state."""
    _check_form(saved)
    _check_same_parameters(saved["param_groups"], live)
    is_ours = any(group.keys() >= identity(catalog).keys() for group in saved["param_groups"])
    groups = (
        _ours(saved["param_groups"], catalog)
        if is_ours
        else foreign.translate(saved["param_groups"], catalog, live)
    )

    keys, state, always_needed = iter(keys_of(live)), {}, rule.state(catalog.off)
    for group, ours in zip(groups, live, strict=True):
        needed = rule.state({name: options.checked(name, group[name]) for name in catalog.off})
        # timm's and apex's LAMB count steps for each group, not for each tensor.
        group_step = None if is_ours else group.pop(states.STEP, None)
        for index, param in zip(group["params"], ours["params"], strict=True):
            label = label_of(next(keys))
            if (values := saved["state"].get(index)) is not None:
                values = {name: value for name, value in values.items() if value is not None}
                if values and not is_ours:
                    values = _completed(values, label, needed, group_step)
                if values and always_needed and (missing := {*always_needed, states.STEP} - values.keys()):
                    raise ValueError(f"This state is damaged: that of {label} lacks {sorted(missing)}.")
                state[param] = _copied(param, label, values)
        if "param_names" in ours:
            group["param_names"] = ours["param_names"]
        else:
            group.pop("param_names", None)
        group |= {hint: ours[hint] for hint in options.HINTS if hint in ours}
        # A number, since torch's groups may share one tensor. A live tensor is kept, and filled with it.
        group["lr"] = float(group["lr"])
        if "lr_scale" in group:
            options.checked("lr_scale", group["lr_scale"])
    counts = {
        APPLIED: _updates_so_far(groups[0], state, clock),
        SKIPPED: groups[0][SKIPPED] if is_ours else 0,
    }
    return [group | identity(catalog) | counts for group in groups], state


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
    if not isinstance(state, Mapping) or not all(isinstance(values, Mapping) for values in state.values()):
        raise ValueError("This state is damaged: 'state' must hold a dict for each parameter.")
    if strays := state.keys() - {index for group in groups for index in group["params"]}:
        raise ValueError(
            f"This state has an entry for {min(strays, key=str)!r}, which is in none of its groups."
        )
    for index, group in enumerate(groups):
        rate = group.get("lr")
        if not (isinstance(rate, Real) or (isinstance(rate, Tensor) and rate.numel() == 1)):
            raise ValueError(f"The saved lr of group {index} is {rate!r}, not a number.")


def _check_same_parameters(saved: Sequence[Group], live: Sequence[Group]) -> None:
    sizes, live_sizes = ([len(group["params"]) for group in groups] for groups in (saved, live))
    if sizes != live_sizes:
        raise ValueError(f"The saved groups have {sizes} parameters, but this optimizer's have {live_sizes}.")
    for theirs, ours in zip(keys_of(saved), keys_of(live), strict=True):
        if isinstance(theirs, str) and isinstance(ours, str):
            shorter, longer = sorted((_WRAPPERS.sub("", theirs), _WRAPPERS.sub("", ours)), key=len)
            if not f".{longer}".endswith(f".{shorter}"):
                raise ValueError(
                    f"The state of {theirs!r} would go to {ours!r}. If that is meant, remove 'param_names' "
                    "from the saved groups, to load by position."
                )


def _ours(saved: Sequence[Group], catalog: Catalog) -> list[Group]:
    for group in saved:
        if missing := identity(catalog).keys() - group.keys():
            raise ValueError(f"This state is damaged: a group lacks {sorted(missing)}.")
        if group["format_version"] != FORMAT_VERSION:
            raise ValueError(
                f"This state has format version {group['format_version']!r}, and this release of longstride "
                f"reads version {FORMAT_VERSION}. Upgrade longstride."
            )
        if group["optimizer"] != catalog.name:
            raise ValueError(f"This state is from ls.{group['optimizer']}, not ls.{catalog.name}.")
        if missing := {"dialect", APPLIED, SKIPPED} - group.keys():
            raise ValueError(f"This state is damaged: a group lacks {sorted(missing)}.")
        for name in (APPLIED, SKIPPED):
            if not isinstance(group[name], int | Tensor) or group[name] < 0:
                raise ValueError(f"This state is damaged: {name} is {group[name]!r}.")
    # An option that did not exist when the state was saved takes its dialect's value.
    return [
        catalog.resolve(group["dialect"], {})
        | group
        | {name: int(group[name]) for name in (APPLIED, SKIPPED)}
        for group in saved
    ]


def _completed(
    values: dict[str, Any], label: str, needed: Mapping[str, float], group_step: Any
) -> dict[str, Any]:
    """Another library's state for one tensor, with a step count."""
    tensors = values.keys() - {states.STEP}
    # A buffer stays behind when momentum is turned off.
    if tensors - {"momentum_buffer"} != needed.keys() - {"momentum_buffer"}:
        raise ValueError(
            f"The saved state of {label} has {sorted(tensors)}, where {sorted(needed)} was expected: "
            "it comes from another optimizer."
        )
    if states.STEP not in values and group_step is None and tensors != {"momentum_buffer"}:
        raise ValueError(f"The saved state of {label} has no step count, which its bias correction needs.")
    return {states.STEP: 1 if group_step is None else group_step} | values


def _copied(param: Tensor, label: str, values: Mapping[str, Any]) -> dict[str, Any]:
    dtype = precision.compute_dtype(param.dtype)
    dtypes = {precision.REMAINDER: torch.int16, precision.MASTER: torch.float32}
    copies = {}
    for name, value in values.items():
        if name == states.STEP:
            copies[name] = states.counter(param, label, value).clone()
            if not copies[name].is_meta and not 0 <= float(copies[name]) < math.inf:
                raise ValueError(f"The step count of {label} is {value!r}, which is not a count.")
        elif isinstance(value, Tensor):
            if value.is_complex() != param.is_complex():
                raise TypeError(
                    f"The saved state {name!r} of {label} is {value.dtype}, unlike the parameter."
                )
            copies[name] = states.conformed(param, label, name, value, dtypes.get(name, dtype), copy=True)
        else:
            raise TypeError(f"The saved state {name!r} of {label} is {value!r}, not a tensor.")
    return copies


def _updates_so_far(first: Group, state: Mapping[Tensor, Any], clock: Clock) -> int:
    """The count that the groups hold, or the tensors' own where that is higher.

    Other libraries keep no count, unless an `ls.Scheduler` followed their updates. They also carry ours along
    unchanged, so it is behind in a state that went through one of them and came back.
    """
    # Beside nothing but a momentum buffer, they count no steps either.
    uncounted = {states.STEP, "momentum_buffer", precision.REMAINDER, precision.MASTER}
    steps = [values.get(states.STEP) for values in state.values() if values.keys() - uncounted]
    counts = [int(step) for step in steps if step is not None and not step.is_meta]
    if APPLIED in first:
        counts.append(int(first[APPLIED]))
    if not counts and any(clock.schedules):
        warnings.warn(
            "This state holds no count of updates, so the schedule given as lr starts from its beginning. "
            "To go on from update k, give ls.schedules.shift(schedule, steps=-k), or drive the rate with "
            "ls.Scheduler.",
            stacklevel=2,
        )
    return max(counts, default=0)
