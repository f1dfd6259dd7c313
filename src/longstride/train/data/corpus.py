"""Finds the text or token files of a folder, sorts them into training and held-out ones, and reads text in pieces."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from longstride.train.data import files
from longstride.train.data.files import HELD_OUT_NAMES, TRAINING_NAMES
from longstride.train.errors import TrainingError

_PIECE_CHARACTERS = 1 << 16
_TOKENIZER_FILES = ("vocab.txt", "merges.txt")
# A space between two words: cutting before it changes no tokenizer's result.
_LAST_GAP = re.compile(r"(?s:.*)\S(?= \S)")


class Corpus(NamedTuple):
    """`held_out` may be empty. `notes` says what was skipped."""

    train: list[Path]
    held_out: list[Path]
    notes: list[str]


def find_corpus(root: Path, suffix: str = ".txt") -> Corpus:
    if root.is_file():
        return Corpus([root], [], [])
    skipped = files.Skipped(root)
    kind, wanted = ("text", (suffix,)) if suffix == ".txt" else ("token data", (suffix, ".idx"))
    found = (
        files.walk(root, lambda file: file.lower().endswith(wanted), f"not {suffix}", skipped)
        if root.is_dir()
        else ()
    )
    paths = []
    for path in sorted(map(Path, found)):
        if path.name in _TOKENIZER_FILES:
            skipped.add(path, "a tokenizer's")
        elif path.suffix.lower() == suffix:
            paths.append(path)
    if not paths:
        problem = f"There are no {suffix} files in {root}. Point --data at a folder of {kind}."
        raise TrainingError(" ".join([problem, *skipped.notes()]))

    names = [_Name.all_of(path.relative_to(root)) for path in paths]
    training = {name.pattern for path in names for name in path if name.split in TRAINING_NAMES}
    # "wiki.test.txt" is held out if "wiki.train.txt" lies beside it, and "the-turing-test.txt" is not.
    splits = [
        next((name.split for name in path if name.is_bare or name.pattern in training), None)
        for path in names
    ]
    evaluated = next((name for name in HELD_OUT_NAMES if name in splits), None)
    # Beside a `train` and a held-out part at the top, any other text is about the data, as a README is.
    is_laid_out = evaluated is not None and any(path and path[0].is_top_training for path in names)

    corpus = Corpus([], [], [])
    for path, split in zip(paths, splits, strict=True):
        if split in TRAINING_NAMES or (split is None and not is_laid_out):
            corpus.train.append(path)
        elif split == evaluated:
            corpus.held_out.append(path)
        else:
            skipped.add(path, "in neither split" if split is None else "held out, and not evaluated")
    if not corpus.train:
        raise TrainingError(
            f"All the {kind} in {root} is held out by its name: {files.listed(paths, root)}. Add some to train "
            "on, or give --data one file."
        )
    return corpus._replace(notes=skipped.notes())


class _Name(NamedTuple):
    """The name of a file or folder, with a word for a split in it.

    Attributes:
        split: That word.
        parents: The folders above it.
        rest: The name's other words, without any numbers.
    """

    split: str
    parents: tuple[str, ...]
    rest: tuple[str, ...]

    @classmethod
    def all_of(cls, path: Path) -> list["_Name"]:
        """Those along a path, from the outermost in."""
        names, parts = [], path.with_suffix("").parts
        for depth, part in enumerate(parts):
            words = re.findall(r"[^\W\d_]+", part.lower())
            if split := next(
                (word for word in reversed(words) if word in TRAINING_NAMES + HELD_OUT_NAMES), None
            ):
                words.remove(split)
                names.append(cls(split, parts[:depth], tuple(words)))
        return names

    @property
    def pattern(self) -> tuple[tuple[str, ...], ...]:
        """What the names of one data set's splits have in common."""
        return self.parents, self.rest

    @property
    def is_bare(self) -> bool:
        return not self.rest

    @property
    def is_top_training(self) -> bool:
        return self.split in TRAINING_NAMES and not self.parents and not self.rest


def read_in_pieces(file: Path, *, by_lines: bool = True) -> Iterator[str]:
    """A file's text, cut after a line where there is one, or else between words; or the other way round."""
    try:
        with file.open("rb") as raw:
            utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with file.open(encoding="utf-16" if utf16 else "utf-8-sig") as stream:
            rest = ""
            while more := stream.read(_PIECE_CHARACTERS):
                if more.count("\0") > len(more) / 10:
                    raise UnicodeError("it is full of zero bytes, as UTF-16 or UTF-32 is")
                text = rest + more
                end = len(text) if len(more) < _PIECE_CHARACTERS else _last_cut(text, by_lines)
                yield text[:end]
                rest = text[end:]
            yield rest
    except (OSError, UnicodeError) as error:
        raise TrainingError(f"Cannot read {file} as UTF-8 text: {error}.") from None


def _last_cut(text: str, by_lines: bool) -> int:
    line_end = text.rfind("\n") + 1
    gap = None if by_lines and line_end else _LAST_GAP.match(text)
    return (line_end or len(text)) if gap is None else gap.end()
