"""Functions for the arithmetic that all rules share, such as the codecs. Each takes numbers, tensors and symbols."""

import math

import torch
from torch import Tensor

from longstride.rule.trace import Symbol, Value, apply


def scalar_dtype(device: torch.device) -> torch.dtype:
    """The dtype of per-tensor numbers: float64 wherever the hardware is sure to have it."""
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def sqrt(value: Value) -> Value:
    if isinstance(value, Symbol):
        return apply("sqrt", value)
    return value.sqrt() if isinstance(value, Tensor) else math.sqrt(value)


def where(condition: Value, chosen: Value, otherwise: Value) -> Value:
    if isinstance(condition, Symbol):
        return apply("where", condition, chosen, otherwise)
    if isinstance(condition, Tensor):
        return torch.where(condition, chosen, otherwise)
    return chosen if condition else otherwise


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
