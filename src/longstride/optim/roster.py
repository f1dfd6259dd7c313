"""Finds the tensors of a step in an optimizer's groups and state."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, compress, groupby, repeat
from operator import attrgetter, is_, is_not, itemgetter
from typing import Any

from torch import Tensor

from longstride import _torch
from longstride.backends import precision
from longstride.backends.batch import Entry
from longstride.backends.choice import Chooser, refuse_sparse
from longstride.backends.plan import Plan
from longstride.backends.rule import Rule
from longstride.optim import state as states
from longstride.optim.settings import Group, Settings

_grad_of, _params_of = attrgetter("grad"), itemgetter("params")


def keys_of(groups: Sequence[Group]) -> list[str | int]:
    """For each parameter, its name if its group knows it, else its position among all the parameters."""
    keys: list[str | int] = []
    for group in groups:
        names, count = group.get("param_names", ()), len(group["params"])
        keys += names if len(names) == count else range(len(keys), len(keys) + count)
    return keys


def label_of(key: str | int) -> str:
    return f"parameter {key!r}"


class Roster:
    """The parameters that have gradients, their state, and the plan that runs them.

    Building one makes the state that is missing but changes nothing, so any refusal leaves the optimizer as it
    was; `commit` then installs the state. Later steps call `bind`, whose loops all run in C.

    Attributes:
        weights: The parameters that take part.
        keys: Their names or positions.
    """

    def __init__(
        self,
        rule: Rule,
        groups: Sequence[Group],
        state: Mapping[Tensor, Any],
        settings: Settings,
        chooser: Chooser,
    ) -> None:
        self._shape = settings.shape
        self._params = list(chain.from_iterable(map(_params_of, groups)))
        self._group_sizes = [len(group["params"]) for group in groups]
        present = [param.grad is not None for param in self._params]
        self._present = None if all(present) else present
        self.weights = list(compress(self._params, present))
        self.keys = list(compress(keys_of(groups), present))
        owners = compress(
            (index for index, size in enumerate(self._group_sizes) for _ in range(size)), present
        )

        needs_whole_tensors = rule.measure is not None or settings.max_grad_norm is not None
        tensors = [*self.weights, *map(_grad_of, self.weights)]
        entries, self._drafts, self._names = [], [], []
        for slot, (param, key, group) in enumerate(zip(self.weights, self.keys, owners, strict=True)):
            label, needed = label_of(key), settings.states[group]
            refuse_sparse(label, "weight", param)
            if needs_whole_tensors and _torch.is_flattened(param):
                raise ValueError(
                    f"FSDP1 has flattened {label}, so no rank can compute the norms that a trust ratio or "
                    "max_grad_norm needs. Shard with torch.distributed.fsdp.fully_shard (FSDP2) instead."
                )
            draft = states.prepared(param, label, state.get(param, {}), needed)
            names = (*needed, *precision.extra_state(param), *([states.STEP] if needed else []))
            slots = {"weight": slot, "grad": len(self.weights) + slot}
            slots |= {name: len(tensors) + index for index, name in enumerate(names)}
            counter = slots.pop(states.STEP, None)
            entries.append(Entry(label, group, slots, counter))
            tensors += [draft[name] for name in names]
            self._drafts.append(draft)
            self._names.append(names)
        self.plan = Plan(rule, settings.coefficients, entries, tensors, chooser)

    def commit(self, state: dict[Tensor, Any]) -> None:
        owned = [state.setdefault(param, {}) for param in self.weights]
        for live, draft in zip(owned, self._drafts, strict=True):
            live.clear()
            live.update(draft)
        self._drafts = []
        self._state_keys, self._state_values = list(state), list(state.values())
        self._runs = [
            (itemgetter(*names), len(names), [live for _, live in run])
            for names, run in groupby(zip(self._names, owned, strict=True), key=itemgetter(0))
            if names
        ]

    def bind(self, groups: Sequence[Group], state: Mapping[Tensor, Any], settings: Settings) -> bool:
        """Give the plan this step's tensors. False if anything has changed that calls for a new roster."""
        lists = list(map(_params_of, groups))
        if settings.shape != self._shape or list(map(len, lists)) != self._group_sizes:
            return False
        if not (
            all(map(is_, chain.from_iterable(lists), self._params))
            and len(state) == len(self._state_keys)
            and all(map(is_, state, self._state_keys))
            and all(map(is_, state.values(), self._state_values))
        ):
            return False
        grads: Iterable[Any] = list(map(_grad_of, self._params))
        if self._present is not None:
            if list(map(is_not, grads, repeat(None))) != self._present:
                return False
            grads = compress(grads, self._present)
        # A gradient that has become None fails the plan's check of the layouts.
        tensors = [*self.weights, *grads]
        try:
            for getter, count, owned in self._runs:
                tensors += chain.from_iterable(map(getter, owned)) if count > 1 else map(getter, owned)
        except KeyError:
            return False
        return self.plan.bind(tensors)
