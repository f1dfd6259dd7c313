"""Joins a user's own examples into a batch, and pads the examples at their ends if their lengths differ."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import default_collate

from longstride.train.support.errors import TrainingError

# A target of this value counts in no loss and no metric, as in torch.
IGNORED = -100

Field = tuple[Any, ...]
"""The keys that lead to a value in an example. The first key is 0 for the input, and 1 for the target."""
Shapes = dict[Field, tuple[int, ...]]

_TOKENS: Field = (0, "input_ids")


@dataclass(frozen=True)
class Padding:
    """How a data set's examples are padded. The data gives the first two attributes, and the dry run the others.

    Attributes:
        longest: The fields whose lengths may differ, each with its greatest length in a sample of the examples.
        shortest: The index of the shortest training example of that sample, or None if all had the same lengths.
        token: The token that pads the inputs.
        adds_mask: Whether padded tokens come with an `attention_mask`.
        obstacle: Why padding would change what is trained, if it would.
    """

    longest: Mapping[Field, int]
    shortest: int | None
    token: int = 0
    adds_mask: bool = False
    obstacle: str | None = None

    @classmethod
    def of(cls, train: Mapping[int, Shapes], test: Sequence[Shapes], first: Any) -> "Padding | None":
        """Find the sequences, from the shapes of some examples and from the `first` example. There may be none."""
        seen = [*train.values(), *test]
        lengths = {
            field: [each.get(field, shape)[0] for each in seen]
            for field, shape in shapes_of(first).items()
            if shape
        }
        varying = {field for field, values in lengths.items() if len(set(values)) > 1}
        # Tokens may be of one length in the whole sample, and shorter in a rare example.
        tokens = lengths.get(_TOKENS) or (lengths.get((0,)) if _is_row_of_tokens(first[0]) else None)
        fields = varying | {field for field, values in lengths.items() if values == tokens}
        shortest = min(train, key=lambda index: sum(train[index].get(field, (0,))[0] for field in fields))
        longest = {field: max(lengths[field]) for field in fields}
        return cls(longest, shortest if varying else None) if fields else None

    def collate(self, examples: Sequence[Any]) -> Any:
        examples = list(map(self.with_tensors, examples))
        shapes = [shapes_of(each) for each in examples]
        lengths = {field: {each[field][0] for each in shapes if field in each} for field in self.longest}
        if all(len(each) <= 1 for each in lengths.values()):
            return collate(examples)
        self.check_is_possible()
        return self.padded(examples, {field: max(each, default=0) for field, each in lengths.items()})

    @property
    def lengths_differ(self) -> bool:
        return self.shortest is not None

    def check_is_possible(self) -> None:
        if self.obstacle is not None:
            raise TrainingError(
                f"The examples differ in their lengths, and cannot be padded, because {self.obstacle}. You can give "
                "all examples one length in your data set, or set micro_batch_size = 1."
            )

    def padded(self, examples: Sequence[Any], lengths: Mapping[Field, int]) -> Any:
        """Make a batch whose sequences have these lengths."""

        def pad(field: Field, values: Tensor) -> Tensor:
            value, name = 0, str(field[-1])
            if field[0] == 1 or name == "labels":
                value, values = IGNORED, values if values.is_floating_point() else values.long()
            elif name.endswith("input_ids") or (field == (0,) and _is_row_of_tokens(values)):
                value = self.token
            return functional.pad(
                values, (0, 0) * (values.ndim - 1) + (0, lengths[field] - len(values)), value=value
            )

        def with_mask(inputs: Any, target: Any) -> Any:
            inputs = inputs if isinstance(inputs, Mapping) else {"input_ids": inputs}
            return {
                **inputs,
                "attention_mask": torch.ones(len(inputs["input_ids"]), dtype=torch.int64),
            }, target

        padding, tokens = self, _TOKENS if _TOKENS in lengths else (0,)
        if self.adds_mask and tokens in lengths:
            examples = [with_mask(*each) for each in examples]
            lengths = {**lengths, **dict.fromkeys((_TOKENS, (0, "attention_mask")), lengths[tokens])}
            lengths.pop((0,), None)
            padding = replace(self, longest=lengths)
        return collate([padding.changed(each, pad) for each in examples])

    def with_tensors(self, example: Any) -> Any:
        """Turn the sequences of an example that are lists or arrays into tensors."""
        return self.changed(example, lambda _, values: values)

    def changed(self, example: Any, change: Callable[[Field, Tensor], Tensor]) -> Any:
        """Apply `change` to each sequence of an example. A sequence that is a list or an array becomes a tensor."""
        return _map(
            lambda field, value: change(field, torch.as_tensor(value)) if field in self.longest else value,
            example,
        )


def collate(examples: Sequence[Any]) -> Any:
    """Stack examples that have the same shapes."""
    try:
        return default_collate(list(examples))
    except (RuntimeError, ValueError):
        first, *others = map(shapes_of, examples)
        for field, shape in (item for each in others for item in each.items()):
            if shape != first.get(field, shape):
                name = "'s ".join(["target" if field[0] else "input", *map(repr, field[1:])])
                raise TrainingError(
                    f"The {name} has the shape {first[field]} in one example and {shape} in another. Only "
                    "sequences are padded, along their first dimension. Give all examples one shape in your data set."
                ) from None
        raise


def shapes_of(example: Any) -> Shapes:
    shapes: Shapes = {}
    _map(
        lambda field, value: shapes.update(
            {field: (len(value),) if isinstance(value, list) else tuple(value.shape)}
        ),
        example,
    )
    return shapes


def _map(function: Callable[[Field, Any], Any], value: Any, field: Field = ()) -> Any:
    """Apply `function` to the tensors, arrays and lists of numbers in an example."""
    if isinstance(value, Tensor | np.ndarray) or (field and _is_list_of_numbers(value)):
        return function(field, value)
    if isinstance(value, Mapping):
        return {key: _map(function, item, (*field, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_map(function, item, (*field, number)) for number, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _is_list_of_numbers(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int | float | np.number)


def _is_row_of_tokens(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "iu"
    return (
        isinstance(value, Tensor)
        and value.ndim == 1
        and not (value.is_floating_point() or value.is_complex())
    )
