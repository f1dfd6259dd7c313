"""Finds the tensors of a step in an optimizer's groups and state."""

from collections.abc import Mapping, Sequence
from itertools import chain, compress
from operator import is_, itemgetter
from typing import Any

from torch import Tensor

from longstride import _torch
from longstride.backends.protocol import STEP, Entry
from longstride.rule.codecs import PRECISION_TENSORS
from longstride.rule.contract import Group
from longstride.rule.quantisation import CODES, SCALES
from longstride.step import quantised_state
from longstride.step.pieces import whole_shape
from longstride.step.plan import StepPlan
from longstride.step.settings import Settings, Setup
from longstride.step.sorting import refuse_sparse
from longstride.step.state import StateForm

_params_of = itemgetter("params")


def keys_of(groups: Sequence[Group]) -> list[str | int]:
    """For each parameter, its name if its group knows it, else its position among all the parameters."""
    keys: list[str | int] = []
    for group in groups:
        names, count = group.get("param_names", ()), len(group["params"])
        keys += names if len(names) == count else range(len(keys), len(keys) + count)
    return keys


def label_of(key: str | int) -> str:
    return f"parameter {key!r}"


class StepTensors:
    """The parameters that have had gradients, their state, and the plan that runs them.

    A parameter stays in the plan while it has no gradient. So a mixture of experts needs a new plan only when a
    parameter takes its first step. The flat list holds every `.grad`, then the plan's weights, then their state.

    The constructor drafts any missing state but changes nothing, so a refusal leaves the optimizer as it was.
    `commit` then installs the drafts. In later steps, `gather` lists a weight's state dict in place of each of
    its state tensors, and the compiled check looks the tensors up.

    Attributes:
        params, keys: Every parameter, and its name or position.
        has_gradient: For every parameter, whether it had a gradient in the last step.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        state: Mapping[Tensor, Any],
        settings: Settings,
        setup: Setup,
        earlier: "StepTensors | None",
    ) -> None:
        self._kernel_key, self.keys = settings.kernel_key, keys_of(groups)
        self.params = list(chain.from_iterable(map(_params_of, groups)))
        self._group_sizes = [len(group["params"]) for group in groups]
        grads: list[Any] = [param.grad for param in self.params]
        self.has_gradient = [grad is not None for grad in grads]
        if earlier is not None and not earlier._serves(groups, settings):
            earlier = None
        known = earlier._entries if earlier else {}

        # Both are keyed by the parameter's position.
        self._entries: dict[int, Entry] = {}
        self._drafts: dict[int, dict[str, Any]] = {}
        owners = [index for index, size in enumerate(self._group_sizes) for _ in range(size)]
        for position, (param, group) in enumerate(zip(self.params, owners, strict=True)):
            if self.has_gradient[position]:
                entry = Entry(label_of(self.keys[position]), position, group, {})
                drafted = _draft(param, entry, state.get(param, {}), settings, setup)
                self._entries[position], self._drafts[position] = drafted
            elif position in known and state.get(param, {}).keys() >= set(_state_names(known[position])):
                self._entries[position] = known[position]

        self._weights = [self.params[position] for position in self._entries]
        tensors = [*grads, *self._weights]
        for index, (position, entry) in enumerate(self._entries.items()):
            values = self._drafts[position] if position in self._drafts else state[self.params[position]]
            slots = {"weight": len(grads) + index, "grad": position}
            for name in _state_names(entry):
                slots[name] = len(tensors)
                tensors.append(values[name])
            self._entries[position] = entry._replace(slots=slots)
        entries, earlier_plan = list(self._entries.values()), earlier.plan if earlier else None
        self.plan: StepPlan = StepPlan(settings, entries, tensors, len(grads), setup, earlier_plan)

    def commit(self, state: dict[Tensor, Any]) -> None:
        for position, draft in self._drafts.items():
            live = state.setdefault(self.params[position], {})
            live.clear()
            live.update(draft)
        self._drafts = {}
        self._state_keys, self._state_values = list(state), list(state.values())
        pairs = zip(self._weights, map(_state_names, self._entries.values()), strict=True)
        self._after_grads = [*self._weights, *(state[weight] for weight, names in pairs for _ in names)]

    def gather(self, groups: Sequence[Group], state: Mapping[Tensor, Any], settings: Settings) -> bool:
        """Give the plan this step's tensors. False if anything has changed that calls for a new plan."""
        if not (
            self._serves(groups, settings)
            and len(state) == len(self._state_keys)
            and all(map(is_, state, self._state_keys))
            and all(map(is_, state.values(), self._state_values))
        ):
            return False
        grads = [param.grad for param in self.params]
        self.has_gradient = [grad is not None for grad in grads]
        return self.plan.bind(grads + self._after_grads)

    def stepped_weights(self) -> list[Tensor]:
        return self.params if all(self.has_gradient) else list(compress(self.params, self.has_gradient))

    def _serves(self, groups: Sequence[Group], settings: Settings) -> bool:
        lists = list(map(_params_of, groups))
        return (
            settings.kernel_key == self._kernel_key
            and list(map(len, lists)) == self._group_sizes
            and all(map(is_, chain.from_iterable(lists), self.params))
        )


def _state_names(entry: Entry) -> list[str]:
    return [name for name in entry.slots if name not in ("weight", "grad")]


def _draft(
    param: Tensor, entry: Entry, current: Mapping[str, Any], settings: Settings, setup: Setup
) -> tuple[Entry, dict[str, Any]]:
    """Return the entry, with its slots named but not yet numbered, and the state that `param` is to step with."""
    label, rule, formula = entry.label, settings.rules[entry.group], settings.formulas[entry.group]
    refuse_sparse(label, "weight", param)
    if (formula.needs_whole_tensors or settings.max_grad_norm) and _torch.is_flattened(param):
        raise ValueError(
            f"FSDP1 has flattened {label}, so no rank can compute the norms that a trust ratio or "
            "max_grad_norm needs. Shard with torch.distributed.fsdp.fully_shard (FSDP2) instead."
        )
    scalars = tuple(name for name in formula.state if name in rule.scalars)
    inexact = tuple(name for name in formula.state if name not in (*scalars, *rule.exact))
    asked = settings.state_dtypes[entry.group] if inexact else "float32"
    form = StateForm(param, label, asked, rule, formula)
    numel = whole_shape(param).numel() * (2 if param.is_complex() else 1)
    entry = entry._replace(numel=numel, scalars=scalars, vector=form.vector)
    if form.reason is not None:
        setup.selector.warn_once(form.reason, f"The state of {label} is not kept in {asked}: {form.reason}.")
    if form.storage != "float32":
        offset = quantised_state.seed_offset(param, entry.position)
        row_length = quantised_state.row_length(param)
        entry = entry._replace(quantised=inexact, row_length=row_length, seed_offset=offset)
    state, names = form.ready_for_step(current), []
    for name in formula.state:
        names += [name + CODES, name + SCALES] if name + CODES in state else [name]
    names += [name for name in PRECISION_TENSORS if name in state]
    names += filter(None, (STEP if form.is_counted else None, form.vector))
    return entry._replace(slots=dict.fromkeys(names, 0)), state
