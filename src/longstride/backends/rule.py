"""The contract between an optimizer's arithmetic and the back ends.

A rule's functions see single elements. The portable back end calls them on tensors. The compiled ones call
them once on symbols (see `trace.py`) and turn the record into a kernel. So a rule may use operators and the
functions of this module, and may ask which names `state` holds, but it chooses between values with `where`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from longstride.backends.trace import Symbol, apply

Value = Any
"""A number, a tensor or a symbol."""

State = Mapping[str, Value]
Options = Mapping[str, Any]

Coefficients = dict[str, float | bool]
"""A group's numbers and switches. A switch on which all groups agree is compiled into the kernel."""

HANDED = "handed"
"""Under this name `measure` may put a value in the state, to save `update` from working it out again.

A back end keeps it only where storing it is the quicker way, so `update` must also manage without.
"""


@dataclass(frozen=True)
class Rule:
    """An optimizer's arithmetic.

    Each function's `c` has the group's coefficients as attributes, and also `lr` and the tensor's `step`,
    counted from 1. `grad` arrives scaled, signed and clipped. Arithmetic on `c` alone is done once per
    tensor, in float64.

    Attributes:
        coefficients: A group's options, as numbers and switches.
        state: The names and initial values of the state that a group's options call for.
        update: `(weight, grad, state, c, *trusted) -> (weight, changed state)`.
        measure: `(weight, grad, state, c) -> ((weight term, update term), changed state)`. The terms are
            summed over the tensor, and `update` sees the changed state.
        trust: `(weight sum, update sum, c) -> trusted`, a tuple that starts with the trust ratio.
        measures_unclamped: Whether `measure` gets the gradient before `clip_grad_value` is applied.
    """

    coefficients: Callable[[Options], Coefficients]
    state: Callable[[Options], dict[str, float]]
    update: Callable[..., tuple[Value, State]]
    measure: Callable[..., tuple[tuple[Value, Value], State]] | None = None
    trust: Callable[..., tuple[Value, ...]] | None = None
    measures_unclamped: bool = False


def scalar_dtype(device: torch.device) -> torch.dtype:
    """The dtype of per-tensor numbers: float64 wherever the hardware is sure to have it."""
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def sqrt(value: Value) -> Value:
    if isinstance(value, Symbol):
        return apply("sqrt", value)
    return value.sqrt() if isinstance(value, Tensor) else math.sqrt(value)


def expm1(value: Value) -> Value:
    """`exp(value) - 1`, for per-tensor numbers only."""
    if isinstance(value, Symbol):
        return apply("exp", value) - 1.0
    return value.expm1() if isinstance(value, Tensor) else math.expm1(value)


def where(condition: Value, chosen: Value, otherwise: Value) -> Value:
    if isinstance(condition, Symbol):
        return apply("where", condition, chosen, otherwise)
    if not isinstance(condition, Tensor):
        return chosen if condition else otherwise
    if not isinstance(chosen, Tensor) and not isinstance(otherwise, Tensor):
        # Left to itself, torch would round two Python numbers to float32.
        chosen = torch.full_like(condition, chosen, dtype=scalar_dtype(condition.device))
    return torch.where(condition, chosen, otherwise)


def at_least(value: Value, low: Value) -> Value:
    """The larger of the two. A `value` that is NaN stays NaN."""
    return where(value < low, low, value)


def at_most(value: Value, high: Value) -> Value:
    """The smaller of the two. A `value` that is NaN stays NaN."""
    return where(value > high, high, value)
