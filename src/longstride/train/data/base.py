"""What every data set provides."""

from dataclasses import dataclass
from typing import Any, Protocol


class Examples(Protocol):
    """Pairs of input and target, by index."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


@dataclass(frozen=True)
class Data:
    train: Examples
    test: Examples
    unaugmented: Examples
    """The training examples, prepared as for evaluation."""
    num_classes: int | None = None
    vocab_size: int | None = None
    split: str = "test"
    """What `test` holds: "test", or "validation" if it was held out of the training set."""
    note: str = ""
    """A choice that was made for the user, to be reported."""
