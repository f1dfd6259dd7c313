"""Reads numbers and flags of any library's type: Python's, NumPy's, torch's, JAX's or a config library's."""

from contextlib import suppress
from numbers import Real
from typing import Any


def as_number(value: Any) -> float | None:
    """`value` as a float, or None if it is not one real number. Text and True are not numbers; False is 0."""
    value = _unwrapped(value)
    # Decimal has this method, and is not registered as Real.
    is_real = isinstance(value, Real) or hasattr(value, "as_integer_ratio")
    return float(value) if is_real and value is not True else None


def as_flag(value: Any) -> bool | None:
    """`value` as a bool, or None if it is neither 0 nor 1. An unset value, None, is False."""
    value = _unwrapped(value)
    if value is None or isinstance(value, bool):
        return bool(value)
    number = as_number(value)
    return bool(number) if number in (0, 1) else None


def _unwrapped(value: Any) -> Any:
    """The Python value inside an array or tensor of one element."""
    if hasattr(value, "item"):
        with suppress(ValueError, RuntimeError, TypeError):
            return value.item()
    return value
