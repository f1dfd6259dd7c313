"""What every data set provides, and what it may ask about the model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch.utils.data import ConcatDataset, Subset

from longstride.train.data.padding import IGNORED as IGNORED
from longstride.train.data.padding import Padding
from longstride.train.data.text.tokenizer import Tokenizer
from longstride.train.data.vision.normalization import Normalization
from longstride.train.support.errors import TrainingError


class Misread(TrainingError):
    """The data would be taken for something that it is not: its format, tokenizer or objective is wrong."""


@contextmanager
def explaining_misreads(has_checkpoint: bool) -> Iterator[None]:
    """Tell a run that has already trained on misread data how it can go on."""
    try:
        yield
    except Misread as error:
        if not has_checkpoint:
            raise
        raise TrainingError(
            f"{error} A run that has trained on misread data can then go on with --from and another --out."
        ) from None


class Examples(Protocol):
    """Pairs of input and target, by index."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


class NamedSets(ConcatDataset[Any]):
    """A test set that consists of several sets, each of which is also scored under its own name.

    Attributes:
        shares: How much each set weighs in the overall scores. With None, every target weighs the same.
    """

    def __init__(self, sets: Mapping[str, Any], shares: Mapping[str, float] | None = None) -> None:
        super().__init__(sets.values())
        self.sets, self.shares = dict(sets), shares

    def map(self, function: Callable[[Any], Examples]) -> "NamedSets":
        return NamedSets({name: function(each) for name, each in self.sets.items()}, self.shares)


@dataclass(frozen=True)
class Text:
    """Where the tokens of a language model's data come from."""

    held_out_files: str
    """The names of the files that are evaluated, for messages. It is empty if no file is held out."""
    first_eval_tokens: int | None
    """The `eval_tokens` that the run began with, which may have set the end of its training tokens."""
    keeps_model_padding: bool
    """Whether the run began under 0.2.0, which left a new model the padding token of its default configuration."""
    reads_files_as_released: bool
    """Whether the run began under 0.2.0, which read no tables, and ordered `shard_10` before `shard_2`."""
    masks_documents: bool = False
    tokenizer: Tokenizer | None = None
    """None for token files."""
    special_tokens: dict[str, int | None] = field(default_factory=lambda: {"pad_token_id": None})
    """By the keys of transformers' configurations, such as `eos_token_id`. None says that there is no such token."""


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
    text: Text | None = None
    padding: Padding | None = None
    """Set if the examples are a user's own, and may differ in their lengths."""

    @property
    def test_sets(self) -> dict[str, Examples]:
        """The parts of the test set by their names. A test set that has no parts is under the empty name."""
        return self.test.sets if isinstance(self.test, NamedSets) else {"": self.test}


class Expectations:
    """What the model expects of its data. This class stands for no model, and `ModelExpectations` for a recipe's.

    A data set asks only what concerns it, because an answer may take a download or a trial of the model.
    """

    saved_text: Mapping[str, Any] = {}
    """If the run continues from a checkpoint: what `DataIdentity` has recorded there about the text."""
    needs_training_set = True
    """If not, a data set may spare itself the reading of its training files."""

    @property
    def reads_files_as_released(self) -> bool:
        return bool(self.saved_text and self.saved_text.get("reads_files_as_released", True))

    def normalization(self) -> Any:
        """Return the mean and std of images, or None to leave them to the data set."""
        return None

    def tokenizer(self, given: str | None, default: str, length: int) -> Tokenizer:
        """Choose the tokenizer. `given` is the recipe's, and `default` is the data's `vocab.txt` or bytes."""
        return Tokenizer.named(given or default)

    def objective(self, tokenizer: Tokenizer, length: int, has_mask_rate: bool) -> str:
        """Return "masked" or "causal"."""
        return "masked"

    def check_token_files(self, vocab_size: int) -> None:
        """Refuse token files whose vocabulary cannot be the model's."""


def without_subsets(examples: Any) -> tuple[Any, list[Any]]:
    """Return the data set inside any nested `Subset`s, and the indices of each subset from the outermost in."""
    indices = []
    while type(examples) is Subset:  # A subclass may change its examples as it hands them out.
        indices.append(examples.indices)
        examples = examples.dataset
    return examples, indices
