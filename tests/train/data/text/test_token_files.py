"""Token files, as the sequences of next-token training."""

import os
import re
import struct
import tracemalloc

import numpy as np
import pytest

from longstride.train.data.batches import Splitter, training_specs
from longstride.train.data.order import Shuffle
from longstride.train.recipe.timeline import Timeline
from longstride.train.support.errors import TrainingError
from tests.train import files
from tests.train.helpers import load
from tests.train.language_models import all_tokens


def targets_of(windows):
    inputs, targets = windows.gather(np.arange(len(windows)))
    assert inputs[:, 1:].equal(targets[:, :-1])
    return targets.flatten().tolist()


def tokens(path, **options):
    return load("tokens", path, **{"vocab_size": 100, "sequence_length": 8} | options)


@pytest.mark.minimums
def test_nanogpts_llmcs_and_megatrons_files_give_the_same_sequences(tmp_path):
    train, held_out = np.arange(1, 68), np.arange(70, 90)
    files.nanogpt(tmp_path / "nanogpt", train)
    files.nanogpt(tmp_path / "nanogpt", held_out, "val.bin")
    (tmp_path / "nanogpt" / "meta.pkl").write_bytes(b"never opened")
    for number, shard in enumerate(np.split(train, [13, 13, 14]), start=1):
        files.llmc(tmp_path / "llmc", shard, f"fineweb_train_{number:06d}.bin")
    files.llmc(tmp_path / "llmc", held_out, "fineweb_val_000000.bin")
    files.megatron(tmp_path / "megatron", np.split(train, [5, 40]), "wiki_train_text_document")
    files.megatron(tmp_path / "megatron", [held_out], "wiki_valid_text_document")
    for name in ("nanogpt", "llmc", "megatron"):
        data = tokens(tmp_path / name)
        assert (targets_of(data.train), targets_of(data.test)) == ([*range(2, 66)], [*range(71, 87)]), name
    for name in ("", ".idx", ".bin"):
        data = tokens(tmp_path / "megatron" / f"wiki_train_text_document{name}")
        assert (targets_of(data.train), targets_of(data.test)) == ([*range(2, 58)], [*range(58, 66)])
    data = tokens(tmp_path / "llmc", validation=3, eval_tokens="16 tokens")
    assert (targets_of(data.train), targets_of(data.test)) == ([*range(2, 42)], [*range(42, 58)])


def test_a_token_above_16_bits_comes_back_or_is_refused(tmp_path):
    large = np.arange(70_000, 70_040)
    bare = files.nanogpt(tmp_path, large, "bare.bin", "<u4")
    for path, options in {
        files.llmc(tmp_path, large, "llama.bin", magic=20240801, version=7): {},
        files.megatron(tmp_path, [large], dtype="<i4"): {},
        bare: {"dtype": "uint32"},
    }.items():
        assert targets_of(tokens(path, vocab_size=128_000, **options).train)[0] == 70_001
    with pytest.raises(TrainingError, match=r"needs more than 16 bits.*data\.dtype"):
        tokens(bare, vocab_size=128_000)
    with pytest.raises(TrainingError, match="seems to have 32 bits"):
        tokens(files.nanogpt(tmp_path, np.arange(99), "small.bin", "<u4"))


@pytest.mark.parametrize(
    ("trained", "evaluated", "skipped"),
    [
        ("train-00000-of-00001-2d5a1467fff1081b", "validation-00000-of-00001-869c898b519ad725", ""),
        ("edu_fineweb_train_1", "fineweb_val_0", "other_test_0"),
        ("corpus_text_document", "valid_text_document", ""),
        ("train/shard_0", "train/shard_val_0", ""),
        ("test_corpus/train", "test_corpus/val", ""),
    ],
)
def test_a_held_out_word_anywhere_in_a_shards_name_holds_it_out(tmp_path, trained, evaluated, skipped):
    for token, name in enumerate(filter(None, (trained, evaluated, skipped)), start=1):
        files.nanogpt((tmp_path / name).parent, [token] * 33, f"{(tmp_path / name).name}.bin")
    data = tokens(tmp_path)
    assert (targets_of(data.train), targets_of(data.test)) == ([1] * 32, [2] * 32)


@pytest.mark.parametrize("vocab_size", [100, 50_257, 128_256])
@pytest.mark.parametrize("written", ["<u2", "<i4", "<i8"])
@pytest.mark.parametrize("stated", [None, "uint16", "uint32", "int64"])
def test_following_the_advice_on_a_files_width_reads_it_rightly(tmp_path, vocab_size, written, stated):
    values = np.random.default_rng(0).integers(min(vocab_size, np.iinfo(written).max), size=801)
    path, options = files.nanogpt(tmp_path, values, dtype=written), {"vocab_size": vocab_size}
    try:
        data = tokens(path, dtype=stated, **options)
    except TrainingError as error:
        advice = re.findall(r'"(u?int\d+)"', str(error))
        is_too_narrow = written == "<u2" and vocab_size > 2**16
        (dtype,) = ["uint16"] if is_too_narrow and not advice else advice
        data = tokens(path, dtype=dtype, **options)
    assert targets_of(data.train) == values[1:761].tolist()


def test_a_negative_token_is_refused(tmp_path):
    path = files.megatron(tmp_path, [[*range(9), -1, *range(30)]], dtype="<i4")
    with pytest.raises(TrainingError, match="has the token -1 at position 9"):
        targets_of(tokens(path).train)


def test_text_is_tokens_only_at_8_bits(tmp_path):
    (path := tmp_path / "train.bin").write_bytes(b"the quick brown fox " * 9)
    with pytest.raises(TrainingError, match="holds text, and not tokens"):
        tokens(path, vocab_size=50_257)
    assert bytes(targets_of(tokens(path, vocab_size=50_257, dtype="uint8").train)).startswith(b"he quick")


def test_a_file_of_20_gb_takes_no_memory_and_its_last_sequence_is_read_right(tmp_path):
    path, count = files.nanogpt(tmp_path, []), 10**10 + 1
    files.nanogpt(tmp_path, range(9), "val.bin")
    with path.open("r+b") as file:
        file.seek(2 * (count - 8))
        file.write(np.arange(1, 9, dtype="<u2").tobytes())
    tracemalloc.start()
    try:
        data = tokens(tmp_path)
        timeline = Timeline(lambda: len(data.train), 512, False, 1, None)
        (spec,) = training_specs(Splitter(0, 1, 512), timeline, 0, range(10**6, 10**6 + 1), Shuffle)
        data.train.gather(spec.indices)
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()
    assert spec.indices.max() > 1.2e9
    assert data.train[len(data.train) - 1][1].tolist() == [*range(1, 9)]
    path.unlink()


def cut(path, count):
    os.truncate(path, path.stat().st_size - count)


def patch(path, offset, raw):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(raw)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("train.bin", lambda path: cut(path, 1), "train.bin is truncated"),
        ("train.bin", lambda path: patch(path, 0, b"\x93NUMPY"), "train.bin has an unknown header.*NumPy"),
        ("train.bin", lambda path: patch(path, 60, b"\xff\0"), "train.bin has the token 255 at position 30"),
        ("train.bin", lambda path: cut(path, 170), "14 tokens in train.bin.*17 are needed"),
        ("shard.bin", lambda path: cut(path, 2), "shard.bin is truncated: it has 1,220 bytes"),
        ("shard.bin", lambda path: cut(path, 1000), "shard.bin is truncated"),
        ("shard.bin", lambda path: patch(path, 4, b"\2"), "unknown header.*20240520 and version 2"),
        ("shard.bin", lambda path: patch(path, 0, struct.pack("<i", 20240326)), "unknown header.*20240326"),
        ("corpus.bin", lambda path: cut(path, 2), "corpus.bin is truncated.*corpus.idx promises 198"),
        ("corpus.idx", lambda path: cut(path, 4), "corpus.idx is truncated"),
        ("corpus.idx", lambda path: patch(path, 17, b"\7"), "corpus.idx has an unknown header.*type 7"),
    ],
)
@pytest.mark.minimums
def test_a_damaged_file_is_named(tmp_path, name, damage, message):
    values = np.arange(99)
    files.nanogpt(tmp_path, values)
    files.llmc(tmp_path, values, "shard.bin")
    files.megatron(tmp_path, [values])
    damage(tmp_path / name)
    with pytest.raises(TrainingError, match=message):
        targets_of(tokens(tmp_path / name).train)


def test_datatroves_own_files_give_its_tokens_in_either_width(tmp_path):
    from datatrove.pipeline.tokens.tokenizer import TokenizedFile

    def write(name, width, **options):
        file = TokenizedFile(str(tmp_path), name, token_size=width, tokenizer_name_or_path="t", **options)
        for document in np.array_split(tokens, 3):
            file.write(document.tolist(), np.ones(len(document), bool))
        file.close()
        return tmp_path / name

    tokens = np.arange(300, 420)
    write("00002_shuffled.ds", 2)
    wide = write("00010_shuffled.ds", 4)
    data = load("tokens", tmp_path, vocab_size=500, sequence_length=4)
    assert all_tokens(data.train) == [*tokens, *tokens]
    assert not any(note.startswith("Skipped") for note in data.notes)
    wide.write_bytes(wide.read_bytes()[:240])
    with pytest.raises(TrainingError, match=r"00010_shuffled\.ds is truncated"):
        load("tokens", tmp_path, vocab_size=500, sequence_length=4)
    with pytest.raises(TrainingError, match=r"masked\.ds\.loss says which tokens"):
        load("tokens", write("masked.ds", 2, save_loss_metadata=True), vocab_size=500, sequence_length=4)


@pytest.mark.parametrize(("vocab_size", "dtype"), [(50_280, np.uint16), (100_278, np.uint32)])
def test_olmos_bare_npy_files_and_numpys_own_give_their_tokens(tmp_path, vocab_size, dtype):
    tokens = np.arange(vocab_size - 90, vocab_size)
    np.memmap(tmp_path / "part-2-00000.npy", dtype, "w+", shape=40)[:] = tokens[:40]
    np.save(tmp_path / "part-10-00000.npy", tokens[40:])
    options = {"vocab_size": vocab_size, "sequence_length": 4}
    assert all_tokens(load("tokens", tmp_path, **options).train) == tokens.tolist()
    np.memmap(tmp_path / "labels.npy", bool, "w+", shape=40)[:] = tokens[:40] % 3 > 0
    with pytest.raises(TrainingError, match=r"labels\.npy holds a mask of labels"):
        load("tokens", tmp_path, **options)
    np.save(tmp_path / "labels.npy", np.ones(40))
    with pytest.raises(TrainingError, match=r"labels\.npy holds float64"):
        load("tokens", tmp_path, **options)


def test_megatrons_cached_indices_are_not_tokens_and_a_multimodal_index_is_refused(tmp_path):
    index = files.megatron(tmp_path, [range(300, 320), range(320, 340)]).with_suffix(".idx")
    np.save(tmp_path / "corpus_train_indexmap_doc_idx.npy", np.arange(2))
    assert all_tokens(load("tokens", tmp_path, vocab_size=500, sequence_length=4).train) == [*range(300, 340)]
    index.write_bytes(index.read_bytes() + bytes([0, 1]))
    with pytest.raises(TrainingError, match="multimodal"):
        load("tokens", tmp_path, vocab_size=500, sequence_length=4)
