"""A folder of text, cut into sequences and masked as for BERT."""

import codecs
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from longstride.train import plugins
from longstride.train.data.base import Data
from longstride.train.data.folder import held_out_folder
from longstride.train.errors import TrainingError
from longstride.train.recipe import Count, Real

IGNORED = -100
_TEST_SHARE = 0.05


@dataclass(frozen=True)
class Vocabulary:
    size: int
    start: int
    end: int
    mask: int


class MaskedSequences:
    """Full-length sequences, each with the same number of targets.

    With equal counts, the mean over examples is the mean over targets, so the loss of a batch does
    not depend on how it is split.
    """

    def __init__(self, tokens: Tensor, vocabulary: Vocabulary, mask_rate: float, fixed: bool) -> None:
        self.tokens, self.vocabulary, self.fixed = tokens, vocabulary, fixed
        self.masked = max(1, round(mask_rate * tokens.shape[1]))

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(index) if self.fixed else None
        start, end = torch.tensor([self.vocabulary.start]), torch.tensor([self.vocabulary.end])
        inputs = torch.cat([start, self.tokens[index].long(), end])
        chosen = 1 + torch.randperm(len(inputs) - 2, generator=generator)[: self.masked]
        targets = torch.full_like(inputs, IGNORED)
        targets[chosen] = inputs[chosen]
        # Of the chosen tokens 80% are hidden, 10% replaced at random and 10% left as they are.
        draw = torch.rand(self.masked, generator=generator)
        random = torch.randint(self.vocabulary.size, (self.masked,), generator=generator)
        shown = torch.where(draw < 0.9, random, inputs[chosen])
        inputs[chosen] = torch.where(draw < 0.8, self.vocabulary.mask, shown)
        return inputs, targets


def masked_text(
    path: Path,
    sequence_length: Annotated[Count, Field(ge=3)] = 512,
    mask_rate: Annotated[Real, Field(gt=0, le=1)] = 0.15,
    tokenizer: str | None = None,
) -> Data:
    """Every `.txt` file under `path`. The test set is `val/` beside `train/`, or else the last 5%."""
    note = ""
    if tokenizer is None:
        tokenizer = str(path / "vocab.txt") if (path / "vocab.txt").is_file() else "bytes"
        note = f"data.tokenizer is not set: using {tokenizer}."
    encode, vocabulary = _tokenizer(tokenizer)

    test_folder = held_out_folder(path)
    if (path / "train").is_dir() and test_folder is not None:
        train = _sequences(path / "train", encode, sequence_length - 2, at_least=1)
        test = _sequences(test_folder, encode, sequence_length - 2, at_least=1)
    else:
        tokens = _sequences(path, encode, sequence_length - 2, at_least=2)
        held_out = max(1, round(_TEST_SHARE * len(tokens)))
        train, test = tokens[:-held_out], tokens[-held_out:]
    return Data(
        train=MaskedSequences(train, vocabulary, mask_rate, fixed=False),
        test=MaskedSequences(test, vocabulary, mask_rate, fixed=True),
        unaugmented=MaskedSequences(train, vocabulary, mask_rate, fixed=True),
        vocab_size=vocabulary.size,
        note=note,
    )


def _tokenizer(name: str) -> tuple[Callable[[str], Iterable[int]], Vocabulary]:
    if name.lower() == "bytes":
        # transformers pads with token 0, which as a byte does not occur in text.
        return str.encode, Vocabulary(size=259, start=256, end=257, mask=258)
    transformers = plugins.require("transformers", f"The tokenizer {name}")
    try:
        if name.endswith(".txt"):
            tokens = _read_text(Path(name)).removesuffix("\n").split("\n")
            if missing := {"[CLS]", "[SEP]", "[MASK]", "[UNK]"} - set(tokens):
                raise ValueError(f"it lacks {', '.join(sorted(missing))}")
            loaded = transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
        else:
            loaded = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise TrainingError(f"Cannot load data.tokenizer = {name!r}: {error}") from None
    special = loaded.cls_token_id, loaded.sep_token_id, loaded.mask_token_id
    if None in special:
        raise TrainingError(f"data.tokenizer = {name!r} lacks a start, separator or mask token.")

    def encode(text: str) -> list[int]:
        lines = loaded(text.splitlines() or [""], add_special_tokens=False, verbose=False)["input_ids"]
        return [token for line in lines for token in line]

    return encode, Vocabulary(max(loaded.get_vocab().values()) + 1, *special)


def _sequences(folder: Path, encode: Callable[[str], Iterable[int]], length: int, at_least: int) -> Tensor:
    files = [folder] if folder.is_file() else sorted(folder.rglob("*.[tT][xX][tT]"))
    files = [file for file in files if file.name != "vocab.txt" and not file.name.startswith(".")]
    if not files:
        raise TrainingError(f"There are no .txt files in {folder}. Point --data at a folder of text.")
    tokens = np.concatenate([np.fromiter(encode(_read_text(file)), np.int32) for file in files])
    count = len(tokens) // length
    if count < at_least:
        raise TrainingError(
            f"{folder} has {len(tokens):,} tokens, and {at_least * length:,} are needed. "
            "Add text, or lower data.sequence_length."
        )
    return torch.from_numpy(tokens[: count * length]).view(count, length)


def _read_text(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            utf16 = stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        return file.read_text("utf-16" if utf16 else "utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise TrainingError(f"Cannot read {file} as UTF-8 text: {error}.") from None
