"""A shuffled order of any number of examples, of which only the part that is asked for is ever computed."""

import hashlib

import numpy as np

_ROUNDS = 8


class Shuffle:
    """A Feistel network, which maps the numbers of a given count of bits onto each other one to one.

    A result that is no example's number is mapped again until it is one, which keeps the map one to one.
    Checkpoints depend on this order, so it must never change.
    """

    def __init__(self, seed: int, epoch: int, examples: int) -> None:
        digest = hashlib.blake2b(f"{seed},{epoch}".encode(), digest_size=8 * _ROUNDS).digest()
        self._keys, self._examples = np.frombuffer(digest, "<u8"), examples
        self._half_bits = max(1, ((examples - 1).bit_length() + 1) // 2)

    def __getitem__(self, places: slice) -> np.ndarray:
        numbers = self._mapped(np.arange(*places.indices(self._examples), dtype=np.uint64))
        while (outside := numbers >= self._examples).any():
            numbers[outside] = self._mapped(numbers[outside])
        return numbers.astype(np.int64)

    def _mapped(self, numbers: np.ndarray) -> np.ndarray:
        bits, mask = self._half_bits, (1 << self._half_bits) - 1
        left, right = numbers >> bits, numbers & mask
        for key in self._keys:
            # Multiplying by large odd numbers carries every bit into the top ones, which are kept.
            mixed = (right + key) * 0x9E3779B97F4A7C15
            mixed = (mixed ^ (mixed >> 32)) * 0xD6E8FEB86659FD93
            left, right = right, left ^ (mixed >> (64 - bits))
        return left << bits | right
