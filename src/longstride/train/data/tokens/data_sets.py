"""The data sets of language models: `tokens`, `text` and `python-source`."""

import sysconfig
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from longstride.train.data import files
from longstride.train.data.base import Data
from longstride.train.data.corpus import Corpus, find_corpus
from longstride.train.data.download import DEFAULT_FOLDER
from longstride.train.data.text import masked_text
from longstride.train.data.tokenizer import Tokenizer
from longstride.train.data.tokens.cache import tokenised
from longstride.train.data.tokens.formats import TokenFile, open_tokens
from longstride.train.data.tokens.windows import Stream, Windows
from longstride.train.errors import TrainingError
from longstride.train.recipe.keys import Count, Folded, Real
from longstride.train.recipe.units import count_tokens

Tokens = Annotated[Count, BeforeValidator(lambda value: round(count_tokens(value) or 0) or value)]

# As many as llm.c and the speedruns that follow it score.
_EVAL_TOKENS = 10 * 2**20
_TEST_SHARE = 0.05
_CACHE = DEFAULT_FOLDER / "tokens"
# Tests, other people's packages and generated tables.
_NOT_SOURCE = {"test", "tests", "idle_test", "site-packages", "dist-packages", "encodings", "pydoc_data"}
_SOURCE_FILES_TO_ONE_HELD_OUT = 20


def tokens(
    path: Path,
    vocab_size: Count,
    sequence_length: Count = 1024,
    dtype: Annotated[Literal["uint8", "uint16", "uint32", "int32", "int64"], Folded] | None = None,
    eval_tokens: Tokens = _EVAL_TOKENS,
) -> Data:
    """The `.bin` files under `path`, which may also be one file, or Megatron's prefix of a pair."""
    beside = path.with_suffix(".bin") if path.suffix == ".idx" else Path(f"{path}.bin")
    path = beside if not path.is_dir() and beside.is_file() else path
    corpus = find_corpus(path, ".bin")
    train, held_out = ([open_tokens(each, vocab_size, dtype) for each in paths] for paths in corpus[:2])
    return _next_tokens(path, corpus, train, held_out, vocab_size, sequence_length, eval_tokens)


def text(
    path: Path,
    objective: Annotated[Literal["masked", "causal"], Folded] = "masked",
    sequence_length: Annotated[Count, Field(ge=3)] = 512,
    tokenizer: str | None = None,
    mask_rate: Annotated[Real, Field(gt=0, le=1)] | None = None,
    eval_tokens: Tokens | None = None,
    cache: Path | None = None,
) -> Data:
    """The `.txt` files under `path`."""
    unused = (
        {"eval_tokens": eval_tokens, "cache": cache} if objective == "masked" else {"mask_rate": mask_rate}
    )
    for key, value in unused.items():
        if value is not None:
            raise TrainingError(
                f'data.{key} has no effect with data.objective = "{objective}". Set it to "none".'
            )
    corpus = find_corpus(path)
    if tokenizer is None:
        tokenizer = str(path / "vocab.txt") if (path / "vocab.txt").is_file() else "bytes"
        corpus.notes.append(f"data.tokenizer is not set: using {tokenizer}.")
    loaded = Tokenizer.named(tokenizer)
    if objective == "masked":
        return masked_text(path, corpus, loaded, sequence_length, mask_rate or 0.15)
    return _causal_text(path, corpus, loaded, sequence_length, eval_tokens or _EVAL_TOKENS, cache or _CACHE)


def python_source(
    sequence_length: Count = 128,
    tokenizer: str = "bytes",
    eval_tokens: Tokens = _EVAL_TOKENS,
    cache: Path = _CACHE,
) -> Data:
    """The source of the running Python's standard library, without its tests. Every twentieth file is held out."""
    root, paths = Path(sysconfig.get_path("stdlib")), []
    for top in sorted(root.iterdir()):
        if top.name not in _NOT_SOURCE and not top.name.startswith(("_sysconfigdata", "config-")):
            paths += sorted(top.rglob("*.py")) if top.is_dir() else [top] * (top.suffix == ".py")
    paths = [path for path in paths if _NOT_SOURCE.isdisjoint(path.relative_to(root).parts)]
    held_out = paths[::_SOURCE_FILES_TO_ONE_HELD_OUT]
    corpus = Corpus([path for path in paths if path not in held_out], held_out, [])
    return _causal_text(root, corpus, Tokenizer.named(tokenizer), sequence_length, eval_tokens, cache)


def _causal_text(
    root: Path, corpus: Corpus, tokenizer: Tokenizer, length: int, eval_tokens: int, cache: Path
) -> Data:
    train, held_out = (
        [tokenised(paths, tokenizer, cache.expanduser())] if paths else [] for paths in corpus[:2]
    )
    data = _next_tokens(root, corpus, train, held_out, tokenizer.size, length, eval_tokens)
    details = {"tokenizer": tokenizer.name, "end_of_document": tokenizer.end_of_document}
    notes = (*data.notes, f"The tokens are kept in {cache}.")
    return replace(data, notes=notes, preprocessing=data.preprocessing | details, tokenizer=tokenizer.loaded)


def _next_tokens(
    root: Path,
    corpus: Corpus,
    train_files: list[TokenFile],
    held_out_files: list[TokenFile],
    vocab_size: int,
    length: int,
    eval_tokens: int,
) -> Data:
    def named(paths: list[Path]) -> str:
        return files.listed(paths, root if root.is_dir() else root.parent)

    def windows(paths: list[Path], opened: list[TokenFile], at_least: int) -> Windows:
        stream = Stream(opened, vocab_size)
        if len(stream) <= at_least * length:
            raise TrainingError(
                f"There are {len(stream):,} tokens in {named(paths)} in {root}, and {at_least * length + 1:,} are "
                "needed. Add more, or lower data.sequence_length."
            )
        return Windows(stream, length, 0, (len(stream) - 1) // length, max(1, eval_tokens // length))

    train = windows(corpus.train, train_files, at_least=1 if held_out_files else 2)
    if held_out_files:
        test = windows(corpus.held_out, held_out_files, at_least=1).evaluated()
    else:
        train, test = train.without_last(min(max(1, round(_TEST_SHARE * len(train))), train.most_evaluated))
    found = (
        f"Training on {len(train) * length:,} next tokens of {named(corpus.train)}, and evaluating on "
        f"{len(test) * length:,} of {named(corpus.held_out) or 'its end'}."
    )
    return Data(
        train,
        test,
        unaugmented=train.evaluated(),
        vocab_size=vocab_size,
        notes=(found, *corpus.notes),
        sequence_length=length,
        preprocessing={"objective": "causal", "sequence_length": length},
    )
