"""What `longstride profile` counts, against formulas, the kernel's count and real jobs. Its times are only ordered."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch

from longstride.profiling import command, measuring, report
from longstride.profiling.trace import DATA, EXCHANGE, LABEL, OPTIMIZER, PASSES, Trace
from longstride.train.distributed.cluster import Cluster
from longstride.train.recipe.keys import validate
from longstride.train.recipe_data import data_for
from longstride.train.run import build_run
from tests.processes import finish_all, start, start_ranks
from tests.train import recorder, varying
from tests.train.helpers import OWN, table, write_recipe

LAYERS, WIDTH, VOCABULARY, LENGTH, BATCH = 2, 96, 500, 16, 8
MATRICES = 12 * LAYERS * WIDTH**2 + 2 * VOCABULARY * WIDTH
WEIGHTS = MATRICES + (2 * LAYERS + 1) * WIDTH
GPT = table(
    batch_size=BATCH,
    data={"name": f"{varying.__name__}:tokens", "vocab_size": VOCABULARY, "length": LENGTH, "count": 32},
    model={"name": "gpt", "vocab_size": VOCABULARY, "layers": LAYERS, "width": WIDTH, "heads": 2},
    optimizer={"name": "adamw", "lr": 0.01},
)
# A product takes two FLOPs for each weight and token in the forward pass, and four in the backward pass.
FLOPS = BATCH * LENGTH * (6 * (MATRICES - VOCABULARY * WIDTH) + 12 * LAYERS * WIDTH * LENGTH)


@pytest.fixture
def profile(tmp_path, monkeypatch):
    monkeypatch.setattr(measuring, "_SECONDS_WANTED", 0)
    return lambda recipe: command.profile(validate(recipe, "test"), tmp_path / "out", "test", None, None)


@pytest.mark.minimums
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"micro_batch_size": 3, "activation_checkpointing": True, "optimizer": {"name": "muon", "lr": 0.01}},
        {"precision": "float16", "model": GPT["model"] | {"logit_cap": 5}},
        {"batch_size": [[0, 4], [6, BATCH]], "loss": f"{varying.__name__}:loss_on_logits"},
        pytest.param({"compile": True}, marks=pytest.mark.slow),
    ],
    ids=["plain", "recomputed", "float16", "growing", "compiled"],
)
def test_the_flops_are_those_of_the_models_products_each_counted_once(profile, monkeypatch, keys):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    assert profile(GPT | keys)["flops"] == FLOPS


def test_the_first_pass_of_a_coupled_loss_is_no_work_of_the_model(profile):
    recipe = table(model=f"{varying.__name__}:Net", loss=f"{varying.__name__}:Contrastive")
    assert profile(recipe | {"micro_batch_size": 4})["flops"] == profile(recipe)["flops"]


@pytest.mark.minimums
def test_memory_is_put_down_to_what_holds_it(profile):
    recipe = GPT | {"weight_average": 0.9, "micro_batch_size": 2}
    held = profile(recipe)["memory_bytes"]
    assert held["weights and buffers"] == held["weight average"] == 4 * WEIGHTS
    assert held["optimizer state"] == pytest.approx(8 * WEIGHTS, rel=0.01)
    assert 4 * WEIGHTS <= held["gradients"] < 6 * WEIGHTS
    larger = profile(recipe | {"batch_size": 32, "micro_batch_size": 16})["memory_bytes"]
    assert larger["activations and batches"] > 4 * held["activations and batches"]


@pytest.mark.parametrize("phase", [DATA, PASSES, OPTIMIZER])
def test_the_command_names_the_phase_that_sleeps(longstride, tmp_path, monkeypatch, phase):
    monkeypatch.setattr(measuring, "_SECONDS_WANTED", 0)
    sleepy = {
        DATA: {"data": f"{varying.__name__}:sleepy_points", "batch_size": 2},
        PASSES: {"model": f"{varying.__name__}:SleepyNet"},
        OPTIMIZER: {"optimizer": {"name": f"{varying.__name__}:SleepySGD", "lr": 0.1}},
    }
    printed = longstride("profile", write_recipe(tmp_path / "slow.toml", table(**sleepy[phase])))
    (folder,) = (tmp_path / "runs").iterdir()
    found = json.loads((folder / "profile.json").read_text())
    assert found["seconds"][phase] >= varying.NAP_SECONDS
    assert f"First: {found['advice']}" in printed
    assert max(found["seconds"], key=found["seconds"].get) in found["advice"]
    names = {event.get("name") for event in json.loads((folder / "trace.json").read_text())["traceEvents"]}
    assert {LABEL + each for each in (DATA, PASSES, OPTIMIZER)} <= names


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the recorder stands in for a GPU")
def test_replayed_updates_are_timed_and_an_eager_update_is_counted(profile, monkeypatch):
    recipe = table(optimizer={"name": "sgd", "lr": 0.1, "backend": "triton"})
    eager = profile(recipe | {"cuda_graphs": False})
    recorder.install(monkeypatch)
    replayed = profile(recipe | {"cuda_graphs": True})
    assert recorder.counts["replays"] >= 2 * replayed["timed_updates"]
    assert replayed["flops"] == eager["flops"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, "auto"])
def test_on_a_gpu_the_memory_is_torchs_own_peak(profile, graphs):
    found = profile(GPT | {"device": "cuda", "cuda_graphs": graphs})
    assert found["flops"] == FLOPS
    assert sum(found["memory_bytes"].values()) == pytest.approx(torch.cuda.max_memory_allocated(), rel=0.3)


def test_a_job_that_a_launcher_has_started_cannot_pretend(longstride, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "Leave out --nproc and --ranks" in longstride("profile", "digits", "--ranks", 8, status=1)


# Real and pretended ranks.

RANKS = 4
SPLIT = GPT | {"batch_size": 2 * RANKS, "micro_batch_size": 1, "precision": "bfloat16"}
MUON = {"optimizer": {"name": "muon", "lr": 0.01}}
JOBS = {
    "ddp": SPLIT | {"reduce_dtype": "bfloat16"},
    "ddp, muon": SPLIT | MUON,
    "zero2, muon": SPLIT | MUON | {"strategy": "zero2", "max_skipped_updates": 1},
    "fsdp, large": SPLIT | {"strategy": "fsdp", "weight_average": 0.9, "large": True},
    "groups": SPLIT | {"strategy": "fsdp", "shard_size": 2, "optimizer": {"name": "lamb", "lr": 0.01}},
    "coupled": table(
        strategy="zero2",
        model={"name": f"{varying.__name__}:Net", "width": 400},
        loss=f"{varying.__name__}:Contrastive",
    ),
}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    root = tmp_path_factory.mktemp("profiles")
    (root / "jobs.json").write_text(json.dumps(JOBS))
    finish_all(start_ranks(RANKS, "-m", "tests.profiling.ranks", root / "real"))
    finish_all([start("-m", "tests.profiling.ranks", root / "pretended", RANKS)])
    return lambda kind, name: json.loads((root / kind / f"{name}.json").read_text())


def on_ranks(test):
    marks = (pytest.mark.slow, pytest.mark.minimums, pytest.mark.xdist_group("profiles"))
    for mark in (*marks, pytest.mark.parametrize("name", JOBS)):
        test = mark(test)
    return test


@on_ranks
def test_the_bytes_sent_are_the_kernels_count(jobs, name):
    real = jobs("real", name)
    assert real["bytes_sent"] == pytest.approx(real["on_wire"], rel=0.05, abs=20_000)
    assert real["seconds"][EXCHANGE] > 0
    if name == "ddp":  # The buckets are gradients, and count once.
        assert real["memory_bytes"]["other tensors"] < WEIGHTS < real["memory_bytes"]["gradients"] / 4


@on_ranks
def test_a_pretended_rank_holds_sends_and_computes_what_a_real_rank_does(jobs, name):
    real, pretended = jobs("real", name), jobs("pretended", name)
    assert (pretended["on_wire"], pretended["seconds"][EXCHANGE]) == (0, None)
    assert pretended["flops"] == real["flops"]
    assert pretended["bytes_sent"] == pytest.approx(real["bytes_sent"], rel=1e-3)
    held, truly_held = pretended["memory_bytes"], real["memory_bytes"]
    for holder in ("weights and buffers", "optimizer state", "weight average"):
        assert held.get(holder) == truly_held.get(holder)
    # gloo copies what it sends, and its threads may not yet have freed the copies of the last two collectives.
    copies = 0 if name.startswith("ddp") else 2 * 6 * (400**2 if name == "coupled" else 12 * WIDTH**2)
    assert 0.95 * sum(held.values()) < sum(truly_held.values()) < 1.15 * sum(held.values()) + copies


# What only a GPU would show.


def test_on_a_gpu_only_a_collective_that_nothing_hides_is_time_in_the_exchange():
    def event(kind, name, start, end, **args):
        return {"ph": "X", "cat": kind, "name": name, "ts": start, "dur": end - start, "args": args}

    events = [
        event("user_annotation", LABEL + PASSES, 0, 100),
        event("user_annotation", LABEL + OPTIMIZER, 100, 120),
        event("gpu_user_annotation", LABEL + OPTIMIZER, 0, 1000),
        event("cuda_driver", "cuLaunchKernelEx", 90, 91, correlation=1),
        event("cuda_runtime", "cudaLaunchKernel", 110, 111, correlation=2),
        event("kernel", "gemm", 50, 300, correlation=0),
        event("kernel", "ncclDevKernel_ReduceScatter", 200, 370, correlation=1),
        event("kernel", "ncclDevKernel_AllReduce", 400, 405, correlation=2),
    ]
    trace = Trace(events, torch.device("cuda"))
    assert (trace.seconds_waiting(PASSES), trace.seconds_waiting(OPTIMIZER)) == (70e-6, 5e-6)


def test_cards_are_known_by_the_names_that_torch_gives():
    names = [
        "NVIDIA H100 80GB HBM3",
        "NVIDIA H100 PCIe",
        "NVIDIA L40S",
        "NVIDIA L4",
        "NVIDIA RTX A1000",
        "cpu",
    ]
    assert [measuring.peak_flops(name) for name in names] == [989e12, 756e12, 362e12, 121e12, None, None]


@pytest.mark.parametrize(
    ("keys", "figures", "change"),
    [
        ({"strategy": "fsdp"}, {"seconds": {EXCHANGE: 1}}, 'strategy = "zero2"'),
        ({}, {"seconds": {EXCHANGE: 1}}, 'reduce_dtype = "bfloat16"'),
        ({"reduce_dtype": "bfloat16"}, {"seconds": {EXCHANGE: 1}}, "Raise batch_size"),
        ({}, {"seconds": {DATA: 1}}, "in memory already"),
        ({"data": f"{OWN}:noisy_points", "model": f"{OWN}:net"}, {"seconds": {DATA: 1}}, "Raise workers"),
        ({"optimizer": {"name": "timm.optim:Lamb", "lr": 0.1}}, {"seconds": {OPTIMIZER: 1}}, "a built-in"),
        ({}, {"memory_bytes": {"gradients": 95}}, 'set strategy = "fsdp"'),
        ({"precision": "float32"}, {}, "16 bits"),
        ({"activation_checkpointing": True}, {}, "activation_checkpointing = false"),
        ({"micro_batch_size": 2}, {}, "Raise micro_batch_size"),
        ({"micro_batch_size": 2}, {"process_bytes": 60}, "compile = true"),
    ],
)
def test_the_advice_follows_the_figures(keys, figures, change):
    recipe = validate(GPT | {"precision": "bfloat16"} | keys, "test")
    run = build_run(recipe, data_for(recipe), Cluster(torch.device("cpu")))
    seconds = {DATA: 0.01, PASSES: 1, EXCHANGE: 0.01, OPTIMIZER: 0.01} | figures.get("seconds", {})
    usual = measuring.Profile(
        "a card", 8, False, 3, WEIGHTS, seconds, 0, FLOPS, 0.4, {"gradients": 9}, 20, 100
    )
    found = replace(usual, **figures | {"seconds": seconds})
    assert change in report.advise(found, run)
    assert "MFU 40.0%" in "\n".join(report.lines(found))
