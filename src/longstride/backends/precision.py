"""How 16-bit weights keep float32 precision.

bfloat16 is the upper half of a float32, so the lower half can be kept beside it as an int16 remainder: half
the memory and traffic of a master copy. float16 has another exponent range, and takes the master copy.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from longstride.backends.rule import State, Value, where
from longstride.backends.trace import Symbol, apply

REMAINDER = "weight_remainder"
MASTER = "master_weight"

_UPPER_HALF = -0x10000
_HALF_A_STEP = 0x8000


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the arithmetic and the state for weights of `dtype`."""
    return torch.promote_types(dtype, torch.float32)


def extra_state(weight: Tensor) -> dict[str, torch.dtype]:
    """The name and dtype of the state, if any, that makes `weight` as precise as float32."""
    # XLA can reinterpret a float as an integer only by way of the host.
    if weight.dtype == torch.bfloat16 and weight.device.type != "xla":
        return {REMAINDER: torch.int16}
    return {MASTER: torch.float32} if weight.dtype in (torch.bfloat16, torch.float16) else {}


def exchanged(weight: Tensor, name: str, extra: Tensor) -> Tensor:
    """For a bfloat16 weight, the master copy that goes with a remainder, or the other way round."""
    visible = weight.detach().float()
    if name == REMAINDER:
        return full_weight({"weight": visible, REMAINDER: extra.int()}, weight.dtype)
    full = full_weight({"weight": visible, MASTER: extra}, weight.dtype)
    return (_bits(full) - _bits(visible)).clamp(-_HALF_A_STEP, _HALF_A_STEP - 1).short()


def full_weight(loaded: State, dtype: torch.dtype) -> Value:
    """The weight at full precision. Where the user has changed the visible weight, the change stands."""
    weight = loaded["weight"]
    if REMAINDER in loaded:
        # A remainder left over from before the user zeroed a weight would borrow from the sign, giving NaN.
        return where(weight == 0, weight, _from_bits(_bits(weight) + loaded[REMAINDER]))
    if MASTER in loaded:
        return where(rounded(loaded[MASTER], dtype) == weight, loaded[MASTER], weight)
    return weight


def stored_weight(weight: Value, dtypes: Mapping[str, torch.dtype]) -> dict[str, Value]:
    """What to store, by column, so that `full_weight` gives `weight` back."""
    if REMAINDER in dtypes:
        # Ties go away from zero: to even would need one more remainder than int16 has.
        bits = _bits(_plain_nan(weight))
        upper = (bits + _HALF_A_STEP) & _UPPER_HALF
        return {"weight": _from_bits(upper), REMAINDER: bits - upper}
    visible = {"weight": rounded(weight, dtypes["weight"])}
    return visible | {MASTER: weight} if MASTER in dtypes else visible


def rounded(value: Value, dtype: torch.dtype) -> Value:
    """The nearest float32 that `dtype` holds exactly, so that a store has nothing left to round."""
    if dtype not in (torch.bfloat16, torch.float16):
        return value
    if not isinstance(value, Symbol):
        return value.to(dtype).to(value.dtype)
    if dtype == torch.float16:
        return apply("round_to_half", value)
    bits = _bits(_plain_nan(value))
    return _from_bits((bits + (_HALF_A_STEP - 1) + ((bits >> 16) & 1)) & _UPPER_HALF)


def _plain_nan(value: Value) -> Value:
    """Rounding up a NaN with every payload bit set, as GPUs make them, would carry into the sign."""
    return where(value != value, math.nan, value)


def _bits(value: Value) -> Value:
    return apply("bits", value) if isinstance(value, Symbol) else value.view(torch.int32)


def _from_bits(bits: Value) -> Value:
    return apply("from_bits", bits) if isinstance(bits, Symbol) else bits.view(torch.float32)
