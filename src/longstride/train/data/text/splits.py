"""Cuts corpora into the sequences that are trained on and the sequences that are scored."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from longstride.train.data.base import Data, Expectations, NamedSets, Text
from longstride.train.data.files import listed
from longstride.train.data.text.corpus import Corpus
from longstride.train.data.text.formats import TokenFile
from longstride.train.data.text.mixture import Mixture, Part
from longstride.train.data.text.sequences import Sequences
from longstride.train.data.text.windows import Stream, Windows
from longstride.train.support.errors import TrainingError

_TEST_SHARE = 0.05


class Source(NamedTuple):
    """A corpus, with the function that opens or tokenises its files. With a `weight` of 0 it is only scored."""

    corpus: Corpus
    read: Callable[[list[Path]], list[TokenFile]]
    weight: float


@dataclass(frozen=True)
class Cutter:
    """`eval_tokens` is None for the masked objective, which evaluates all of its test set."""

    vocab_size: int
    length: int
    eval_tokens: int | None
    end_token: int | None

    def data_of(self, sources: dict[str, Source], expects: Expectations) -> Data:
        """A single source that has no name is not a mixture."""
        weights = {name: Fraction(str(source.weight)) for name, source in sources.items() if source.weight}
        if not weights:
            raise TrainingError(
                "Every weight in data.sources is 0. The overall loss needs a source with a weight."
            )
        # The end of the training tokens stays where it was when the run began.
        first_eval_tokens = self.eval_tokens and (
            expects.saved_text.get("first_eval_tokens") or self.eval_tokens
        )
        parts, tests, notes = [], {}, []
        for name, source in sources.items():
            windows, tests[name], note = self._split(source, first_eval_tokens, expects.needs_training_set)
            notes += [f"{name}: {each}" if name else each for each in (note, *source.corpus.notes)]
            if source.weight:
                parts.append(Part(name, weights[name] / sum(weights.values()), windows))

        is_single = "" in sources
        train: Sequences = parts[0].windows if is_single else Mixture.of(parts)
        corpus = next(iter(sources.values())).corpus
        return Data(
            train,
            tests[""] if is_single else NamedSets(tests, {part.name: float(part.share) for part in parts}),
            unaugmented=train.evaluated(),
            vocab_size=self.vocab_size,
            notes=tuple(notes),
            sequence_length=self.length,
            preprocessing={"objective": "causal", "sequence_length": self.length},
            text=Text(
                listed(corpus.held_out, corpus.folder),
                first_eval_tokens,
                bool(expects.saved_text.get("keeps_model_padding")),
                expects.reads_files_as_released,
                masks_documents=self.end_token is not None,
            ),
        )

    def _split(self, source: Source, most_held_out: int | None, trains: bool) -> tuple[Windows, Windows, str]:
        """Return the training set, the test set and a note. The test set is the held-out files, or else the end.

        Where no training set is needed, its files are not read, and the test set stands in for it.
        """
        corpus, length = source.corpus, self.length
        scored = listed(corpus.held_out or corpus.train, corpus.folder)
        if not source.weight or (corpus.held_out and not trains):
            train = test = self._windows(source, corpus.held_out or corpus.train, at_least=1)
        elif not corpus.train:
            raise TrainingError(
                f"All the data in {corpus.folder} is held out by its name: {scored}. Add some to train on, or give "
                "the path of one file."
            )
        elif corpus.held_out:
            train, test = (self._windows(source, each, 1) for each in (corpus.train, corpus.held_out))
        else:
            whole = self._windows(source, corpus.train, at_least=2)
            count = min(round(_TEST_SHARE * len(whole)), (most_held_out or sys.maxsize) // length)
            train, test = whole.without_last(max(1, count))
            scored = "its end" if trains else f"the end of {scored}"
        test = test.evaluated()
        if not (trains and source.weight):
            return train, test, f"Evaluating on {len(test) * length:,} tokens of {scored}."
        trained = f"{len(train) * length:,} tokens of {listed(corpus.train, corpus.folder)}"
        return train, test, f"Training on {trained}, and evaluating on {len(test) * length:,} of {scored}."

    def _windows(self, source: Source, paths: list[Path], at_least: int) -> Windows:
        # Next-token training needs one token after the last sequence, as that sequence's last target.
        spare, folder = 0 if self.eval_tokens is None else 1, source.corpus.folder
        stream = Stream(source.read(paths), self.vocab_size)
        if len(stream) < (needed := at_least * self.length + spare):
            raise TrainingError(
                f"There are {len(stream):,} tokens in {listed(paths, folder)} in {folder}, and {needed:,} are needed. "
                "Add more, or lower data.sequence_length."
            )
        return Windows(
            stream=stream,
            length=self.length,
            count=(len(stream) - spare) // self.length,
            most_evaluated=max(1, (self.eval_tokens or sys.maxsize) // self.length),
            end_token=self.end_token,
        )
