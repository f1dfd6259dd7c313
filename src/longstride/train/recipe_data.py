"""A recipe's data, prepared as its model expects, and the check that a checkpoint was trained on the same data."""

from collections.abc import Mapping
from typing import Any

from longstride.train import data as data_sets
from longstride.train.data import Data, fingerprint, load_data
from longstride.train.pretrained import normalization_of
from longstride.train.recipe.keys import Recipe

# How many of a folder's images are read to tell whether a resumed run has the data that it began with.
_IMAGES_COMPARED = 64


def data_for(recipe: Recipe, saved: Mapping[str, Any] | None = None) -> Data:
    """Load the data. A run that goes on from the checkpoint `saved` keeps the preparation that it began with."""
    if saved is None:
        return load_data(recipe.data, lambda: normalization_of(recipe.model))
    return load_data(recipe.data, lambda: saved.get("normalization"))


def count_examples(recipe: Recipe) -> int:
    """Count the training examples that a new run of this recipe would have."""
    return data_sets.count_examples(recipe.data)


def describe_data(data: Data) -> dict[str, Any]:
    """Return the entries of a checkpoint that say which data it was trained on. Only rank 0 calls this."""
    return {
        "train_examples": len(data.train),
        "data_fingerprint": fingerprint(data, _IMAGES_COMPARED),
        "normalization": data.normalization and [list(part) for part in data.normalization],
    }


def data_difference(saved: Mapping[str, Any], data: Data, described: Mapping[str, Any]) -> str | None:
    """Say in a sentence how the data differs from the data of the checkpoint `saved`, or return None.

    `described` is the result of `describe_data(data)`. Only rank 0 calls this.
    """
    if saved["train_examples"] != described["train_examples"]:
        return (
            f"It was trained on {saved['train_examples']:,} examples, but the data now has "
            f"{described['train_examples']:,}."
        )
    if saved.get("data_fingerprint", described["data_fingerprint"]) != described["data_fingerprint"]:
        return "The examples are not the same as when it was written."
    return None
