"""What every data set provides."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from longstride.train.data.normalization import Normalization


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
    normalization: Normalization | None = None
    """What was applied, if the examples are images."""
    notes: tuple[str, ...] = ()
    """What was found, skipped or chosen for the user, to be reported."""
    sequence_length: int | None = None
    """Set if the targets are each position's next token."""
    class_names: tuple[str, ...] = ()
    preprocessing: dict[str, Any] = field(default_factory=dict)
    """How an input is prepared for evaluation, apart from `normalization`, in plain values."""
    tokenizer: Any = None
    """If it is one of transformers'."""
