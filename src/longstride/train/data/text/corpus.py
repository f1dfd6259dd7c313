"""Finds the text or token files of a folder, and sorts them into training files and held-out files."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from longstride.train.data import files
from longstride.train.data.files import HELD_OUT_NAMES, TRAINING_NAMES
from longstride.train.data.text import other_formats, rows, split_names
from longstride.train.support.errors import TrainingError

_TOKENIZER_FILES = ("vocab.txt", "merges.txt")
_ABOUT_THE_DATA = ("readme", "license", "licence", "notice", "requirements")
# In order of preference. Megatron leaves `.npy` files of indices beside its `.bin` files.
_TOKEN_SUFFIXES = (".bin", ".ds", ".npy")
# These describe the token file that has the same name: Megatron's, datatrove's and Dolma's.
_BESIDE_TOKENS = (".idx", ".ds.index", ".ds.metadata", ".csv.gz")
# `datasets` describes its data in JSON, and keeps the results of `map` beside the data.
_OF_DATASETS = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|cache-[\da-f]{16}(_\d+_of_\d+)?\.arrow")


class Corpus(NamedTuple):
    """The files of a data set. `notes` tell the user what was skipped or chosen."""

    folder: Path
    train: list[Path]
    held_out: list[Path]
    notes: list[str]


def find_text(root: Path, has_documents: Callable[[Path], bool], *, as_released: bool) -> Corpus:
    """`root` is a folder or one file.

    Args:
        has_documents: Whether a file of rows has the column of the documents.
        as_released: Whether to choose and order the files as release 0.2.0 did, for a run that began under it.
    """
    if root.is_file():
        if not rows.format_of(root):
            other_formats.check_suffix(root, ".txt")
        return Corpus(root.parent, [root], [], [])
    skipped = files.Skipped(list)
    texts, tables, others = (list[Path]() for _ in range(3))
    for path in _files_in(root, skipped, as_released):
        if path.name.lower() in _TOKENIZER_FILES:
            skipped["a tokenizer's"].append(path)
        elif _OF_DATASETS.fullmatch(path.name):
            skipped["the datasets library's own"].append(path)
        elif path.suffix.lower() == ".txt":
            texts.append(path)
        else:
            (tables if rows.format_of(path) else others).append(path)

    about = [path for path in texts if path.stem.lower() in _ABOUT_THE_DATA]
    if as_released and len(about) < len(texts):
        tables, others = [], others + tables
    # Plain `.json` is mostly the suffix of settings. And small tables beside text files mostly describe those files.
    describe_texts = len(about) < len(texts) and _size_of(tables) < _size_of(texts)
    doubtful = [path for path in tables if describe_texts or path.suffix.lower() == ".json"]
    no_documents = {path for path in doubtful if not has_documents(path)}
    if len(no_documents) < len(tables) or describe_texts:
        skipped["no documents in data.column"] = sorted(no_documents)
        tables = [path for path in tables if path not in no_documents]
    if tables:
        skipped["about the data"], texts = list(about), [path for path in texts if path not in about]
    elif about and about == texts:
        # A README is not the corpus if the corpus lies beside it in another format.
        for path in others:
            other_formats.check_suffix(path, ".txt")
    skipped["not a format of documents"] = list(others)

    paths = sorted([*texts, *tables], key=None if as_released else _as_a_person_sorts)
    _check_no_copies(paths)
    return _split(root, paths, skipped, "text", ".txt, Parquet, Arrow or JSON Lines")


def find_tokens(root: Path, *, as_released: bool) -> Corpus:
    """`root` is a folder, one file, or the path prefix of Megatron's pair of files."""
    beside = root.with_suffix(".bin") if root.suffix == ".idx" else Path(f"{root}.bin")
    if (file := beside if not root.is_dir() and beside.is_file() else root).is_file():
        other_formats.check_suffix(file, ".bin")
        return Corpus(file.parent, [file], [], [])
    skipped, paths = files.Skipped(list), []
    everything = _files_in(root, skipped, as_released)
    suffixes = {path.suffix.lower() for path in everything}
    suffix = next((each for each in _TOKEN_SUFFIXES if each in suffixes), ".bin")
    for path in everything:
        if path.suffix.lower() == suffix:
            paths.append(path)
        elif not path.name.lower().endswith(_BESIDE_TOKENS):
            skipped[f"not {suffix}"].append(path)
    return _split(root, paths, skipped, "token data", ".bin, .ds or .npy")


def _files_in(root: Path, skipped: files.Skipped, as_released: bool) -> list[Path]:
    found = map(Path, files.walk(root, skipped)) if root.is_dir() else ()
    return sorted(found, key=None if as_released else _as_a_person_sorts)


def _as_a_person_sorts(path: Path) -> Any:
    """Compare runs of digits as numbers, so that `shard_2` comes before `shard_10`."""
    names = [re.split(r"([0-9]+)", name) for name in path.parts]
    return [([int(each) if at % 2 else each for at, each in enumerate(name)], name) for name in names]


def _size_of(paths: list[Path]) -> int:
    size = 0
    for path in paths:
        with suppress(OSError):  # Reading the file will report the error.
            size += path.stat().st_size
    return size


def _check_no_copies(paths: list[Path]) -> None:
    seen: dict[Path, Path] = {}
    for path in paths:
        first = seen.setdefault(rows.without_suffixes(path), path)
        if first.name.lower() != path.name.lower():
            raise TrainingError(
                f"{first} and {path.name} seem to hold the same documents, which would be trained on twice. Move "
                "either file away. If their documents differ, rename either file."
            )


def _split(root: Path, paths: list[Path], skipped: files.Skipped, kind: str, formats: str) -> Corpus:
    if not paths:
        problem = f"There are no {formats} files in {root}. Point --data at a folder of {kind}."
        raise TrainingError(" ".join([problem, *files.notes_on(skipped, root)]))
    # A text file may be named after its title. Any other file is a shard.
    is_text = [path.suffix.lower() == ".txt" for path in paths]
    relative = [rows.without_suffixes(path).relative_to(root) for path in paths]
    by_kind = {each: split_names.splits_of(relative, are_shards=not each) for each in set(is_text)}
    splits = [by_kind[each][number] for number, each in enumerate(is_text)]
    evaluated = next((name for name in HELD_OUT_NAMES if name in splits), None)
    # If the top has both a `train` and a held-out part, any other text is about the data, as a README is.
    is_laid_out = evaluated is not None and any(map(split_names.is_top_training, relative))
    train, held_out = [], []
    for path, split in zip(paths, splits, strict=True):
        if split in TRAINING_NAMES or (split is None and not is_laid_out):
            train.append(path)
        elif split == evaluated:
            held_out.append(path)
        else:
            skipped["in neither split" if split is None else "held out, and not evaluated"].append(path)
    return Corpus(root, train, held_out, files.notes_on(skipped, root))
