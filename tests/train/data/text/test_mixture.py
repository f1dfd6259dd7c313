"""`data.sources`: each source gets its share, goes through its own epochs, and is scored by its name."""

import json
import math
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from longstride.train.data.text.mixture import deal
from longstride.train.support.errors import TrainingError
from tests.train import files
from tests.train.helpers import assert_same_weights, load, run, table
from tests.train.language_models import prose

GPT = {"name": "gpt", "layers": 1, "width": 16, "heads": 2}


@given(
    st.lists(st.integers(1, 1000), min_size=1, max_size=12),
    st.sampled_from([0, 12_345, 2**50]),
    st.sampled_from([2, 3, 32]),
)
def test_each_source_has_its_share_of_any_100_updates_and_counts_its_own_sequences(
    weights, start, batch_size
):
    sources, turns = deal(list(map(Fraction, weights)), start + np.arange(150 * batch_size))
    for source, weight in enumerate(weights):
        assert (np.diff(turns[sources == source]) == 1).all()
        had = np.concatenate([[0], (sources == source).reshape(150, -1).sum(1).cumsum()])
        assert np.abs((had[100:] - had[:-100]) / (100 * batch_size) - weight / sum(weights)).max() < 0.02


def sources_in(folder):
    """Each token tells its source: the web's are below 200. The code has 5 sequences, and the web has 30."""
    files.nanogpt(folder / "web", np.arange(30 * 4 + 1))
    files.nanogpt(folder / "web", np.arange(9), "val.bin")
    files.nanogpt(folder / "code", 200 + np.arange(5 * 4 + 1))
    files.nanogpt(folder / "code", 200 + np.arange(21), "val.bin")
    files.nanogpt(folder / "wiki", 150 + np.arange(13), "val.bin")
    weights = {"web": 3, "code": 1, "wiki": 0}
    return {name: {"path": str(folder / name), "weight": weight} for name, weight in weights.items()}


def recipe(sources, **data):
    data = {
        "name": "tokens",
        "sources": sources,
        "vocab_size": 256,
        "sequence_length": 4,
        "dtype": "uint16",
    } | data
    return table(data=data, model=GPT, batch_size=8)


def test_a_source_gives_all_its_sequences_before_it_repeats_any_in_an_order_that_never_changes(tmp_path):
    train = load(**recipe(sources_in(tmp_path))["data"]).train
    order = np.concatenate([train.order(0, epoch, len(train))[:] for epoch in range(4)])
    firsts = train.gather(order)[0][:, 0].numpy()
    for own, count in ((firsts[firsts < 200], 30), (firsts[firsts >= 200], 5)):
        epochs = own[: len(own) // count * count].reshape(-1, count)
        assert [len(set(epoch)) for epoch in epochs] == [count] * len(epochs)
        assert len(set(map(tuple, epochs))) > 1
    assert Counter(firsts < 200) == {True: 105, False: 35}
    assert firsts[:6].tolist() == [100, 28, 40, 216, 36, 4]


def test_a_mixture_is_announced_scored_by_name_and_resumed_from_moved_files(tmp_path, capsys):
    keys = recipe(sources_in(tmp_path)) | {"best_metric": "wiki/loss"}
    scores = run(tmp_path / "whole", keys)
    assert "code 25.0% (5.25 epochs), web 75.0% (2.62 epochs)" in capsys.readouterr().out
    assert [scores[f"{name}/examples"] for name in ("web", "code", "wiki")] == [2, 5, 3]
    assert scores["loss"] == pytest.approx(0.75 * scores["web/loss"] + 0.25 * scores["code/loss"])
    assert scores["perplexity"] == pytest.approx(math.exp(scores["loss"]))
    alone = keys | {
        "data": keys["data"] | {"sources": "none", "path": str(tmp_path / "code")},
        "best_metric": None,
    }
    alone |= {"init_weights": str(tmp_path / "whole"), "optimizer": {"name": "sgd", "lr": 0}}
    assert run(tmp_path / "alone", alone)["loss"] == pytest.approx(scores["code/loss"])

    run(tmp_path / "resumed", keys | {"max_steps": 7})
    moved = dict(reversed(sources_in(tmp_path / "moved").items()))
    run(tmp_path / "resumed", keys | recipe(moved))
    assert_same_weights(tmp_path / "whole", tmp_path / "resumed")
    files.nanogpt(tmp_path / "moved" / "wiki", 151 + np.arange(13), "val.bin")
    with pytest.raises(TrainingError, match="belongs to other data"):
        run(tmp_path / "resumed", keys | recipe(moved))
    moved["web"]["weight"] = 2
    with pytest.raises(TrainingError, match=r"data\.sources\.web\.weight was 3 and is now 2"):
        run(tmp_path / "resumed", keys | recipe(moved))


@pytest.mark.parametrize("objective", ["causal", "masked"])
def test_a_validation_split_comes_from_each_source_of_text_and_is_not_trained_on(tmp_path, objective):
    (tmp_path / "2024").write_text(prose(200))
    (tmp_path / "b.jsonl").write_text(json.dumps({"body": prose(100).upper()}))
    sources = {
        "a": {"path": str(tmp_path / "2024")},
        "b": {"path": str(tmp_path / "b.jsonl"), "column": "body"},
    }
    options = {"sources": sources, "objective": objective, "sequence_length": 32}
    whole, data = (
        load("text", **options, **more) for more in ({}, {"validation": "20%", "refill_held_out": True})
    )

    def rows(examples, indices):
        sequences = getattr(examples, "windows", examples)
        return {bytes(each) for each in sequences.gather(np.array(indices))[0].tolist()}

    mixture = getattr(data.train, "windows", data.train)
    order = np.concatenate([mixture.order(0, epoch, len(mixture))[:] for epoch in range(3)])
    held_out = {name: rows(each, range(len(each))) for name, each in data.test_sets.items()}
    assert len(data.train) == len(whole.train)
    assert [all(map(bytes.isupper, each)) for each in held_out.values()] == [False, True]
    assert (
        rows(data.train, order) == rows(whole.train, range(len(whole.train))) - held_out["a"] - held_out["b"]
    )
    assert len(data.train[int(order[-1])][0]) == 32


@pytest.mark.parametrize(
    ("sources", "more", "message"),
    [
        ({"web": {"path": "web", "wieght": 2}}, {}, r"data\.sources\.web.*'wieght'.*weight"),
        ({"web": {"weight": 2}}, {}, r"data\.sources\.web\.path is missing"),
        ({"web": {"path": "web", "weight": -1}}, {}, r"data\.sources\.web\.weight is -1"),
        ({"web": {"path": "web", "weight": 0}}, {}, "Every weight"),
        ({"wiki": {"path": "wiki"}}, {}, "held out by its name"),
        ({"web": "web"}, {}, r"data\.sources is"),
        ({"web": {"path": "web"}}, {"path": "web"}, "Leave out --data"),
    ],
)
def test_a_faulty_mixture_gets_a_message(tmp_path, monkeypatch, sources, more, message):
    monkeypatch.chdir(tmp_path)
    sources_in(tmp_path)
    with pytest.raises(TrainingError, match=message):
        load(**recipe(sources, **more)["data"])


def test_a_sweep_over_the_weights_must_choose_by_one_source(tmp_path, longstride):
    (tmp_path / "mix.toml").write_text(
        tomli_w.dumps(recipe(sources_in(tmp_path), validation=8) | {"epochs": 2})
    )
    command = "sweep", "mix.toml", "--over", "data.sources.web.weight=1,9", "--out", "out"
    assert "best_metric=NAME/loss" in longstride(*command, status=1)
    assert not (tmp_path / "out").exists()
    longstride(*command, "--set", "best_metric=code/loss")
    rows = json.loads((tmp_path / "out" / "sweep.json").read_text())["rows"]
    assert min(rows, key=lambda row: row["validation_code/loss"])["chosen"]
