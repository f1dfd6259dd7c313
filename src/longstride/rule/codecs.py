"""How the values that a rule sees are stored. A rule computes in float32 or float64, and knows nothing of this.

A value is kept in the tensor of its own name. Its codec may keep further tensors, for more or less precision.
"""

import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from longstride.rule.maths import bits, from_bits, where
from longstride.rule.quantisation import CODES, SCALES, Blocks, RandomBfloat16
from longstride.rule.trace import Symbol, Value, apply

REMAINDER = "weight_remainder"
MASTER = "master_weight"

PRECISION_TENSORS = {REMAINDER: torch.int16, MASTER: torch.float32}
"""The tensors that keep the bits which a 16-bit weight lacks."""

_UPPER_HALF = -0x10000
_HALF_A_STEP = 0x8000


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the arithmetic and the state for weights of `dtype`."""
    return torch.promote_types(dtype, torch.float32)


class Codec:
    """Stores a value in one tensor, rounded to the nearest value that its dtype holds."""

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        self.name, self.dtype = name, dtype

    def load(self, stored: Mapping[str, Value]) -> Value:
        return stored[self.name]

    def store(self, value: Value) -> dict[str, Value]:
        """What to put in each tensor, so that `load` gives the value back."""
        return {self.name: _rounded(value, self.dtype)}


class Remainder(Codec):
    """Keeps the lower half of a float32 beside the bfloat16 that is its upper half.

    That takes half the memory and traffic of a master copy.
    """

    def load(self, stored: Mapping[str, Value]) -> Value:
        upper = stored[self.name]
        # A remainder left over from before the user zeroed a weight would borrow from the sign, giving NaN.
        return where(upper == 0, upper, from_bits(bits(upper) + stored[REMAINDER]))

    def store(self, value: Value) -> dict[str, Value]:
        # Ties round away from zero. Rounding them to even would need one more remainder than int16 has.
        whole = bits(_plain_nan(value))
        upper = (whole + _HALF_A_STEP) & _UPPER_HALF
        return {self.name: from_bits(upper), REMAINDER: whole - upper}


class MasterCopy(Codec):
    """Keeps a float32 copy. Where the user has changed the visible weight, the change stands."""

    def load(self, stored: Mapping[str, Value]) -> Value:
        visible, master = stored[self.name], stored[MASTER]
        return where(_rounded(master, self.dtype) == visible, master, visible)

    def store(self, value: Value) -> dict[str, Value]:
        return {self.name: _rounded(value, self.dtype), MASTER: value}


AnyCodec = Codec | RandomBfloat16 | Blocks


def precision_tensor_of(weight: Tensor) -> str | None:
    """The name of the tensor that makes `weight` as precise as float32, if it needs any."""
    # float16 has another exponent range. XLA can reinterpret a float as an integer only by way of the host.
    if weight.dtype == torch.bfloat16 and weight.device.type != "xla":
        return REMAINDER
    return MASTER if weight.dtype in (torch.bfloat16, torch.float16) else None


def for_tensors(dtypes: Mapping[str, torch.dtype], quantised: Collection[str]) -> dict[str, AnyCodec]:
    """By name, the codec of each value that tensors of these dtypes hold. `quantised` names the quantised state."""
    of_weight = Remainder if REMAINDER in dtypes else MasterCopy if MASTER in dtypes else Codec
    by_name: dict[str, AnyCodec] = {}
    for name, dtype in dtypes.items():
        if name.endswith(CODES):
            by_name[name.removesuffix(CODES)] = Blocks(name.removesuffix(CODES), dtype)
        elif name in quantised:
            by_name[name] = RandomBfloat16(name)
        elif name not in PRECISION_TENSORS and not name.endswith(SCALES):
            by_name[name] = (of_weight if name == "weight" else Codec)(name, dtype)
    return by_name


def exchanged(weight: Tensor, name: str, extra: Tensor) -> Tensor:
    """For a bfloat16 weight, the master copy that goes with a remainder, or the other way round."""
    visible = weight.detach().float()
    if name == REMAINDER:
        return Remainder("weight", weight.dtype).load({"weight": visible, REMAINDER: extra.int()})
    full = MasterCopy("weight", weight.dtype).load({"weight": visible, MASTER: extra})
    return (bits(full) - bits(visible)).clamp(-_HALF_A_STEP, _HALF_A_STEP - 1).short()


def _rounded(value: Value, dtype: torch.dtype) -> Value:
    """The nearest float32 that `dtype` holds exactly, so that a store has nothing left to round."""
    if dtype not in (torch.bfloat16, torch.float16):
        return value
    return (
        apply("round_to", value, detail=dtype)
        if isinstance(value, Symbol)
        else value.to(dtype).to(value.dtype)
    )


def _plain_nan(value: Value) -> Value:
    """Rounding up a NaN with every payload bit set, as GPUs make them, would carry into the sign."""
    return where(value != value, math.nan, value)
