"""Folders of text as people have them."""

import pytest

from longstride.train.support.errors import TrainingError
from tests.train.helpers import load
from tests.train.language_models import all_tokens


def text_of(examples):
    return bytes(all_tokens(examples)).decode()


@pytest.mark.parametrize(
    ("trained", "evaluated", "skipped"),
    [
        ("train.txt", "valid.txt", "test.txt README.txt"),
        ("a.txt b.TXT", "Test.txt", "notes.md"),
        ("wiki.train.txt", "wiki.valid.txt", "wiki.test.txt"),
        ("train-00.txt train-01.txt", "dev-00.txt", ""),
        ("Train/a.txt Train/b/c.txt", "valid/a.txt", "test/a.txt LICENSE.txt"),
        ("train/a.txt train/test.txt", "val/a.txt", ""),
        ("de/train.txt en/train.txt", "de/val.txt en/val.txt", ""),
        ("the-turing-test.txt", "val.txt", ".git/a.txt .ipynb_checkpoints/a.txt __MACOSX/a.txt"),
        ("train-0-of-1-2d5a1467fff1081b.txt", "validation-0-of-1-869c898b519ad725.txt", ""),
        ("books_train.txt web_train.txt", "news_test.txt", ""),
        ("corpus_0.txt corpus_1.txt", "corpus_dev.txt", ""),
        ("a.txt", "wikiVal.txt", "testset.txt held-out.txt"),
        ("training_data/train.txt", "training_data/val.txt", ""),
        ("test_corpus/train.txt", "test_corpus/val.txt", ""),
        ("a.txt b.txt the-last-train.txt the-turing-test.txt", "val.txt", ""),
        ("books/a.txt", "val_books/the-last-train.txt", ""),
        (
            " ".join(
                [*(f"{letter}.txt" for letter in "abcdefghijklmnop"), "q-test.txt q.txt val-kilmer.txt"]
            ),
            "val.txt",
            "",
        ),
        ("a.txt", "val.txt", "._a.txt ~$a.txt tokenizer/vocab.txt"),
    ],
)
def test_files_go_to_the_split_that_their_names_say(tmp_path, trained, evaluated, skipped):
    for name in f"{trained} {evaluated} {skipped}".split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{name} ")
    data = load("text", tmp_path, sequence_length=3)
    assert (text_of(data.train).split(), text_of(data.test).split()) == (trained.split(), evaluated.split())
    reported = " ".join(note for note in data.notes if note.startswith("Skipped"))
    assert [name for name in skipped.split() if name.partition("/")[0] not in reported] == []


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("test.txt", b"text", "held out by its name: test.txt"),
        ("a.md", b"text", r"no \.txt, Parquet.*a\.md"),
        ("a.txt", "café".encode("cp1252"), r"a\.txt as utf-8.*set data\.encoding"),
        ("a.txt", "a mark".encode("utf-16"), r'set data\.encoding.*"utf-16"'),
        ("a.txt", "no mark".encode("utf-16-le"), r"full of zero bytes.*data\.encoding"),
    ],
)
def test_text_that_cannot_be_trained_on_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TrainingError, match=message):
        load("text", tmp_path, sequence_length=3)
