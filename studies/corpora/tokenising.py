"""Tokenise a corpus of 200 MB and a corpus of 2 GB. Print the rows of `docs/benchmarks.md`.

    python studies/corpora/tokenising.py

It downloads GPT-2's tokenizer, and needs 5 GB of temporary disk. Each size has a new process and an empty cache.
"""

import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from longstride.bench.tokenising import CHARACTERS_IN_A_ROW, TOKENIZER, write_corpus
from longstride.train.data.text.cache import tokenised
from longstride.train.data.text.documents import Encoder
from longstride.train.data.text.tokenizer import Tokenizer


def measure(path):
    encoder = Encoder(Tokenizer.named(TOKENIZER), False, "utf-8", "text")
    start = time.perf_counter()
    tokens = tokenised([path], encoder, path.with_name("cache")).length
    return tokens, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    for megabytes in (200, 2000):
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            write_corpus(path := Path(folder, "corpus.parquet"), megabytes * 10**6 // CHARACTERS_IN_A_ROW)
            tokens, seconds, mib = pool.submit(measure, path).result()
        print(f"| {megabytes:,} MB | {tokens:,} | {seconds:.0f} s | {mib:,.0f} MiB |", flush=True)
