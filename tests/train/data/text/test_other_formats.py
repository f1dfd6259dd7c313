"""Files in other formats are refused, and text that resembles them is not."""

import gzip
import json

import pytest

from longstride.train.support.errors import TrainingError
from tests.train.helpers import load
from tests.train.language_models import all_tokens, prose


def causal(path, **options):
    return load("text", path, objective="causal", sequence_length=4, **options)


RECORDS = [{"text": prose(30, seed)} for seed in range(9)]
JSON_LINES = "".join(f"{json.dumps(record)}\n" for record in RECORDS).encode()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", JSON_LINES, "JSON Lines"),
        ("a.bin", b"\xef\xbb\xbf" + JSON_LINES, "JSON Lines"),
        ("a", json.dumps(RECORDS, indent=2).encode(), "JSON"),
        ("a.txt", json.dumps({"text": prose(30_000)}).encode(), "JSON"),
        ("a.CSV", b"id,text\n" + b"1,cat\n" * 99, "a table"),
        ("a.txt.gz", gzip.compress(JSON_LINES), "compressed"),
        ("a.txt", gzip.compress(JSON_LINES), "gzip"),
        ("a.bin", b"PAR1\x15\x04" + bytes(range(200)), "Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_is_read_neither_as_text_nor_as_tokens(tmp_path, name, content, message):
    (path := tmp_path / name).write_bytes(content)
    for read in (
        lambda: causal(path),
        lambda: load("text", path, objective="masked", sequence_length=4),
        lambda: load("tokens", path, vocab_size=50_257, sequence_length=4),
    ):
        with pytest.raises(TrainingError, match=message):
            read()


def test_a_readme_beside_a_table_is_not_the_corpus(tmp_path):
    (tmp_path / "README.txt").write_text(prose(99))
    (tmp_path / "train.csv").write_text("id,text\n1,cat\n")
    with pytest.raises(TrainingError, match=r"train\.csv is a table"):
        causal(tmp_path)


@pytest.mark.parametrize(
    "start", ["[1] A note.\n[2]", '{"a": 1} is JSON.', '["Well," she said,', "{{Infobox}}"]
)
def test_prose_that_starts_with_a_bracket_is_text(tmp_path, start):
    (path := tmp_path / "a.txt").write_text(text := f"{start} {prose(9)}")
    assert bytes(all_tokens(causal(path).train)) == f"{text}\0".encode()
