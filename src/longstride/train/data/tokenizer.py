"""The tokenizers that a recipe can name: bytes, a WordPiece `vocab.txt`, or any of transformers'."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from longstride.train import plugins
from longstride.train.data.corpus import read_in_pieces
from longstride.train.errors import TrainingError


@dataclass(frozen=True)
class Tokenizer:
    """`loaded` is transformers' tokenizer, or None for the bytes of UTF-8."""

    name: str
    loaded: Any
    size: int

    @classmethod
    def named(cls, name: str) -> "Tokenizer":
        if name.lower() == "bytes":
            return cls("bytes", None, 256)
        transformers = plugins.require("transformers", f"The tokenizer {name}")
        try:
            if name.endswith(".txt"):
                loaded = _word_pieces(transformers, Path(name))
            else:
                loaded = transformers.AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError) as error:
            raise TrainingError(f"Cannot load data.tokenizer = {name!r}: {error}") from None
        return cls(name, loaded, max(loaded.get_vocab().values()) + 1)

    def encode(self, text: str) -> np.ndarray:
        if self.loaded is None:
            return np.frombuffer(text.encode(), np.uint8)
        return np.array(self.loaded(text, add_special_tokens=False, verbose=False)["input_ids"], np.int64)

    @property
    def end_of_document(self) -> int | None:
        """Among bytes it is 0, which does not occur in text."""
        if self.loaded is None:
            return 0
        tokens = self.loaded.eos_token_id, self.loaded.sep_token_id
        return next((token for token in tokens if token is not None), None)

    @property
    def rules(self) -> str:
        """Text that is equal for two tokenizers only if they give the same tokens."""
        if hasattr(self.loaded, "backend_tokenizer"):
            return str(self.loaded.backend_tokenizer.to_str())
        return self.name + ("" if self.loaded is None else repr(sorted(self.loaded.get_vocab().items())))


def _word_pieces(transformers: Any, path: Path) -> Any:
    tokens = "".join(read_in_pieces(path)).removesuffix("\n").split("\n")
    if missing := {"[CLS]", "[SEP]", "[MASK]", "[UNK]"} - set(tokens):
        raise ValueError(f"it lacks {', '.join(sorted(missing))}")
    is_cased = any(
        len(token) > 1 and token.isascii() and token.isalpha() and token.istitle() for token in tokens
    )
    numbered = {token: index for index, token in enumerate(tokens)}
    return transformers.BertTokenizer(vocab=numbered, do_lower_case=not is_cased)
