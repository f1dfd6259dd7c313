"""BERT's objective: some tokens of each sequence are hidden, and they are the targets."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from longstride.train.data.base import IGNORED, Data, NamedSets
from longstride.train.data.text.mixture import Mixture
from longstride.train.data.text.sequences import Sequences
from longstride.train.data.text.tokenizer import Tokenizer
from longstride.train.support.errors import TrainingError

_SEQUENCES_READ_AT_ONCE = 1024


@dataclass(frozen=True)
class Vocabulary:
    """A vocabulary's size, and the special tokens that masking needs. Its `repr` is part of stored fingerprints."""

    size: int
    start: int
    end: int
    mask: int

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Vocabulary":
        if tokenizer.loaded is None:
            return MASKED_BYTES
        start, end = tokenizer.first_token("cls", "bos"), tokenizer.first_token("sep", "eos")
        if start is None or end is None or (mask := tokenizer.first_token("mask")) is None:
            raise TrainingError(
                f"The tokenizer {tokenizer.name!r} lacks a start, separator or mask token, which the masked "
                "objective needs. Set data.tokenizer to another. For next-token training, use a causal model, with "
                'data.objective = "auto" or "causal".'
            )
        return cls(tokenizer.size, start, end, mask)


MASKED_BYTES = Vocabulary(size=259, start=256, end=257, mask=258)


@dataclass(frozen=True)
class MaskedSequences:
    """Each of the `windows`, between a start and an end token. All have the same number of targets."""

    windows: Sequences
    vocabulary: Vocabulary
    mask_rate: float
    is_fixed: bool
    """Whether a sequence is masked alike on every fetch, as evaluation needs."""

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        length, vocabulary = self.windows.length, self.vocabulary
        inputs, targets = np.empty(length + 2, np.int64), np.empty(length + 2, np.int64)
        inputs[0], inputs[-1], targets[:] = vocabulary.start, vocabulary.end, IGNORED
        self.windows.read_into(inputs[1:-1], self.windows.checked(index))

        generator = torch.Generator().manual_seed(index) if self.is_fixed else None
        count = max(1, round(self.mask_rate * length))
        chosen = 1 + torch.randperm(length, generator=generator).numpy()[:count]
        targets[chosen] = inputs[chosen]
        # Of the chosen tokens 80% are hidden, 10% are replaced at random, and 10% are left as they are.
        draw = torch.rand(count, generator=generator, dtype=torch.float32).numpy()
        replacements = torch.randint(vocabulary.size, (count,), generator=generator).numpy()
        replacements[draw < 0.8] = vocabulary.mask
        inputs[chosen] = np.where(draw < 0.9, replacements, inputs[chosen])
        return torch.from_numpy(inputs), torch.from_numpy(targets)

    def digest_parts(self) -> Iterator[Any]:
        yield self.windows.digest_parts(), self.vocabulary

    def fingerprint_parts(self, most: int) -> Iterator[Any]:
        """Yield the bytes that 0.2.0 digested. It held all the sequences in one tensor of int32."""
        if isinstance(self.windows, Mixture):
            yield self.digest_parts()
            return
        yield f"torch.int32({len(self)}, {self.windows.length})".encode()
        for index in range(0, len(self), _SEQUENCES_READ_AT_ONCE):
            rows = np.empty(min(_SEQUENCES_READ_AT_ONCE, len(self) - index) * self.windows.length, np.int64)
            self.windows.read_into(rows, index)
            yield rows.astype(np.int32)
        yield self.vocabulary


def mixture_in(examples: Any) -> Mixture | None:
    """Return the mixture that a split's examples are made from, under either objective."""
    inner = examples.windows if isinstance(examples, MaskedSequences) else examples
    return inner if isinstance(inner, Mixture) else None


def with_sequences(examples: Any, sequences: Sequences) -> Any:
    """Make examples from other sequences, in the way in which `examples` are made."""
    return replace(examples, windows=sequences) if isinstance(examples, MaskedSequences) else sequences


def with_masking(data: Data, tokenizer: Tokenizer, vocabulary: Vocabulary, mask_rate: float) -> Data:
    """Turn data whose splits are `Sequences` into data for the masked objective."""
    assert data.text is not None
    train = cast(Sequences, data.train)
    fixed = partial(MaskedSequences, vocabulary=vocabulary, mask_rate=mask_rate, is_fixed=True)
    start, end, mask = vocabulary.start, vocabulary.end, vocabulary.mask
    # As a byte, 0 does not occur in text.
    padding = 0 if tokenizer.loaded is None else tokenizer.first_token("pad")
    roles = {"bos": start, "cls": start, "eos": end, "sep": end, "mask": mask, "pad": padding}
    special_tokens = {f"{role}_token_id": token for role, token in roles.items()}
    settings = {"objective": "masked", "sequence_length": train.length + 2, "tokenizer": tokenizer.name}
    return Data(
        train=MaskedSequences(train, vocabulary, mask_rate, is_fixed=False),
        test=data.test.map(fixed) if isinstance(data.test, NamedSets) else fixed(cast(Sequences, data.test)),
        unaugmented=fixed(train.evaluated()),
        vocab_size=vocabulary.size,
        notes=(*data.notes, "The objective is BERT's: masked tokens are predicted."),
        preprocessing=settings | {"start_token": start, "end_token": end, "mask_token": mask},
        text=replace(data.text, tokenizer=tokenizer, special_tokens=special_tokens),
    )
