"""The order of the examples in an epoch, and the seeds of all other random choices in training.

All of these are functions of the recipe's seed and the place in the run. That is why a run gets the same batches
on any number of ranks, and why resuming needs no saved generator. Checkpoints depend on these functions, so their
results must never change.
"""

import hashlib

import numpy as np

_ROUNDS = 8


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little")


def epoch_generator(purpose: str, seed: int, epoch: int) -> np.random.RandomState:
    """Make a generator for choices that are drawn for all of an epoch's examples at once."""
    return np.random.RandomState([derive_seed(purpose), seed, epoch])


def epoch_order(seed: int, epoch: int, examples: int) -> np.ndarray:
    # numpy promises that RandomState's stream never changes.
    return np.random.RandomState([seed, epoch]).permutation(examples)


class Shuffle:
    """A shuffled order that takes no memory, because only the slice that is asked for is computed.

    It is a Feistel network, which permutes all numbers that have a given count of bits. A result that is too large
    to be an example's index is permuted again until it is small enough. Each index therefore still occurs once.
    """

    def __init__(self, seed: int, epoch: int, examples: int) -> None:
        digest = hashlib.blake2b(f"{seed},{epoch}".encode(), digest_size=8 * _ROUNDS).digest()
        self._keys, self._examples = np.frombuffer(digest, "<u8"), examples
        self._half_bits = max(1, ((examples - 1).bit_length() + 1) // 2)

    def __getitem__(self, places: slice) -> np.ndarray:
        return self.at(np.arange(*places.indices(self._examples)))

    def at(self, places: np.ndarray) -> np.ndarray:
        numbers = self._permuted(places.astype(np.uint64))
        while (outside := numbers >= self._examples).any():
            numbers[outside] = self._permuted(numbers[outside])
        return numbers.astype(np.int64)

    def _permuted(self, numbers: np.ndarray) -> np.ndarray:
        bits, mask = self._half_bits, (1 << self._half_bits) - 1
        left, right = numbers >> bits, numbers & mask
        for key in self._keys:
            # Multiplying by large odd numbers carries every bit into the top bits, which are kept.
            mixed = (right + key) * 0x9E3779B97F4A7C15
            mixed = (mixed ^ (mixed >> 32)) * 0xD6E8FEB86659FD93
            left, right = right, left ^ (mixed >> (64 - bits))
        return left << bits | right
