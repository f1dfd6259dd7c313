"""Processes share the work of tokenising, and a killed process loses only the piece that it was making."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest

from longstride.train.data.text import documents, pieces
from tests.train.helpers import finish_all, load, start
from tests.train.language_models import all_tokens

HERE = "tests.train.data.text.test_pieces"
DOCUMENTS = [f"document {number}" for number in range(120)]


def read(folder):
    return load("text", folder / "corpus", objective="causal", sequence_length=4, cache=str(folder / "cache"))


def work(folder, name, killed_after):
    """Tokenise slowly, in 30 pieces, and note each document. Start once both processes are ready."""
    encode, pieces._PIECE_SIZE, done = documents.Encoder.encode, 290, []

    def noting(encoder, texts, note_position):
        if len(done) == killed_after:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.05)
        done.append(texts)
        (folder / f"{name}.json").write_text(json.dumps([text for each in done for text in each]))
        return encode(encoder, texts, note_position)

    documents.Encoder.encode = noting
    (folder / f"{name}.ready").touch()
    while name != "killed" and len(list(folder.glob("*.ready"))) < 3:
        time.sleep(0.01)
    read(folder)


@pytest.mark.slow
def test_two_processes_finish_what_a_killed_process_began_and_each_document_is_tokenised_once(tmp_path):
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus" / "a.jsonl").write_text("\n".join(json.dumps({"text": each}) for each in DOCUMENTS))
    assert start("-m", HERE, tmp_path, "killed", 7).wait() == -signal.SIGKILL
    assert not list(tmp_path.glob("cache/*.tokens"))
    finish_all([start("-m", HERE, tmp_path, name, -1) for name in ("first", "second")])
    shares = [json.loads((tmp_path / f"{name}.json").read_text()) for name in ("killed", "first", "second")]
    assert all(shares)
    assert sorted(text for share in shares for text in share) == sorted(DOCUMENTS)
    assert bytes(all_tokens(read(tmp_path).train)).decode() == "".join(f"{each}\0" for each in DOCUMENTS)
    assert not list(tmp_path.glob("cache/*.pieces"))


def test_long_tokenising_shows_how_far_it_has_come(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pieces, "_SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(pieces, "_PIECE_SIZE", 100)
    (tmp_path / "corpus").mkdir()
    for name in "abcd":
        (tmp_path / "corpus" / f"{name}.txt").write_text(name * 200)
    read(tmp_path)
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines()] == ["0%", "25%", "50%", "75%"]


if __name__ == "__main__":
    work(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
