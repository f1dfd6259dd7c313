"""Compares a few examples of a user's own class of data set with the summaries in a checkpoint.

Such a class may augment its examples with a generator that we cannot seed, and its floating-point results may
differ a little between machines. Neither makes it other data.
"""

import hashlib
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from longstride.train.data.base import Data, without_subsets
from longstride.train.data.fingerprint import describe_example, is_users_own, spread

_EXAMPLES_COMPARED = {"train": 64, "test": 16}
_TOLERANCE = 1e-3

Summary = tuple[str, float, float]
"""A digest of what must be exactly equal. Then a weighted sum, and the norm, of the floating-point values."""


def summarize(data: Data) -> dict[str, list[Summary]]:
    """Summarise each field of some evenly spread examples, unless that field is not the same on every fetch."""
    summaries: dict[str, list[Summary]] = {}
    tests = {f"test {name}".rstrip(): examples for name, examples in data.test_sets.items()}
    for split, examples in ({"train": data.train} | tests).items():
        if not is_users_own(without_subsets(examples)[0]):
            continue
        indices = spread(len(examples), _EXAMPLES_COMPARED[split.partition(" ")[0]])
        first, second = (
            [describe_example(examples, index, _summarize_fields, {}) for index in indices] for _ in range(2)
        )
        for field in first[0]:
            values = [each.get(field) for each in first]
            if values == [each.get(field) for each in second]:
                summaries[f"{split} {field}"] = [value or ("", 0.0, 0.0) for value in values]
    return summaries


def differ(before: Mapping[str, list[Summary]], now: Mapping[str, list[Summary]]) -> bool:
    """Whether a field that both have summarised has another value in some example."""
    return any(
        old[0] != new[0] or max(abs(old[1] - new[1]), abs(old[2] - new[2])) > _TOLERANCE * max(old[2], new[2])
        for field in before.keys() & now.keys()
        for old, new in zip(before[field], now[field], strict=False)
        if old[0] and new[0]
    )


def _summarize_fields(example: Any) -> dict[str, Summary]:
    return {field: _summary(value) for field, value in _fields(example, "")}


def _fields(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple) and name and all(isinstance(item, int | float) for item in value):
        yield name, np.array(value)
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _fields(item, f"{name}/{key}")
    elif isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense()
        yield name, (dense.double() if dense.is_floating_point() else dense).numpy()
    # Paths are left out, because they change when the data is moved.
    elif isinstance(value, np.ndarray | np.number | int | float) or (
        isinstance(value, str) and not (os.sep in value and os.path.exists(value))
    ):
        yield name, np.asarray(value)


def _summary(values: np.ndarray) -> Summary:
    digest = hashlib.sha256(f"{values.shape}".encode())
    if values.dtype.kind != "f":
        digest.update(b"" if values.dtype.hasobject else values.tobytes())
        return digest.hexdigest()[:16], 0.0, 0.0
    finite = np.nan_to_num(values.astype(np.float64).ravel(), nan=0, posinf=0, neginf=0)
    # Weights that look random make the sum depend on the order of the values.
    weights = np.sin(np.arange(1, len(finite) + 1, dtype=np.float64) ** 1.5)
    return digest.hexdigest()[:16], float((finite * weights).sum()), math.sqrt(np.square(finite).sum())
