"""Parquet, Arrow and JSON Lines give the tokens of the same documents as text files, or a message."""

import gzip
import json

import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from longstride.train.data.base import Expectations
from longstride.train.data.catalog import load_data
from longstride.train.recipe.keys import DataTable
from longstride.train.support.errors import TrainingError
from tests.train.helpers import load
from tests.train.language_models import all_tokens, prose, tokenizer

DOCUMENTS = [*(prose(20, seed) for seed in range(10)), "", "café \u2028 😀", "2024", prose(700)]


def causal(path, **options):
    return load("text", path, objective="causal", sequence_length=4, **options)


def json_lines(documents, column="text"):
    # The other columns change their types from row to row, as metadata does.
    rows = ({"meta": [n, "x", None][n % 3], column: text} for n, text in enumerate(documents))
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def table(documents, kind=None):
    return pa.table({"id": range(len(documents)), "text": pa.array(documents, kind)})


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def text_of(examples):
    return bytes(all_tokens(examples)).decode().split("\0")[:-1]


WRITERS = {
    "a.jsonl": lambda path: path.write_bytes(json_lines(DOCUMENTS)),
    "windows.JSONL": lambda path: path.write_bytes(
        b"".join(
            b"\xef\xbb\xbf" + json_lines([each]).replace(b"\n", b"\r\n\r\n") for each in DOCUMENTS
        ).strip()
    ),
    "a.json.gz": lambda path: path.write_bytes(
        b"".join(gzip.compress(json_lines([each])) for each in DOCUMENTS)
    ),
    "a.jsonl.zst": lambda path: path.write_bytes(b"".join(zstd(json_lines([each])) for each in DOCUMENTS)),
    "a.parquet": lambda path: parquet.write_table(table(DOCUMENTS), path, row_group_size=3),
    "binary.parquet": lambda path: parquet.write_table(table(DOCUMENTS, pa.binary()), path),
    "categories.parquet": lambda path: parquet.write_table(
        table(DOCUMENTS, pa.dictionary("int8", "str")), path
    ),
    "a.arrow": lambda path: feather.write_feather(table(DOCUMENTS, pa.large_string()), path, chunksize=5),
}


@pytest.mark.minimums
def test_every_format_gives_the_tokenizers_own_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr("longstride.train.data.text.pieces._PIECE_SIZE", 500)
    monkeypatch.setattr("longstride.train.data.text.documents._LONG", 2000)
    monkeypatch.setattr("longstride.train.data.text.tokenizer._STRETCH", 1100)
    own = tokenizer(tmp_path / "tokenizer", start="<s>")
    expected = [token for each in DOCUMENTS for token in [*own(each)["input_ids"], own.eos_token_id]]
    # A tokenizer that was last used to truncate is saved with that setting.
    own(DOCUMENTS, truncation=True, max_length=5)
    own.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "texts").mkdir()
    for number, document in enumerate(DOCUMENTS):
        (tmp_path / "texts" / f"{number}.txt").write_text(document, encoding="utf-8")
    for name, write in WRITERS.items():
        write(tmp_path / name)
    for name in ("texts", *WRITERS):
        assert all_tokens(causal(tmp_path / name, tokenizer=str(tmp_path / "tokenizer")).train) == expected, (
            name
        )


def test_the_folders_of_the_datasets_library_give_its_splits(tmp_path):
    import datasets

    splits = {"train": DOCUMENTS, "validation": ["held out"], "test": ["not scored"]}
    made = datasets.DatasetDict(
        {name: datasets.Dataset.from_dict({"text": each}) for name, each in splits.items()}
    )
    made.save_to_disk(tmp_path / "saved", num_shards={"train": 12, "validation": 1, "test": 1})
    for name, split in made.items():
        split.to_parquet(tmp_path / "hub" / "data" / f"{name}-00000-of-00001.parquet")
    (tmp_path / "hub" / "README.md").write_text("A card.")
    downloaded = datasets.load_dataset(str(tmp_path / "hub" / "data"), cache_dir=tmp_path / "downloaded")
    # Each of these leaves a file of other documents beside the data.
    for each in (downloaded, datasets.load_from_disk(tmp_path / "saved")):
        each.map(lambda row: {"text": row["text"].upper()})
    for folder in ("saved", "hub", "downloaded"):
        data = causal(tmp_path / folder)
        assert (text_of(data.train), text_of(data.test)) == (DOCUMENTS, ["held out"]), folder


def parquet_of(documents, kind=None):
    parquet.write_table(table(documents, kind), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", json_lines("ab", "body"), r"Line 1 of .*a\.jsonl has no column 'text'.*'meta', 'body'"),
        ("a.json", json_lines("ab", "body"), r"Line 1 of .*a\.json has no column 'text'"),
        ("a.jsonl", json_lines("ab") + b'\n{"text": "cut', r"Line 4 of .*a\.jsonl is not JSON"),
        ("a.jsonl", json_lines(["a", None]), r"Line 2 of .* has null in the column 'text'"),
        ("a.jsonl", json_lines([["a"]]), r"Line 1 of .* has \['a'\] in the column"),
        ("a.jsonl", json_lines("a") + b'{"text": "\\ud83d"}', r"Line 2 of .* not valid Unicode"),
        ("a.jsonl", json_lines("a") + b'{"text": "caf\xe9"}', r"Line 2 of .* set data\.encoding"),
        ("a.json", json.dumps([{"text": "a"}]).encode(), r"Line 1 of .* not a JSON object"),
        ("a.jsonl", gzip.compress(json_lines("a")), r"a\.jsonl is a gzip file"),
        (
            "a.jsonl.gz",
            gzip.compress(json_lines(DOCUMENTS))[:-30],
            r"Cannot read .*a\.jsonl\.gz.*[Tt]runcated",
        ),
        ("a.jsonl.zst", zstd(json_lines(DOCUMENTS))[:-30], r"Cannot read .*a\.jsonl\.zst.*[Tt]runcated"),
        ("a.parquet", parquet_of(["a"] * 300 + [None]), r"Row 301 of .*a\.parquet has null"),
        ("a.parquet", parquet_of([b"a", b"\xff"]), r"Row 2 of .* not valid Unicode"),
        ("a.parquet", parquet_of(DOCUMENTS)[:-30], r"Cannot read .*a\.parquet as Parquet"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.arrow", b"not Arrow at all", r"Cannot read .*a\.arrow as Arrow"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_or_row_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TrainingError, match=message):
        causal(tmp_path)


def test_the_column_is_chosen_by_its_name_even_if_that_is_a_number(tmp_path):
    parquet.write_table(pa.table({"0": ["first column"], "none": ["second column"]}), tmp_path / "a.parquet")
    assert text_of(causal(tmp_path, column="0").train) == text_of(causal(tmp_path, column=0).train)
    assert text_of(causal(tmp_path, column="none").train) == ["second column"]
    with pytest.raises(TrainingError, match=r"a\.parquet has no column 'text'\. Its columns are '0', 'none'"):
        causal(tmp_path)


def test_files_that_describe_the_documents_are_skipped_and_copies_are_refused(tmp_path):
    (tmp_path / "book.txt").write_text(book := prose(50))
    (tmp_path / "metadata.jsonl").write_bytes(json_lines(["book.txt"], "file"))
    assert text_of(causal(tmp_path).train) == [book]
    (tmp_path / "metadata.jsonl").write_bytes(json_lines(DOCUMENTS, "content"))
    with pytest.raises(TrainingError, match="has no column 'text'"):
        causal(tmp_path)
    (tmp_path / "metadata.jsonl").unlink()
    (tmp_path / "README.txt").write_text("About the data.")
    (tmp_path / "settings.json").write_text('{\n "rows": 14\n}')
    (tmp_path / "web.jsonl").write_bytes(json_lines(DOCUMENTS))
    assert text_of(causal(tmp_path).train) == [book, *DOCUMENTS]
    (tmp_path / "web.jsonl.gz").write_bytes(gzip.compress(json_lines(DOCUMENTS)))
    with pytest.raises(TrainingError, match=r"web\.jsonl and web\.jsonl\.gz seem to hold the same documents"):
        causal(tmp_path)


def test_shards_are_ordered_by_number_unless_the_run_began_under_the_release(tmp_path):
    for name in ("shard_2", "shard_10", "shard_1"):
        (tmp_path / f"{name}.txt").write_text(name)
    (tmp_path / "shard_3.jsonl").write_bytes(json_lines(["shard_3"]))
    assert text_of(causal(tmp_path).train) == ["shard_1", "shard_2", "shard_3", "shard_10"]
    released = Expectations()
    released.saved_text = {"objective": "causal"}
    data = load_data(
        DataTable(name="text", path=str(tmp_path), objective="causal", sequence_length=4), released
    )
    assert text_of(data.train) == ["shard_1", "shard_10", "shard_2"]
    assert data.text.reads_files_as_released
