"""The choices of `advise`, with a formula in place of training."""

import json
import math
import shlex

import numpy as np
import pytest

from longstride._search.trial import Trial
from longstride.train.recipe.file import load_recipe
from longstride.train.recipe.schedule import build_schedule
from longstride.tune import critical_batch
from longstride.tune.advice.runner import TrialRunner
from tests.train.helpers import OWN, table, write_recipe

COUNT = 20_000


def advised(recipe, flags):
    return load_recipe(recipe, shlex.split(flags)[1::2])


def examples_of(recipe):
    timeline = recipe.timeline(lambda: COUNT)
    return timeline.examples_after(timeline.total)


@pytest.fixture
def ideal(monkeypatch, longstride, tmp_path):
    """Advise on runs that obey the theory, and return the recipe's file, the advice and what was printed.

    The recipe's whole run, of 160,000 examples at batch 16, has the critical batch size `critical`. The best learning
    rate is 0.01·√(batch / 16), and the best momentum is 0.8. A whole run diverges above the learning rate `cliff`.
    The function `accuracy` gives a run's accuracy from its setting.
    """

    def advise(
        *arguments,
        critical=600,
        best_warmup=0.2,
        cliff=math.inf,
        accuracy=lambda setting: 0.9,
        status=0,
        **changes,
    ):
        growth = critical / math.sqrt(160_000 / (1 + 16 / critical))

        def run(runner, setting, leader):
            resizer, steps = runner._resizer, setting.steps
            half = setting.batch_size / growth / 2
            root_of_fewest = math.sqrt(half**2 + steps * setting.batch_size) - half
            off = math.log(setting.lr / 0.01 / math.sqrt(setting.batch_size / 16))
            is_whole = steps == resizer.updates_at(setting.batch_size)
            if off > 2 or (is_whole and setting.lr > cliff):
                return Trial(
                    setting, "diverged", steps // 4, resizer.cost(setting._replace(steps=steps // 4))
                )
            loss = 10 - math.log(root_of_fewest) + 0.05 * off**2 + abs((setting.warmup or 0) - best_warmup)
            loss += 0.05 * math.log((1 - (setting.momentum or 0.9)) / 0.2) ** 2
            scores = {"loss": loss, "accuracy": accuracy(setting)}
            return Trial(
                setting,
                "finished",
                steps,
                resizer.cost(setting),
                scores,
                "accuracy",
                maximises=True,
                untrained_loss=100,
            )

        monkeypatch.setattr(TrialRunner, "run", run)
        keys = {"data": {"name": f"{OWN}:points", "train": COUNT}, "batch_size": 16, "epochs": 8} | changes
        keys = table(**{"optimizer": {"name": "adamw", "lr": 0.01}} | keys)
        path = write_recipe(tmp_path / "mine.toml", {key: value for key, value in keys.items() if value})
        printed = longstride("advise", path, *arguments, "--out", "advice", status=status)
        return (
            printed
            if status
            else (path, json.loads((tmp_path / "advice" / "advice.json").read_text()), printed)
        )

    return advise


@pytest.mark.parametrize("lr", [1e-4, 0.01, 3.0])
@pytest.mark.parametrize("warmup", [0.05, 0.4])
def test_the_best_learning_rate_and_warm_up_are_found_from_any_start_within_the_budget(ideal, lr, warmup):
    _, found, _ = ideal("--batch-size=256", best_warmup=warmup, optimizer={"name": "adamw", "lr": lr})
    assert found["lr_is_inside_range"]
    assert (found["lr"], found["warmup"]) == (pytest.approx(0.04, rel=0.25), warmup)
    assert found["momentum"] == pytest.approx(0.83, abs=0.04)
    assert found["examples_trained"] <= 4 * 160_000


def whole_runs(found):
    return [(trial["lr"], trial["status"]) for trial in found["trials"] if trial["is_whole_run"]]


def test_advice_that_diverges_in_a_whole_run_gives_way_to_the_recipes_own_settings(ideal):
    _, found, printed = ideal("--batch-size=256", cliff=0.006, optimizer={"name": "adamw", "lr": 0.005})
    assert [status for _, status in whole_runs(found)][:2] == ["finished", "diverged"]
    assert (found["outcome"], found["lr"], found["warmup"]) == ("kept", 0.005, None)
    assert printed.splitlines()[-1] == "--set batch_size=256 --set micro_batch_size=16"
    assert found["examples_trained"] <= 4 * 160_000


def test_half_the_learning_rate_is_tried_next_if_the_budget_has_room(ideal):
    _, found, _ = ideal(
        "--batch-size=256", "--budget=6", cliff=0.025, optimizer={"name": "adamw", "lr": 0.001}
    )
    _, (failed, status), (second, _) = whole_runs(found)
    assert (status, second) == ("diverged", pytest.approx(failed / 2, rel=0.01))
    assert (found["outcome"], found["lr"]) == ("confirmed", second)
    assert found["examples_trained"] <= 6 * 160_000


BETAS = {"betas": [0.9, 0.9999]}


@pytest.mark.parametrize(
    ("optimizer", "momentum_key", "expected", "is_decoupled"),
    [
        ({"name": "adamw", **BETAS}, "betas", {"betas": 0.9984}, True),
        ({"name": "torch.optim:AdamW", **BETAS}, "betas", {"betas": 0.9984}, True),
        ({"name": "adam", "betas": [0.9, 0.99]}, "betas", {"betas": 0.95}, False),
        ({"name": "lamb", "betas": [0.9, 0.9]}, "betas", {"betas": 0.9}, False),
        ({"name": "ademamix"}, "betas", {"betas": 0.9984}, True),
        ({"name": "rmsprop", "alpha": 0.9999}, "momentum", {"alpha": 0.9984}, False),
        ({"name": "sgd"}, "momentum", {}, False),
        ({"name": "muon", "adamw": BETAS}, "momentum", {"adamw.betas": 0.9984}, True),
    ],
)
def test_the_flags_scale_the_whole_recipe_by_the_published_rules(
    ideal, optimizer, momentum_key, expected, is_decoupled
):
    """The batch grows 16-fold. Of a list of betas, the last is checked."""
    optimizer = optimizer | {"lr": 0.01, "weight_decay": 0.02}
    path, found, _ = ideal("--batch-size=256", optimizer=optimizer, weight_average=0.999)
    recipe = advised(path, found["flags"])
    options = recipe.optimizer.options
    options |= {f"adamw.{key}": value for key, value in options.get("adamw", {}).items()}
    assert np.ravel(options[momentum_key])[0] == found["momentum"]
    assert {key: np.ravel(options[key])[-1] for key in expected} == pytest.approx(expected, abs=3e-5)
    assert options["weight_decay"] == pytest.approx(
        0.02 * 16 * 0.01 / found["lr"] if is_decoupled else 0.02, rel=0.02
    )
    assert recipe.weight_average == pytest.approx(0.999**16, abs=3e-4)


def test_a_momentum_or_a_decay_that_has_a_schedule_is_left_alone(ideal):
    _, found, _ = ideal(
        "--batch-size=256", schedule={"name": "cosine", "momentum": "cosine", "weight_decay": "cosine"}
    )
    assert (found["outcome"], found["momentum"]) == ("confirmed", None)
    assert "optimizer.weight_decay" not in found["flags"]


def test_a_lower_loss_is_not_advised_at_the_cost_of_accuracy(ideal):
    _, found, _ = ideal("--batch-size=256", accuracy=lambda setting: 0.9 if setting.warmup is None else 0.89)
    own, tried = (trial["loss"] for trial in found["trials"] if trial["is_whole_run"])
    assert tried < 0.98 * own
    assert (found["outcome"], found["scores"]["accuracy"]) == ("kept", 0.9)


def test_nothing_is_advised_if_every_whole_run_diverges(ideal, tmp_path):
    assert "There is no advice for batch 256: whole runs diverged" in ideal(
        "--batch-size=256", cliff=0, status=1
    )
    assert not (tmp_path / "advice").exists()


@pytest.mark.parametrize(
    ("arguments", "flags"),
    [(["--batch-size=256"], "--set batch_size=256 --set micro_batch_size=16"), ([], "")],
)
def test_a_budget_too_small_for_whole_runs_advises_no_change(ideal, arguments, flags):
    _, found, printed = ideal(*arguments, "--budget=2")
    assert (found["outcome"], whole_runs(found)) == ("untested", [])
    assert printed.splitlines()[-1] == found["flags"] == flags
    assert "optimizer.lr" in found["unconfirmed_flags"]
    assert f"--budget 4 would test it.\n{found['unconfirmed_flags']}" in printed


def test_the_batch_size_chosen_near_the_critical_size_is_the_size_that_is_confirmed(ideal):
    _, found, _ = ideal("--budget=5", critical=60)
    own, tried = (trial for trial in found["trials"] if trial["is_whole_run"])
    assert own["batch_size"] == tried["batch_size"] == found["batch_size"] == 64
    assert tried["lr"] == found["lr"]
    assert found["examples_trained"] <= 5 * 160_000


def test_the_longer_run_has_the_examples_that_the_critical_batch_size_asks_for(ideal):
    path, found, printed = ideal("--batch-size=1024", "--budget=5")
    assert found["knee_range"][0] < 600 < found["knee_range"][1]
    assert examples_of(advised(path, found["flags"])) == 160_000
    longer = examples_of(advised(path, found["longer_flags"]))
    assert longer == pytest.approx(160_000 * (1024 + 600) / (16 + 600), rel=0.1)
    assert advised(path, found["longer_flags"]).optimizer.lr < found["lr"]
    assert "Not confirmed, and may diverge: the longer run" in printed
    assert (
        printed.index("Measured")
        < printed.index("Extrapolated")
        < printed.index("critical batch size is near")
    )
    assert "To come as far as batch 16" in printed


def test_the_recipes_own_batch_is_not_compared_with_itself(ideal):
    _, found, printed = ideal("--budget=5", batch_size=1024, critical=1200)
    assert (found["batch_size"], found["knee"] is None) == (1024, False)
    assert "To come as far" not in printed


@pytest.mark.parametrize(
    ("critical", "budget", "reason"),
    [(5, 5, "too early in training"), (10**5, 5, "It may well be above"), (600, 4, "the whole budget went")],
)
def test_thin_evidence_gives_its_reason_and_no_number(ideal, critical, budget, reason):
    _, found, printed = ideal(
        *(["--batch-size=1024"] if critical > 5 else []), f"--budget={budget}", critical=critical
    )
    assert [found[key] for key in ("knee", "useful_batch_sizes", "longer_flags")] == [None] * 3
    assert reason in printed
    assert found["examples_trained"] <= budget * 160_000


@pytest.mark.parametrize(
    "changes",
    [
        {"epochs": None, "steps": 10_000, "schedule": {"name": "wsd", "warmup": 100, "decay": 2000}},
        {"schedule": {"name": "torch.MultiStepLR", "milestones": [5000, 8000]}},
        {"schedule": {"name": "transformers.get_cosine_schedule_with_warmup", "num_warmup_steps": 50}},
        {"schedule": {"name": "piecewise", "points": [[0, "lr"], [5000, "lr"], [10_000, 0]]}},
        {"schedule": {"name": "torch.ExponentialLR", "gamma": 0.99993}},
        {"schedule": {"name": "optax.piecewise_constant_schedule", "boundaries_and_scales": {"5000": 0.1}}},
        {"reference_batch_size": 4, "lr_scaling": "linear", "schedule": {"name": "cosine"}},
    ],
)
def test_the_flags_keep_the_examples_and_the_schedules_place_in_them(ideal, changes):
    path, found, _ = ideal("--batch-size=200", **changes)
    assert found["outcome"] == "confirmed"
    before, after = load_recipe(path), advised(path, found["flags"])
    assert examples_of(after) == examples_of(before) == 160_000
    old, new = (build_schedule(each, each.timeline(lambda: COUNT)) for each in (before, after))
    assert new(80) == pytest.approx(new(160) / 2, rel=0.3)  # It warms up over 20% of 800 updates.
    assert new(160) == pytest.approx(found["lr"], rel=0.25)
    assert new(720) / found["lr"] == pytest.approx(old(9000) / old(200), abs=0.05)


@pytest.mark.parametrize(
    ("arguments", "critical", "label"),
    [
        (["--budget=5"], 60, "advised: 64"),
        (["--batch-size=1024", "--budget=5"], 600, "advised: 1,024"),
        (["--batch-size=1024", "--budget=5"], 600, "outside"),
    ],
)
def test_the_picture_calls_only_a_useful_batch_advised(
    ideal, monkeypatch, figures, arguments, critical, label
):
    if label == "outside":  # So narrow a range leaves out 1,024.
        monkeypatch.setattr(critical_batch, "_USEFUL_FACTOR", 1.01)
    ideal(*arguments, critical=critical)
    (figure,) = figures
    figure.draw_without_rendering()
    left, right = (axes.get_legend() for axes in figure.axes)
    assert right.get_texts()[-1].get_text().startswith(label)
    assert not left.get_window_extent().overlaps(right.get_window_extent())
    assert not any(axes.texts for axes in figure.axes)
