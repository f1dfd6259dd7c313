"""Tokenises a corpus in pieces, so that several ranks can share the work, and a killed run loses little of it.

Neighbouring files form a group of a few megabytes, and a large file is a group by itself. A group's documents are cut
into pieces of about that size. The cuts depend only on the files, so all processes agree on them without a message.
A process takes a piece by locking it, and the piece is done once its file exists.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from longstride import _launcher
from longstride.train.data.text.documents import Document, Encoder
from longstride.train.support.storage import write_atomically, write_text

_PIECE_SIZE = 1 << 22
# Even an empty document takes this much room in a piece, which limits the number of documents that are held.
_SIZE_OF_A_DOCUMENT = 64
_SECONDS_BETWEEN_LINES = 10


class Pieces:
    """The pieces of the token file `target`. `sizes` has the corpus's files, in their order."""

    def __init__(self, sizes: dict[Path, int], encoder: Encoder, target: Path) -> None:
        self.folder = target.with_suffix(".pieces")
        self._sizes, self._encoder, self._target = sizes, encoder, target
        self._groups: list[list[Path]] = []
        filled = _PIECE_SIZE
        for path, size in sizes.items():
            if filled + size >= _PIECE_SIZE:
                self._groups.append([])
                filled = 0
            self._groups[-1].append(path)
            filled += size
        self._group_sizes = [sum(map(sizes.__getitem__, group)) for group in self._groups]
        placement = _launcher.placement()
        self._shows_progress = placement is None or not (placement.local_rank or 0)
        self._last_line = time.monotonic()

    def make(self) -> None:
        """Return once all the pieces exist, or once another process has joined them into the target."""
        try:
            self.folder.mkdir(exist_ok=True)
            groups = range(len(self._groups))
            # Each process first takes whole groups, so that most files are read only once.
            for group in groups:
                with self._locked(self.folder / f"{group}", waits=False) as is_mine:
                    if is_mine:
                        self._work_on(group, waits=False)
            # It then helps with the groups that are left. Last, it makes any piece whose process has died.
            for waits in (False, True):
                for group in groups:
                    self._work_on(group, waits=waits)
        except OSError:
            # If the target exists, another process has joined the pieces and removed their folder.
            if not self._target.exists():
                raise

    def files(self) -> list[Path]:
        """All the pieces, in the order of the corpus."""
        return [path for group in range(len(self._groups)) for path in self._pieces_of(group) or ()]

    def _pieces_of(self, group: int) -> list[Path] | None:
        """Return None unless a process has read the group to its end."""
        with suppress(FileNotFoundError):
            count = int((self.folder / f"{group}.count").read_text())
            return [self.folder / f"{group}-{number}" for number in range(count)]
        return None

    def _work_on(self, group: int, *, waits: bool) -> None:
        if (pieces := self._pieces_of(group)) is not None:
            # The group's reader has passed every piece, so a missing piece is another process's.
            missing = [piece for piece in pieces if not piece.exists()]
            for piece in missing if waits else ():
                with self._locked(piece, waits=True):
                    pass
            if not waits or all(piece.exists() for piece in missing):
                return
        count = 0
        for count, documents in enumerate(self._cut(group), start=1):
            self._make_piece(self.folder / f"{group}-{count - 1}", documents, group, waits)
            if self._target.exists():
                return
        with self._locked(marker := self.folder / f"{group}.count", waits=True):
            if not (marker.exists() or self._target.exists()):
                write_text(marker, str(count))

    def _make_piece(self, piece: Path, documents: list[Document], group: int, waits: bool) -> None:
        if piece.exists():
            return
        with self._locked(piece, waits=waits) as is_mine:
            # The pieces are removed only after the target exists, so the order of these two checks matters.
            if is_mine and not (piece.exists() or self._target.exists()):
                tokens = self._encoder.encode(
                    documents, lambda position: self._show_progress(group, position)
                )
                write_atomically(piece, lambda file: file.writelines(tokens))

    def _cut(self, group: int) -> Iterator[list[Document]]:
        documents: list[Document] = []
        filled = 0
        for path in self._groups[group]:
            self._show_progress(group, 0)
            for document in self._encoder.documents_in(
                path, lambda position: self._show_progress(group, position)
            ):
                documents.append(document)
                filled += _SIZE_OF_A_DOCUMENT + (
                    len(document) if isinstance(document, str) else self._sizes[path]
                )
                if filled >= _PIECE_SIZE:
                    yield documents
                    documents, filled = [], 0
        if documents:
            yield documents

    @contextmanager
    def _locked(self, path: Path, *, waits: bool) -> Iterator[bool]:
        """The system releases the lock when its process ends, however it ends."""
        lock = FileLock(f"{path}.lock")
        with suppress(Timeout):
            lock.acquire(blocking=waits)
        try:
            yield lock.is_locked
        finally:
            lock.release()

    def _show_progress(self, group: int, position: int) -> None:
        if not self._shows_progress or time.monotonic() - self._last_line < _SECONDS_BETWEEN_LINES:
            return
        self._last_line, total = time.monotonic(), sum(self._group_sizes)
        finished = {int(path.stem) for path in self.folder.glob("*.count")} - {group}
        done = position + sum(self._group_sizes[each] for each in finished)
        with suppress(OSError):  # `2>&1 | head` must not end a run.
            print(
                f"Tokenising: {done / max(1, total):.0%} of {total / 1e6:,.0f} MB",
                file=sys.stderr,
                flush=True,
            )
