"""The names of the checkpoints in a run's folder: listing checkpoints, and removing old checkpoints."""

import re
import shutil
from pathlib import Path

from longstride.train.output.checkpoint import frozen, shards
from longstride.train.output.checkpoint.contents import needed_by
from longstride.train.support.storage import PARTIAL

CHECKPOINTS, BEST = "checkpoints", "best.pt"
_NAME = r"step-[0-9]{8,}\.pt"


def name_of(step: int) -> str:
    return f"step-{step:08d}.pt"


def list_checkpoints(checkpoints: Path) -> list[Path]:
    """The checkpoints in their folder, the oldest first."""
    paths = filter(Path.is_file, _matching(checkpoints, _NAME))
    return sorted(paths, key=lambda path: int(path.stem.removeprefix("step-")))


def remove_old(checkpoints: Path, keep: int) -> None:
    """Remove all but the latest checkpoints, what a killed save has left, and what no checkpoint needs any more."""
    partials = _matching(checkpoints, f"({_NAME}|{re.escape(BEST)}|{frozen.NAME}){re.escape(PARTIAL)}")
    for path in filter(Path.is_file, [*list_checkpoints(checkpoints)[:-keep], *partials]):
        path.unlink()
    # A file of frozen weights may have shards, so those files go first.
    for path in _unneeded(checkpoints, list(filter(Path.is_file, _matching(checkpoints, frozen.NAME)))):
        path.unlink()
    folders = _matching(checkpoints, shards.PREFIX + "[0-9]{8,}-[0-9]+")
    for folder in _unneeded(
        checkpoints, [path for path in folders if path.is_dir() and not path.is_symlink()]
    ):
        shutil.rmtree(folder)


def _unneeded(checkpoints: Path, paths: list[Path]) -> set[Path]:
    return set(paths).difference(*map(needed_by, checkpoints.glob("*.pt"))) if paths else set()


def _matching(checkpoints: Path, pattern: str) -> list[Path]:
    """Only a name that the trainer would give counts. Any other file or folder is the user's, and is left alone."""
    return [path for path in checkpoints.glob("*") if re.fullmatch(pattern, path.name)]
