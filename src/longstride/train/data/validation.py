"""`data.validation`: holds out part of the training set, which is then evaluated in place of the test set."""

from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import Dataset, Subset, TensorDataset

from longstride.train.data.base import Data, Examples, NamedSets
from longstride.train.data.text.masked import mixture_in, with_sequences
from longstride.train.data.text.windows import Windows
from longstride.train.support.errors import TrainingError


def count_held_out(validation: int | str, available: int) -> int:
    count = validation if isinstance(validation, int) else round(float(validation[:-1]) * available / 100)
    if not 0 < count < available:
        raise TrainingError(
            f"data.validation = {validation!r} holds out {count:,} of the {available:,} training examples. "
            "It must leave some on both sides."
        )
    return count


def hold_out(data: Data, validation: int | str) -> Data:
    count = count_held_out(validation, len(data.train))
    if (mixture := mixture_in(data.train)) is not None:
        kept_parts, ends = mixture.without_last(count)
        sets = {part.name: with_sequences(data.unaugmented, part.windows.evaluated()) for part in ends.parts}
        return replace(
            data,
            train=with_sequences(data.train, kept_parts),
            unaugmented=with_sequences(data.unaugmented, kept_parts.evaluated()),
            test=NamedSets(sets, cast(NamedSets, data.test).shares),
            split="validation",
        )
    if isinstance(data.train, Windows):
        # Take the end of the tokens, since a random choice would need memory in proportion to the corpus.
        train, end = data.train.without_last(count)
        return replace(
            data, train=train, unaugmented=train.evaluated(), test=end.evaluated(), split="validation"
        )
    # The choice is random, because folders are sorted by class. It ignores the run's seed, so that runs which
    # are compared are scored on the same examples.
    order = np.random.RandomState(0).permutation(len(data.train))
    held_out, kept = map(np.sort, np.split(order, [count]))
    train = _subset(data.train, kept)
    unaugmented = train if data.unaugmented is data.train else _subset(data.unaugmented, kept)
    test = _subset(data.unaugmented, held_out)
    return replace(data, train=train, unaugmented=unaugmented, test=test, split="validation")


def repeated(examples: Examples, count: int) -> Examples:
    """Lengthen a training set to `count` examples, by starting again from its first example."""
    if isinstance(examples, Windows):  # A list of indices would take memory in proportion to the corpus.
        return examples.repeated(count)
    if (mixture := mixture_in(examples)) is not None:
        return with_sequences(examples, mixture.repeated(count))
    return Subset(cast(Dataset[Any], examples), (np.arange(count) % len(examples)).tolist())


def _subset(examples: Any, indices: np.ndarray) -> Any:
    if type(examples) is TensorDataset:
        return TensorDataset(*examples[torch.from_numpy(indices)])
    return Subset(examples, indices.tolist())
