"""The tokenizers that a recipe can name: bytes, a WordPiece `vocab.txt`, or any of transformers'."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import add
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from longstride.train.support import plugins
from longstride.train.support.errors import TrainingError, describe

BYTES = "bytes"
# Text is tokenised this many characters at a time.
_STRETCH = 1 << 16
# Neighbouring stretches have this many characters in common.
_OVERLAP = 1024
# The tokenizer gets this many stretches in one call, so that all the cores have work.
_STRETCHES_AT_ONCE = 64
# Stretches are joined only where they give at least this many equal tokens in a row.
_AGREEING_TOKENS = 8


@dataclass(frozen=True)
class Tokenizer:
    """A tokenizer, under the name that the recipe or the model gives it."""

    name: str
    loaded: Any
    """transformers' tokenizer, or None for the bytes of UTF-8."""
    size: int
    rules: str = field(repr=False)
    """A description, which two tokenizers share only if they give the same tokens."""

    @classmethod
    def named(cls, name: str) -> "Tokenizer":
        if name.lower() == BYTES:
            return cls(BYTES, None, 256, BYTES)
        transformers = plugins.require("transformers", f"The tokenizer {name}")
        try:
            if is_word_list := name.lower().endswith(".txt"):
                loaded = _from_vocab_txt(transformers, Path(name).expanduser())
            else:
                loaded = transformers.AutoTokenizer.from_pretrained(os.path.expanduser(name))
            vocabulary = loaded.get_vocab()
            # From a model's folder with no tokenizer in it, transformers makes a tokenizer that knows no words.
            if len(vocabulary.keys() - loaded.all_special_tokens) < 2 and not is_word_list:
                raise ValueError("it has no tokenizer's files")
        except (OSError, ValueError, TypeError, KeyError, ImportError) as error:
            raise TrainingError(f"Cannot load the tokenizer {name!r}: {describe(error)}") from None
        if hasattr(loaded, "backend_tokenizer"):
            rules = str(loaded.backend_tokenizer.to_str())
        else:
            rules = name + repr((loaded.init_kwargs, sorted(vocabulary.items())))
        return cls(name, loaded, max(vocabulary.values()) + 1, rules)

    @cached_property
    def start_of_document(self) -> list[int]:
        """The tokens that the tokenizer itself puts before a text. GPT-2's puts none."""
        if self.loaded is None:
            return []
        word = next(token for token in ("a", *self.loaded.get_vocab()) if len(self._encode(token)))
        plain, framed = self._encode(word).tolist(), self.loaded(word, verbose=False)["input_ids"]
        return next((framed[:at] for at in range(len(framed)) if framed[at : at + len(plain)] == plain), [])

    @property
    def end_of_document(self) -> int | None:
        """The token that follows each document. For bytes it is 0, which does not occur in text."""
        return 0 if self.loaded is None else self.first_token("eos", "sep")

    def first_token(self, *roles: str) -> int | None:
        """Given roles such as "eos" and "sep", return the token of the first role that the tokenizer has."""
        tokens = (getattr(self.loaded, f"{role}_token_id", None) for role in roles)
        return next((token for token in tokens if token is not None), None)

    @cached_property
    def words(self) -> dict[str, int]:
        """The vocabulary, without the special tokens and others that were added to it."""
        if self.loaded is None:
            return {}
        added = {*self.loaded.get_added_vocab(), *self.loaded.all_special_tokens}
        # A blank line of a vocab.txt is no word.
        vocabulary = self.loaded.get_vocab()
        return {token: number for token, number in vocabulary.items() if token and token not in added}

    @cached_property
    def vocabulary_digest(self) -> str:
        """A digest that two tokenizers share if their tokens mean the same to a model."""
        return hashlib.sha256(ascii(sorted(self.words.items())).encode()).hexdigest()

    def encode_whole(self, file: TextIO) -> Iterator[np.ndarray]:
        """Yield the tokens of a file's whole text, without holding all of that text.

        No place is safe to cut for every tokenizer: some add a space before a text, and some merge across spaces
        and line breaks. So each stretch of text starts with the end of the stretch before it, and their tokens
        are joined inside that overlap, where both stretches give the same tokens. If they agree nowhere, as in a
        long run of one character, they are tokenised as one stretch.
        """
        if self.loaded is None:
            while text := file.read(_STRETCH):
                yield np.frombuffer(text.encode(), np.uint8)
            return
        # `tokens` are the tokens of the first `encoded` characters of `text`.
        text, tokens, encoded, yielded = "", np.empty(0, np.int64), 0, 0
        for overlap, more, of_overlap, following in self._stretches(file):
            # Waiting until the text has doubled keeps the total work linear.
            if len(text) >= 2 * encoded > 0:
                tokens, encoded = self._encode(text), len(text)
            joint = (0, 0) if not text else None
            if text and encoded == len(text):
                joint = _joint(tokens[yielded:], of_overlap, following)
            if joint is None:
                text += more
            else:
                yield self._checked(tokens[yielded : yielded + joint[0]])
                text, tokens, yielded = overlap + more, following, joint[1]
                encoded = len(text)
        yield self._checked((tokens if encoded == len(text) else self._encode(text))[yielded:])

    def encode_each(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Tokenise short texts, on all the cores."""
        if self.loaded is None:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        return list(map(self._checked, self._encode_all(texts)))

    def _stretches(self, file: TextIO) -> Iterator[tuple[str, str, np.ndarray, np.ndarray]]:
        """Yield each stretch's overlap and its new text, then the tokens of the overlap and of both together."""
        last = ""
        while texts := [text for _ in range(_STRETCHES_AT_ONCE) if (text := file.read(_STRETCH))]:
            overlaps, last = [text[-_OVERLAP:] for text in (last, *texts[:-1])], texts[-1]
            tokens = self._encode_all([*overlaps, *map(add, overlaps, texts)])
            yield from zip(overlaps, texts, tokens[: len(texts)], tokens[len(texts) :], strict=True)

    def _encode(self, text: str) -> np.ndarray:
        return np.array(self.loaded(text, add_special_tokens=False, verbose=False)["input_ids"], np.int64)

    def _encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The same as `_encode` on each text. The tokenizer's back end is faster if it need not track offsets."""
        encode = getattr(getattr(self.loaded, "backend_tokenizer", None), "encode_batch_fast", None)
        if encode is None:
            return list(map(self._encode, texts))
        self._encode("")  # This turns off any padding and truncation that the back end was saved with.
        return [np.array(each.ids, np.int64) for each in encode(texts, add_special_tokens=False)]

    def _checked(self, tokens: np.ndarray) -> np.ndarray:
        """A pretrained model may lack a few tokens that were added to its tokenizer. `size` is then the model's."""
        if len(tokens) and (largest := int(tokens.max())) >= self.size:
            raise TrainingError(
                f"The text has {self.loaded.convert_ids_to_tokens(largest)!r}, which is the token {largest:,}, but "
                f"the model has a vocabulary of {self.size:,}. Remove it from the text."
            )
        return tokens


def _joint(before: np.ndarray, overlap: np.ndarray, after: np.ndarray) -> tuple[int, int] | None:
    """Find the same place in the tokens of two stretches of text, given the tokens of their overlap alone.

    The overlap ends where the first stretch ends, and starts where the second starts.
    """
    first, last = len(overlap) - _equal_start(before[::-1], overlap[::-1]), _equal_start(overlap, after)
    # In a run of one token, a Unigram model may put the leftover characters anywhere.
    if last - first < _AGREEING_TOKENS or len(np.unique(overlap[first:last][1:-1])) < 2:
        return None
    middle = (first + last) // 2
    return len(before) - len(overlap) + middle, middle


def _equal_start(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def _from_vocab_txt(transformers: Any, path: Path) -> Any:
    lines = path.read_text("utf-8-sig").removesuffix("\n").split("\n")
    tokens = [line.rstrip(" \t") for line in lines]
    if missing := {"[CLS]", "[SEP]", "[MASK]", "[UNK]"} - set(tokens):
        raise ValueError(f"it lacks {', '.join(sorted(missing))}")
    is_cased = any(
        len(token) > 1 and token.isascii() and token.isalpha() and token.istitle() for token in tokens
    )
    numbered = {token: index for index, token in enumerate(tokens)}
    return transformers.BertTokenizer(vocab=numbered, do_lower_case=not is_cased)
