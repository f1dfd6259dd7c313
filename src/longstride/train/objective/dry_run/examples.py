"""The few training examples on which the dry run compares a batch with its micro-batches."""

from typing import Any

import numpy as np
from torch import Tensor

from longstride.train.data import Data
from longstride.train.data.base import IGNORED
from longstride.train.data.batches import Splitter
from longstride.train.data.fetching import Fetcher, InMemory
from longstride.train.support.trees import map_leaves

EXAMPLES = 5
"""A prime, so that few other dimensions are a multiple of the batch's."""
ALL_ROWS, MICRO_BATCHES = range(EXAMPLES), (range(2), range(2, EXAMPLES))

Batch = tuple[Any, Any]
"""The inputs and the targets of those examples."""


def pick_examples(data: Data, seed: int) -> Batch:
    """Examples from all over the training set. If they cannot form a batch, the first example is repeated."""
    fetcher, splitter = Fetcher(data.train, seed, data.padding), Splitter(0, 1, EXAMPLES)
    indices = np.arange(EXAMPLES) * len(data.train) // EXAMPLES
    try:
        return fetcher.fetch(*splitter.split(indices, epoch=0))[:2]
    except Exception:  # Training will show any other error, with its traceback.
        return fetcher.fetch(*splitter.split(0 * indices, epoch=0))[:2]


def take(tree: Any, rows: range = ALL_ROWS) -> Any:
    """Copy some rows of a batch. A model or a loss may change its arguments in place."""
    cut = slice(rows.start, rows.stop)
    return map_leaves(lambda leaf: leaf[cut].clone() if isinstance(leaf, Tensor) else leaf[cut], tree)


def may_have_ignored_targets(data: Data) -> bool:
    """Whether any target may be -100. Only a data set in memory allows looking at all of its targets."""
    if data.text is not None and data.text.masks_documents:
        return True
    if data.num_classes is not None or data.sequence_length is not None:
        return False
    splits = [InMemory.of(examples) for examples in (data.train, *data.test_sets.values())]
    return any(each is None or _has_ignored(each.source.tensors[-1]) for each in splits)


def _has_ignored(targets: Tensor) -> bool:
    return targets.is_signed() and bool((targets == IGNORED).any())
