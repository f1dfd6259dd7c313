"""The benchmark runs, and its figures are consistent. How large they are is not for a test to say."""

import json
import sys
from functools import partial

import pytest
import torch

import longstride as ls
from longstride.bench import language, models, report, targets, timing, tokenising, trainer
from longstride.bench.cases import CASES
from longstride.bench.contenders import CONTENDERS
from longstride.bench.session import Session, Workload
from longstride.train.distributed.cluster import Cluster
from longstride.train.recipe.keys import validate
from longstride.train.recipe_data import data_for
from longstride.train.run import build_run
from tests.processes import finish_all, start_ranks
from tests.train import language_models

CPU = torch.device("cpu")


@pytest.fixture
def bench(longstride, tmp_path):
    """Run the command with one round, and return what it printed and what it wrote as JSON."""

    def run(flags):
        printed = longstride(
            "bench", *flags.split(), "--device", "cpu", "--rounds", 1, "--json", "bench.json"
        )
        return printed, json.loads((tmp_path / "bench.json").read_text())

    return run


def test_the_shapes_are_those_of_the_real_bert():
    import transformers

    with torch.device("meta"):
        real = transformers.BertModel(transformers.BertConfig())
    assert sorted(models.SHAPES["bert-base"]()) == sorted(tuple(param.shape) for param in real.parameters())


@pytest.mark.slow
def test_the_command_writes_a_table_a_file_and_a_chart(bench, tmp_path):
    printed, results = bench(
        "--case lenet --case experts --case overhead --threads 1 --processes 2 --plot bench.png"
    )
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
        assert f"{row['ratio']:.2f}" in printed
    assert "--compiled" in printed
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_hosts_time_is_taken_with_the_launches_counted(bench):
    _, results = bench("--case host --processes 1")
    counts = {row["ours"]: (row["launches"], row["uploads"]) for row in results["rows"]}
    assert counts == {"SGD": (2, 1), "AdamW": (2, 1), "LARS": (4, 1), "LAMB": (4, 1), "Muon": (5, 1)}


@pytest.mark.slow
def test_the_first_step_is_timed_with_a_cold_cache_and_a_warm_cache(bench):
    printed, results = bench("--case first-step")
    seconds = results["first_step_seconds"]
    assert f"{seconds['cold']:.2f} s with a cold cache, {seconds['warm']:.2f} s warm" in printed


def test_whole_training_steps_are_timed(monkeypatch):
    small = partial(models.lenet, 2)
    for name in ("lenet", "transformer", "resnet50"):
        monkeypatch.setattr(models, name, lambda *_: small())
    monkeypatch.setattr(timing, "_SECONDS_WANTED", 0)
    session = Session(CPU, rounds=1)
    rows = [row for name in ("training", "noise", "share") for row in CASES[name](session)]
    assert [row["ours"] for row in rows] == ["AdamW", "AdamW", "with NoiseScale", "with NoiseScale", "LARS"]
    assert 0 < rows[-1]["ours_share"] < 1


@pytest.mark.slow
def test_the_trainer_is_timed_beside_a_bare_loop(monkeypatch):
    flags = ["max_steps=4", "batch_size=4", "model={name='resnet9',width=1}", "schedule=constant"]
    flags += ["data.count=64", "data.shape=[3,32,32]"]
    jobs = {"plain": ("cifar10", flags), "augmented": ("cifar10", [*flags, "data.augment=true"])}
    monkeypatch.setitem(trainer.JOBS, "cpu", jobs)
    rows = list(CASES["trainer"](Session(CPU, rounds=1)))
    assert [row["case"] for row in rows] == ["training plain", "training augmented", "augmenting CIFAR-10"]
    for row in rows:
        assert row["ratio"] == pytest.approx(row["peer_examples_per_s"] / row["ours_examples_per_s"])


@pytest.mark.slow
def test_language_models_are_timed_beside_loops_that_make_all_the_logits(monkeypatch):
    tokens, small = 2 * 16, {"steps": 2, "batch_size": 2, "data": {"sequence_length": 16, "vocab_size": 300}}
    jobs = {name: (keys | small, comparison) for name, (keys, comparison) in language.JOBS["cpu"].items()}
    monkeypatch.setitem(language.JOBS, "cpu", jobs)
    monkeypatch.setattr(language, "run_processes", lambda work, *_: work())
    rows = list(CASES["language"](Session(CPU, rounds=1)))
    assert [row["against"] for row in rows] == [targets.ALL_LOGITS, targets.TRANSFORMERS_TRAINER]
    for row in rows:
        assert row["ours_tokens_per_s"] == pytest.approx(1e3 * tokens / row["ours_ms"])
        assert row["ratio"] == pytest.approx(row["peer_tokens_per_s"] / row["ours_tokens_per_s"])
        assert row["ours_gib"] > 0


@pytest.mark.slow
def test_tokenising_is_timed_beside_datasets_map(monkeypatch, tmp_path):
    language_models.tokenizer(tmp_path)
    monkeypatch.setattr(tokenising, "TOKENIZER", str(tmp_path))
    monkeypatch.setattr(tokenising, "ROWS", 3)
    (row,) = CASES["tokenising"](Session(CPU, rounds=1))
    assert (row["against"], row["target"]) == ("datasets.map, faster path", 1.0)
    assert row["ratio"] == pytest.approx(row["peer_tokens_per_s"] / row["ours_tokens_per_s"])


@pytest.mark.slow
def test_the_strategies_send_no_more_bytes_than_their_targets():
    code = """
import json, torch
from longstride.bench import command, exchange, session
exchange.MODEL |= {"layers": 2, "width": 96}
outcome = command.measure(["exchange"], session.Session(torch.device("cpu"), rounds=1), threads=1, on_ranks=True)
print(json.dumps(outcome))
"""
    output, _ = finish_all(start_ranks(2, "-c", code))
    results = report.summarise([json.loads(output.splitlines()[-1])], "cpu")
    *rows, slow = results["rows"]
    assert [round(row["ours_bytes_per_weight"]) for row in rows] == [2, 5, 3]
    assert all(row["ours_bytes_per_weight"] <= row["most_bytes_per_weight"] for row in rows)
    # No update can be quicker than its bytes take on the slowed link, apart from the kernel's first burst.
    assert slow["peer_ms"] > 0.5 * 1e3 * 8 * rows[-1]["peer_bytes_per_weight"] * 270_000 / 100e6
    assert report._cells(rows[0] | {"ours_bytes_per_weight": 2.2})["at most (bytes)"] == "2.15 missed"


@pytest.mark.slow
def test_lamb_is_timed_under_zero_alone_and_within_deepspeeds_step():
    code = """
import json, deepspeed, torch
from longstride.bench import command, session, zero
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
zero.MODELS = ["lenet"]
print(json.dumps(command.measure(["zero"], session.Session(torch.device("cpu"), rounds=1), 1, on_ranks=True)))
"""
    output, _ = finish_all(start_ranks(2, "-c", code))
    alone, within = report.summarise([json.loads(output.splitlines()[-1])], "cpu")["rows"]
    assert (alone["ours"], alone["against"], alone["target"]) == ("LAMB", "torch AdamW, fused", 1.5)
    assert 0 < alone["ours_ms"] < within["ours_ms"]
    assert 0 < alone["peer_ms"] < within["peer_ms"]


def test_muon_is_timed_beside_both_peers_which_reach_our_weights(monkeypatch):
    assert [len(shapes()) for shapes in models.MATRICES["cpu"].values()] == [48, 53]
    monkeypatch.setitem(models.MATRICES, "cpu", {"two": lambda: [(32, 96), (48, 48)]})
    rows = list(CASES["muon"](session := Session(CPU, rounds=1)))
    assert ([row["against"] for row in rows], session.notes) == (["torch Muon", "timm Muon"], set())


def test_every_job_for_a_gpu_is_a_recipe_that_can_be_built():
    for source, overrides in trainer.JOBS["cuda"].values():
        recipe = trainer._recipe(source, [*overrides, "data.count=32", "device=cpu"])
        assert build_run(recipe, data_for(recipe), Cluster(CPU)).last_step > 0
    ((keys, _),) = language.JOBS["cuda"].values()
    with language.random_tokens(keys["batch_size"], **keys["data"]) as data:
        recipe = validate(keys | {"data": data}, "gpt-124m")
    assert (recipe.optimizer.name, recipe.model.options["logit_cap"]) == ("muon", 15)
    assert language.flops_per_token(recipe) == pytest.approx(0.855e9, rel=1e-3)


def test_the_chart_writes_long_times_in_full(tmp_path):
    row = {"case": "bert-base", "threads": 2, "ours": "LAMB", "against": "timm Lamb, faster path"}
    of_another_suite = row | {"ours": "a user's LAMB", "against": "LAMB", "ours_ms": 7.0, "peer_ms": 7.0}
    results = {"hardware": "a CPU", "rows": [row | {"ours_ms": 8.664, "peer_ms": 1299.2}, of_another_suite]}
    report.draw(results, tmp_path / "chart.svg")
    chart = (tmp_path / "chart.svg").read_text()
    assert "<!-- 1,299 -->" in chart
    assert "<!-- 8.66 -->" in chart


@pytest.mark.slow
def test_sharded_tensors_are_timed_on_two_ranks(bench):
    (row,) = bench("--nproc 2 --case lenet --processes 1")[1]["rows"]
    assert (row["case"], row["ours"]) == ("lenet on 2 ranks", "LAMB")
    assert row["ratio"] == pytest.approx(row["ours_ms"] / row["peer_ms"])


def test_a_peer_that_reaches_other_weights_or_is_missing_is_left_out_with_a_note(monkeypatch):
    without_ratio = partial(ls.LARS, lr=1.0, momentum=0.9, dialect="timm")
    monkeypatch.setitem(
        CONTENDERS, "timm Lars, loop", CONTENDERS["timm Lars, loop"]._replace(make=without_ratio)
    )
    monkeypatch.setitem(sys.modules, "apex.optimizers", None)
    session = Session(CPU, rounds=1)
    comparison = targets.Comparison("LARS", ("timm Lars, loop", "timm Lars, foreach", "apex FusedLAMB"))
    runners = session.runners([comparison], Workload([(30, 20)], CPU).runner)
    assert list(runners) == ["LARS", "timm Lars, foreach"]
    missing, wrong = sorted(session.notes)
    assert missing.startswith("Left out apex FusedLAMB")
    assert "away from our weights" in wrong


def test_every_step_gets_gradients_at_other_addresses():
    weights = []
    contender = CONTENDERS["SGD"]._replace(make=lambda given: weights.extend(given) or ls.SGD(given))
    runner = Workload([(5,)], CPU).runner("SGD", contender)
    before = weights[0].grad.data_ptr()
    runner.prepare()
    assert weights[0].grad.data_ptr() != before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--case", "resnet"], "Did you mean 'resnet50'"),
        (["--json", "no/such/folder.json"], "Cannot write"),
        (["--nproc", "2", "--case", "lenet", "--plot", "chart.png"], "in one process"),
    ],
)
def test_bad_input_is_refused_before_any_timing(longstride, arguments, message):
    (line,) = longstride("bench", *arguments, status=1).splitlines()
    assert message in line


@pytest.mark.slow
def test_muon_is_timed_on_two_ranks():
    code = """
import torch
from longstride.bench import command, models, session
models.MATRICES["cpu"] = {"two": lambda: [(32, 96), (48, 48)]}
outcome = command.measure(["muon"], session.Session(torch.device("cpu"), rounds=1), threads=1, on_ranks=True)
print([(row["case"], row["ours"]) for row in outcome["rows"]])
"""
    output, _ = finish_all(start_ranks(2, "-c", code))
    assert "[('two on 2 ranks', 'Muon, sharded'), ('two on 2 ranks', 'Muon, replicated')]" in output
