import json
import math
import shlex

import pytest

from longstride.train.recipe.file import bundled, load_recipe
from longstride.train.recipe.schedule import build_schedule
from longstride.tune.advice import comparison, picture, probe
from longstride.tune.advice.confirmation import Confirmation
from longstride.tune.advice.probe import Prober, Trial
from longstride.tune.advice.resizing import Resizer, Setting
from tests.train.helpers import OWN, command, result, table, write_recipe

SMALL = [f"--set={key}" for key in ("batch_size=16", "optimizer.lr=0.0003", "epochs=8", "device=cpu")]
COUNT = 20_000


def advice(out):
    return json.loads((out / "advice.json").read_text())


def advised(recipe, flags):
    return load_recipe(recipe, shlex.split(flags)[1::2])


def examples_of(recipe):
    timeline = recipe.timeline(lambda: COUNT)
    return timeline.examples_after(timeline.total)


def test_the_last_line_is_flags_that_train_well_from_a_rate_far_too_low(longstride, tmp_path):
    printed = longstride("advise", "digits", *SMALL, "--batch-size", "256", "--out", "advice")
    found = advice(tmp_path / "advice")
    assert printed.splitlines()[-1] == found["flags"]
    rates = [trial["lr"] for trial in found["trials"] if trial["batch_size"] == 256]
    assert min(rates) < found["lr"] < max(rates)
    assert found["lr"] > 20 * 0.0003
    assert (tmp_path / "advice" / "advice.png").read_bytes().startswith(b"\x89PNG")

    longstride("train", "digits", *shlex.split(found["flags"]), "--out", "run")
    assert result(tmp_path / "run")["accuracy"] > 0.93
    assert found["outcome"] == "confirmed"
    assert found["examples_trained"] <= 4 * 8 * 1437


@pytest.mark.slow
def test_two_ranks_give_the_advice_of_one(longstride, tmp_path):
    arguments = "advise", "digits", *SMALL, "--set", "micro_batch_size=8", "--batch-size", "128"
    longstride(*arguments, "--out", "one")
    command(*arguments, "--nproc", "2", "--out", tmp_path / "two")
    one, two = advice(tmp_path / "one"), advice(tmp_path / "two")
    assert two["lr"] == pytest.approx(one["lr"], rel=0.05)
    assert two["trials"][0]["loss"] == pytest.approx(one["trials"][0]["loss"], rel=1e-3)


def test_a_real_run_of_each_optimizer_decides_which_is_advised(longstride, tmp_path):
    longstride("advise", "digits", *SMALL, "--batch-size=128", "--optimizers=sgd,muon", "--out=advice")
    found = advice(tmp_path / "advice")
    trials = [trial for trial in found["trials"] if trial["batch_size"] == 128 and trial["loss"]]
    trials = [trial for trial in trials if not trial["is_whole_run"]]
    assert {trial["optimizer"] for trial in trials} == {"sgd", "muon"}
    best = min(trials, key=lambda trial: trial["loss"])["optimizer"]
    assert advised("digits", found["flags"]).optimizer.name == found["optimizer"] == best


@pytest.fixture
def ideal(monkeypatch, longstride, tmp_path):
    """Advise on runs that obey the theory, and return the recipe's file, the advice and what was printed.

    The recipe's whole run, of 160,000 examples at batch 16, has the `knee`. The best rate is 0.01·√(batch / 16).
    A whole run diverges above the rate `cliff`, and its accuracy is what `accuracy` gives for its setting.
    """

    def advise(
        *arguments,
        knee=600,
        best_warmup=0.3,
        cliff=math.inf,
        accuracy=lambda setting: 0.9,
        status=0,
        **changes,
    ):
        growth = knee / math.sqrt(160_000 / (1 + 16 / knee))

        def run(prober, setting, steps, leader):
            prober.first_loss, half = 100.0, setting.batch_size / growth / 2
            root_of_fewest = math.sqrt(half**2 + steps * setting.batch_size) - half
            off = math.log(setting.lr / 0.01 / math.sqrt(setting.batch_size / 16))
            is_whole = steps == prober.resizer.updates_at(setting.batch_size)
            examples = prober.resizer.timeline_at(setting.batch_size).examples_after
            if off > 2 or (is_whole and setting.lr > cliff):
                return Trial(setting, steps, examples=examples(steps // 4), levels=[1.0] * (steps // 4))
            loss = 10 - math.log(root_of_fewest) + 0.05 * off**2 + abs((setting.warmup or 0) - best_warmup)
            scores = {"loss": loss, "accuracy": accuracy(setting)}
            return Trial(
                setting, steps, "finished", loss, scores, scores["accuracy"], examples(steps), [loss] * steps
            )

        monkeypatch.setattr(Prober, "run", run)
        keys = {"data": {"name": f"{OWN}:points", "train": COUNT}, "batch_size": 16, "epochs": 8} | changes
        keys = table(**{"optimizer": {"name": "adamw", "lr": 0.01}} | keys)
        path = write_recipe(tmp_path / "mine.toml", {key: value for key, value in keys.items() if value})
        printed = longstride("advise", path, *arguments, "--out", "advice", status=status)
        return printed if status else (path, advice(tmp_path / "advice"), printed)

    return advise


@pytest.mark.parametrize("rate", [1e-4, 0.01, 3.0])
@pytest.mark.parametrize("warmup", [0.05, 0.3])
def test_the_best_rate_and_warm_up_are_found_from_any_start_within_the_budget(ideal, rate, warmup):
    _, found, _ = ideal("--batch-size=256", best_warmup=warmup, optimizer={"name": "adamw", "lr": rate})
    assert found["lr_is_inside_range"]
    best = min(
        (
            trial
            for trial in found["trials"]
            if trial["loss"] and trial["batch_size"] == 256 and not trial["is_whole_run"]
        ),
        key=lambda trial: trial["loss"],
    )
    assert (best["lr"], best["warmup"]) == (pytest.approx(0.04, rel=0.42), warmup)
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


def test_lamb_is_confirmed_at_a_lower_learning_rate_than_its_short_trials_found(ideal):
    _, found, _ = ideal("--batch-size=256", optimizer={"name": "lamb", "lr": 0.01})
    assert (found["outcome"], found["lr"]) == ("confirmed", pytest.approx(0.04 * 0.27 ** (1 / 3), rel=0.1))


def test_a_lower_loss_is_not_advised_at_the_cost_of_accuracy(ideal):
    _, found, _ = ideal("--batch-size=256", accuracy=lambda setting: 0.9 if setting.warmup is None else 0.89)
    own, tried = (trial["loss"] for trial in found["trials"] if trial["is_whole_run"])
    assert tried < 0.98 * own
    assert (found["outcome"], found["scores"]["accuracy"]) == ("kept", 0.9)


@pytest.mark.parametrize(
    ("targets", "loss", "wins"),
    [(143, 0.97, False), (143, 0.9, True), (6000, 0.97, True), (10**6, 0.995, False)],
)
def test_a_gain_that_chance_may_explain_is_not_advised(targets, loss, wins):
    own, tried = (
        Trial(Setting("sgd", 8, 0.1, None), 100, "finished", each, targets=targets) for each in (1.0, loss)
    )
    assert Confirmation(own, [tried]).winner is (tried if wins else own)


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


def test_the_batch_size_chosen_at_the_knee_is_the_size_that_is_confirmed(ideal):
    _, found, _ = ideal("--budget=5", knee=60)
    own, tried = (trial for trial in found["trials"] if trial["is_whole_run"])
    assert own["batch_size"] == tried["batch_size"] == found["batch_size"] == 64
    assert tried["lr"] == found["lr"]
    assert found["examples_trained"] <= 5 * 160_000


def test_the_longer_run_has_the_examples_that_the_knee_asks_for(ideal):
    path, found, printed = ideal("--batch-size=512")
    assert found["knee_range"][0] < 600 < found["knee_range"][1]
    assert examples_of(advised(path, found["flags"])) == 160_000
    longer = examples_of(advised(path, found["longer_flags"]))
    assert longer == pytest.approx(160_000 * (512 + 600) / (16 + 600), rel=0.1)
    assert advised(path, found["longer_flags"]).optimizer.lr < found["lr"]
    assert "Not confirmed, and may diverge: the longer run" in printed
    assert printed.index("Measured") < printed.index("Extrapolated") < printed.index("knee is near")
    assert "To come as far as batch 16" in printed


def test_the_recipes_own_batch_is_not_compared_with_itself(ideal):
    _, found, printed = ideal("--batch-size=512", batch_size=512)
    assert found["knee"] is not None
    assert "To come as far" not in printed


@pytest.mark.parametrize(
    ("knee", "budget", "reason"),
    [(5, 4, "too early in training"), (10**5, 4, "It may well be above"), (600, 0.05, "the budget ran out")],
)
def test_thin_evidence_gives_its_reason_and_no_number(ideal, knee, budget, reason):
    _, found, printed = ideal("--batch-size=256", f"--budget={budget}", knee=knee)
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
    assert new(120) == pytest.approx(new(240) / 2, rel=0.3)  # It warms up over 30% of 800 updates.
    assert new(240) == pytest.approx(found["lr"], rel=0.25)
    assert new(720) / found["lr"] == pytest.approx(old(9000) / old(200), abs=0.05)


@pytest.mark.parametrize(
    ("arguments", "knee", "label"),
    [
        (["--budget=5"], 60, "advised: 64"),
        (["--batch-size=512"], 600, "advised: 512"),
        (["--batch-size=512"], 600, "outside"),
    ],
)
def test_the_picture_calls_only_a_useful_batch_advised(ideal, monkeypatch, arguments, knee, label):
    figures = []
    monkeypatch.setattr(picture, "save", lambda figure, path: figures.append(figure))
    if label == "outside":  # So narrow a range leaves out 512.
        monkeypatch.setattr(comparison, "_USEFUL_FACTOR", 1.01)
    ideal(*arguments, knee=knee)
    (figure,) = figures
    figure.draw_without_rendering()
    left, right = (axes.get_legend() for axes in figure.axes)
    assert right.get_texts()[-1].get_text().startswith(label)
    assert not left.get_window_extent().overlaps(right.get_window_extent())
    assert not any(axes.texts for axes in figure.axes)


@pytest.mark.parametrize("name", bundled())
def test_the_schedule_of_every_bundled_recipe_can_be_rescaled(name):
    resizer = Resizer(load_recipe(name), 1_281_167, ranks=1)
    own = resizer.timeline.batch_size
    assert [resizer.keeps_its_curve(size) for size in (own // 8, own, 8 * own)] == [True] * 3


def test_a_trial_is_dropped_for_being_far_behind_but_not_for_a_spike():
    leading = [2 / (1 + step) ** 0.5 for step in range(100)]
    assert probe._is_far_behind([2.0] * 40, leading)
    assert not probe._is_far_behind([2.0] * 39, leading)
    assert not probe._is_far_behind([*leading[:45], *[2.0] * 5], leading)


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, "--batch-size 41", "there are 40 training examples"),
        ({}, "--length soon", "--length is 'soon'"),
        ({}, "--length 5", "needs 20 or more"),
        ({}, "--budget 0", "must be above 0"),
        ({}, "--budget 0.1", "less than one trial"),
        (
            {"epochs": 100, "schedule": {"name": "torch.PolynomialLR"}},
            "--batch-size 40",
            "cannot rescale the schedule",
        ),
        (
            {"epochs": 100, "schedule": {"name": "torch.StepLR", "step_size": 1, "gamma": 0.99}},
            "--batch-size 40",
            "cannot rescale the schedule",
        ),
        (
            {"optimizer": {"name": "sgd", "lr": 0.1, "state_dtype": "int8"}},
            "--optimizers torch.optim:SGD",
            "cannot try torch.optim:SGD",
        ),
        ({}, "--optimizers adamw,", "names between commas"),
        ({}, "--optimizers adamw,moun", "Did you mean 'muon'?"),
        ({"optimizer": {"name": "sgd", "lr": 3e38}}, "", "did not fall in any of the short runs"),
        ({"optimizer": "sgd", "schedule": {"value": 0.1}}, "", "advise scales optimizer.lr"),
    ],
)
def test_what_cannot_be_advised_on_gets_a_message_and_leaves_nothing(
    longstride, tmp_path, changes, arguments, message
):
    recipe = write_recipe(tmp_path / "mine.toml", table(**changes))
    assert message in longstride("advise", recipe, *arguments.split(), status=1)
    assert list(tmp_path.iterdir()) == [recipe]
