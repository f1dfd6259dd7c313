"""The form of a saved state: how its groups are marked as ours, and the checks that it is well formed."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from longstride._values import as_number
from longstride.optim import options
from longstride.rule.contract import BUILT_IN, Group, Rule
from longstride.rule.options import STATE_DTYPE
from longstride.step import lr_scale
from longstride.step import state as states
from longstride.step.groups import APPLIED, SKIPPED
from longstride.step.lr_scale import VERSION

FORMAT_VERSION = 2
"""The version of a group that has a `state_dtype`. Other groups have version 1: `check_arrived_whole` needs that."""

OPTIMIZER = "optimizer"


def state_names(rule: Rule) -> set[str]:
    """The rule's state, and that of all our rules. A tensor keeps an entry after its option or its rule has changed."""
    ours = [name for each in BUILT_IN.values() for name in each.state if name not in each.scalars]
    return {*rule.state, *ours}


def marks(rule: Rule, group: Group) -> Group:
    """The entries that mark a group as ours. Distributed checkpoints would drop them anywhere but in a group."""
    version = FORMAT_VERSION if STATE_DTYPE in group else 1
    return {
        VERSION: (version, group[VERSION][1]) if lr_scale.is_held(group) else version,
        OPTIMIZER: rule.name,
    }


def is_marked(group: Group) -> bool:
    return group.keys() >= {VERSION, OPTIMIZER}


def plain_options(rule: Rule, group: Group) -> Group:
    """A group's options in Python's own types. Schedulers and config libraries may have assigned other types."""
    plain = {}
    for name in options.names_in(rule.of(group), group):
        with suppress(TypeError, ValueError):  # The next step refuses the value, but it can still be saved.
            plain[name] = options.stored(rule.of(group), name, group[name])
    return plain


def unowned_keys(saved: Mapping[str, Any]) -> set[Any]:
    """The keys under which a wrapper has put state that belongs to no parameter, such as a counter."""
    is_numbered = all(isinstance(key, int) for group in saved["param_groups"] for key in group["params"])
    # A key of digits is a parameter's number, which JSON has turned into text.
    return {key for key in saved["state"] if is_numbered and isinstance(key, str) and not key.isdecimal()}


def check_structure(saved: Any) -> None:
    """Refuse what is not a `state_dict()` of any library's optimizer."""
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        raise ValueError(
            "This is not an optimizer's state_dict: it must have the keys 'state' and 'param_groups'."
        )
    groups, state = saved["param_groups"], saved["state"]
    if not isinstance(groups, Sequence) or not all(
        isinstance(group, Mapping) and isinstance(group.get("params"), Sequence) for group in groups
    ):
        raise ValueError("This state is damaged: 'param_groups' must be a list of dicts that list 'params'.")
    owned = state.keys() - unowned_keys(saved) if isinstance(state, Mapping) else None
    if owned is None or not all(isinstance(state[key], Mapping) for key in owned):
        raise ValueError("This state is damaged: 'state' must hold a dict for each parameter.")
    if strays := owned - {key for group in groups for key in group["params"]}:
        raise ValueError(f"This state has an entry for {min(strays, key=str)!r}, which is in no group.")
    for index, group in enumerate(groups):
        if as_number(group.get("lr")) is None:
            raise ValueError(f"The saved lr of group {index} is {group.get('lr')!r}, not a number.")


def check_marks(rule: Rule, group: Group) -> None:
    """Refuse a group that is from another of our optimizers, from a later release, or damaged."""
    if VERSION in group and lr_scale.version_of(group) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"This state has format version {group[VERSION]!r}, and this release of longstride "
            f"reads up to version {FORMAT_VERSION}. Upgrade longstride."
        )
    if missing := {VERSION, OPTIMIZER, "dialect", APPLIED, SKIPPED} - group.keys():
        raise ValueError(f"This state is damaged: a group lacks {sorted(missing)}.")
    if (source := f"{'user' if group['dialect'] is None else 'ls'}.{group[OPTIMIZER]}") != rule.label:
        raise ValueError(f"This state is from {source}, not {rule.label}.")
    for name in (APPLIED, SKIPPED):
        if not isinstance(group[name], int | Tensor) or group[name] < 0:
            raise ValueError(f"This state is damaged: {name} is {group[name]!r}.")


def check_arrived_whole(group: Group, state: Mapping[Any, Any]) -> None:
    """Refuse a group whose saved version does not go with its other keys.

    torch's `broadcast_from_rank0` sends only the keys that the live state has. If the saved `state_dtype` was
    another, the saved averages do not arrive, and the live averages would pass for them.
    """
    entries = [state.get(key, {}) for key in group["params"]]
    has_only_codes = any(name not in entry for entry in entries for name in states.names_in_codes(entry))
    if has_only_codes if lr_scale.version_of(group) == 1 else STATE_DTYPE not in group:
        raise ValueError(
            "This state was saved with another state_dtype, and only a part of it has arrived. With "
            "torch.distributed.checkpoint, load it into an optimizer that has the saved state_dtype, and then "
            "set that key in the groups."
        )
