"""Reads a saved optimizer state. It checks all of the state against the live optimizer, and changes nothing."""

import math
import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from longstride.backends.protocol import STEP
from longstride.optim import options
from longstride.optim.loading import foreign, migrations, saved_form
from longstride.rule.codecs import PRECISION_TENSORS
from longstride.rule.contract import Group, Rule
from longstride.rule.options import STATE_DTYPE
from longstride.rule.quantisation import CODES, SCALES
from longstride.schedules import shift
from longstride.step import lr_scale
from longstride.step.gather import keys_of, label_of
from longstride.step.groups import APPLIED, SKIPPED
from longstride.step.learning_rates import Schedule, lr_or_nan
from longstride.step.lr_scale import LR_SCALE, VERSION
from longstride.step.quantised_state import ORDER
from longstride.step.settings import settings_of
from longstride.step.state import PER_TENSOR, StateForm, with_codes_and_scales

# Other libraries count no steps for a tensor whose whole state is one of these, as it needs no bias correction.
_UNCOUNTED = {"momentum_buffer", "exp_avg"}


def read(
    saved: Any, rule: Rule, live: Sequence[Group], schedules: Sequence[Schedule | None]
) -> tuple[list[Group], dict[Any, Any]]:
    """Return the groups that are to replace the `live` groups, and a copy of the state, keyed by live parameter."""
    saved_form.check_structure(saved)
    is_ours = any(map(saved_form.is_marked, saved["param_groups"]))
    saved = migrations.migrated(saved, rule, live)
    _check_same_parameters(saved["param_groups"], live)
    groups = _our_groups(saved, rule) if is_ours else foreign.translate(saved["param_groups"], rule, live)

    state = {key: deepcopy(saved["state"][key]) for key in saved_form.unowned_keys(saved)}
    labels, readers = map(label_of, keys_of(live)), []
    for group, live_group in zip(groups, live, strict=True):
        _fit_to_live_group(group, live_group, rule)
        readers.append(reader := _StateReader(rule.of(group), group, is_foreign=not is_ours))
        for key, param, label in zip(group["params"], live_group["params"], labels, strict=False):
            if key in saved["state"]:
                state[param] = reader.read(param, label, saved["state"][key])
    if not is_ours and (unknown := {str(name) for reader in readers for name in reader.unknown_names}):
        warnings.warn(
            f"This state also holds {sorted(unknown)}, which is kept but has no effect on {rule.label}'s step.",
            stacklevel=2,
        )

    # Other libraries carry our count of updates along without advancing it, so a tensor's count may be higher.
    counts = [count for reader in readers for count in reader.step_counts]
    if APPLIED in groups[0]:
        counts.append(int(groups[0][APPLIED]))
    may_have_stepped = any(state.values()) or not readers[0].formula.state
    if may_have_stepped and not counts:
        _refuse_restarted_schedules(groups, schedules)
    skipped = int(groups[0][SKIPPED]) if is_ours else 0
    for group in groups:
        group |= saved_form.marks(rule, group) | {APPLIED: max(counts, default=0), SKIPPED: skipped}
    settings_of(list(map(rule.of, groups)), groups)  # This refuses options on which the groups must agree.
    migrations.fit_learning_rates(rule, groups, live, schedules)
    return groups, state


def _check_same_parameters(saved: Sequence[Group], live: Sequence[Group]) -> None:
    sizes, live_sizes = ([len(group["params"]) for group in groups] for groups in (saved, live))
    if sizes != live_sizes:
        raise ValueError(f"The saved groups have {sizes} parameters, but this optimizer's have {live_sizes}.")
    for saved_name, live_name in zip(keys_of(saved), keys_of(live), strict=True):
        if isinstance(saved_name, str) and isinstance(live_name, str):
            shorter, longer = sorted(map(migrations.without_wrappers, (saved_name, live_name)), key=len)
            if not f".{longer}".endswith(f".{shorter}"):
                raise ValueError(
                    f"The state of {saved_name!r} would go to {live_name!r}. If that is meant, remove "
                    "'param_names' from the saved groups, to load by position."
                )


def _our_groups(saved: Mapping[str, Any], rule: Rule) -> list[Group]:
    for group in saved["param_groups"]:
        saved_form.check_marks(rule, group)
        saved_form.check_arrived_whole(group, saved["state"])
    return [migrations.with_new_options(rule, group) for group in saved["param_groups"]]


def _fit_to_live_group(group: Group, live: Group, rule: Rule) -> None:
    """Give a saved group what a load does not replace, and turn its values into the types that a step expects."""
    if rule.of(group) is not rule.of(live):
        raise ValueError(
            f"The state of a group under {rule.of(group).name} would go to one under {rule.of(live).name}."
        )
    for key in (kept := (STATE_DTYPE, "param_names", "rule")):
        group.pop(key, None)
    group |= {key: live[key] for key in (*kept, *options.HINTS) if key in live}
    # Distributed checkpoints turn tuples into lists, and a CUDA graph could not follow a change in a list.
    for name, value in saved_form.plain_options(rule, group).items():
        if type(group[name]) is list or name == STATE_DTYPE:
            group[name] = value
    group["lr"] = float(group["lr"])  # torch's groups may share one tensor, which ours must not.
    options.stored(rule, LR_SCALE, group.get(LR_SCALE, group[VERSION][1] if lr_scale.is_held(group) else 1.0))


class _StateReader:
    """Checks and copies the saved state of one group's parameters.

    Attributes:
        step_counts: The counts that it has read, if other libraries advance them too.
        unknown_names: The entries that it has read and that no step uses, such as a wrapper's.
    """

    def __init__(self, rule: Rule, group: Group, *, is_foreign: bool) -> None:
        checked = rule.checked(group)
        self._rule, self._is_foreign, self._state_dtype = rule, is_foreign, checked[STATE_DTYPE]
        self.formula = rule.formula(checked)
        self._needed = self.formula.state.keys()
        # An option that has been turned on since the last step has no state yet.
        self._always_needed = self._needed & rule.formula(rule.checked(rule.defaults())).state.keys()
        # timm's and apex's LAMB count steps for each group, and not for each tensor.
        self._group_step = group.pop(STEP, None) if is_foreign else None
        self._known = with_codes_and_scales(saved_form.state_names(rule)) | {STEP, ORDER, *PRECISION_TENSORS}
        if self.formula.matrices and self.formula.matrices.vector:
            self._known.add(self.formula.matrices.vector)
        self.step_counts: list[int] = []
        self.unknown_names: set[Any] = set()

    def read(self, param: Tensor, label: str, entry: Mapping[Any, Any]) -> dict[Any, Any]:
        if not entry:
            return {}
        is_partition = PER_TENSOR in entry
        form = StateForm(param, label, self._state_dtype, self._rule, self.formula, is_partition=is_partition)
        values = {name: value for name, value in entry.items() if name in self._known and value is not None}
        if values and self._is_foreign:
            values = self._with_step_count(label, values)
        names = dict.fromkeys(
            name.removesuffix(CODES) for name in values if name != ORDER and not name.endswith(SCALES)
        )
        needed = self._always_needed - set(self._rule.scalars if is_partition else ())
        if values and needed and (missing := {*needed, STEP} - names.keys()):
            raise ValueError(f"This state is damaged: the state of {label} lacks {sorted(missing)}.")
        state: dict[Any, Any] = {}
        for name in names:
            state |= self._copy(form, name, values)
        if STEP in state and self._needed - _UNCOUNTED and not state[STEP].is_meta:
            self.step_counts.append(int(state[STEP]))
        unknown = {name: value for name, value in entry.items() if name not in self._known}
        self.unknown_names |= unknown.keys()
        return state | {name: _copy_unknown(form, name, value) for name, value in unknown.items()}

    def _with_step_count(self, label: str, values: dict[str, Any]) -> dict[str, Any]:
        """Complete another library's state for one tensor."""
        averages = values.keys() - {STEP}
        # A momentum buffer stays in the state when momentum is turned off.
        if averages - {"momentum_buffer"} != self._needed - {"momentum_buffer"}:
            raise ValueError(
                f"The saved state of {label} has {sorted(averages)}, where {sorted(self._needed)} was expected: "
                "it comes from another optimizer."
            )
        if STEP not in values and self._group_step is None and not averages <= _UNCOUNTED:
            raise ValueError(
                f"The saved state of {label} has no step count, which its bias correction needs."
            )
        return {STEP: 1 if self._group_step is None else self._group_step} | values

    def _copy(self, form: StateForm, name: str, values: Mapping[str, Any]) -> dict[str, Any]:
        """The entries that are to hold the value `name`. In 8 bits there are several."""
        param, label, value = form.param, form.label, values.get(name)
        if name == STEP:
            count = form.step_count(value).clone()
            if not count.is_meta and not 0 <= float(count) < math.inf:
                raise ValueError(f"The step count of {label} is {value!r}, which is not a count.")
            return {name: count}
        if name + CODES not in values and name not in (form.vector, *self._rule.scalars):
            if not isinstance(value, Tensor):
                raise TypeError(f"The saved state {name!r} of {label} is {value!r}, not a tensor.")
            if value.is_complex() != param.is_complex():
                raise TypeError(
                    f"The saved state {name!r} of {label} is {value.dtype}, unlike the parameter."
                )
        if name in PRECISION_TENSORS:
            return {name: form.like_param(name, value, PRECISION_TENSORS[name], copy=True)}
        return form.in_storage(name, values, copy=True)


def _copy_unknown(form: StateForm, name: str, value: Any) -> Any:
    """Copy what a wrapper keeps beside our state. A tensor goes to the parameter's device."""
    if not isinstance(value, Tensor):
        return deepcopy(value)
    if value.shape == form.param.shape and value.layout == torch.strided:
        return form.like_param(name, value, value.dtype, copy=True)
    return value.detach().to(form.param.device, copy=True)


def _refuse_restarted_schedules(groups: Sequence[Group], schedules: Sequence[Schedule | None]) -> None:
    """Without a count of updates, a schedule starts again. That is right only if the user has placed the schedule."""
    for group, schedule in zip(groups, schedules, strict=True):
        if schedule is None or isinstance(schedule, shift):
            continue
        starts = (lr_or_nan(schedule, 0) * scale for scale in (1, lr_scale.scale_of(group)))
        if not any(math.isclose(start, group["lr"], rel_tol=1e-6) for start in starts):
            raise ValueError(
                "This state holds no count of updates, so the schedule given as lr would start from its beginning. "
                "To go on from update k, give ls.schedules.shift(schedule, steps=-k). To start the schedule now, "
                "give ls.schedules.shift(schedule, steps=0)."
            )
