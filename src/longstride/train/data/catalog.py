"""Finds and loads the data set that a recipe names."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset, Subset

from longstride.train.data import validation
from longstride.train.data.base import Data, Expectations, NamedSets
from longstride.train.data.fetching import InMemory
from longstride.train.data.fingerprint import describe_example, spread
from longstride.train.data.padding import Padding, shapes_of
from longstride.train.data.text import data_sets
from longstride.train.data.vision import folder, small
from longstride.train.recipe.keys import DataTable
from longstride.train.recipe.options import arguments_for
from longstride.train.support import plugins
from longstride.train.support.devices import on_host
from longstride.train.support.errors import TrainingError
from longstride.train.support.seeding import seed_host

BUILT_IN: dict[str, Callable[..., Data]] = {
    "digits": small.digits,
    "fashion-mnist": small.fashion_mnist,
    "cifar10": small.cifar10,
    "imagenet": folder.image_folder,
    "image-folder": folder.image_folder,
    "text": data_sets.text,
    "tokens": data_sets.tokens,
    "python-source": data_sets.python_source,
}
# These let `longstride schedule` work without the files.
_TRAINING_EXAMPLES = {"fashion-mnist": 60_000, "cifar10": 50_000, "imagenet": 1_281_167}
_EXAMPLES_MEASURED = 32


def load_data(table: DataTable, model_expects: Expectations | None = None) -> Data:
    """Load a recipe's data, and hold out its validation split if it asks for one."""
    function = plugins.find("data set", table.name, BUILT_IN)
    path = None if table.path is None else Path(table.path).expanduser()
    if path is not None and "path" not in inspect.signature(function).parameters:
        raise TrainingError(
            f"The data set {table.name} takes no path, so {path} would not be read. Leave out --data and data.path, "
            "or set data.name to a data set that reads a folder."
        )
    # A user's function may split or generate its data at random. It must do so alike on every rank and at
    # every resume, or test examples would be trained on.
    seed_host(0)
    offered = {"path": path, "model_expects": model_expects or Expectations()}
    with on_host():
        data = function(**arguments_for(function, "data", table.options, **offered))
    if not isinstance(data, Data):
        data = _from_pair(data, table.name)
    tests = {f"test examples{name and f' in {name!r}'}": each for name, each in data.test_sets.items()}
    for what, examples in ({"training examples": data.train} | tests).items():
        if len(examples) == 0:
            raise TrainingError(f"The data set {table.name} has no {what}.")
    if table.validation is not None:
        count, data = len(data.train), validation.hold_out(data, table.validation)
        if table.refill_held_out:
            data = replace(data, train=validation.repeated(data.train, count))
    return replace(data, padding=_padding_for(data)) if ":" in table.name else data


def known_size(table: DataTable) -> int | None:
    """Return the number of training examples, if that is known without reading any file."""
    if table.path is not None or (count := _TRAINING_EXAMPLES.get(table.name)) is None:
        return None
    return (
        count
        if table.validation is None or table.refill_held_out
        else count - validation.count_held_out(table.validation, count)
    )


def _from_pair(pair: Any, name: str) -> Data:
    """Check and wrap what a user's own function has returned."""

    def is_indexed(examples: Any) -> bool:
        sized = hasattr(examples, "__len__") and hasattr(examples, "__getitem__")
        return sized and not isinstance(examples, IterableDataset | torch.Tensor)

    train: Any
    test: Any
    train, test = pair if isinstance(pair, tuple | list) and len(pair) == 2 else (None, None)
    is_named = isinstance(test, Mapping) and bool(test) and all(key and isinstance(key, str) for key in test)
    if not all(map(is_indexed, [train, *(test.values() if is_named else [test])])):
        raise TrainingError(
            f"{name} must return two data sets, (train, test), each with __len__ and __getitem__. In place of test, "
            f"it may return a dict of named data sets. It returned {repr(pair)[:100]}."
        )
    return Data(
        train, NamedSets(test) if is_named else test, unaugmented=train, class_names=_class_names(train)
    )


def _padding_for(data: Data) -> Padding | None:
    """Look at the shapes of a few of a user's own examples."""
    if InMemory.of(data.train) is not None:
        return None

    def shapes(examples: Any) -> dict[int, Any]:
        indices = [*spread(len(examples), _EXAMPLES_MEASURED), len(examples) - 1]
        return {
            index: found for index in indices if (found := describe_example(examples, index, shapes_of, {}))
        }

    first = describe_example(data.train, 0, lambda example: example, None)
    if not (isinstance(first, tuple | list) and len(first) == 2 and (of_train := shapes(data.train))):
        return None  # Training will say what is wrong.
    return Padding.of(
        of_train, [each for test in data.test_sets.values() for each in shapes(test).values()], first
    )


def _class_names(examples: Any) -> tuple[str, ...]:
    """torchvision's data sets list their `classes`. A `target_transform` may give the classes other numbers."""
    while isinstance(examples, Subset):
        examples = examples.dataset
    classes = getattr(examples, "classes", None)
    if not isinstance(classes, list | tuple) or getattr(examples, "target_transform", None) is not None:
        return ()
    return tuple(map(str, classes)) if all(isinstance(name, str) for name in classes) else ()
