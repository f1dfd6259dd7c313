"""The codecs of quantised state. Both round at random, so that a slow average moves as it does in float32.

Rounding to the nearest would drop every change of less than half the gap between two codes. At β₂ = 0.999 most
changes are that small. Saved states and exact resumes depend on these formats and random bits: never change them.
"""

from collections.abc import Mapping

import torch

from longstride.rule.maths import at_most, bits, block_max, from_bits, where
from longstride.rule.trace import Value

BLOCK = 32
"""How many neighbours in a row share a scale. A row is a slice along the dimension that is outermost in memory."""

CODES, SCALES = "_codes", "_scales"
"""The endings of the names of the two tensors that hold a value in 8 bits."""

INFINITE_SCALE = 255
"""The scale of a block that holds an infinity or a NaN."""

STEP_STRIDE = 0x9E3779B9 - 2**32
"""An element's random bits hash a 32-bit counter: its index, its tensor's seed offset, and this times the step."""

HALFWAY = 0x8000
"""In place of 16 random bits, this rounds to the nearest."""

_SIGN, _MAGNITUDE, _INFINITY = -0x80000000, 0x7FFFFFFF, 0x7F800000
# Added to a block's largest magnitude, this carries into the exponent from a mantissa of 1.84375 on, which is the
# most that a signed code holds.
_HEADROOM = 0x140000


def draws(counter: Value, count: int) -> list[Value]:
    """`count` numbers of 16 random bits for each element. They depend on nothing but its counter."""
    halves = []
    for turn in range(-(-count // 2)):
        mixed = counter ^ (turn * 0x2545F491) if turn else counter
        # Multiplying carries the low bits up, and shifting brings the high bits down.
        for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B - 2**32)):
            mixed = (mixed ^ _unsigned_shift(mixed, shift)) * factor
        high = _unsigned_shift(mixed, 16)
        halves += [high, (mixed ^ high) & 0xFFFF]
    return halves[:count]


def _unsigned_shift(value: Value, shift: int) -> Value:
    return (value >> shift) & ((1 << (32 - shift)) - 1)


class RandomBfloat16:
    """Rounds to one of the two neighbouring bfloat16 values, and more probably to the nearer."""

    def __init__(self, name: str) -> None:
        self.name = name

    def load(self, stored: Mapping[str, Value]) -> Value:
        return stored[self.name]

    def store(self, value: Value, draw: Value) -> dict[str, Value]:
        rounded = from_bits((bits(value) + draw) & -0x10000)
        return {self.name: where(value != value, float("nan"), rounded)}


class Blocks:
    """One byte for each element, and one for each block: the exponent of its scale, which has float32's whole range.

    A magnitude is divided by the scale, and a small offset is added. The code is the last bits of that sum's exponent
    and the first of its mantissa. So the gaps between codes are proportional to the value. Below the offset
    they are even, down to an exact zero. The scale is a power of two, so most updates leave the grid as it was.

    | `dtype` | for | a gap is | the smallest gap, as a share of the scale |
    |---|---|---|---|
    | int8, whose top bit is the sign | averages | 1.6 to 3% | 2⁻⁸ |
    | uint8 | averages of squares | 3 to 6% | 2⁻¹⁹ |
    """

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        self.codes, self.scales, self.is_signed = name + CODES, name + SCALES, dtype == torch.int8
        octaves, mantissa_bits = (4, 5) if self.is_signed else (16, 4)
        self._offset, self._offset_bits = 2.0 ** (1 - octaves), (128 - octaves) << 23
        self._cut = 23 - mantissa_bits

    def load(self, stored: Mapping[str, Value]) -> Value:
        codes = stored[self.codes]
        steps = codes & 0x7F if self.is_signed else codes
        magnitude = from_bits((steps << self._cut) + self._offset_bits) - self._offset
        value = magnitude * from_bits(stored[self.scales] << 23)
        return from_bits(bits(value) | (codes & _SIGN)) if self.is_signed else value

    def store(self, value: Value, draw: Value) -> dict[str, Value]:
        # As integers, the bits of magnitudes are in the same order, with NaN above all.
        magnitude = bits(value) & _MAGNITUDE
        exponent = (at_most(block_max(magnitude), _INFINITY) + _HEADROOM) >> 23
        # An infinite scale keeps a block with an infinity or a NaN from passing for a finite block.
        exponent = where(exponent > 253, INFINITE_SCALE, exponent)
        shifted = from_bits(magnitude) * from_bits((254 - exponent) << 23) + self._offset
        steps = (bits(shifted) - self._offset_bits + (draw << (self._cut - 16))) >> self._cut
        if self.is_signed:
            return {self.codes: (steps & 0x7F) | ((bits(value) >> 31) & -0x80), self.scales: exponent}
        # A square must not round to zero: an average that is not zero would then be divided by eps alone.
        return {self.codes: where((steps == 0) & (magnitude > 0), 1, steps & 0xFF), self.scales: exponent}
