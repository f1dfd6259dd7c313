"""Finds the files of a data set in folders as people have them, and keeps count of what it passes over."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from longstride.train.support.errors import TrainingError

TRAINING_NAMES = ("train", "training")
HELD_OUT_NAMES = (
    *("val", "validation", "valid", "dev", "eval", "evaluation"),
    *("test", "testing", "heldout", "holdout"),
)
"""In order of preference. The first of these names that a data set has is evaluated."""

# Made by macOS's archiver, Synology's NAS, Windows, ext4 and Python.
_SYSTEM_FOLDERS = {
    "__macosx",
    "@eadir",
    "$recycle.bin",
    "system volume information",
    "lost+found",
    "__pycache__",
}
_NAMES_SHOWN = 3

Skipped = defaultdict[str, list[str | Path]]
"""The paths that were passed over, by the reason."""


def notes_on(skipped: Skipped, root: Path) -> list[str]:
    return [
        f"Skipped {len(paths):,} ({why}): {listed(paths, root)}." for why, paths in skipped.items() if paths
    ]


def listed(paths: Sequence[str | Path], root: Path) -> str:
    """Name the first few of `paths`, relative to `root`."""
    return first_few(paths, lambda path: os.path.relpath(path, root))


def first_few(items: Sequence[Any], show: Callable[[Any], str] = repr) -> str:
    more = len(items) - _NAMES_SHOWN
    return ", ".join(map(show, items[:_NAMES_SHOWN])) + (f" and {more:,} more" if more > 0 else "")


@contextmanager
def decoding(file: str | Path) -> Iterator[None]:
    """Turn a failure to decode a file into a message that names it. A damaged file can raise anything."""
    try:
        yield
    except Exception as error:
        raise TrainingError(f"Cannot read {file}: {error}. Delete or replace the file.") from None


def entries(folder: str | Path, skipped: Skipped) -> tuple[list[str], list[str]]:
    """List the folders and the files in `folder`, sorted by name. Hidden entries are skipped."""
    folders: list[str] = []
    files: list[str] = []
    try:
        with os.scandir(folder) as found:
            for entry in sorted(found, key=lambda entry: entry.name):
                # Office keeps a lock file ~$NAME beside each open document.
                if entry.name.startswith((".", "~$")) or entry.name.lower() in _SYSTEM_FOLDERS:
                    skipped["hidden, or the system's"].append(entry.path)
                else:
                    (folders if entry.is_dir() else files).append(entry.path)
    except OSError as error:
        raise TrainingError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    return folders, files


def walk(folder: str | Path, skipped: Skipped, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the files at any depth, and follow links. `above` has the real paths of the folders around `folder`."""
    real = os.path.realpath(folder)
    if any(Path(each).is_relative_to(real) for each in above):
        skipped["a link to a folder above it"].append(folder)
        return
    folders, files = entries(folder, skipped)
    yield from files
    for inner in folders:
        yield from walk(inner, skipped, (*above, real))
