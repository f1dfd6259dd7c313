"""Turns the documents of files into tokens. A `.txt` file is one document, and so is each row of a table."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import StringIO
from itertools import chain
from pathlib import Path
from typing import TextIO

import numpy as np

from longstride.train.data.text import other_formats, rows
from longstride.train.data.text.tokenizer import Tokenizer
from longstride.train.support.errors import TrainingError

# A longer document is tokenised in stretches, because a tokenizer needs far more memory than its text takes.
_LONG = 1 << 18

Document = str | Path
"""A row's text, or a text file that has not been read yet."""


@dataclass(frozen=True)
class Encoder:
    """If `is_framed`, each document lies between the tokenizer's start and end tokens."""

    tokenizer: Tokenizer
    is_framed: bool
    encoding: str
    column: str

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(self.tokenizer.size - 1).newbyteorder("<")

    @property
    def settings(self) -> str:
        """All that the tokens of a file depend on."""
        return f"{self.encoding},{self.column!r},{self._frame()},{self.tokenizer.size},{self.tokenizer.rules}"

    def documents_in(self, path: Path, note_position: Callable[[int], object]) -> Iterator[Document]:
        if rows.format_of(path):
            return rows.documents_in(path, self.column, self.encoding, note_position)
        return iter([path])

    def encode(
        self, documents: Sequence[Document], note_position: Callable[[int], object]
    ) -> Iterator[bytes]:
        """Yield the documents' tokens, as the bytes of a token file."""
        texts = [self._text_if_short(each) for each in documents]
        encoded = iter(self.tokenizer.encode_each([text for text in texts if text is not None]))
        start, end = self._frame()
        for document, text in zip(documents, texts, strict=True):
            stretches = self._encode_long(document, note_position) if text is None else [next(encoded)]
            for tokens in chain([start], stretches, [end]):
                yield np.asarray(tokens).astype(self.dtype).tobytes()

    def _frame(self) -> tuple[list[int], list[int]]:
        if not self.is_framed:
            return [], []
        end = self.tokenizer.end_of_document
        return self.tokenizer.start_of_document, [] if end is None else [end]

    def _text_if_short(self, document: Document) -> str | None:
        if isinstance(document, Path):
            with self._opened(document) as file:
                document = file.read(_LONG) if document.stat().st_size < _LONG else None  # type: ignore[assignment]
        return document if isinstance(document, str) and len(document) < _LONG else None

    def _encode_long(
        self, document: Document, note_position: Callable[[int], object]
    ) -> Iterator[np.ndarray]:
        if isinstance(document, str):
            yield from self.tokenizer.encode_whole(StringIO(document, newline=""))
            return
        with self._opened(document) as file:
            for tokens in self.tokenizer.encode_whole(file):
                note_position(file.buffer.tell())
                yield tokens

    @contextmanager
    def _opened(self, path: Path) -> Iterator[TextIO]:
        try:
            with path.open(encoding=self.encoding) as file:
                other_formats.check_is_plain_text(path, file)
                yield file
        except OSError as error:
            raise TrainingError(f"Cannot read {path}: {error.strerror}.") from None
        except UnicodeError as error:
            raise TrainingError(
                f"Cannot read {path} as {self.encoding} text: {error}. If it is text, set data.encoding to its "
                'encoding, such as "cp1252" or "utf-16".'
            ) from None
