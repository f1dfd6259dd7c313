"""How a rule declares an option, and the options that every rule has."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longstride._messages import unknown
from longstride._values import as_flag, as_number


@dataclass(frozen=True)
class Range:
    """The numbers that an option allows. Calling it gives a value as a float, or raises."""

    wording: str
    holds: Callable[[float], bool]
    may_be_none: bool = False

    def __call__(self, name: str, value: Any) -> float | None:
        if value is None and self.may_be_none:
            return None
        if isinstance(value, Tensor) and value.numel() != 1:
            raise ValueError(
                f"{name} must have one element if it is a tensor, not shape {tuple(value.shape)}."
            )
        if (number := as_number(value)) is None:
            raise TypeError(f"{name} must be {self.wording}, not {value!r}.")
        if not self.holds(number):
            raise ValueError(f"{name} must be {self.wording}, not {value!r}.")
        return number


NOT_NEGATIVE = Range("a finite number, at least 0", lambda value: 0 <= value < math.inf)
FRACTION = Range("a number from 0 to 1", lambda value: 0 <= value <= 1)
LIMIT = Range("a positive number, or None for no limit", lambda value: value > 0, may_be_none=True)
BETA = Range("a number from 0 up to, but not including, 1", lambda value: 0 <= value < 1)


class OneOf:
    """The words that an option allows, and perhaps None. Calling it gives a value back, or raises."""

    def __init__(self, *choices: str | None) -> None:
        self.choices = choices

    def __call__(self, name: str, value: Any) -> str | None:
        if not isinstance(value, str | None) or value not in self.choices:
            raise ValueError(unknown(name, value, [choice for choice in self.choices if choice]))
        return self.choices[self.choices.index(value)]


def switch(name: str, value: Any) -> bool:
    if (flag := as_flag(value)) is None:
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return flag


def pair_of_betas(name: str, value: Any) -> tuple[Any, ...]:
    return _betas(name, value, 2, "a pair of")


def three_betas(name: str, value: Any) -> tuple[Any, ...]:
    return _betas(name, value, 3, "three")


def _betas(name: str, value: Any, count: int, wording: str) -> tuple[Any, ...]:
    """As in torch, anything that can be indexed will do."""
    betas = None
    with suppress(TypeError, LookupError):
        if len(value) == count and not isinstance(value, str | bytes):
            betas = [value[index] for index in range(count)]
    if betas is None:
        raise TypeError(f"{name} must be {wording} numbers, not {value!r}.")
    return tuple(BETA(f"{name}[{index}]", beta) for index, beta in enumerate(betas))


STATE_DTYPE = "state_dtype"
"""The key is in a group only if the user has set it, because distributed checkpoints need every key to be saved."""


def state_dtype(name: str, value: Any) -> str | None:
    """A name, because a saved state holds only plain values."""
    spelt = str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value
    return OneOf("float32", "bfloat16", "int8")(name, spelt)


class Option(NamedTuple):
    """One of a rule's options.

    Attributes:
        default: Its value where neither the user nor the dialect gives one.
        checked: `(name, value) -> value` in Python's own types. Raises if the option cannot have the value.
    """

    default: Any
    checked: Callable[[str, Any], Any] = switch

    def stored(self, name: str, value: Any) -> Any:
        """What a group holds: the checked value, except that a tensor stays one, as it does in torch."""
        plain = self.checked(name, value)
        if self.checked in (pair_of_betas, three_betas):
            return tuple(value[i] if isinstance(value[i], Tensor) else plain[i] for i in range(len(plain)))
        return value if isinstance(value, Tensor) and not isinstance(plain, tuple) else plain


SHARED = {
    "weight_decay": Option(0.0, NOT_NEGATIVE),
    "maximize": Option(False),
    "grad_multiplier": Option(1.0, Range("a finite number", math.isfinite)),
    "max_grad_norm": Option(None, LIMIT),
    "clip_grad_value": Option(None, LIMIT),
}
