"""Turns the options in an optimizer's groups, which anyone may change at any time, into a step's numbers."""

from collections.abc import Callable, Iterable, Sequence
from numbers import Number
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from longstride.backends.passes import gradient_coefficients
from longstride.backends.rule import Coefficients, Options, Rule
from longstride.optim import options

Group = dict[str, Any]


class Settings(NamedTuple):
    """All the groups' options, as a step needs them.

    Attributes:
        coefficients: Each group's.
        table: The same, as rows of numbers.
        states: For each group, the names and initial values of its tensors' state.
        max_grad_norm: The global clip.
        shape: What a plan depends on: the switches, and the names of the state.
    """

    coefficients: list[Coefficients]
    table: np.ndarray
    states: list[dict[str, float]]
    max_grad_norm: float | None
    shape: Any


class SettingsReader:
    """Checks and converts the options again whenever one has changed."""

    def __init__(self, rule: Rule, names: Iterable[str], check: Callable[[Options], None]) -> None:
        self._rule, self._names, self._check = rule, tuple(names), check
        self._values_of = itemgetter(*self._names)
        self._seen: list[Any] | None = None

    @property
    def has_mutable_values(self) -> bool:
        """Whether an option is a tensor, a list or the like, which can change without being assigned."""
        return self._seen is None

    def read(self, groups: Sequence[Group]) -> Settings:
        try:
            values = list(map(self._values_of, groups))
        except KeyError as missing:
            raise ValueError(f"The option {missing} has been removed from a parameter group.") from None
        try:
            unchanged = values == self._seen
        except (ValueError, RuntimeError):  # An array has taken the place of a pair of numbers.
            unchanged = False
        if not unchanged:
            self._settings = self._convert(groups)
            self._seen = None if _is_mutable(tuple(values)) else values
        return self._settings

    def _convert(self, groups: Sequence[Group]) -> Settings:
        plain = [{name: options.checked(name, group[name]) for name in self._names} for group in groups]
        for group in plain:
            self._check(group)
        limits = [group["max_grad_norm"] for group in plain]
        if len(set(limits)) > 1:
            raise ValueError(f"max_grad_norm belongs to the whole optimizer, but the groups have {limits}.")
        coefficients = [gradient_coefficients(group) | self._rule.coefficients(group) for group in plain]
        states = [self._rule.state(group) for group in plain]
        switches = [[value for value in group.values() if isinstance(value, bool)] for group in coefficients]
        table = np.array([list(group.values()) for group in coefficients], dtype=np.float64)
        return Settings(coefficients, table, states, limits[0], (switches, [list(state) for state in states]))


def _is_mutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_mutable, value))
    return not isinstance(value, Number | np.generic | None)
