"""Finds the tensors of a step in an optimizer's groups and state."""

from collections.abc import Mapping, Sequence
from itertools import chain, compress
from operator import is_, itemgetter
from typing import Any

from torch import Tensor

from longstride import _torch
from longstride.backends.protocol import STEP, Entry
from longstride.backends.selection import BackendSelector
from longstride.rule import codecs
from longstride.rule.contract import Group
from longstride.rule.matrices import SECOND_MOMENT
from longstride.rule.narrow import CODES, SCALES
from longstride.step import narrow_state
from longstride.step import state as states
from longstride.step.plan import Plan
from longstride.step.settings import Settings
from longstride.step.sorting import refuse_sparse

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

    A parameter stays in the plan while it has no gradient, as idle, so that a mixture of experts needs a new
    plan only when a parameter takes its first step. The flat list holds every parameter's `.grad`, then the
    plan's weights, then their state.

    Building this makes the state that is missing but changes nothing, so any refusal leaves the optimizer as it
    was; `commit` then installs the state. Later steps call `gather`, which puts a weight's state
    dict in the place of each of its tensors, and leaves looking them up to the compiled check.

    Attributes:
        keys: Every parameter's name or position.
        has_gradient: For every parameter, whether it had one in the last step.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        state: Mapping[Tensor, Any],
        settings: Settings,
        selector: BackendSelector,
        earlier: "StepTensors | None",
        replicas: Any = None,
    ) -> None:
        self._kernel_key, self.keys = settings.kernel_key, keys_of(groups)
        self._params = list(chain.from_iterable(map(_params_of, groups)))
        self._group_sizes = [len(group["params"]) for group in groups]
        grads: list[Any] = [param.grad for param in self._params]
        self.has_gradient = [grad is not None for grad in grads]
        if earlier is not None and not earlier._serves(groups, settings):
            earlier = None
        known = earlier._names if earlier else {}

        # By position: the names of a weight's state, and the state itself.
        self._names: dict[int, tuple[str, ...]] = {}
        # For those whose state is in fewer bits: the last fields of their entries.
        self._narrow: dict[int, tuple[Any, ...]] = {}
        self._drafts: dict[int, dict[str, Any]] = {}
        owners = [index for index, size in enumerate(self._group_sizes) for _ in range(size)]
        for position, (param, group) in enumerate(zip(self._params, owners, strict=True)):
            if self.has_gradient[position]:
                label, needed = label_of(self.keys[position]), settings.states[group]
                _refuse_unfit(param, label, settings.rules[group].before or settings.max_grad_norm)
                asked = settings.state_dtypes[group] if needed else "float32"
                storage, reason = narrow_state.storage_of(param, asked)
                if reason is not None:
                    selector.warn_once(reason, f"The state of {label} is not kept in {asked}: {reason}.")
                kept, squares = state.get(param, {}), settings.rules[group].squares
                self._drafts[position] = states.prepared(param, label, kept, needed, storage, squares)
                if storage != "float32":
                    salt = narrow_state.salt(param, position)
                    self._narrow[position] = (tuple(needed), narrow_state.row_length(param), salt)
                endings = (CODES, SCALES) if storage == "int8" else ("",)
                columns = [name + ending for name in needed for ending in endings]
                self._names[position] = (*columns, *codecs.for_weight(param).extra, *[STEP] * bool(needed))
                matrices = settings.matrices.get(group)
                if matrices and (length := matrices.moment_length(param.shape, label)) is not None:
                    kept = self._drafts[position].get(SECOND_MOMENT)
                    self._drafts[position][SECOND_MOMENT] = states.second_moment(param, label, kept, length)
                    self._names[position] += (SECOND_MOMENT,)
            elif position in known and param in state and state[param].keys() >= set(known[position]):
                self._names[position] = known[position]
                if earlier is not None and position in earlier._narrow:
                    self._narrow[position] = earlier._narrow[position]

        self._weights = [self._params[position] for position in self._names]
        entries, tensors = [], [*grads, *self._weights]
        for index, (position, names) in enumerate(self._names.items()):
            slots = {"weight": len(grads) + index, "grad": position}
            slots |= {name: len(tensors) + place for place, name in enumerate(names)}
            label, narrow = label_of(self.keys[position]), self._narrow.get(position, ())
            entries.append(Entry(label, position, owners[position], slots, *narrow))
            values = self._drafts[position] if position in self._drafts else state[self._params[position]]
            tensors += [values[name] for name in names]
        self.plan: Plan = Plan(
            settings, entries, tensors, len(grads), selector, earlier.plan if earlier else None, replicas
        )

    def commit(self, state: dict[Tensor, Any]) -> None:
        for position, draft in self._drafts.items():
            live = state.setdefault(self._params[position], {})
            live.clear()
            live.update(draft)
        self._drafts = {}
        self._state_keys, self._state_values = list(state), list(state.values())
        pairs = zip(self._weights, self._names.values(), strict=True)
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
        grads = [param.grad for param in self._params]
        self.has_gradient = [grad is not None for grad in grads]
        return self.plan.bind(grads + self._after_grads)

    def stepped_weights(self) -> list[Tensor]:
        return self._params if all(self.has_gradient) else list(compress(self._params, self.has_gradient))

    def _serves(self, groups: Sequence[Group], settings: Settings) -> bool:
        lists = list(map(_params_of, groups))
        return (
            settings.kernel_key == self._kernel_key
            and list(map(len, lists)) == self._group_sizes
            and all(map(is_, chain.from_iterable(lists), self._params))
        )


def _refuse_unfit(param: Tensor, label: str, needs_norms: object) -> None:
    refuse_sparse(label, "weight", param)
    if needs_norms and _torch.is_flattened(param):
        raise ValueError(
            f"FSDP1 has flattened {label}, so no rank can compute the norms that a trust ratio or "
            "max_grad_norm needs. Shard with torch.distributed.fsdp.fully_shard (FSDP2) instead."
        )
