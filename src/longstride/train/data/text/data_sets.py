"""The data sets of language models: `tokens`, `text` and `python-source`."""

import codecs
import sysconfig
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from longstride.train.data.base import Data, Expectations
from longstride.train.data.download import DEFAULT_FOLDER
from longstride.train.data.text import rows
from longstride.train.data.text.cache import tokenised
from longstride.train.data.text.corpus import Corpus, find_text, find_tokens
from longstride.train.data.text.documents import Encoder
from longstride.train.data.text.formats import TokenFile, open_tokens
from longstride.train.data.text.masked import MASKED_BYTES, Vocabulary, with_masking
from longstride.train.data.text.splits import Cutter, Source
from longstride.train.data.text.tokenizer import BYTES, Tokenizer
from longstride.train.recipe.durations import count_tokens
from longstride.train.recipe.options import arguments_for
from longstride.train.recipe.values import Count, Folded, Integer, Real, Verbatim
from longstride.train.support.errors import TrainingError

# llm.c, and the speedruns that follow it, score this many tokens.
_EVAL_TOKENS = 10 * 2**20
_CACHE = DEFAULT_FOLDER / "tokens"
# This is UTF-8, with or without a byte-order mark.
_UTF8 = "utf-8-sig"
# Tests, other people's packages and generated tables.
_NOT_SOURCE = {"test", "tests", "idle_test", "site-packages", "dist-packages", "encodings", "pydoc_data"}
_ABOUT_THE_BUILD = ("_sysconfigdata", "config-")
_SOURCE_FILES_TO_ONE_HELD_OUT = 20


def _text_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError('must be the name of an encoding, such as "utf-8" or "cp1252"') from None
    name = codecs.lookup(name).name
    return _UTF8 if name == "utf-8" else name


Tokens = Annotated[Count, BeforeValidator(lambda value: round(count_tokens(value) or 0) or value)]
TokenizerName = Annotated[str, AfterValidator(lambda name: None if name.strip().lower() == "auto" else name)]
Encoding = Annotated[str, AfterValidator(_text_encoding)]
Dtype = Annotated[Literal["uint8", "uint16", "uint32", "int32", "int64"], Folded]
Weight = Annotated[Real, Field(ge=0)]
SourceTables = Annotated[dict[str, dict[str, object]], Field(min_length=1)]


def tokens(
    model_expects: Expectations,
    vocab_size: Count,
    path: Path | None = None,
    sources: SourceTables | None = None,
    sequence_length: Count = 1024,
    dtype: Dtype | None = None,
    eval_tokens: Tokens = _EVAL_TOKENS,
    mask_documents: bool = False,
    end_token: Annotated[Integer, Field(ge=0)] | None = None,
) -> Data:
    """The token files under `path`, or under the paths of `sources`."""

    def source(path: Verbatim, weight: Weight = 1, dtype: Dtype | None = dtype) -> Source:
        corpus = find_tokens(Path(path).expanduser(), as_released=model_expects.reads_files_as_released)
        return Source(corpus, lambda paths: [open_tokens(each, vocab_size, dtype) for each in paths], weight)

    if mask_documents and (end_token is None or end_token >= vocab_size):
        raise TrainingError(
            "data.mask_documents needs data.end_token, because token files do not say which token lies between their "
            "documents. It must be less than data.vocab_size. GPT-2's is 50256."
        )
    found = {name: source(**each) for name, each in _options_of_sources(source, path, sources).items()}
    model_expects.check_token_files(vocab_size)
    cutter = Cutter(vocab_size, sequence_length, eval_tokens, end_token if mask_documents else None)
    return cutter.data_of(found, model_expects)


def text(
    model_expects: Expectations,
    path: Path | None = None,
    sources: SourceTables | None = None,
    objective: Annotated[Literal["auto", "masked", "causal"], Folded] = "auto",
    sequence_length: Annotated[Count, Field(ge=3)] = 512,
    tokenizer: TokenizerName | None = None,
    mask_rate: Annotated[Real, Field(gt=0, le=1)] | None = None,
    eval_tokens: Tokens | None = None,
    cache: Path | None = None,
    encoding: Encoding = _UTF8,
    column: Verbatim = "text",
    mask_documents: bool = False,
) -> Data:
    """The documents under `path`, or under the paths of `sources`."""

    def source(
        path: Verbatim, weight: Weight = 1, encoding: Encoding = encoding, column: Verbatim = column
    ) -> Source:
        has_documents = partial(rows.has_column, column=column, encoding=encoding)
        as_released = model_expects.reads_files_as_released
        corpus = find_text(Path(path).expanduser(), has_documents, as_released=as_released)
        # The tokenizer and the objective are chosen below, once every source has been found.
        return Source(
            corpus, lambda paths: _read(paths, Encoder(chosen, is_causal, encoding, column), cache), weight
        )

    found = {name: source(**each) for name, each in _options_of_sources(source, path, sources).items()}
    word_lists = path.glob("[Vv][Oo][Cc][Aa][Bb].[Tt][Xx][Tt]") if path else ()
    chosen = model_expects.tokenizer(tokenizer, str(max(word_lists, default=BYTES)), sequence_length)
    name, whose = str(objective), ""
    if objective == "auto":
        name = model_expects.objective(chosen, sequence_length, mask_rate is not None)
        whose = ", which is the model's own"
    is_causal = name == "causal"
    unused = (
        {"mask_rate": mask_rate}
        if is_causal
        else {"eval_tokens": eval_tokens, "mask_documents": mask_documents}
    )
    for key in filter(unused.get, unused):
        problem = f'data.{key} has no effect with data.objective = "{name}"{whose}.'
        raise TrainingError(f"""{problem} Set it to {"false" if key == "mask_documents" else '"none"'}.""")
    if is_causal:
        limit = eval_tokens or _EVAL_TOKENS
        data = _causal_text(found, chosen, sequence_length, limit, mask_documents, model_expects)
    else:
        vocabulary = Vocabulary.of(chosen)
        # The start and end tokens take two places of each sequence.
        data = Cutter(chosen.size, sequence_length - 2, None, None).data_of(found, model_expects)
        data = with_masking(data, chosen, vocabulary, mask_rate or 0.15)
    return _with_note_on_cache(data, chosen, cache)


def python_source(
    model_expects: Expectations,
    sequence_length: Count = 128,
    tokenizer: TokenizerName | None = None,
    eval_tokens: Tokens = _EVAL_TOKENS,
    cache: Path = _CACHE,
    mask_documents: bool = False,
) -> Data:
    """The source of the running Python's standard library, without its tests. Every twentieth file is held out."""
    root, paths = Path(sysconfig.get_path("stdlib")), []
    for top in sorted(root.iterdir()):
        is_python = top.is_dir() or top.suffix == ".py"
        if is_python and top.name not in _NOT_SOURCE and not top.name.startswith(_ABOUT_THE_BUILD):
            paths += sorted(top.rglob("*.py")) if top.is_dir() else [top]
    paths = [path for path in paths if _NOT_SOURCE.isdisjoint(path.relative_to(root).parts)]
    held_out = paths[::_SOURCE_FILES_TO_ONE_HELD_OUT]
    corpus = Corpus(root, [path for path in paths if path not in held_out], held_out, [])
    chosen = model_expects.tokenizer(tokenizer, BYTES, sequence_length)
    source = Source(corpus, partial(_read, encoder=Encoder(chosen, True, _UTF8, ""), cache=cache), 1)
    data = _causal_text({"": source}, chosen, sequence_length, eval_tokens, mask_documents, model_expects)
    return _with_note_on_cache(data, chosen, cache)


def _options_of_sources(
    function: Callable[..., Source], path: Path | None, sources: SourceTables | None
) -> dict[str, dict[str, Any]]:
    """The checked arguments of `function` for each source. A plain `path` is a single source without a name."""
    if sources is None:
        if path is None:
            raise TrainingError("The key data.path is missing. Add it to the recipe, or give --data.")
        return {"": {"path": str(path)}}
    if path is not None:
        raise TrainingError("Each of data.sources has its own path. Leave out --data and data.path.")
    if "" in sources:
        raise TrainingError("Each of data.sources needs a name.")
    # The order of a table's keys is no part of a recipe.
    return {name: arguments_for(function, f"data.sources.{name}", sources[name]) for name in sorted(sources)}


def _read(paths: list[Path], encoder: Encoder, cache: Path | None) -> list[TokenFile]:
    return [tokenised(paths, encoder, (cache or _CACHE).expanduser())]


def _with_note_on_cache(data: Data, tokenizer: Tokenizer, cache: Path | None) -> Data:
    note = f"The tokenizer is {tokenizer.name}. The tokens are kept in {cache or _CACHE}."
    return replace(data, notes=(*data.notes, note))


def _causal_text(
    sources: dict[str, Source],
    tokenizer: Tokenizer,
    length: int,
    eval_tokens: int,
    mask_documents: bool,
    expects: Expectations,
) -> Data:
    start, end = tokenizer.start_of_document, tokenizer.end_of_document
    if mask_documents and end is None:
        raise TrainingError(
            f"data.mask_documents needs a token that ends each document, and the tokenizer {tokenizer.name} has none."
        )
    data = Cutter(tokenizer.size, length, eval_tokens, end if mask_documents else None).data_of(
        sources, expects
    )
    assert data.text is not None
    special_tokens = {
        "bos_token_id": start[0] if start else tokenizer.first_token("bos"),
        "eos_token_id": end,
        "pad_token_id": tokenizer.first_token("pad"),
    }
    # A model that began with the masked objective on bytes keeps its rows for the three special tokens.
    began_masked = tokenizer.name == BYTES and expects.saved_text.get("vocab_size") == MASKED_BYTES.size
    return replace(
        data,
        vocab_size=MASKED_BYTES.size if began_masked else tokenizer.size,
        preprocessing=data.preprocessing
        | {"tokenizer": tokenizer.name, "start_of_document": start, "end_of_document": end},
        text=replace(data.text, tokenizer=tokenizer, special_tokens=special_tokens),
    )
