"""Time the tokenising of a corpus against `datasets.map`, and at two sizes. Print the rows of `docs/benchmarks.md`.

    python studies/corpora/tokenising.py runs/tokenising [speed] [scale]

It downloads GPT-2's tokenizer, and needs 5 GB of disk. Each measurement has a new process and an empty cache.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
import sysconfig
import time
from itertools import cycle
from pathlib import Path
from statistics import median

TOKENIZER, CHARACTERS_IN_A_ROW = "openai-community/gpt2", 4000
SPEED_MEGABYTES, ROUNDS = 40, 3
CONTENDERS = ("longstride", "datasets.map", "datasets.map, a process for each core")


def corpus_of(megabytes, folder):
    """One Parquet file, whose rows are stretches of Python's source, repeated to this size."""
    import pyarrow as pa
    from pyarrow import parquet

    if not (path := folder / f"{megabytes}.parquet").exists():
        text = "".join(
            each.read_text("utf-8") for each in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        )
        rows = cycle(text[at : at + CHARACTERS_IN_A_ROW] for at in range(0, len(text), CHARACTERS_IN_A_ROW))
        with parquet.ParquetWriter(path, pa.schema({"text": pa.string()}), use_dictionary=False) as writer:
            for _ in range(megabytes * 10**6 // (1000 * CHARACTERS_IN_A_ROW)):
                writer.write_table(pa.table({"text": [next(rows) for _ in range(1000)]}))
    return path


def measure(contender, path, cache):
    """Neither the imports nor the loading of the tokenizer is timed. Nor is `datasets`' conversion to Arrow."""
    from longstride.train.data.text.cache import tokenised
    from longstride.train.data.text.documents import Encoder
    from longstride.train.data.text.tokenizer import Tokenizer

    tokenizer = Tokenizer.named(TOKENIZER)
    if contender == "longstride":
        start = time.perf_counter()
        tokens = tokenised([path], Encoder(tokenizer, False, "utf-8", "text"), cache).length
        seconds = time.perf_counter() - start
    else:
        import datasets

        rows, loaded = datasets.Dataset.from_parquet(str(path), cache_dir=str(cache)), tokenizer.loaded
        start = time.perf_counter()
        mapped = rows.map(
            lambda batch: loaded(
                batch["text"], add_special_tokens=False, return_attention_mask=False, verbose=False
            ),
            batched=True,
            remove_columns=["text"],
            num_proc=None if contender == "datasets.map" else len(os.sched_getaffinity(0)),
        )
        seconds = time.perf_counter() - start
        tokens = sum(len(chunk.flatten()) for chunk in mapped.data["input_ids"].chunks)
    return {
        "seconds": seconds,
        "tokens": tokens,
        "mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


def in_new_process(contender, megabytes, folder):
    command = sys.executable, __file__, "--measure", contender, corpus_of(megabytes, folder), folder / "cache"
    try:
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    finally:
        shutil.rmtree(folder / "cache", ignore_errors=True)


def speed(folder):
    rounds = [[in_new_process(name, SPEED_MEGABYTES, folder) for name in CONTENDERS] for _ in range(ROUNDS)]
    assert len({each["tokens"] for results in rounds for each in results}) == 1
    for number, name in enumerate(CONTENDERS):
        rate = median(results[number]["tokens"] / results[number]["seconds"] for results in rounds)
        ratios = [results[0]["seconds"] / results[number]["seconds"] for results in rounds]
        print(
            f"| {name} | {rate:,.0f} | {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |",
            flush=True,
        )


def scale(folder):
    for megabytes in (200, 2000):
        found = in_new_process("longstride", megabytes, folder)
        print(
            f"| {megabytes:,} MB | {found['tokens']:,} | {found['seconds']:.1f} s | {found['mib']:,.0f} MiB |",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1] == "--measure":
        print(json.dumps(measure(sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]))))
    else:
        (out := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
        for part in sys.argv[2:] or ("speed", "scale"):
            {"speed": speed, "scale": scale}[part](out)
