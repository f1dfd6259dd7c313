"""The benchmark runs, and its figures are consistent. How large they are is not for a test to say."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers

import longstride as ls
from longstride.bench import cases, models, muon, report, targets, trainer
from longstride.bench.contenders import CONTENDERS
from longstride.train.distributed.cluster import Cluster
from longstride.train.run import prepare

CPU = torch.device("cpu")


def bench(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "longstride", "bench", *arguments], capture_output=True, text=True
    )


def test_the_shapes_are_those_of_the_real_bert():
    with torch.device("meta"):
        real = transformers.BertModel(transformers.BertConfig())
    assert sorted(models.SHAPES["bert-base"]()) == sorted(tuple(param.shape) for param in real.parameters())


@pytest.mark.slow
def test_the_command_writes_a_table_a_file_and_a_chart(tmp_path):
    outputs = ["--json", tmp_path / "bench.json", "--plot", tmp_path / "bench.png"]
    chosen = [part for case in ("lenet", "experts", "overhead", "training") for part in ("--case", case)]
    done = bench(*chosen, "--device", "cpu", "--threads", "1", "--processes", "2", "--rounds", "1", *outputs)
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "bench.json").read_text())
    rows = [row for row in results["rows"] if row["case"] == "lenet"]
    uncompiled = [
        each for suite in targets.SUITES for each in suite if not CONTENDERS[each.peers[0]].compiles
    ]
    expected = [(each.ours, each.against) for each in uncompiled if "apex" not in each.against]
    assert [(row["ours"], row["against"]) for row in rows if "apex" not in row["against"]] == expected
    for row in results["rows"]:
        assert len(row["ratios"]) == 2
        assert min(row["ratios"]) <= row["ratio"] <= max(row["ratios"])
        assert row["met"] == (None if row["target"] is None else row["ratio"] <= row["target"])
        assert f"{row['ratio']:.2f}" in done.stdout
    assert "--compiled" in done.stdout
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_hosts_time_is_taken_beside_another_version_with_the_launches_counted(tmp_path):
    options = ["--processes", "1", "--rounds", "1", "--baseline", Path(ls.__file__).parents[1]]
    done = bench("--case", "host", *options, "--json", tmp_path / "bench.json")
    assert done.returncode == 0, done.stderr
    rows = json.loads((tmp_path / "bench.json").read_text())["rows"]
    counts = {
        row["ours"]: (row["launches"], row["uploads"]) for row in rows if row["against"] == "the baseline"
    }
    assert counts == {"SGD": (2, 1), "AdamW": (2, 1), "LARS": (4, 1), "LAMB": (4, 1)}


def test_the_trainer_is_timed_beside_a_bare_loop(monkeypatch):
    job = trainer.Job("cifar10", {"max_steps": 4, "batch_size": 4}, {"count": 64, "shape": [3, 32, 32]})
    narrow = job._replace(changes=job.changes | {"model": {"name": "resnet9", "width": 1}})
    jobs = {"plain": narrow, "augmented": narrow._replace(images=job.images | {"augment": True})}
    monkeypatch.setitem(trainer.JOBS, "cpu", jobs)
    rows = list(trainer.measure(CPU, rounds=1))
    assert [row["case"] for row in rows] == ["training plain", "training augmented", "augmenting CIFAR-10"]
    for row in rows:
        assert row["ratio"] == pytest.approx(row["peer_examples_per_s"] / row["ours_examples_per_s"])


def test_muon_is_timed_beside_both_peers_which_reach_our_weights(monkeypatch):
    assert [len(shapes()) for shapes in muon.MATRICES["cpu"].values()] == [48, 53]
    monkeypatch.setitem(muon.MATRICES, "cpu", {"two": lambda: [(32, 96), (48, 48)]})
    rows = list(muon.alone(session := cases.Session(CPU, 1, compiled=False)))
    assert ([row["against"] for row in rows], session.notes) == (["torch Muon", "timm Muon"], set())


def test_every_job_for_a_gpu_is_a_recipe_that_can_be_built():
    for job in trainer.JOBS["cuda"].values():
        recipe = trainer._recipe(job._replace(images=job.images | {"count": 32}), CPU)
        assert prepare(recipe, Cluster(CPU), resuming=False).last_step > 0


def test_the_chart_writes_long_times_in_full(tmp_path):
    row = {"case": "bert-base", "threads": 2, "ours": "LAMB", "against": "timm Lamb, faster path"}
    results = {"hardware": "a CPU", "rows": [row | {"ours_ms": 8.664, "peer_ms": 1299.2}]}
    report.draw(results, tmp_path / "chart.svg")
    chart = (tmp_path / "chart.svg").read_text()
    assert "<!-- 1,299 -->" in chart
    assert "<!-- 8.66 -->" in chart


@pytest.mark.slow
def test_sharded_tensors_are_timed_on_two_ranks(tmp_path):
    options = ["--case", "lenet", "--device", "cpu", "--processes", "1", "--rounds", "1"]
    done = bench("--nproc", "2", *options, "--json", tmp_path / "bench.json")
    assert done.returncode == 0, done.stderr
    (row,) = json.loads((tmp_path / "bench.json").read_text())["rows"]
    assert (row["case"], row["ours"]) == ("lenet on 2 ranks", "LAMB")
    assert row["ratio"] == pytest.approx(row["ours_ms"] / row["peer_ms"])


def test_a_peer_that_reaches_other_weights_or_is_missing_is_left_out_with_a_note(monkeypatch):
    without_ratio = partial(ls.LARS, lr=1.0, momentum=0.9, dialect="timm")
    monkeypatch.setitem(
        CONTENDERS, "timm Lars, loop", CONTENDERS["timm Lars, loop"]._replace(make=without_ratio)
    )
    monkeypatch.setitem(sys.modules, "apex.optimizers", None)
    session = cases.Session(CPU, 1, compiled=False)
    names = ["LARS", "timm Lars, loop", "timm Lars, foreach", "apex FusedLAMB"]
    assert list(session.race(cases.Field([(30, 20)], CPU), names)) == ["LARS", "timm Lars, foreach"]
    missing, wrong = sorted(session.notes)
    assert missing.startswith("Left out apex FusedLAMB")
    assert "away from our weights" in wrong


def test_every_step_gets_gradients_at_other_addresses():
    weights = []
    contender = CONTENDERS["SGD"]._replace(make=lambda given: weights.extend(given) or ls.SGD(given))
    runner = cases.Field([(5,)], CPU).enter("SGD", contender)
    before = weights[0].grad.data_ptr()
    runner.prepare()
    assert weights[0].grad.data_ptr() != before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--case", "resnet"], "Did you mean 'resnet50'"),
        (["--json", "no/such/folder.json"], "Cannot write"),
        (["--baseline", "."], "holds the package"),
    ],
)
def test_bad_input_is_refused_before_any_timing(arguments, message):
    done = bench(*arguments)
    assert done.returncode != 0
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert "Process 1" not in done.stderr
