"""A recipe's optimizer: one from elsewhere, and schedules for options other than the learning rate."""

import json

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from longstride.train.support.errors import TrainingError
from tests.train import own
from tests.train.helpers import OWN, assert_same_weights, logged, result, run, table, weights, write_recipe

pytestmark = pytest.mark.minimums

SCHEDULES = {"name": "wsd", "warmup": 2, "momentum": {"name": "linear", "end": 0.5}, "weight_decay": "cosine"}


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [("adamw", "torch.optim:AdamW", {"betas": [0.8, 0.9]}), ("sgd", "torch.optim:SGD", {"momentum": 0.9})],
)
def test_torchs_optimizer_trains_and_resumes_as_ours_does(tmp_path, ours, theirs, options):
    options |= {"lr": 0.05, "weight_decay": 0.1, "max_grad_norm": 0.3, "layer_decay": 0.5}
    run(tmp_path / "ours", table(optimizer={"name": ours} | options, schedule=SCHEDULES))
    for max_steps in (5, None):
        run(
            tmp_path / "theirs",
            table(optimizer={"name": theirs} | options, schedule=SCHEDULES, max_steps=max_steps),
        )
    assert_same_weights(tmp_path / "ours", tmp_path / "theirs", 1e-5)
    assert logged(tmp_path / "ours", "grad_norm")[1] > 0.3
    assert logged(tmp_path / "ours", "lr") == logged(tmp_path / "theirs", "lr")
    assert result(tmp_path / "theirs")["backend"] == "torch"


def test_momentum_and_decay_follow_their_schedules_in_the_groups_that_have_them(tmp_path):
    muon = {"name": "muon", "lr": 0.02, "momentum": 0.9, "weight_decay": 0.1, "adamw": {"weight_decay": 0.01}}
    run(tmp_path, table(optimizer=muon, schedule=SCHEDULES, max_steps=7))
    hidden, head, biases = torch.load(tmp_path / "checkpoints/step-00000007.pt")["optimizer"]["param_groups"]
    assert (hidden["momentum"], head["betas"][0]) == pytest.approx((0.7, 0.9))
    assert [group["weight_decay"] for group in (hidden, head, biases)] == pytest.approx([0.05, 0.005, 0])


def test_an_overflow_moves_neither_an_outside_optimizer_nor_its_schedule(tmp_path, trouble):
    recipe = table(loss=f"{OWN}:troubled_loss", precision="float16")
    for name in ("adamw", "torch.optim:AdamW"):
        trouble("overflow", at=2)
        for max_steps in (5, None):
            keys = recipe | {"optimizer": {"name": name, "lr": 0.01}, "max_steps": max_steps}
            outcome = run(tmp_path / name[:5], keys)
        assert outcome["skipped_updates"] == 1
    assert logged(tmp_path / "torch", "lr") == logged(tmp_path / "adamw", "lr")
    assert logged(tmp_path / "torch", "grad_norm")[2] is None
    assert 0.1 < logged(tmp_path / "torch", "grad_norm")[3] < 10  # The loss scale is not in it.


def test_an_optimizer_with_other_weights_for_evaluation_is_asked_for_them(tmp_path):
    for name in ("torch.optim:SGD", f"{OWN}:TwoModes"):
        run(tmp_path / name[:5], table(optimizer={"name": name, "lr": 0.5}))
    plain, negated = tmp_path / "torch", tmp_path / "tests"
    assert logged(plain, "batch_loss") == logged(negated, "batch_loss")
    assert weights(plain)["0.weight"].equal(-weights(negated)["0.weight"])
    assert result(plain)["loss"] != result(negated)["loss"]


def test_sweep_and_advise_take_outside_optimizers(longstride, tmp_path):
    recipe = write_recipe(tmp_path / "mine.toml", table(optimizer={"name": "timm.optim:Lamb", "lr": 0.05}))
    longstride("sweep", recipe, "--over", "optimizer.name=lamb,timm.optim:Lion", "--out", "swept")
    rows = json.loads((tmp_path / "swept" / "sweep.json").read_text())["rows"]
    assert [row["status"] for row in rows] == ["finished"] * 2
    assert "--set optimizer.lr=" in longstride("advise", recipe, "--length", "20")


def test_the_tracker_gets_each_row_of_the_metrics_file(tmp_path, monkeypatch):
    monkeypatch.setattr(own, "rows", [])
    run(tmp_path, table(log=f"{OWN}:track"))
    assert own.rows == list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()))
    assert len(own.rows) == 15


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ({"name": "torch.optim:Nadam"}, "Did you mean 'NAdam'"),
        ({"name": "torch.optim:NAdam", "beta": 0.9}, "Did you mean 'betas'"),
        ({"name": "torch.optim:NAdam", "eps": -1}, "Cannot build the optimizer.*epsilon"),
        ({"name": "torch.optim:NAdam", "max_grad_norm": 0}, "must be a number above 0"),
        ({"name": "torch.optim:LBFGS", "no_decay": []}, "needs a closure"),
        ({"name": "radam"}, "such as torch.optim:RAdam"),
        ({"name": "muon", "adamw": {"rule": "lion", "eps": 0.1}}, "Unknown option in adamw 'eps'"),
        ({"name": "sgd", "lr_scales": {"embeding": 2}}, "Did you mean 'embedding'"),
    ],
)
def test_an_optimizer_that_cannot_train_is_refused(tmp_path, optimizer, message):
    with pytest.raises(TrainingError, match=message):
        run(tmp_path / "out", table(optimizer=optimizer | {"lr": 0.1}))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("overflows", [False, True])
def test_a_checkpoint_counts_no_step_for_parameters_that_have_had_none(overflows, tmp_path, trouble):
    """The first update leaves some experts out, or overflows and so leaves out everything."""
    recipe = table(
        model={"name": "tests.train.varying:Net", "unused": "at times", "width": 4},
        loss=f"{OWN}:troubled_loss",
        optimizer={"name": "torch.optim:NAdam", "lr": 0.01},
        precision="float16" if overflows else "float32",
        batch_size=4,
        epochs=1,
    )
    for name, limits in (("unbroken", [None]), ("resumed", [1, None])):
        trouble("overflow", at=int(overflows))
        for limit in limits:
            run(tmp_path / name, recipe | {"max_steps": limit})
    assert_same_weights(tmp_path / "unbroken", tmp_path / "resumed")


@pytest.mark.parametrize(
    ("subclass", "ours"),
    [
        ("DecayingLAMB", {"name": "lamb", "weight_decay": 0.01}),
        ("CountingLAMB", {"name": "lamb", "weight_decay": 0.01}),
        ("RenamedMuon", {"name": "muon"}),
    ],
)
def test_a_subclass_of_our_optimizer_trains_and_resumes_as_that_optimizer(tmp_path, subclass, ours):
    shared, recipe = {"lr": 0.05, "max_grad_norm": 0.3}, table(epochs=1, precision="float16")
    expected = run(tmp_path / "ours", recipe | {"optimizer": ours | shared})
    for max_steps in (2, None):
        keys = {"optimizer": {"name": f"{OWN}:{subclass}"} | shared, "max_steps": max_steps}
        outcome = run(tmp_path / "subclass", recipe | keys)
    assert_same_weights(tmp_path / "subclass", tmp_path / "ours", 1e-3)
    assert outcome["backend"] == expected["backend"]


def test_a_class_from_the_decorator_trains_resumes_and_logs_as_ours_does(tmp_path):
    shared = {"lr": 0.05, "max_grad_norm": 0.3, "weight_decay": 0.1, "no_adapt": [], "betas": [0.8, 0.9]}
    recipe = table(epochs=1, schedule=SCHEDULES)
    expected = run(tmp_path / "ours", recipe | {"optimizer": {"name": "lamb"} | shared})
    for max_steps in (2, None):
        keys = {"optimizer": {"name": "tests.own_optimizers:MyLAMB"} | shared, "max_steps": max_steps}
        outcome = run(tmp_path / "own", recipe | keys)
    assert_same_weights(tmp_path / "own", tmp_path / "ours", 1e-5)
    assert outcome["backend"] == expected["backend"]
    boards = [EventAccumulator(str(tmp_path / name / "tensorboard")).Reload() for name in ("own", "ours")]
    own_ratio, our_ratio = (board.Scalars("trust_ratio/0.weight")[-1].value for board in boards)
    assert own_ratio == pytest.approx(our_ratio, rel=1e-4)


@pytest.mark.parametrize(
    ("rule", "saved"), [("NAdam", "ls.NAdam"), ("tests.own_optimizers:Adan", "user.Adan")]
)
def test_muons_other_tensors_follow_the_rule_that_the_recipe_names(tmp_path, rule, saved):
    muon = {"name": "muon", "lr": 0.02, "adamw": {"rule": rule, "lr": 0.002, "eps": 1e-6}}
    for name, max_steps in [("unbroken", None), ("resumed", 2), ("resumed", None)]:
        run(tmp_path / name, table(optimizer=muon, schedule=SCHEDULES, epochs=1, max_steps=max_steps))
    assert_same_weights(tmp_path / "resumed", tmp_path / "unbroken")
    groups = torch.load(max((tmp_path / "resumed/checkpoints").glob("step-*.pt")))["optimizer"][
        "param_groups"
    ]
    assert [group.get("rule") for group in groups] == [None, saved, saved]


def test_a_model_with_a_compiled_part_resumes(tmp_path):
    recipe = table(model={"name": f"{OWN}:partly_compiled_net"}, epochs=1)
    with torch.compiler.set_stance("force_eager"):
        for name, max_steps in [("unbroken", None), ("resumed", 2), ("resumed", None)]:
            run(tmp_path / name, recipe | {"max_steps": max_steps})
    assert_same_weights(tmp_path / "resumed", tmp_path / "unbroken")
