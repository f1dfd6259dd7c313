"""The checks of options, as annotations for a function's arguments, and the options that every rule has."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from numbers import Integral
from typing import Annotated, Any, NamedTuple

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

    def __call__(self, name: str, value: Any) -> Any:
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
FINITE = Range("a finite number", math.isfinite)
_NUMBER = Range("a number", lambda value: not math.isnan(value))
BETA = Range("a number from 0 up to, but not including, 1", lambda value: 0 <= value < 1)


def one_of(*choices: str | None) -> Callable[[str, Any], str | None]:
    """The check of an option that is one of these words. A dtype stands for its name, which can be saved."""

    def checked(name: str, value: Any) -> str | None:
        word = str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value
        if not isinstance(word, str | None) or word not in choices:
            raise ValueError(unknown(name, word, [choice for choice in choices if choice]))
        return choices[choices.index(word)]

    return checked


def switch(name: str, value: Any) -> bool:
    if (flag := as_flag(value)) is None:
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return flag


def items_of(value: Any) -> list[Any] | None:
    """As in torch, anything that can be indexed will do for a tuple. None for a number, text or the like."""
    with suppress(TypeError, LookupError):
        return None if isinstance(value, str | bytes) else [value[index] for index in range(len(value))]
    return None


def _betas(count: int, wording: str, name: str, value: Any) -> tuple[Any, ...]:
    if len(betas := items_of(value) or []) != count:
        raise TypeError(f"{name} must be {wording} numbers, not {value!r}.")
    return tuple(BETA(f"{name}[{index}]", beta) for index, beta in enumerate(betas))


def like(default: Any, name: str, value: Any) -> Any:
    """The check of a user's option: a plain value of the same kind as its default, or None."""
    if isinstance(default, bool) or (default is None and isinstance(value, bool)):
        return switch(name, value)
    if value is None or (isinstance(value, str) and isinstance(default, str | None)):
        return value
    items = None if as_number(value) is not None else items_of(value)
    if items is not None and (default is None or (isinstance(default, tuple) and len(default) == len(items))):
        pairs = enumerate(zip(default or [None] * len(items), items, strict=True))
        return tuple(like(each, f"{name}[{index}]", item) for index, (each, item) in pairs)
    if isinstance(default, str | tuple):
        raise TypeError(f"{name} must be like its default, {default!r}, not {value!r}.")
    number = _NUMBER(name, value)
    return int(number) if isinstance(value, Integral) and not isinstance(default, float) else number


NotNegative = Annotated[float, NOT_NEGATIVE]
NotNegativeOrNone = Annotated[float | None, replace(NOT_NEGATIVE, may_be_none=True)]
Fraction = Annotated[float, Range("a number from 0 to 1", lambda value: 0 <= value <= 1)]
Limit = Annotated[
    float | None, Range("a positive number, or None for no limit", lambda value: value > 0, True)
]
Betas = Annotated[tuple[float, float], partial(_betas, 2, "a pair of")]
ThreeBetas = Annotated[tuple[float, float, float], partial(_betas, 3, "three")]
state_dtype = one_of("float32", "bfloat16", "int8")

STATE_DTYPE = "state_dtype"
"""A group has this key only if the user has set it. A distributed checkpoint without the key could not be opened."""


class Option(NamedTuple):
    """One of a rule's options.

    Attributes:
        default: Its value where neither the user nor the dialect gives one.
        checked: `(name, value) -> value` in Python's own types. Raises if the option cannot have the value.
    """

    default: Any
    checked: Callable[[str, Any], Any] = switch

    def stored(self, name: str, value: Any) -> Any:
        """What a group holds: the checked value, except that a tensor stays a tensor, as in torch."""
        if isinstance(plain := self.checked(name, value), tuple):
            pairs = zip(items_of(value) or plain, plain, strict=True)
            return tuple(
                item if isinstance(item, Tensor) and type(its) is float else its for item, its in pairs
            )
        return value if isinstance(value, Tensor) else plain


def declared_in(function: Callable[..., Any]) -> dict[str, Option]:
    """The arguments that have defaults, each with the check that its annotation carries. Others are switches."""
    parameters = [each for each in signature(function).parameters.values() if each.default is not each.empty]
    return {
        each.name: Option(each.default, *getattr(each.annotation, "__metadata__", ())) for each in parameters
    }


class GradientOptions(NamedTuple):
    """What a step does to the gradients before any rule sees them."""

    maximize: bool = False
    grad_multiplier: Annotated[float, FINITE] = 1.0
    max_grad_norm: Limit = None
    clip_grad_value: Limit = None


SHARED = declared_in(GradientOptions)
