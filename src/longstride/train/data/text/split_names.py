"""Tells from the names of text and token files which are for training and which are held out."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from longstride.train.data.files import HELD_OUT_NAMES, TRAINING_NAMES

_SPLITS = TRAINING_NAMES + HELD_OUT_NAMES
_HASH = re.compile(r"(?<![^\W_])(?=[a-f]*\d)[\da-f]{4,}(?![^\W_])")
_JOINED = re.compile(rf"\b({'|'.join(_SPLITS)})(set|data)\b")
# These words do not tell one data set from another.
_GENERIC_WORDS = {"of", "shard", "part", "chunk", "split", "set", "data", "dataset"}
# A folder with more different names than this holds documents under their titles, such as "Val Kilmer.txt".
_MOST_SOURCES = 16
# These words hardly occur in the title of a document.
_ONLY_SPLITS = {"val", "heldout", "holdout"}


class _Name(NamedTuple):
    """The name of a file or folder."""

    parents: tuple[str, ...]
    split: str | None
    """Its last word for a split, if it has such a word."""
    rest: tuple[str, ...]
    """Its other words, without numbers and hashes."""
    is_numbered: bool

    @classmethod
    def along(cls, path: Path) -> list["_Name"]:
        """The names in a path that has no suffix, from the outermost in."""
        names, parts = [], path.parts
        for depth, part in enumerate(parts):
            spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", part).lower()
            spaced = re.sub(r"[\W\d_]+", " ", _HASH.sub(" ", spaced))
            words = re.sub(r"\b(h[eo]ld) out\b", r"\1out", _JOINED.sub(r"\1 \2", spaced)).split()
            if split := next((word for word in reversed(words) if word in _SPLITS), None):
                words.remove(split)
            names.append(cls(parts[:depth], split, tuple(words), any(map(str.isdigit, part))))
        return names

    @property
    def pattern(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """What the names of one data set's splits have in common."""
        return self.parents, tuple(word for word in self.rest if word not in _GENERIC_WORDS)


def splits_of(paths: Sequence[Path], *, are_shards: bool) -> list[str | None]:
    """Return each relative path's word for its split, or None. The paths have no suffixes.

    A held-out word anywhere in a shard's name holds it out. A text file may be named after its title, as
    "the-turing-test.txt" is, so there the word must be all of the name or fit the names beside it.
    """
    names = [_Name.along(path) for path in paths]
    everything = [name for path in names for name in path]
    training = {name.pattern for name in everything if name.split in TRAINING_NAMES}
    unmarked = {name.pattern for name in everything if name.split is None}
    # For each folder: how many more files lie under a training name than under a name with no split.
    lead: Counter[tuple[str, ...]] = Counter()
    for name in everything:
        lead[name.parents] += (name.split in TRAINING_NAMES) - (name.split is None)
    with_training = {parents for parents, _ in training}
    # For each folder: how many different names it has, if numbers and hashes do not count.
    titles = Counter(parents for parents, _ in {name.pattern for name in everything})
    held_out = {name.pattern for name in everything if name.split in HELD_OUT_NAMES}
    # The folders that have a training part of their own.
    whole_data_sets = {parents for parents, rest in training if not rest or (parents, rest) in held_out}

    def is_held_out(name: _Name) -> bool:
        if name.split not in HELD_OUT_NAMES:
            return False
        if are_shards or not name.pattern[1] or name.pattern in training:
            return True
        # The folder's other files are mostly named for training, so its file names stand for splits.
        if name.parents in with_training and lead[name.parents] >= 0:
            return True
        # No training name tells what the word means, so it counts only where it is unlikely to be in a title.
        return titles[name.parents] <= _MOST_SOURCES and (
            name.split in _ONLY_SPLITS
            or name.pattern in unmarked
            or (name.is_numbered and name.split in ("valid", "validation"))
        )

    def split_of(path: list[_Name]) -> str | None:
        split = None
        for name, inner in zip(path, [*path[1:], None], strict=True):
            has_training_part = inner is not None and inner.parents in whole_data_sets
            if name.split in TRAINING_NAMES:
                split = name.split
            # A folder such as "test_corpus", with a training part of its own, is a whole data set.
            elif has_training_part and name.pattern[1] and name.pattern not in training:
                continue
            # In a training folder, "test.txt" is a document unless "train.txt" lies beside it.
            elif is_held_out(name) and (split is None or are_shards or name.pattern in training):
                return name.split
        return split

    return [split_of(path) for path in names]


def is_top_training(path: Path) -> bool:
    """Whether a relative path starts with a name that is only a word for training, such as `train/`."""
    top = _Name.along(path)[0]
    return top.split in TRAINING_NAMES and not top.rest
