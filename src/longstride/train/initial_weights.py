"""The weights that a new run starts from, beyond those that building the model has given it."""

from pathlib import Path

from torch import nn

from longstride.train.checkpoint.weights import load_weights
from longstride.train.data import Data
from longstride.train.recipe.keys import Recipe


def initialize_weights(recipe: Recipe, model: nn.Module, data: Data) -> list[str]:
    """Load `init_weights` into a model that is not sharded. Returns notes for the user."""
    if recipe.init_weights is None:
        return []
    return [load_weights(model, Path(recipe.init_weights).expanduser())]
