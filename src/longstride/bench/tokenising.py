"""The speed of tokenising a Parquet file, against `datasets.map` with the same tokenizer.

Loading the tokenizer is not timed. Nor is the conversion to Arrow with which `datasets` begins.
"""

import os
import shutil
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch

from longstride.bench import targets
from longstride.bench.session import Row, Session
from longstride.bench.timing import Runner, interleave
from longstride.train.data.text.cache import tokenised
from longstride.train.data.text.documents import Encoder
from longstride.train.data.text.tokenizer import Tokenizer

TOKENIZER, ROWS = "openai-community/gpt2", 5000
CHARACTERS_IN_A_ROW, _ROWS_IN_A_GROUP = 4000, 1000


def write_corpus(path: Path, count: int) -> None:
    """Write a Parquet file of `count` rows. They are stretches of Python's source, which is repeated as needed."""
    import pyarrow
    from pyarrow import parquet

    text = "".join(
        each.read_text("utf-8") for each in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    )
    rows = cycle(text[at : at + CHARACTERS_IN_A_ROW] for at in range(0, len(text), CHARACTERS_IN_A_ROW))
    with parquet.ParquetWriter(
        path, pyarrow.schema({"text": pyarrow.string()}), use_dictionary=False
    ) as writer:
        for first in range(0, count, _ROWS_IN_A_GROUP):
            writer.write_table(
                pyarrow.table({"text": list(islice(rows, min(_ROWS_IN_A_GROUP, count - first)))})
            )


def measure(session: Session) -> Iterator[Row]:
    if not all(map(find_spec, ("datasets", "transformers"))):
        session.notes.add("Left out tokenising: it needs datasets and transformers.")
        return
    import datasets

    datasets.disable_progress_bars()
    tokenizer, counts = Tokenizer.named(TOKENIZER), set[int]()
    encode: Any = partial(
        tokenizer.loaded, add_special_tokens=False, return_attention_mask=False, verbose=False
    )
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(path := Path(folder, "corpus.parquet"), ROWS)
        rows, cache = datasets.Dataset.from_parquet(str(path), cache_dir=folder), Path(folder, "cache")

        def ours() -> None:
            counts.add(tokenised([path], Encoder(tokenizer, False, "utf-8", "text"), cache).length)

        def theirs(processes: int | None) -> None:
            mapped = rows.map(
                lambda batch: encode(batch["text"]),
                batched=True,
                remove_columns=["text"],
                num_proc=processes,
                cache_file_name=str(cache / "mapped.arrow"),
            )
            counts.add(sum(len(chunk.flatten()) for chunk in mapped.data["input_ids"].chunks))

        def prepare() -> None:
            shutil.rmtree(cache, ignore_errors=True)
            # A `map` with processes leaves the tokenizer's threads off, although `os.environ` does not show that.
            os.putenv("TOKENIZERS_PARALLELISM", "true")

        steps: list[Callable[[], None]] = [
            ours,
            partial(theirs, None),
            partial(theirs, torch.get_num_threads()),
        ]
        runners = {
            name: Runner(step, prepare)
            for name, step in zip(targets.names_in(targets.TOKENISING), steps, strict=True)
        }
        timings = interleave(runners, torch.device("cpu"), max(1, session.rounds // 2), fixed=True)
    if len(counts) > 1:
        raise RuntimeError(f"The contenders made different numbers of tokens: {sorted(counts)}.")
    for timing in timings.values():
        timing["tokens_per_s"] = 1e3 * max(counts) / timing["ms"]
    yield from session.rows("tokenising a Parquet file", targets.TOKENISING, timings)
