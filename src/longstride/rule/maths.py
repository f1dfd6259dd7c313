"""The functions that a rule may use beside operators. Each takes numbers, tensors and symbols."""

import math

import torch
from torch import Tensor

from longstride.rule.contract import Value
from longstride.rule.trace import Symbol, apply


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


def bits(value: Value) -> Value:
    """A float32 as the int32 that has the same bits."""
    return apply("bits", value) if isinstance(value, Symbol) else value.view(torch.int32)


def from_bits(value: Value) -> Value:
    return apply("from_bits", value) if isinstance(value, Symbol) else value.view(torch.float32)


def block_max(value: Value) -> Value:
    """For a codec: the largest of the integers in each element's block. A tensor has blocks as its last dimension."""
    return apply("block_max", value) if isinstance(value, Symbol) else value.amax(-1, keepdim=True)
