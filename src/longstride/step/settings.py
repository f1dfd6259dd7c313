"""Turns the options in an optimizer's groups, which anyone may change at any time, into a step's numbers."""

import math
from collections.abc import Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch

from longstride.backends.selection import BackendSelector
from longstride.rule.contract import Formula, Group, Rule
from longstride.rule.options import STATE_DTYPE


class Setup(NamedTuple):
    """How an optimizer's steps are run. No group can change this.

    Attributes:
        replicas: The process group whose ranks share the stage for matrices, if any.
        replays: Whether that stage is replayed from a CUDA graph.
        norm_group: The process group over which `max_grad_norm` adds its squares, if any.
    """

    selector: BackendSelector
    replicas: Any = None
    replays: bool = True
    norm_group: Any = None


class Settings(NamedTuple):
    """All the groups' options, as a step needs them.

    Attributes:
        rules, formulas, state_dtypes: Each group's.
        table: The formulas' coefficients as rows of numbers, padded to one length.
        kernel_key: All that a plan depends on, which is everything here but the numbers.
    """

    rules: Sequence[Rule]
    formulas: Sequence[Formula]
    state_dtypes: Sequence[str]
    max_grad_norm: float | None
    table: np.ndarray
    kernel_key: Any

    def of_group(self, index: int) -> "Settings":
        """The settings of a step that has only this group."""
        only = slice(index, index + 1)
        return Settings(
            self.rules[only],
            self.formulas[only],
            self.state_dtypes[only],
            self.max_grad_norm,
            self.table[only],
            self.kernel_key,
        )


def settings_of(rules: Sequence[Rule], groups: Sequence[Group]) -> Settings:
    """Raises if the options are not valid."""
    checked = [rule.checked(group) for rule, group in zip(rules, groups, strict=True)]
    limits = [options["max_grad_norm"] for options in checked]
    if len(set(limits)) > 1:
        raise ValueError(f"max_grad_norm belongs to the whole optimizer, but the groups have {limits}.")
    # If all groups clamp, they share their kernels.
    if any(options["clip_grad_value"] for options in checked):
        checked = [
            options | {"clip_grad_value": options["clip_grad_value"] or math.inf} for options in checked
        ]
    formulas = list(map(Rule.formula, rules, checked))
    table = np.zeros((len(groups), max(len(formula.coefficients) for formula in formulas)))
    for row, formula in zip(table, formulas, strict=True):
        row[: len(formula.coefficients)] = formula.coefficients
    dtypes = [options[STATE_DTYPE] for options in checked]
    key = (rules, [(formula.program, formula.matrices) for formula in formulas], dtypes)
    return Settings(rules, formulas, dtypes, limits[0], table, key)


class SettingsReader:
    """Checks and converts the options again whenever an option has changed."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._seen: list[Any] | None = None

    @property
    def has_mutable_values(self) -> bool:
        """Whether an option is a tensor, a list or the like, which can change without being assigned."""
        return self._seen is None

    def read(self, groups: Sequence[Group]) -> Settings:
        rules = [self._rule.of(group) for group in groups]
        try:
            values = [rule.values_of(group) for rule, group in zip(rules, groups, strict=True)]
            values += [groups[0].get("dialect"), *[group.get(STATE_DTYPE) for group in groups]]
            if values == self._seen and rules == self._settings.rules:
                return self._settings
        # An option has been removed, or an array has taken the place of a pair of numbers.
        except (KeyError, ValueError, RuntimeError):
            pass
        self._settings: Settings = settings_of(rules, groups)
        self._seen = None if _is_mutable(tuple(values)) else values
        return self._settings


def _is_mutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_mutable, value))
    return not isinstance(value, Number | np.generic | str | torch.dtype | None)
