"""Digests that tell whether two runs had the same data, wherever its files lay.

Each of our own classes of data set supplies the values to digest: `fingerprint_parts` for `fingerprint`, and
`digest_parts` for `whole_digest` if the fingerprint does not cover all of its files.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from longstride.train.data.base import Data, without_subsets
from longstride.train.support.devices import on_host
from longstride.train.support.seeding import seed_host


def fingerprint(data: Data, most: int, *, fetch: bool = False) -> str:
    """Digest a sample of the examples. Sweeps and 0.2.0's checkpoints store the result, so it must never change.

    Args:
        data: Masked text, and examples that are held in memory, count in full.
        most: How many of a split's other examples are read, evenly spread.
        fetch: Whether to read the examples of a user's own class of data set too, and not only count them.
    """
    parts: list[Any] = []
    for examples in (data.unaugmented, *data.test_sets.values()):
        inner, subsets = without_subsets(examples)
        parts += [len(examples), map(np.asarray, subsets), _fingerprint_parts(inner, most, fetch)]
    return _digest(parts)


def whole_digest(data: Data) -> str:
    """Digest every file of the data, also beyond what an evaluation reads.

    Of a user's own class of data set this has only the length. `own_examples` compares its examples.
    """
    parts: list[Any] = []
    for examples in (data.unaugmented, *data.test_sets.values()):
        inner, subsets = without_subsets(examples)
        if hasattr(type(inner), "digest_parts"):
            parts += [map(np.asarray, subsets), inner.digest_parts()]
        else:
            parts += [map(np.asarray, subsets), len(inner), _fingerprint_parts(inner, 0, fetch=False)]
    return _digest(parts)


def is_users_own(examples: Any) -> bool:
    """Whether the examples of a data set can be known only by fetching them one by one."""
    return type(examples) is not TensorDataset and not hasattr(type(examples), "fingerprint_parts")


def spread(count: int, most: int) -> range:
    """Return at most `most` of the indices below `count`, evenly spaced."""
    return range(0, count, -(-count // most) or 1)


def describe_example(examples: Any, index: int, describe: Callable[[Any], Any], if_failed: Any) -> Any:
    """Fetch an example with seeded generators, and return `describe(example)`."""
    seed_host(index)
    with on_host(), suppress(Exception):  # A run that needs the example will show its error.
        return describe(examples[index])
    return if_failed


def _fingerprint_parts(examples: Any, most: int, fetch: bool) -> Iterator[Any]:
    if not is_users_own(examples):
        yield examples.tensors if type(examples) is TensorDataset else examples.fingerprint_parts(most)
    elif fetch:
        for index in spread(len(examples), most):
            first, second = (describe_example(examples, index, _digest, _digest(())) for _ in range(2))
            # An example that is not the same twice, despite the seed, tells nothing.
            yield bytes.fromhex(first) if first == second else False


def _digest(value: Any) -> str:
    digest = hashlib.sha256()
    for part in _as_bytes(value):
        digest.update(part)
    return digest.hexdigest()


def _as_bytes(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        yield value.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy()
    elif isinstance(value, np.ndarray | bytes):
        yield value if isinstance(value, bytes) else value.tobytes()
    elif isinstance(value, Mapping | list | tuple | Iterator):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _as_bytes(item)
    else:
        yield f"{value},".encode(errors="backslashreplace")
